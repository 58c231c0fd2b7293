"""Carries out recovery for a loader without workers, which can go on after an exception but not after a crash.

The rules are the same as with workers. Their trials run in the training process, and leave its generators as they were.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec

from rollcage.dataset import random_state, reachable, sample_names
from rollcage.dataset.parts import sample_reader
from rollcage.diagnose.sample_trials import keeps_failing
from rollcage.loader.epoch import Epoch
from rollcage.loader.reporter import Reporter
from rollcage.records import log
from rollcage.records.failure import Failure
from rollcage.records.incident import WorkerError
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.recovery import exception_rules
from rollcage.recovery.bad_samples import KnownBadSample, Status
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame
from rollcage.recovery.decide import decide
from rollcage.recovery.decisions import Action, Decision, Publish, Refuse, TakeBack
from rollcage.recovery.events import Event, Raised, Rechecked
from rollcage.recovery.facts import Facts, TaskFacts
from rollcage.recovery.outages import OutageCheck
from rollcage.recovery.questions import Blame, KeepTrying, NoAnswer, Question, Recheck, SampleName
from rollcage.recovery.sample_loop import SampleLoop
from rollcage.transport.tasks import with_keys
from rollcage.worker import exceptions
from rollcage.worker.fetch import fetch_samples

Try = Callable[[Keys, bool], Failure | None]
"""A function that fetches samples, collates them too if its second argument is true, and returns how that failed."""
_SEARCH_AGAIN_AT = (3, 64)
"""A dataset may make a generator on first use, so it is searched again after its first sample and a little later."""
_NEW_GENERATOR = (
    "a sample that raised had just made a random generator, whose draws cannot be undone with num_workers=0. Later "
    "samples may get other draws than without the exception. Make the generator in __init__."
)


class Generators:
    """Reads and sets the global generators, and the private ones that the user's objects hold."""

    def __init__(self, **roots: Any) -> None:
        self._roots, self._captures, self._restores = roots, 0, 0
        self._private: dict[int, tuple[Any, Callable[[], bytes]]] = {}
        self._search()

    def _search(self) -> None:
        for generator in reachable.find(**self._roots).generators.values():
            self._private.setdefault(id(generator), (generator, random_state.reader_of(generator)))

    def capture(self) -> Any:
        self._captures += 1
        if self._captures in _SEARCH_AGAIN_AT:
            self._search()
        return random_state.capture(), {name: read() for name, (_, read) in self._private.items()}

    def restore(self, state: Any) -> None:
        self._restores += 1
        if self._restores == 1:
            self._search()
        if self._private.keys() - state[1].keys():
            log.say_once(_NEW_GENERATOR, _NEW_GENERATOR)
        if state != self.capture():
            random_state.restore(state[0])
            for name, own in state[1].items():
                random_state.set_state(self._private[name][0], own)

    def redraw(self, number: int) -> None:
        """Unless `number` is 0, move every generator to another state."""
        random_state.redraw(number)
        for generator, _ in self._private.values() if number else ():
            random_state.redraw_one(generator, number)


class Position:
    """Tells the crash handler which sample the sample loop is fetching."""

    def __init__(self) -> None:
        self.position: memoryview | list[int] = [-1]

    def at(self, position: int) -> None:
        self.position[0] = position

    def again(self) -> None:
        """Do nothing, because nothing watches this process for hangs."""


