"""How far an epoch has got. Plain data, so that a state can still be taken when the iterator is gone.

Each `next()` publishes one immutable `EpochPosition` with one assignment. So a state that is taken from a signal
handler, or after an error, is never half updated: it is that of before the call.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcage.loader.amendment import Amendment
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.resume import known_bad, state_format
from rollcage.loader.resume.histories import History
from rollcage.loader.resume.implicit_state import changed
from rollcage.loader.resume.recorder import StepLog, StepPosition, TaskOrigin
from rollcage.loader.resume.safe_values import is_plain
from rollcage.loader.resume.state_format import Counters, GeneratorStates

_CALLS_KEPT = 3
"""One in progress, one that a framework has fetched ahead, and one whose training step has failed."""


class PendingTask(NamedTuple):
    origin: TaskOrigin
    worker: int = 0
    number: int = 0


class EpochPosition(NamedTuple):
    batches: int
    over: bool = False
    step_position: StepPosition = StepPosition()
    pending: tuple[PendingTask, ...] = ()
    histories: tuple[History, ...] = ()
    ended: frozenset[int] = frozenset()
    turn: int = 0
    numbered: int = 0
    last_good: tuple[Any, ...] = ()
    """With workers, the pickled task of the last batch of each. Without, the keys of the last batch."""
    last_tried: tuple[Any, ...] = ()
    """Without workers, the keys that were loaded last, even if that raised. It is empty if samples may be left out."""


class Call(NamedTuple):
    """How things stood as a `next()` began."""

    position: EpochPosition
    generators: GeneratorStates
    dataset: list[Any] | Exception


class Latest(NamedTuple):
    position: EpochPosition
    calls: tuple[Call, ...] = ()
    unfinished: bool = False
    """Whether the last of those calls is in progress, or has failed to take its batch."""


@dataclass
class Progress:
    number: int
    counters: Counters
    base_seed: int
    shared_seed: int | None
    step_log: StepLog | None
    bad_samples: BadSamples
    latest: Latest = field(default_factory=lambda: Latest(EpochPosition(0)))
    amendments: dict[int, Amendment] = field(default_factory=dict)
    """By the number of the batch."""
    miscounted: int = 0
    """Steps of the epoch before that Lightning counts in this one."""

    def begin_call(self, generators: GeneratorStates, dataset: list[Any] | Exception) -> None:
        position, calls, unfinished = self.latest
        earlier = calls[:-1] if unfinished else calls
        self.latest = Latest(position, (*earlier[1 - _CALLS_KEPT :], Call(position, generators, dataset)), True)

    def end_call(self, position: EpochPosition) -> None:
        self.latest = Latest(position, self.latest.calls)

    def undo_call(self) -> None:
        """Go back to before the last call, whose batch never reached the loop."""
        calls = self.latest.calls
        self.latest = Latest(calls[-1].position, calls, True)

    def write(self, position: EpochPosition, over: bool, as_built: Counters, left_out: int) -> state_format.Epoch:
        pending = [
            state_format.SavedTask(
                step=origin.step,
                worker=worker,
                number=number,
                edit=known_bad.write_amendment(self.amendments.get(number)),
            )
            for origin, worker, number in position.pending
        ]
        if position.histories:
            last_good = [[pickle.loads(task)] if task else [] for task in position.last_good]
        else:
            last_good = [list(position.last_good)]
        return state_format.Epoch(
            number=self.number,
            batches=position.batches,
            over=over,
            miscounted=self.miscounted,
            counters=changed(self.counters, as_built),
            base_seed=self.base_seed,
            shared_seed=self.shared_seed,
            recording=self.step_log.recording(position.step_position, [order.origin for order in position.pending])
            if self.step_log
            else None,
            pending=pending,
            workers=[history.write() for history in position.histories],
            ended=sorted(position.ended),
            turn=position.turn,
            numbered=position.numbered,
            left_out=left_out,
            last_good=[keys if is_plain(keys) else [] for keys in last_good],
        )
