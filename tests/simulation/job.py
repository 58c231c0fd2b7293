"""Runs a world's job under the real rules and the real sample loop, as the dispatcher and the workers would."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from rollcage.dataset.samplers import spread
from rollcage.recovery import exception_rules
from rollcage.recovery.bad_samples import BadSamples, EpochBadSamples
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.decide import decide
from rollcage.recovery.decisions import Action, Attempts, Decision, Publish, Revise, Rule, TakeBack
from rollcage.recovery.events import Died, Raised, Rechecked, Sending
from rollcage.recovery.facts import Facts, LoaderFacts, OtherSamples, TaskFacts
from rollcage.recovery.outages import SURVEYED
from rollcage.recovery.questions import Blame, KeepTrying, Recheck
from rollcage.recovery.sample_loop import SampleLoop
from tests.simulation.trials import START_SECONDS, Trials, failure_of
from tests.simulation.world import EPOCHS, Death

NO_ATTEMPTS = Attempts()


class Stopped(Exception):
    """The job has raised. The argument says whether it named a sample as the reason."""


@dataclass
class Task:
    serial: int
    keys: list
    edit: BatchEdit | None = None
    attempts: Attempts = field(default_factory=lambda: NO_ATTEMPTS)
    is_refused: bool = False

    @property
    def rows(self):
        return self.keys if self.edit is None else self.edit.loaded_keys


class Process:
    """Stands for a worker's process, which has no random generators."""

    def __init__(self, policy):
        self.loop, self.position = SampleLoop(policy.skip_exceptions, policy.retry_exceptions, self, self), -1

    def capture(self):
        return None

    def restore(self, state):
        pass

    def at(self, position):
        self.position = position

    def again(self):
        pass


