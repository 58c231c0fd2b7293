"""The rules for how many workers a loader with `max_workers` has.

Adding one worker at a time would take minutes where a batch takes seconds. So the number is worked out from what limits
it: the time that the loop waits, and the processor time that the present workers leave. Storage has limits that cannot
be seen beforehand, so each addition is then judged by the rate that it gives, and taken back as far as it has not helped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

SHORTEST_PERIOD = 0.5
"""A period lasts at least this many seconds, and until there have been as many batches as there are workers."""
_WAITS = 0.02
"""A loop that waits for a smaller share of its time is taken not to wait."""
_BUSY, _IDLE = 0.7, 0.5
"""Workers are added only above the first share of their time spent on batches, and removed below the second."""
_IDLE_SECONDS = 3.0
_LEAST_GAIN = 1.1
_MARGIN = 1.25
"""Batches never come quite evenly, so this many times the workers are needed that would do on average."""
_FIRST_PAUSE, _LONGEST_PAUSE = 4.0, 300.0


class Period(NamedTuple):
    """What has been measured over a time in which the number of workers was the same."""

    workers: int
    seconds: float
    batches: int
    waiting: float
    """The share of that time in which the training loop waited for a batch."""
    busy: float
    """How many workers had a batch in hand, on average."""
    cores_used: float
    """How many cores the workers used together, on average."""

    @property
    def rate(self) -> float:
        return self.batches / self.seconds


class Room(NamedTuple):
    """The limits on the number of workers."""

    fewest: int
    most: int
    """What the policy, the memory and the limit on open files allow."""
    cores: float
    """How many cores the workers may use together."""
    step: int = 4
    """The number is multiplied by at most this much at a time."""


class Scaling:
    """Chooses the number of workers of one loader, period by period."""

    def __init__(self) -> None:
        self.workers: int | None = None
        """The number that was chosen last."""
        self._before: Period | None = None
        """The period before an addition that has yet to be judged."""
        self._pause, self._pause_left = _FIRST_PAUSE, 0.0
        self._idle: list[Period] = []

    def choose(self, period: Period, room: Room) -> int:
        """Return the number of workers for the next period."""
        before, self._before = self._before, None
        self._pause_left -= period.seconds
        self._idle = [*self._idle, period] if period.busy < _IDLE * period.workers else []
        if before is not None and period.workers > before.workers and not self._has_helped(before, period):
            wanted = self._take_back(before, period)
        elif sum(one.seconds for one in self._idle) >= _IDLE_SECONDS:
            wanted, self._idle = math.ceil(max(one.busy for one in self._idle) * _MARGIN**2), []
            wanted = min(wanted, period.workers)
        else:
            wanted = self._worth_trying(period, room)
        self.workers = max(room.fewest, min(wanted, room.most))
        if self.workers > period.workers:
            self._before = period
        return self.workers

    def note_refusal(self, workers: int) -> None:
        """Note that the system has no further process to give, and that the loader goes on with this many."""
        self.workers, self._before, self._pause_left = workers, None, _LONGEST_PAUSE

    def _has_helped(self, before: Period, after: Period) -> bool:
        """Return whether the loop has stopped waiting, or the new workers give half as much each as the old ones."""
        has_helped = after.waiting < _WAITS or after.rate / before.rate >= (1 + after.workers / before.workers) / 2
        if has_helped:
            self._pause = _FIRST_PAUSE
        return has_helped

    def _take_back(self, before: Period, after: Period) -> int:
        """Return the number that accounts for the gain. The next attempt waits longer each time."""
        self._pause_left, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        gain = after.rate / before.rate
        return before.workers if gain < _LEAST_GAIN else min(after.workers, math.ceil(before.workers * gain * _MARGIN))

    def _worth_trying(self, period: Period, room: Room) -> int:
        workers = period.workers
        if period.waiting < _WAITS or period.busy < _BUSY * workers or self._pause_left > 0:
            return workers
        if period.cores_used * _LEAST_GAIN > room.cores:
            return workers
        computing = min(1.0, max(period.cores_used / workers, 1e-6))
        # Workers that only compute need no margin, because they never leave their cores unused.
        to_fill_cores = round(room.cores / computing * (_MARGIN - (_MARGIN - 1) * computing))
        to_end_waiting = math.ceil(workers * _MARGIN / max(1 - period.waiting, 1e-6))
        return max(workers, min(workers * room.step, to_fill_cores, to_end_waiting))
