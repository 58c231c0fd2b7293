"""The rules for how many workers a loader with `max_workers` has.

Adding one worker at a time would take minutes where a batch takes seconds. So the number is worked out from what limits
it: the time that the loop waits, and the processor time that the present workers leave. Storage has limits that cannot
be seen beforehand, so each addition is judged by the rate that it gives, and taken back as far as it has not helped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rollcage.records.policy import MOST_WORKERS

SHORTEST_PERIOD = 0.5
"""A period lasts at least this many seconds, and as long as a batch takes, and has a batch for each worker."""
_WAITS = 0.02
"""A loop that waits for a smaller share of its time is taken not to wait."""
_BUSY = 0.7
"""Workers are added only if the present ones spend more than this share of their time on batches."""
_IDLE_SECONDS = 3.0
"""Workers are removed after this long, but not for one long period, which may be a pause to save a checkpoint."""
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
    queued: float = 0.0
    """How many of them were waiting for a core, on average."""

    @property
    def rate(self) -> float:
        return self.batches / self.seconds

    def workers_to_fill(self, cores: float) -> int:
        """Return how many such workers would keep these cores busy."""
        computing = min(1.0, max(self.cores_used, 1e-6) / max(self.busy - self.queued, 1e-6))
        # Workers that only compute need no margin, because they never leave their cores unused.
        return max(1, round(cores / computing * (_MARGIN - (_MARGIN - 1) * computing)))

    def workers_needed(self, cores: float) -> int:
        """Return how many workers would give this rate, with some to spare."""
        return min(math.ceil(self.busy * _MARGIN**2), self.workers_to_fill(cores))


class Room(NamedTuple):
    """The limits on the number of workers."""

    fewest: int
    most: int
    """What the policy, the memory and the limit on open files allow."""
    cores: float
    """How many cores the workers may use together."""
    step: int = 8
    """The number is multiplied by at most this much at a time."""


def _gain(before: Period, after: Period) -> float:
    # The earlier period may include the workers' start, so its rate is taken as if they had been busy throughout.
    return after.rate / (before.rate * before.workers / before.busy)


def _fewer_that_would_do(before: Period, after: Period) -> int | None:
    """Return the number of workers that accounts for an addition's gain, or None if they have all helped."""
    if after.waiting < _WAITS:
        return None
    if (gain := _gain(before, after)) < _LEAST_GAIN:
        return before.workers
    helpful = math.ceil(before.workers * gain * _MARGIN)
    return helpful if helpful * _LEAST_GAIN < after.workers else None


class Scaling:
    """Chooses the number of workers of one loader, period by period."""

    def __init__(self) -> None:
        self.workers: int | None = None
        """The number that was chosen last."""
        self.bytes_each = 0.0
        """The memory that one worker and its batches took when that was last measured."""
        self._before: Period | None = None
        """The period before an addition that has yet to be judged."""
        self._looks_again = False
        """This says whether that addition has been measured once already."""
        self._most = MOST_WORKERS
        self._pause, self._pause_left = _FIRST_PAUSE, 0.0
        self._idle: list[Period] = []
        """The latest periods in a row that have had workers to spare."""

    def choose(self, period: Period, room: Room) -> int:
        """Return the number of workers for the next period."""
        before, self._before = self._before, None
        is_second_look, self._looks_again = self._looks_again, False
        self._pause_left -= period.seconds
        has_too_many = period.workers_needed(room.cores) * _MARGIN < period.workers
        self._idle = [*self._idle, period] if has_too_many else []
        if before and period.workers > before.workers and (kept := self._judge(before, period, is_second_look)):
            wanted = kept
        elif len(self._idle) > 1 and sum(one.seconds for one in self._idle) >= _IDLE_SECONDS:
            wanted, self._idle = min(period.workers, max(one.workers_needed(room.cores) for one in self._idle)), []
        else:
            wanted = self._worth_trying(period, room)
        self.workers = max(room.fewest, min(wanted, room.most, self._most))
        if self.workers > period.workers:
            self._before = period
        return self.workers

    def note_refusal(self, workers: int) -> None:
        """Note that the system has no further process to give, and that the loader goes on with this many."""
        self.workers, self._before, self._pause_left = workers, None, _LONGEST_PAUSE

    def note_failed_start(self, workers: int, is_lasting: bool) -> None:
        """Note that the worker after this many has failed in its set-up. An exception there would only come again."""
        self.workers, self._before = workers, None
        self._put_off_additions()
        self._most = workers if is_lasting else self._most

    def _put_off_additions(self) -> None:
        """Add no worker for a while, which is twice as long each time."""
        self._pause_left, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    def _judge(self, before: Period, after: Period, is_second_look: bool) -> int | None:
        """Set when the next addition may be tried. Return how many workers to keep, or None if they have all helped."""
        fewer = _fewer_that_would_do(before, after)
        # Where cores are scarce, the first batches after an addition are slowed by the start of the other new workers.
        if fewer and after.queued >= 1 and not is_second_look:
            self._before, self._looks_again = before, True
            return after.workers
        # If the new workers give less than half as much as the old, the next attempt waits longer each time.
        if after.waiting < _WAITS or _gain(before, after) >= (1 + after.workers / before.workers) / 2:
            self._pause = _FIRST_PAUSE
        else:
            self._put_off_additions()
        return fewer

    def _worth_trying(self, period: Period, room: Room) -> int:
        workers = period.workers
        if period.waiting < _WAITS or period.busy < _BUSY * workers or self._pause_left > 0:
            return workers
        if period.cores_used * _LEAST_GAIN > room.cores:
            return workers
        to_end_waiting = math.ceil(workers * _MARGIN / max(1 - period.waiting, 1e-6))
        wanted = min(workers * room.step, period.workers_to_fill(room.cores), to_end_waiting)
        return wanted if wanted >= workers * _LEAST_GAIN else workers