class Job:
    def __init__(self, world):
        self.world, self.trials, self.known = world, Trials(world), BadSamples()
        self.blamed, self.ever_blamed = set(), set()
        self.batches = self.left_out = 0
        self.has_not_waited = False
        self.serials = itertools.count()

    def run(self):
        for _ in range(EPOCHS):
            self._run_epoch()

    def _run_epoch(self):
        world, order = self.world, self.world.order()
        self.epoch, self.loaded, self.last_good = EpochBadSamples(self.known), deque(maxlen=2 * SURVEYED), []
        self.queue, self.processes = deque(), {}
        self.routine = exception_rules.routine_for(world.policy, self._loader_facts())
        batches = (order[start : start + world.batch_size] for start in range(0, world.size, world.batch_size))
        for keys in batches:
            self.queue.append(task := Task(next(self.serials), keys))
            self._before_sending(task)
            if len(self.queue) >= 2 * world.workers:
                self._take()
        while self.queue:
            self._take()
        self._recheck(is_epoch_over=True)

    def _take(self):
        self._recheck(is_epoch_over=False)
        task = self.queue[0]
        if task.is_refused:
            raise Stopped(True)
        for _ in range(1000):
            if not task.rows or self._load(task):
                break
            self._before_sending(task)
        else:
            raise AssertionError("the task never ends")
        self.queue.popleft()
        rows, missing = task.rows, [task.keys[position] for position in task.edit.bad] if task.edit else []
        assert set(missing) <= self.ever_blamed and set(task.keys) - set(missing) <= set(rows)
        self.loaded.extend(rows)
        self.last_good, self.batches, self.left_out = (
            rows or self.last_good,
            self.batches + 1,
            self.left_out + len(missing),
        )
        self.world.now += self.world.step_seconds

    def _before_sending(self, task):
        if self.known.known and not self.known.known.keys().isdisjoint(task.rows):
            task.is_refused = self._handle(Sending(), task).action is Action.FAIL_TASK
            if task.is_refused and task is self.queue[0]:
                raise Stopped(True)

    def _recheck(self, is_epoch_over):
        if self.known.due and (samples := self.known.take_due(self.world.now, is_epoch_over)):
            self._handle(Rechecked(self.trials.statuses(samples)), None)

    def _load(self, task):
        """Have the task's worker try it once. Returns whether that gave a batch."""
        world, worker, rows, error = self.world, task.serial % self.world.workers, task.rows, None
        if (process := self.processes.get(worker)) is None:
            process = self.processes[worker] = Process(world.policy)
            world.now += START_SECONDS
        loop, process.position = process.loop, -1
        loop.set_routine(self.routine)
        try:
            if world.in_bulk:
                loop.fetch_in_bulk(lambda keys: list(map(world.load, keys)), rows, not (task.edit and task.edit.bad))
            else:
                loop.fetch(world.load, rows, task.serial, not (task.edit and task.edit.bad))
        except (OSError, Death) as raised:
            error = raised
        position = process.position if process.position >= 0 else None
        if isinstance(error, Death):
            del self.processes[worker]
            self._handle(Died(failure_of(error, position, task.serial)), task)
            return False
        found, loop.found = loop.found, []
        for one in found:
            rule = self._handle(Raised(failure_of(one.error, one.row), finding=one.finding), task).rule
            if rule not in (Rule.BAD_SAMPLE, Rule.PASSED) or worker not in self.processes:
                self.processes.pop(worker, None)
                return False
        assert task.rows == loop.keys
        if error is not None:
            self._handle(Raised(failure_of(error, position), True, world.retries_exceptions, loop.take_finding()), task)
        return error is None

    def _loader_facts(self, **others):
        world = self.world
        return LoaderFacts(
            bad_samples=self.epoch,
            shuffles=world.shuffles,
            epoch_size=lambda: world.size,
            batches=self.batches,
            left_out=self.left_out,
            now=world.now,
            **others,
        )

    def _facts(self, event, task):
        if task is None:
            return Facts(event=event, policy=self.world.policy, task=TaskFacts(), loader=self._loader_facts())
        coming = [other.rows for other in self.queue if other is not task]
        others = lambda: OtherSamples(  # noqa: E731
            loaded=list(self.loaded)[::-1],
            coming=list(itertools.chain(*coming)),
            elsewhere=spread(range(self.world.size), SURVEYED),
        )
        return Facts(
            event=event,
            policy=self.world.policy,
            task=TaskFacts(serial=task.serial, edit=task.edit or BatchEdit.of(task.keys), attempts=task.attempts),
            loader=self._loader_facts(
                loaded_batches=[self.last_good],
                spare_keys=self.known.spare_keys,
                coming_batches=coming[-3:],
                other_samples=others,
            ),
        )

    def _handle(self, event, task):
        facts = self._facts(event, task)
        while True:
            while not isinstance(step := decide(facts), Decision):
                if isinstance(step, Blame | Recheck | KeepTrying):  # A trial takes the place of the worker's process.
                    self.processes.pop(task.serial % self.world.workers, None)
                facts = self.trials.answer(step, facts)
                facts = facts.at(self.world.now)
            self._apply(event, task, step)
            if step.action is not Action.CHECK_AGAIN or not task.rows:
                break
            facts = facts.after(step)
        if step.action in (Action.STOP, Action.PROPAGATE):
            raise Stopped(step.rule is Rule.BAD_SAMPLE)
        self.world.now += step.pause
        return step

    def _apply(self, event, task, decision):
        if task is not None:
            task.edit, task.attempts = decision.edit, decision.attempts
        for notice in decision.notices:
            if isinstance(notice, Publish):
                self.has_not_waited = "has not waited to rule out" in notice.explanation[0]
                self.blamed.update(notice.bad_samples)
                self.ever_blamed.update(notice.bad_samples)
            elif isinstance(notice, TakeBack):
                self.blamed.discard(notice.sample.key)
            else:
                assert isinstance(notice, Revise)
        self.epoch.apply(decision.bad_samples, getattr(event, "failure", None), "an incident", self.world.now)
        if (is_renewed := exception_rules.changes_routine(event, decision)) is not None:
            self.routine = exception_rules.routine_for(self.world.policy, self._loader_facts()) if is_renewed else None


def outcome_of(world):
    """Returns the grade, and how many good samples were blamed for a while and then taken back.

    A job that stops in an outage at its very start says that it has not ruled one out. That has a grade of its own.
    """
    job, named_its_reason = Job(world), True
    try:
        job.run()
    except Stopped as stop:
        (named_its_reason,) = stop.args
    else:
        assert world.bad.keys() <= job.blamed
    grade = "wrong" if job.blamed - world.bad.keys() else "right" if named_its_reason else "unknown"
    if grade == "wrong" and job.has_not_waited and any(one.start + one.seconds > world.now for one in world.outages):
        grade = "wrong, with a warning"
    return grade, len(job.ever_blamed - job.blamed - world.bad.keys())
