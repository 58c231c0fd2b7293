"""What a worker has done, and from that, the ways in which a replacement can get to the same place."""

from __future__ import annotations

import functools
import math
import pickle
from collections import deque
from dataclasses import dataclass, replace

from rollcage.records.protocol import (
    BATCH,
    END,
    ERROR,
    READY,
    UNCHANGED,
    Checkpoint,
    RandomState,
    Reply,
    Step,
    TaskRun,
    updated,
)

LONGEST_REPLAY = 3600.0
"""Seconds, when no process group sets a shorter deadline."""
_LONGEST_PRECAUTION = 60.0
_MOST_PAST_STEPS = 10_000
_MOST_LEAD_INS = 8
_MOST_LEGS = 64
_LEG_TASKS, _LEG_BYTES, _LEG_SECONDS = 64, 16 << 10, 3.0
_FEWEST_SAMPLES_CHECKED = 8
"""A stream that has lost its shuffle buffer often gives one right sample by chance."""


def batches_to_check(batch_size: int | None) -> int:
    """How many a stream has to redo from a saved state, for that state to count as complete."""
    return math.ceil(_FEWEST_SAMPLES_CHECKED / (batch_size or 1))


@functools.lru_cache(16)
def _batches_to_check(task: bytes) -> int:
    """A stream's task is a list with a place for each sample, or None if there is no batching."""
    return batches_to_check(len((task and pickle.loads(task)) or ()))


@dataclass(frozen=True)
class Route:
    checkpoint: Checkpoint | None
    steps: tuple[Step, ...] = ()
    seconds: float = 0.0
    """What the steps took the first time."""
    caveat: str | None = None
    """What to tell the user, if this route cannot be checked against the batches delivered."""


class Trail:
    """The latest tasks of one process, for an investigation. Only each leg's first has its random state kept."""

    def __init__(self) -> None:
        self._task_runs: deque[TaskRun] = deque(maxlen=_MOST_LEGS)
        self._tasks: list[bytes] = []
        self._random = UNCHANGED
        self._seconds = 0.0

    def add(self, task: bytes, random: RandomState, seconds: float) -> None:
        tasks = self._tasks
        if not tasks:
            self._random, self._seconds = random, 0.0
        tasks.append(task)
        self._seconds += seconds
        if len(tasks) >= _LEG_TASKS or len(tasks) * len(task) >= _LEG_BYTES or self._seconds >= _LEG_SECONDS:
            self._task_runs.append(TaskRun(tuple(tasks), self._random, 1, self._seconds))
            tasks.clear()

    def task_runs(self) -> list[TaskRun]:
        return [
            *self._task_runs,
            *([TaskRun(tuple(self._tasks), self._random, 1, self._seconds)] if self._tasks else []),
        ]

    def latest(self) -> list[bytes]:
        return [*(self._task_runs[-1].tasks if self._task_runs else ()), *self._tasks][-_LEG_TASKS:]


class MapHistory:
    """Every reply is a checkpoint, except one that reports an error while the dataset's state is being saved."""

    def __init__(self) -> None:
        self.random: RandomState = UNCHANGED
        self._saved: tuple[RandomState, bytes] | None = None
        self._since: list[bytes] = []
        self.trail = Trail()

    def record(self, reply: Reply, payload: bytes) -> None:
        if reply.kind == BATCH:
            self.trail.add(payload, self.random, reply.seconds)
        if reply.random != UNCHANGED:
            self.random = updated(self.random, reply.random)
        if reply.saved is None:
            self._since.append(payload)
        else:
            self._saved = self.random, reply.saved
            self._since.clear()

    def lead_up(self, task: bytes | None) -> tuple[Checkpoint | None, list[TaskRun]]:
        """What the present process has done, ending with `task`, and the state to do that again from."""
        checkpoint = Checkpoint(random=UNCHANGED, saved=self.latest().saved)
        return checkpoint, [*self.trail.task_runs(), *([] if task is None else [TaskRun((task,), self.random)])]

    def latest(self) -> Checkpoint:
        """The state for a trial: the present generators, with the dataset's last saved state."""
        return Checkpoint(random=self.random, saved=self._saved[1] if self._saved else b"")

    def routes(self, seconds: float) -> list[Route]:
        checkpoint = self._saved and Checkpoint(random=self._saved[0], saved=self._saved[1])
        return [Route(checkpoint, tuple(map(Step, self._since)))]


