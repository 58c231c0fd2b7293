"""What a worker has done, and from that, the ways in which a new process can get to the same place.

A history is immutable: each reply makes a new one, in constant time. Workers run ahead of the training loop, so
recovery uses a worker's latest history, whereas a saved state uses the one after the last batch that the loop took.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import pickle
from collections import deque
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records.protocol import (
    BATCH,
    END,
    ERROR,
    READY,
    UNCHANGED,
    Checkpoint,
    RandomState,
    Reply,
    Resume,
    Step,
    TaskRun,
    updated,
)
from rollcage.records.streams import StreamLog

LONGEST_REPLAY = 3600.0
"""The seconds that a replay may take, unless a process group sets a shorter deadline."""
_LONGEST_PRECAUTION = 60.0
_MOST_PAST_STEPS = 10_000
_MOST_LEAD_INS = 8
_MOST_RUNS = 64
_RUN_TASKS, _RUN_BYTES, _RUN_SECONDS = 64, 16 << 10, 3.0
_FEWEST_SAMPLES_CHECKED = 8
"""One is too few, because a stream that has lost its shuffle buffer often gives one right sample by chance."""

_FORGETS_EPOCHS = (
    "Its earlier epochs could not be replayed in time, so the new worker has the dataset as it was before "
    "the first. If __iter__ counts epochs itself, give the dataset state_dict and load_state_dict."
)
_NOT_REPLAYABLE = (
    "Its epoch was over, and replaying that gave other batches, so the new worker has the dataset as it was "
    "before the first. If the dataset reads from a queue, the replay has used up some of its items."
)
_TRUSTS_STATE = (
    "Redoing its last batch gave other values, so the dataset's state_dict was taken on trust. If that state "
    "is incomplete, samples may have been lost or repeated."
)


def batches_to_check(batch_size: int | None) -> int:
    """Return how many batches a stream has to redo from a saved state, for that state to count as complete."""
    return math.ceil(_FEWEST_SAMPLES_CHECKED / (batch_size or 1))


@functools.lru_cache(16)
def _batch_size_of(task: bytes) -> int:
    # A stream's task is a list with a place for each sample, or None if there is no batching.
    return len((task and pickle.loads(task)) or ()) or 1


@functools.lru_cache(16)
def batches_to_check_of(task: bytes) -> int:
    """Do as `batches_to_check` does, for a stream with this task."""
    return batches_to_check(_batch_size_of(task))


class ResumePlan(Struct, frozen=True):
    """A checkpoint for a new process to start from, and the steps that it has to replay from there."""

    checkpoint: Checkpoint | None
    """None stands for the state in which every worker starts."""
    steps: tuple[Step, ...] = ()
    seconds: float = 0.0
    """How long the steps took the first time."""
    caveat: str | None = None
    """What to tell the user, if this plan cannot be checked against the batches that were delivered."""
    repeats_seeds: bool = False
    """Whether the present epoch's generators get the logged seeds, whatever the dataset gives them."""
    standby: int | None = None
    """The pid of the standby copy to start from, in place of the checkpoint."""
    is_test: bool = False
    """Whether this only replays the epoch's first batches, to show that the plan after it can be trusted."""


class StandbyCopy(Struct, frozen=True):
    """A sleeping copy of a worker's process."""

    pid: int
    position: int
    seconds: float


class RecentTasks:
    """The latest batches of one process, for an investigation to replay.

    They are grouped into runs, and the generators' states are kept only for the first task of each, to save memory.
    """

    def __init__(self) -> None:
        self._runs: deque[TaskRun] = deque(maxlen=_MOST_RUNS)
        self._tasks: list[bytes] = []
        self._random = UNCHANGED
        self._seconds = 0.0

    def add(self, task: bytes, random: RandomState, seconds: float) -> None:
        tasks = self._tasks
        if not tasks:
            self._random, self._seconds = random, 0.0
        tasks.append(task)
        self._seconds += seconds
        if len(tasks) >= _RUN_TASKS or len(tasks) * len(task) >= _RUN_BYTES or self._seconds >= _RUN_SECONDS:
            self._runs.append(TaskRun(tuple(tasks), self._random, 1, self._seconds))
            tasks.clear()

    def runs(self) -> list[TaskRun]:
        return [*self._runs, *([TaskRun(tuple(self._tasks), self._random, 1, self._seconds)] if self._tasks else [])]

    def latest(self) -> list[bytes]:
        return [*(self._runs[-1].tasks if self._runs else ()), *self._tasks][-_RUN_TASKS:]


