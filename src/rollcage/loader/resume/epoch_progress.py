"""How far an epoch has got. It refers to no iterator, so that a state can still be taken when that is gone.

Each `next()` publishes one immutable `EpochPosition` with one assignment. So a state that is taken from a signal
handler, or after an error, is never half updated: it is that of before the call.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcage.loader.read_ahead import SampledTask
from rollcage.loader.resume.recorder import StepLog, StepPosition, TaskOrigin
from rollcage.loader.resume.state_format import Counters, GeneratorStates
from rollcage.recovery.bad_samples import EpochBadSamples
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.history import History
from rollcage.recovery.state import Task

_CALLS_KEPT = 3
"""One may be in progress, one may have been fetched ahead by a framework, and one's training step may have failed."""


class PendingTask(NamedTuple):
    """What a state needs of a `Task`. A loader without workers has these instead."""

    origin: TaskOrigin
    worker_id: int = 0
    number: int = 0
    edit: BatchEdit | None = None


class EpochPosition(NamedTuple):
    """Where an epoch is between two calls of `next()`. `SavedEpoch` explains the fields that it shares."""

    batches: int
    over: bool = False
    steps: StepPosition = StepPosition()
    pending: tuple[Task | PendingTask | SampledTask, ...] = ()
    histories: tuple[History, ...] = ()
    ended: tuple[int, ...] = ()
    turn: int = 0
    tasks: int = 0
    last_good: tuple[Any, ...] = ()
    """With workers, this has the payload of each one's last batch. Without, it has the keys of the last batch."""
    last_tried: tuple[Any, ...] = ()
    """Without workers, the keys that were loaded last, even if that raised. It is empty if samples may be left out."""


class Call(NamedTuple):
    """How things stood as a `next()` began."""

    position: EpochPosition
    generators: GeneratorStates
    dataset: list[Any] | Exception


class Latest(NamedTuple):
    """The present position of an epoch, with the last few calls that led there."""

    position: EpochPosition
    calls: tuple[Call, ...] = ()
    unfinished: bool = False
    """Whether the last of those calls is in progress, or has failed to take its batch."""


@dataclass
class Progress:
    """Everything about one epoch that a state is made from."""

    number: int
    counters: Counters
    base_seed: int
    shared_seed: int | None
    step_log: StepLog | None
    bad_samples: EpochBadSamples
    latest: Latest = field(default_factory=lambda: Latest(EpochPosition(0)))
    miscounted: int = 0
    """The steps of the epoch before that Lightning counts in this one."""

    def begin_call(self, generators: GeneratorStates, dataset: list[Any] | Exception) -> None:
        position, calls, unfinished = self.latest
        earlier = calls[:-1] if unfinished else calls
        self.latest = Latest(position, (*earlier[1 - _CALLS_KEPT :], Call(position, generators, dataset)), True)

    def end_call(self, position: EpochPosition) -> None:
        self.latest = Latest(position, self.latest.calls)

    def undo_call(self) -> None:
        """Go back to before the last call, whose batch never reached the training loop."""
        calls = self.latest.calls
        self.latest = Latest(calls[-1].position, calls, True)