@dataclasses.dataclass
class LocalTrials:
    """Loads samples in this process, and throws them away."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    progress: Position
    model: Any = None
    """This is any task, which shows how the sampler packs its keys."""

    def attempt(self, keys: Keys, is_collated: bool) -> Failure | None:
        self.progress.at(-1)
        stage, task = "fetch", with_keys(self.model, keys, self.batched)
        try:
            samples = fetch_samples(self.dataset, sample_reader(self.dataset), task, self.batched, [-1])
            if is_collated:
                stage = "collate"
                self.collate_fn(samples)
        except Exception as error:
            return exceptions.in_brief(error, stage)
        return None


@dataclasses.dataclass
class InProcessRecovery:
    """Has the rules decide about the events of one iterator, and publishes what they report."""

    policy: Policy
    epoch: Epoch
    reporter: Reporter
    dataset: Any
    generators: Generators
    loop: SampleLoop
    attempt: Try

    def renew_routine(self) -> None:
        self.loop.set_routine(exception_rules.routine_for(self.policy, self.epoch.facts()))

    def handle(self, event: Event, task: TaskFacts, **of_loader: Any) -> Decision:
        """Return the decision, after its pause. Raises WorkerError if that is to stop."""
        facts = Facts(event=event, policy=self.policy, task=task, loader=self.epoch.facts(**of_loader))
        while True:
            while not isinstance(step := decide(facts), Decision):
                state = self.generators.capture()
                facts = self._answer(step, facts).at(time.monotonic())
                self.generators.restore(state)
            self._apply(facts, step)
            if step.action is not Action.CHECK_AGAIN or not (step.edit and step.edit.rows):
                break
            facts = facts.after(step)
        if step.pause:
            time.sleep(step.pause)
        return step

    def recheck_due(self, is_epoch_over: bool) -> None:
        if samples := self.epoch.bad_samples.of_loader.take_due(time.monotonic(), is_epoch_over):
            state = self.generators.capture()
            statuses = self._statuses(samples)
            self.generators.restore(state)
            self.handle(Rechecked(statuses), TaskFacts())

    def _apply(self, facts: Facts, decision: Decision) -> None:
        failure, stop = facts.event.failure if isinstance(facts.event, Raised) else None, None
        for notice in decision.notices:
            if isinstance(notice, Refuse):
                stop = WorkerError(notice.text)
            elif isinstance(notice, TakeBack):
                self.reporter.take_back(notice)
            elif isinstance(notice, Publish) and failure is not None:
                suspects = [facts.edit.keys[position] for position in facts.edit.suspects(failure.position)]
                draft = self.reporter.draft(failure, None, self.epoch.tasks - 1, suspects)
                stop = self.reporter.publish(msgspec.structs.replace(draft, stage="main"), notice)
        self.epoch.bad_samples.apply(decision.bad_samples, failure, stop.incident if stop else None, time.monotonic())
        if (is_renewed := exception_rules.changes_routine(facts.event, decision)) is not None:
            self.renew_routine() if is_renewed else self.loop.set_routine(None)
        if stop is not None and decision.action in (Action.STOP, Action.FAIL_TASK):
            raise stop

    def _answer(self, question: Question, facts: Facts) -> Facts:
        if isinstance(question, Recheck):
            untried = {identity(one.key): NoAnswer.COULD_NOT_START for one in question.samples}
            return facts.with_answers(
                statuses={**facts.answers.statuses, **untried, **self._statuses(question.samples)}
            )
        if isinstance(question, KeepTrying):
            return facts.with_answers(keeps_failing=keeps_failing(question, lambda key: self.attempt([key], False)))
        assert isinstance(question, Blame)  # Every other question is about a process.
        result = self._blame(question.request)
        listed = sample_names.look_up(self.dataset, result.blamed[-1]).text() if result.blamed else None
        is_named = result.blamed and question.request.failure.position is not None
        return facts.with_answers(blame=(result, SampleName(None if is_named else listed, listed)))

    def _blame(self, request: BlameRequest) -> BlameResult:
        # A dataset may change its records as it reads them, so few samples are tried that have yet to be delivered.
        check, is_collated = request.outage_check, request.failure.stage != "fetch"
        own = set(map(identity, self.loop.keys))
        request = dataclasses.replace(
            request,
            controls=sorted(request.controls, key=lambda keys: not own.isdisjoint(map(identity, keys))),
            outage_check=OutageCheck(
                loaded=[key for key in check.loaded if identity(key) not in own], coming=check.coming
            ),
        )
        result = blame(request, lambda batches: [self.attempt(keys, is_collated) for keys in batches])
        return dataclasses.replace(result, text=result.text.replace(" in a fresh worker", ""), control=None)

    def _statuses(self, samples: Sequence[KnownBadSample]) -> dict[Hashable, Status]:
        """Try the samples that raised. One that has crashed a worker would crash this process."""
        return {
            identity(one.key): Status.of(
                one, self.attempt([one.key], False), sample_names.look_up(self.dataset, one.key).text()
            )
            for one in samples
            if one.failure.kind == "exception"
        }