class MapHistory(Struct, frozen=True):
    """The history of a worker of a map-style dataset.

    Nearly every reply is a checkpoint. The exception is an error from a dataset whose state is being saved.
    """

    exhausted: ClassVar[bool] = False
    standbys: ClassVar[tuple[StandbyCopy, ...]] = ()

    random: RandomState = UNCHANGED
    saved: tuple[RandomState, bytes] | None = None
    """The generators and the dataset's state at the last checkpoint."""
    unsaved: tuple[bytes, Any] | None = None
    """The tasks since that checkpoint, latest first, as a linked list so that adding one copies nothing."""

    @classmethod
    def of(cls, random: RandomState, saved: tuple[RandomState, bytes] | None, unsaved: list[bytes]) -> MapHistory:
        link: Any = None
        for task in unsaved:
            link = task, link
        return cls(random, saved, link)

    def after(self, reply: Reply, task: bytes) -> MapHistory:
        random = self.random if reply.random == UNCHANGED else updated(self.random, reply.random)
        if random is self.random and self.saved == (random, reply.saved) and self.unsaved is None:
            return self
        if reply.saved is None:
            return MapHistory(random, self.saved, (task, self.unsaved))
        return MapHistory(random, (random, reply.saved))

    def for_trials(self) -> Checkpoint:
        """Return the present generators with the dataset's last saved state."""
        return Checkpoint(random=self.random, saved=self.saved[1] if self.saved else b"")

    def plan(self) -> ResumePlan:
        steps, link = [], self.unsaved
        while link is not None:
            task, link = link
            steps.append(Step(task))
        checkpoint = self.saved and Checkpoint(random=self.saved[0], saved=self.saved[1])
        return ResumePlan(checkpoint, tuple(reversed(steps)))

    def exact_plans(self) -> tuple[ResumePlan, ...]:
        return (self.plan(),)


