"""Measures how many of the cores that this process may use are left unused."""

from __future__ import annotations

import os
import time

import psutil

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.5, 3.0
"""The kernel counts in hundredths of a second, and a longer gap between readings would cover some other work."""


class FreeCores:
    """Averages the unused cores over the times when it is asked to."""

    def __init__(self) -> None:
        self._allowed = os.sched_getaffinity(0)
        self._last: tuple[float, float] | None = None
        self._seconds = self._free = 0.0
        self._in_use: tuple[float, int] = 0.0, 0

    def add(self, in_use: float) -> None:
        """Take a reading, at a moment when this process's workers want `in_use` cores."""
        self._in_use, now = (self._in_use[0] + in_use, self._in_use[1] + 1), time.monotonic()
        if self._last is not None and now - self._last[0] < _SHORTEST_SECONDS:
            return
        try:
            times = psutil.cpu_times(percpu=True)
        except (psutil.Error, OSError):
            return
        idle = sum(one.idle + one.iowait for number, one in enumerate(times) if number in self._allowed)
        if self._last is not None and now - self._last[0] < _LONGEST_SECONDS:
            self._seconds += now - self._last[0]
            self._free += max(0.0, idle - self._last[1])
        self._last = now, idle

    def average(self, share: float) -> float | None:
        """Return how much of this rank's `share` of the cores was unused, or None after too few readings."""
        if not self._seconds:
            return None
        # Under a quota or beside other ranks, a core may be idle and yet not be ours to use.
        return min(self._free / self._seconds, max(0.0, share - self._in_use[0] / self._in_use[1]))