class StreamHistory:
    """An iterable dataset's. Each reply carries a digest of the epoch so far, which a replay must match."""

    def __init__(self) -> None:
        self.random: RandomState = UNCHANGED
        self.first_sample: int | None = None
        self.epoch_over = False
        """Whether nothing more of this epoch is wanted."""
        self._task = b""
        self._first_epoch = True
        self._past: list[Step] | None = []
        """The steps from the worker's birth to the start of this epoch, unless they are too many."""
        self._past_seconds = 0.0
        self._lead_in: list[Route] = []
        """Routes to the start of this epoch through the end of the one before. Until this epoch has a batch to
        check a replay against, only they can be checked."""
        self.repeats_positions = False
        """Whether the dataset applies a loaded state again in the following epoch, so that none may be loaded."""
        self._begin(None)

    def _begin(self, start: Checkpoint | None) -> None:
        self._start = start
        self.position = 0
        self.first_sample = None
        self.epoch_over = False
        self._seconds = 0.0
        self._digests: dict[int, int] = {}
        self._digest = 0
        self.exhausted = False
        self._only_errors = False
        """Whether this epoch has raised and given no batch. A replay from a wrong place may raise just the same."""
        self._marks: deque[tuple[Checkpoint, float]] = deque()

    @property
    def _seed(self) -> int | None:
        return self._start.shared_seed if self._start else None

    @property
    def _has_batch_to_check(self) -> bool:
        return bool(self.position) and not self._only_errors

    @property
    def _has_enough_to_check(self) -> bool:
        """Whether this epoch has given so many samples that another epoch would not match them by chance."""
        full_batches = self.position - 2 if self.exhausted else self.position  # The one before the end may be short.
        return full_batches >= _batches_to_check(self._task)

    def record(self, reply: Reply, payload: bytes | int | None) -> None:
        if reply.random != UNCHANGED:
            self.random = updated(self.random, reply.random)
        if reply.kind == READY:
            assert not isinstance(payload, bytes)
            turn = Step(None, shared_seed=payload)
            routes = self._routes_within_epoch(math.inf)[:_MOST_LEAD_INS]
            self._lead_in = [replace(route, steps=(*route.steps, turn)) for route in routes]
            self._first_epoch = False
            self._past_seconds += self._seconds
            if self._past is not None:
                self._past = [*self._past, *self._steps(), turn]
                if self._past_seconds > LONGEST_REPLAY or len(self._past) > _MOST_PAST_STEPS:
                    self._past = None
            self._begin(Checkpoint(random=self.random, saved=reply.saved or b"", shared_seed=payload))
            return
        assert isinstance(payload, bytes)
        self._task = payload
        if self._has_batch_to_check:
            self._lead_in = []
        self.exhausted = reply.kind == END
        self._only_errors = reply.kind != BATCH and (self._only_errors if self.position else reply.kind == ERROR)
        self.position += 1
        self._seconds += reply.seconds
        self._digest = reply.digest
        if self.position.bit_count() == 1:
            self._digests[self.position] = reply.digest
        if reply.kind == END:
            # From the state after the last batch no sample would be asked for. That checks nothing, and a dataset
            # that applies a loaded state at its next sample would do so in the next epoch.
            if self._marks:
                self._marks.pop()
        elif reply.saved:
            mark = Checkpoint(
                random=self.random,
                saved=reply.saved,
                shared_seed=self._seed,
                position=self.position,
                digest=reply.digest,
            )
            self._add_mark(mark)

    def _add_mark(self, mark: Checkpoint) -> None:
        """Keep the marks back to the latest that is far enough behind to be checked."""
        marks, gap = self._marks, _batches_to_check(self._task)
        marks.append((mark, self._seconds))
        while len(marks) > 2 and mark.position - marks[1][0].position >= gap:
            marks.popleft()

    def lead_up(self, task: bytes | None) -> tuple[Checkpoint | None, list[TaskRun]]:
        """The epoch so far, and one more `task`."""
        return self._start, [] if task is None else [TaskRun((task,), UNCHANGED, self.position + 1, self._seconds)]

    def start_over(self) -> Route:
        """Take a fresh iterator, with the generators as they are now."""
        self._past, self._first_epoch, self._lead_in = None, True, []
        self._begin(Checkpoint(random=self.random, shared_seed=self._seed))
        return Route(self._start)

    def _steps(self, position: int = 0) -> tuple[Step, ...]:
        """From `position` to the present, checked after batches 1, 2, 4, 8, ... so as to give up early."""
        steps = []
        for stop, digest in {**self._digests, self.position: self._digest}.items():
            if stop > position:
                steps.append(Step(self._task, stop - position, digest))
                position = stop
        return tuple(steps)

    def _routes_within_epoch(self, longest_precaution: float) -> list[Route]:
        """Every route to the present position, best first.

        With no batch in this epoch yet, replaying earlier epochs is only a precaution against a dataset that
        depends on them, so it may take at most `longest_precaution` seconds. The same precaution comes first, for
        up to a minute, while this epoch has so few samples that a wrong replay could match them.
        """
        steps, start, routes = self._steps(), self._start, []
        # A saved state is checked by redoing the last batches from it: many leave out a shuffle buffer.
        gap = _batches_to_check(self._task)
        earlier = [(mark, at) for mark, at in self._marks if mark.position < self.position]
        if earlier and self.position > gap:  # Older saved states may have none that is far enough behind.
            mark, at = next((one for one in earlier[::-1] if self.position - one[0].position >= gap), earlier[0])
            routes.append(Route(mark, self._steps(mark.position), self._seconds - at))
        through = [
            replace(one, steps=(*one.steps, *steps), seconds=one.seconds + self._seconds) for one in self._lead_in
        ]
        checked = [one for one in through if one.caveat is None and one.checkpoint is not None]
        whole_life = [Route(None, (*self._past, *steps), self._past_seconds + self._seconds)] if self._past else []
        without_state = start and replace(start, saved=b"")
        if self._first_epoch or self._has_batch_to_check:
            if not self._has_enough_to_check:
                routes += [one for one in whole_life if one.seconds <= _LONGEST_PRECAUTION]
            routes += [Route(start, steps, self._seconds), *checked]
            # The state from before `iter()` may be that of the end of the epoch before, and so skip all of this one.
            routes += [Route(without_state, steps, self._seconds)] if without_state != start else []
            routes += [one for one in whole_life if one not in routes]
        else:
            from_marks = [one for one in checked if one.checkpoint and one.checkpoint.position]
            replays = [*whole_life, *(one for one in checked if one not in from_marks)]
            routes += [*from_marks, *(one for one in replays if one.seconds <= longest_precaution)]
            routes += [one for one in through if one.caveat is not None]
            routes.append(Route(without_state, steps, self._seconds, _FORGETS_EPOCHS))
        if self._marks:
            mark, at = self._marks[-1]
            unchecked = (Step(self._task, self.position - mark.position),)
            routes.append(Route(mark, unchecked, self._seconds - at, _TRUSTS_STATE))
        return [one for one in routes if not (self.repeats_positions and one.checkpoint and one.checkpoint.saved)]

    def routes(self, seconds: float) -> list[Route]:
        """Those that take at most `seconds`, best first. Each is tried if the one before it diverges."""
        # Where the dataset is known to depend on its earlier epochs, replaying them is more than a precaution.
        routes = self._routes_within_epoch(seconds if self.repeats_positions else _LONGEST_PRECAUTION)
        routes = [route for route in routes if route.seconds <= seconds]
        if self.epoch_over:
            caveat = _NOT_REPLAYABLE if routes else _FORGETS_EPOCHS
            routes.append(Route(Checkpoint(random=self.random, shared_seed=self._seed), caveat=caveat))
        return routes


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