class StreamHistory(Struct, frozen=True, gc=False):
    """The history of a worker of an iterable dataset.

    Each reply carries a checksum of the epoch so far, which a replay must match. There is a history for every batch and
    none is part of a cycle, so the garbage collector does not track them.
    """

    random: RandomState = UNCHANGED
    task: bytes = b""
    """Every task of a stream is the same, so one is kept."""
    repeats_positions: bool = False
    """Whether the dataset applies a loaded state again in the following epoch, so that none may be loaded."""

    first_epoch: bool = True
    past: tuple[Step, ...] | None = ()
    """The steps from the worker's start to the start of this epoch, or None if they are too many."""
    past_seconds: float = 0.0
    lead_in: tuple[ResumePlan, ...] = ()
    """Plans that reach the start of this epoch through the end of the one before. Until this epoch has a batch,
    they are the only ones that can be checked."""

    start: Checkpoint | None = None
    """The state just before this epoch's `iter(dataset)`."""
    position: int = 0
    """How many tasks have been answered in this epoch."""
    seconds: float = 0.0
    first_sample: int | None = None
    """The checksum of the epoch's first sample."""
    digest: int = 0
    digests: tuple[tuple[int, int], ...] = ()
    """The checksums at positions 1, 2, 4, 8 and so on, so that a replay which has gone wrong gives up early."""
    checkpoints: tuple[tuple[Checkpoint, float], ...] = ()
    """The latest states that the dataset has saved, each with the epoch's seconds up to there."""
    exhausted: bool = False
    only_errors: bool = False
    """Whether this epoch has raised and given no batch. A replay from a wrong place may raise just the same."""
    log: StreamLog = StreamLog()
    standbys: tuple[StandbyCopy, ...] = ()
    """The copies of this epoch, back to the latest one that is far enough behind to be checked."""

    def after(self, reply: Reply, task: Any) -> StreamHistory:
        """Return the history after a reply. If that starts an epoch, `task` is the epoch's shared seed."""
        random = self.random if reply.random == UNCHANGED else updated(self.random, reply.random)
        kind = reply.kind
        if kind == READY:
            return self._in_next_epoch(Checkpoint(random=random, saved=reply.saved or b"", shared_seed=task))
        position, seconds, checkpoints = self.position + 1, self.seconds + reply.seconds, self.checkpoints
        is_usual = kind == BATCH and task == self.task and not (reply.saved or self.lead_in or self.only_errors)
        if is_usual and position & self.position and len(self.standbys) < 2 and not self.exhausted:
            return replace(self, random=random, position=position, seconds=seconds, digest=reply.digest)
        if kind == END:
            # From the state after the last batch no sample would be asked for. That checks nothing, and a dataset
            # that applies a loaded state at its next sample would do so in the next epoch.
            checkpoints = checkpoints[:-1]
        elif reply.saved:
            new = Checkpoint(
                random=random, saved=reply.saved, shared_seed=self._seed, position=position, digest=reply.digest
            )
            checkpoints = (*checkpoints, (new, seconds))
            # They are kept back to the latest one that is far enough behind to be checked.
            while len(checkpoints) > 2 and position - checkpoints[1][0].position >= batches_to_check_of(task):
                checkpoints = checkpoints[1:]
        standbys = () if kind == END else self.standbys
        if len(standbys) > 1 and position - standbys[1].position >= batches_to_check_of(task):
            standbys = standbys[1:]
        return replace(
            self,
            standbys=standbys,
            random=random,
            task=task,
            lead_in=self.lead_in if self.only_errors or not self.position else (),
            position=position,
            seconds=seconds,
            digest=reply.digest,
            digests=(*self.digests, (position, reply.digest)) if position.bit_count() == 1 else self.digests,
            checkpoints=checkpoints,
            exhausted=kind == END,
            only_errors=kind != BATCH and (self.only_errors if self.position else kind == ERROR),
        )

    def with_standby(self, pid: int) -> StreamHistory:
        return replace(self, standbys=(*self.standbys, StandbyCopy(pid, self.position, self.seconds)))

    def _in_next_epoch(self, start: Checkpoint) -> StreamHistory:
        opening = Step(None, shared_seed=start.shared_seed)
        plans = [replace(plan, repeats_seeds=False) for plan in self._plans_within_epoch(math.inf)[:_MOST_LEAD_INS]]
        past = None if self.past is None else (*self.past, *self._steps(), opening)
        past_seconds = self.past_seconds + self.seconds
        if past is not None and (past_seconds > LONGEST_REPLAY or len(past) > _MOST_PAST_STEPS):
            past = None
        return StreamHistory(
            start.random,
            self.task,
            self.repeats_positions,
            first_epoch=False,
            past=past,
            past_seconds=past_seconds,
            lead_in=tuple(replace(plan, steps=(*plan.steps, opening)) for plan in plans),
            start=start,
            log=StreamLog(self.log.epoch + 1, {}, self.log.left_out),
        )

    def restarted(self) -> StreamHistory:
        """Return the history of a worker that takes a fresh iterator, with the generators as they are now."""
        start = Checkpoint(random=self.random, shared_seed=self._seed)
        left_out = tuple(one for one in self.log.left_out if one.at is None)
        return StreamHistory(
            self.random,
            self.task,
            self.repeats_positions,
            past=None,
            past_seconds=self.past_seconds,
            start=start,
            log=StreamLog(self.log.epoch, {}, left_out),
        )

    def plans(self, seconds: float, epoch_is_over: bool, opening_repeats: bool = False) -> tuple[ResumePlan, ...]:
        """Return the plans that take at most `seconds`, best first. Each is tried if the one before it diverges.

        `opening_repeats` says that a test has already shown the stream to give the same first batches again.
        """
        # Where the dataset is known to depend on its earlier epochs, replaying them is more than a precaution.
        plans = self._plans_within_epoch(seconds if self.repeats_positions else _LONGEST_PRECAUTION)
        has_state = bool(plans and plans[0].checkpoint and plans[0].checkpoint.position and plans[0].caveat is None)
        plans[has_state:has_state] = self._plans_from_standby(opening_repeats)
        plans = [plan for plan in plans if plan.seconds <= seconds]
        if epoch_is_over:
            caveat = _NOT_REPLAYABLE if plans else _FORGETS_EPOCHS
            plans.append(ResumePlan(Checkpoint(random=self.random, shared_seed=self._seed), caveat=caveat))
        return tuple(plans)

    def exact_plans(self) -> tuple[ResumePlan, ...]:
        """Return only the plans that are checked against the batches made, best first."""
        return tuple(plan for plan in self._plans_within_epoch(math.inf) if plan.caveat is None)

    def resume(self, plan: ResumePlan, init_worked: bool) -> Resume:
        """Return what a new process is told, for it to follow one of this history's plans."""
        return Resume(
            checkpoint=plan.checkpoint,
            steps=plan.steps,
            first_sample=None if self.position else self.first_sample,
            init_worked=init_worked,
            random=self.random,
            log=self.log if plan.repeats_seeds else replace(self.log, seeds={}),
            standby=plan.standby,
            is_test=plan.is_test,
        )

    @property
    def batch_size(self) -> int:
        return _batch_size_of(self.task)

    @property
    def _seed(self) -> int | None:
        return self.start.shared_seed if self.start else None

    @property
    def _has_enough_to_check(self) -> bool:
        """Whether this epoch has given so many samples that another epoch would not match them by chance."""
        full_batches = self.position - 2 if self.exhausted else self.position  # The one before the end may be short.
        return full_batches >= batches_to_check_of(self.task)

    def _steps(self, position: int = 0) -> tuple[Step, ...]:
        """Return the steps from `position` to the present, each ending at a known checksum."""
        steps = []
        for stop, digest in (*self.digests, (self.position, self.digest)):
            if stop > position:
                steps.append(Step(self.task, stop - position, digest))
                position = stop
        return tuple(steps)

    def _plans_from_standby(self, opening_repeats: bool) -> list[ResumePlan]:
        """Return the plan that starts from a standby copy, after the test that it needs.

        A copy has all that its worker had read ahead. So its replay would match even if the dead worker had taken the
        next records from a queue, where they are lost. A replay of the epoch's first batches shows such a source.
        """
        gap = batches_to_check_of(self.task) if self.standbys else 0
        if not (usable := [one for one in self.standbys if self.position - one.position >= gap]):
            return []
        copy, seconds = usable[-1], self.seconds - usable[-1].seconds
        plan = ResumePlan(None, self._steps(copy.position), seconds, repeats_seeds=True, standby=copy.pid)
        opening = self._steps()[: (gap - 1).bit_length() + 1]
        test = ResumePlan(self.start, opening, seconds, repeats_seeds=True, is_test=True)
        return [plan] if opening_repeats else [test, plan]

    def _plans_within_epoch(self, longest_precaution: float) -> list[ResumePlan]:
        """Return every plan that reaches the present position, best first.

        With no batch in this epoch yet, replaying earlier epochs is only a precaution against a dataset that
        depends on them, so it may take at most `longest_precaution` seconds. The same precaution comes first, for
        up to a minute, while this epoch has so few samples that a wrong replay could match them.
        """
        steps, start, seconds, plans = self._steps(), self.start, self.seconds, []
        # A saved state is checked by redoing the last batches from it, because many leave out a shuffle buffer.
        gap = batches_to_check_of(self.task)
        earlier = [(checkpoint, at) for checkpoint, at in self.checkpoints if checkpoint.position < self.position]
        if earlier and self.position > gap:  # Older saved states may have none that is far enough behind.
            checkpoint, at = next((one for one in earlier[::-1] if self.position - one[0].position >= gap), earlier[0])
            plans.append(ResumePlan(checkpoint, self._steps(checkpoint.position), seconds - at))
        through = [replace(one, steps=(*one.steps, *steps), seconds=one.seconds + seconds) for one in self.lead_in]
        checked = [one for one in through if one.caveat is None and one.checkpoint is not None]
        all_epochs = [ResumePlan(None, (*self.past, *steps), self.past_seconds + seconds)] if self.past else []
        without_state = start and dataclasses.replace(start, saved=b"")
        if self.first_epoch or (self.position and not self.only_errors):
            if not self._has_enough_to_check:
                plans += [one for one in all_epochs if one.seconds <= _LONGEST_PRECAUTION]
            plans += [ResumePlan(start, steps, seconds, repeats_seeds=self.first_epoch), *checked]
            # The state from before `iter()` may be that of the end of the epoch before, and so skip all of this one.
            plans += [ResumePlan(without_state, steps, seconds)] if without_state != start else []
            plans += [one for one in all_epochs if one not in plans]
            # This comes last, as the logged seeds would hide that a dataset has lost its count of the epochs.
            if self.log.seeds and not self.first_epoch:
                starts = [start] if without_state == start else [start, without_state]
                plans += [ResumePlan(one, steps, seconds, repeats_seeds=True) for one in starts]
        else:
            from_mid_epoch = [one for one in checked if one.checkpoint and one.checkpoint.position]
            replays = [*all_epochs, *(one for one in checked if one not in from_mid_epoch)]
            plans += [*from_mid_epoch, *(one for one in replays if one.seconds <= longest_precaution)]
            plans += [one for one in through if one.caveat is not None]
            plans.append(ResumePlan(without_state, steps, seconds, _FORGETS_EPOCHS, repeats_seeds=True))
        if self.checkpoints:
            checkpoint, at = self.checkpoints[-1]
            unchecked = (Step(self.task, self.position - checkpoint.position),)
            plans.append(ResumePlan(checkpoint, unchecked, seconds - at, _TRUSTS_STATE))
        return [one for one in plans if not (self.repeats_positions and one.checkpoint and one.checkpoint.saved)]


History = MapHistory | StreamHistory
