"""Runs the trials that decide whether a failure in a map-style dataset is a sample's fault.

Each trial gets other random draws. With the same ones, a sample that mixes in a damaged partner, or
draws the one crop that crashes, would fail every time and be blamed for what is not its own fault.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollcage.dataset.sample_names import Name
from rollcage.records import log, words
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.records.protocol import Checkpoint, TaskRun, Trial
from rollcage.recovery.bad_samples import KnownBadSample, Status
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame
from rollcage.recovery.outages import SURVEY_SECONDS
from rollcage.recovery.questions import FatalDraws, KeepTrying, SampleName
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.trials import Outcome, run_trials
from rollcage.transport.tasks import TaskPickler, with_seed

_LEAST_HANG_SECONDS = 10.0
_SECONDS_WORTH_MENTIONING = 2.0


def keeps_failing(question: KeepTrying, load: Callable[[Any], Failure | None]) -> bool:
    """Return whether the sample does not load after any of the pauses."""
    if (seconds := sum(question.pauses)) > _SECONDS_WORTH_MENTIONING:
        sample = words.printable(words.samples([question.key]))
        log.say(f"{sample} fails each time. Before stopping, waiting up to {seconds:.0f} s in case that is an outage.")
    for pause in question.pauses:
        time.sleep(pause)
        if load(question.key) is None:
            return False
    return True


@dataclass
class SampleTrials:
    """Runs trials on the samples of one batch, each from the state that the batch's worker was in."""

    pool: Pool
    worker_id: int
    checkpoint: Checkpoint
    task_of: Callable[[Keys], Any]
    pickler: TaskPickler
    deadline: float | None
    seed: int | None = None
    """The batch's seed, if it has one."""

    def __post_init__(self) -> None:
        self._outcomes: list[tuple[Keys, Outcome]] = []
        self._redraws = itertools.count(1)

    def _task(self, keys: Keys) -> bytes:
        return with_seed(self.pickler.dumps(self.task_of(keys)), self.seed)

    def _run(self, probes: Sequence[Keys], failure: Failure, about: Keys) -> list[Outcome]:
        """Load each list of keys in a trial of its own. Each also looks up the names of the keys in `about`."""
        trials = [
            Trial.of(
                self._task(keys),
                worker_id=self.worker_id,
                checkpoint=self.checkpoint,
                redraw=next(self._redraws),
                collate=failure.stage != "fetch",
                about=tuple(map(self.pickler.dumps, about or (keys if len(keys) == 1 else []))),
                observe=len(keys) == 1,
            )
            for keys in probes
        ]
        outcomes = run_trials(self.pool, trials, self.deadline)
        self._outcomes += zip(probes, outcomes, strict=True)
        return outcomes

    def blame(self, request: BlameRequest) -> tuple[BlameResult, SampleName]:
        """Test the suspects, and find the name of the culprit or, if there is none, of the only suspect."""
        about = request.suspects if len(request.suspects) == 1 else []
        result = blame(
            request,
            lambda probes: [ran.failure for ran in self._run(probes, request.failure, about)],
            functools.partial(self._survey, request.failure),
        )
        if about:
            return result, self._name_of(about[0], [outcome for _, outcome in self._outcomes])
        if result.culprit is None:
            return result, SampleName()
        culprit = request.suspects[result.culprit]
        if not self._outcomes_alone(culprit):
            self._run([[culprit]], request.failure, [])
        return result, self._name_of(culprit, self._outcomes_alone(culprit))

    def _survey(self, failure: Failure, keys: Keys) -> Iterator[Failure | None]:
        # A sample that hangs is not waited for, unless a hang is what is being looked for.
        usual = max((outcome.seconds for _, outcome in self._outcomes), default=0.0)
        limit = None if failure.kind == "hang" else max(_LEAST_HANG_SECONDS, 3 * usual)
        return self.survey(keys, SURVEY_SECONDS, limit)

    def survey(self, keys: Keys, seconds: float, hang_seconds: float | None = None) -> Iterator[Failure | None]:
        """Fetch the samples in one trial, and after each death go on in another. Yields how each sample failed."""
        tasks = [self.pickler.dumps(self.task_of([key])) for key in keys]
        while tasks:
            trial = Trial(
                task_runs=(TaskRun(tuple(tasks)),),
                worker_id=self.worker_id,
                checkpoint=self.checkpoint,
                redraw=next(self._redraws),
                collate=False,
                passes_exceptions=True,
                most_seconds=seconds,
                hang_seconds=hang_seconds,
            )
            (outcome,) = run_trials(self.pool, [trial], self.deadline)
            begun = min(len(tasks), max(1, outcome.begun))  # It is read from the status page, which may be damaged.
            failures = dict(outcome.raised) | ({} if outcome.failure is None else {begun: outcome.failure})
            yield from map(failures.get, range(1, begun + 1))
            if outcome.failure is None or outcome.failure.is_outside_tasks:
                return
            is_slow = begun > 1 and outcome.failure.kind != "hang"
            tasks, seconds = tasks[begun:], max(0.0, seconds - outcome.seconds * is_slow)

    def _outcomes_alone(self, key: Any) -> list[Outcome]:
        """Return the outcomes of the trials that loaded only this sample."""
        return [outcome for keys, outcome in self._outcomes if len(keys) == 1 and identity(keys[0]) == identity(key)]

    def _name_of(self, key: Any, asked: list[Outcome]) -> SampleName:
        """Name a sample from the dataset's attributes, and from the files that only its own trials used."""
        name = next((outcome.names[0] for outcome in asked if outcome.names), Name())
        own = self._outcomes_alone(key)
        others = [outcome for keys, outcome in self._outcomes if len(keys) == 1 and all(outcome is not o for o in own)]
        # Without another sample to compare with, a settings file would pass for the sample's own.
        common = {path for outcome in others for path in outcome.seen}
        always = [path for outcome in own[:1] for path in outcome.seen if all(path in o.seen for o in own)]
        return SampleName(name.text([path for path in always if others and path not in common]), name.text())

    def test_draws(self, keys: Keys, failure: Failure, present: int, repeats: int) -> FatalDraws | None:
        """Test whether the batch fails because of its random draws, and if so return other draws with which it loads.

        This is the same test as for a sample, with the present redraw as the suspect and later ones as controls.
        """
        task = self._task(keys)
        seen: dict[int, list[str]] = {}

        def run(probes: list[Keys]) -> list[Failure | None]:
            trials = [
                Trial.of(
                    task,
                    checkpoint=self.checkpoint,
                    redraw=redraw,
                    worker_id=self.worker_id,
                    observe=True,
                )
                for (redraw,) in probes
            ]
            outcomes = run_trials(self.pool, trials, self.deadline)
            seen.update({redraw: outcome.seen for (redraw,), outcome in zip(probes, outcomes, strict=True)})
            return [outcome.failure for outcome in outcomes]

        controls = [[present + step] for step in (1, 2, 3)]
        result = blame(BlameRequest(failure=failure, suspects=[present], controls=controls, repeats=repeats), run)
        if result.culprit is None or result.control is None:
            return None
        (redraw,) = result.control
        return FatalDraws(redraw, next((path for path in seen[present][-1:] if path not in seen[redraw]), None))

    def recheck(self, sample: KnownBadSample, company: Keys) -> Status:
        """Try a blamed sample again. One that failed in collate_fn gets `company`, as it may load by itself."""
        if sample.delayed:  # It would load alone, damaged or not, so only its name can be checked.
            return Status.STILL_BAD if self.listed_name(sample.key) == sample.listed_name else Status.CHANGED
        is_collated = sample.failure.stage == "collate"
        others = [key for key in company if is_collated and identity(key) != identity(sample.key)][-1:]
        (outcome,) = self._run([[sample.key, *others]], sample.failure, [sample.key])
        status = Status.of(sample, outcome.failure, next(iter(outcome.names), Name()).text())
        return Status.CHANGED if status is Status.LOADS and is_collated and not others else status

    def keeps_failing(self, question: KeepTrying) -> bool:
        return keeps_failing(question, lambda key: self._run([[key]], question.failure, [])[0].failure)

    def listed_name(self, key: Any) -> str | None:
        """Return the sample's name from the dataset's attributes, as a fresh worker has them."""
        trial = Trial(worker_id=self.worker_id, about=(self.pickler.dumps(key),))
        return next(iter(run_trials(self.pool, [trial], self.deadline)[0].names), Name()).text()
