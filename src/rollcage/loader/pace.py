"""Works out a loader's recent speed, and divides the training loop's waiting into its parts."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from rollcage.records.waiting import Waits

_RECENT_SECONDS = 10.0
_MARK_SECONDS = 0.25


class _Mark(NamedTuple):
    """Holds the totals at the end of one `next()`. `seconds` leaves out the time between epochs."""

    seconds: float
    batches: int
    waited: float


class Pace:
    """Keeps a loader's totals at a few recent moments. Only the training loop's thread adds to those."""

    def __init__(self) -> None:
        self.last_call = 0.0
        """This is when the latest `next()` ended or the latest epoch began. The loader's record sets it."""
        self.due = 0.0
        """The first `next()` that ends after this time has to be passed to `mark`."""
        self.waits = Waits()
        self.in_epoch = False
        self.is_at_first_batch = False
        self._marks: deque[_Mark] = deque(maxlen=round(_RECENT_SECONDS / _MARK_SECONDS) + 2)
        self._offset = 0.0
        """Subtracting this from a time of the present epoch gives the seconds of a mark."""
        self._seconds_in_iter = 0.0
        self._launch: tuple[float, Callable[[], float]] | None = None
        self._seconds_of_first_batch: Callable[[], float] | None = None
        self._reopened_at: float | None = None
        self._closed_at = 0.0
        self._seen_waiting = 0.0

    def note_launch(self, seconds_of_first_batch: Callable[[], float]) -> None:
        """Note that workers are being started. The function will say how long the first batch took in its worker."""
        self._launch = perf_counter(), seconds_of_first_batch

    def note_reopening(self) -> None:
        """Note that persistent workers are about to finish what is left of the epoch before."""
        self._reopened_at, self.in_epoch = perf_counter(), False

    def seconds_launching(self) -> float:
        return perf_counter() - self._launch[0] if self._launch else 0.0

    def note_closing(self) -> None:
        self._closed_at, self.due, self.in_epoch = perf_counter(), 0.0, False

    def begin_epoch(self, batches: int, waited: float) -> None:
        now = perf_counter()
        began, self._seconds_of_first_batch = self._launch or (self._reopened_at or now, None)
        if self._marks:
            self._add_mark(batches, waited)
        else:
            self._marks.append(_Mark(0.0, batches, waited))
            self.waits.loaders += 1
        self._offset, self.last_call = began - self._marks[-1].seconds, now
        self._seconds_in_iter += now - began
        self.waits.starts += self._launch is not None
        self.waits.keeps_workers |= self._launch is None
        if self._launch is None:
            self.waits.unused_batches += now - began
        else:
            self._count_start(now - began)
        self._launch = self._reopened_at = None
        self.due, self.in_epoch, self.is_at_first_batch = 0.0, True, True

    def mark(self, batches: int, waited: float, seconds: float, has_batch: bool) -> None:
        """Note the loader's totals after a `next()` that took `seconds`."""
        if not self._marks:
            return
        if self.is_at_first_batch:
            loading = min(seconds, self._seconds_of_first_batch()) if self._seconds_of_first_batch else seconds
            self.waits.first_batches += loading
            self._count_start(seconds - loading)
        elif 0 < self.last_call - self._closed_at <= seconds:
            self._count_start(self.last_call - self._closed_at)
        self.waits.on_other_thread = threading.current_thread() is not threading.main_thread()
        self._add_mark(batches, waited)
        self.in_epoch, self.is_at_first_batch = has_batch, False
        self.due = self.last_call + _MARK_SECONDS * has_batch

    def _count_start(self, seconds: float) -> None:
        if self.waits.starts > 1:
            self.waits.later_starts += seconds
        else:
            self.waits.first_start += seconds

    def _add_mark(self, batches: int, waited: float) -> None:
        before, mark = self._marks[-1], _Mark(self.last_call - self._offset, batches, waited + self._seconds_in_iter)
        self.waits.batches += mark.batches - before.batches
        self.waits.total += mark.waited - before.waited
        # Short epochs add marks quickly, and must not push out those of the last seconds.
        if len(self._marks) > 1 and before.seconds - self._marks[-2].seconds < _MARK_SECONDS:
            self._marks[-1] = mark
        else:
            self._marks.append(mark)

    def seconds_waiting(self, is_waiting: bool) -> float:
        """Return how long the present `next()` has lasted, counted from when it was first seen to wait."""
        if not is_waiting:
            return 0.0
        now = perf_counter()
        if self._seen_waiting < self.last_call:
            self._seen_waiting = now
        return now - self._seen_waiting

    def recent(self, batches: int, waited: float, seconds_waiting: float) -> tuple[float, float]:
        """Return the batches per second and the share of waiting, up to the latest `next()` or the present one."""
        if not (marks := self._marks.copy()):
            return 0.0, 0.0
        end = (perf_counter() if seconds_waiting else self.last_call) - self._offset
        first = next((mark for mark in reversed(marks) if mark.seconds <= end - _RECENT_SECONDS), marks[0])
        if (seconds := end - first.seconds) <= 0:
            return 0.0, 0.0
        waited += self._seconds_in_iter + seconds_waiting - first.waited
        return (batches - first.batches) / seconds, min(1.0, max(0.0, waited / seconds))
