"""How far an epoch has got. Plain data, so that a state can still be taken when the iterator is gone.

Each `next()` publishes one immutable `Place` with one assignment. So a state that is taken from a signal handler,
or after an error, is never half updated: it is that of before the call.
"""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcage.loader.amendment import Amendment
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.resume import convictions, state
from rollcage.loader.resume.histories import History
from rollcage.loader.resume.plain import is_plain
from rollcage.loader.resume.state import Counters, Dice
from rollcage.loader.resume.surroundings import changed
from rollcage.loader.resume.tape import Draw, Notes, Spot

_CALLS_KEPT = 3
"""One in progress, one that a framework has fetched ahead, and one whose training step has failed."""


class Order(NamedTuple):
    draw: Draw
    worker: int = 0
    number: int = 0


class Place(NamedTuple):
    batches: int
    over: bool = False
    spot: Spot = Spot()
    owed: tuple[Order, ...] = ()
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

    place: Place
    dice: Dice
    dataset: list[Any] | Exception


class Latest(NamedTuple):
    place: Place
    calls: tuple[Call, ...] = ()
    unfinished: bool = False
    """Whether the last of those calls is in progress, or has failed to take its batch."""


@dataclass
class Progress:
    number: int
    counters: Counters
    base_seed: int
    shared_seed: int | None
    notes: Notes | None
    bad_samples: BadSamples
    latest: Latest = field(default_factory=lambda: Latest(Place(0)))
    amendments: dict[int, Amendment] = field(default_factory=dict)
    """By the number of the batch."""
    miscounted: int = 0
    """Steps of the epoch before that Lightning counts in this one."""

    def begin_call(self, dice: Dice, dataset: list[Any] | Exception) -> None:
        place, calls, unfinished = self.latest
        earlier = calls[:-1] if unfinished else calls
        self.latest = Latest(place, (*earlier[1 - _CALLS_KEPT :], Call(place, dice, dataset)), True)

    def end_call(self, place: Place) -> None:
        self.latest = Latest(place, self.latest.calls)

    def undo_call(self) -> None:
        """Go back to before the last call, whose batch never reached the loop."""
        calls = self.latest.calls
        self.latest = Latest(calls[-1].place, calls, True)

    def write(self, place: Place, over: bool, as_built: Counters, left_out: int) -> state.Epoch:
        owed = [
            state.Owed(
                step=draw.step,
                worker=worker,
                number=number,
                amended=convictions.write_amendment(self.amendments.get(number)),
            )
            for draw, worker, number in place.owed
        ]
        if place.histories:
            last_good = [[pickle.loads(task)] if task else [] for task in place.last_good]
        else:
            last_good = [list(place.last_good)]
        return state.Epoch(
            number=self.number,
            batches=place.batches,
            over=over,
            miscounted=self.miscounted,
            counters=changed(self.counters, as_built),
            base_seed=self.base_seed,
            shared_seed=self.shared_seed,
            recording=self.notes.recording(place.spot, [order.draw for order in place.owed]) if self.notes else None,
            owed=owed,
            workers=[history.write() for history in place.histories],
            ended=sorted(place.ended),
            turn=place.turn,
            numbered=place.numbered,
            left_out=left_out,
            last_good=[keys if is_plain(keys) else [] for keys in last_good],
        )
