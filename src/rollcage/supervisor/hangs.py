"""Decides when a slow worker counts as hung."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

_NEVER = float("inf")
LOST_LOCK_SECONDS = 20.0
_DEADLOCK_SECONDS = 0.7
_IDLE_SHARE = 0.02
"""A process that uses less of a core than this is only waking up to wait again."""


@dataclass(frozen=True, kw_only=True)
class HangLimits:
    """Says how many seconds a worker may spend on one sample."""

    warn: float = _NEVER
    """After this long, the user is warned."""
    quiet: float = _NEVER
    """After this long without CPU or I/O activity, the worker is killed."""
    busy: float = _NEVER
    """After this long, the worker is killed even if it is active."""
    lost_lock: float = _NEVER
    """After waiting this long for a lock that a dead process seems to hold, the worker is killed, also as it starts."""
    deadlock: float = _NEVER
    """After this long without any of its threads running, a worker that provably cannot wake is killed."""
    in_init: bool = False
    """This says whether `quiet` and `busy` also apply while a worker starts."""

    @classmethod
    def of(cls, hang_timeout: float | str | None, iterable: bool, deadline: float | None) -> HangLimits:
        """Return the limits for a `Policy.hang_timeout`.

        `deadline` is the time that one `next()` has for everything.
        """
        if hang_timeout is None:
            return cls()
        limits = functools.partial(cls, deadlock=_DEADLOCK_SECONDS)
        if not isinstance(hang_timeout, str):
            return limits(quiet=hang_timeout, busy=hang_timeout, lost_lock=LOST_LOCK_SECONDS, in_init=True)
        # The hang, its trials and the replacement each get a third of the time. A busy hang needs one more trial.
        share = _NEVER if deadline is None else deadline / 3
        warn, lost_lock = min(60, share / 2), min(LOST_LOCK_SECONDS, share)
        if iterable:  # A stream may be meant to wait for data, and it may not be resumable.
            return limits(warn=warn, lost_lock=lost_lock)
        return limits(warn=warn, quiet=min(120, share), busy=min(600, share * 3 / 4), lost_lock=lost_lock)


@dataclass(frozen=True)
class Activity:
    """Holds the total CPU time and I/O of a worker and its descendants."""

    cpu_seconds: float
    io_bytes: int


class HangClock:
    """Measures how long a worker has been at one place, and how long it has done nothing there."""

    def __init__(self, limits: HangLimits) -> None:
        self.seconds = 0.0
        self.limits = limits
        self._quiet = 0.0
        self._baseline: Activity | None = None
        self._warned = False
        self._standstill: Hashable | None = None
        self._still = 0.0

    @property
    def is_quiet(self) -> bool:
        """Return whether the worker has done nothing for at least half of that time."""
        return self._quiet >= self.seconds / 2

    def reset(self) -> None:
        self.seconds = self._quiet = 0.0
        self._baseline = self._standstill = None
        self._warned = False

    def is_deadlocked(self, seconds: float, standstill: Hashable | None) -> bool:
        """Add a reading of the worker's threads, which is None if any can wake. Return whether it has lasted."""
        is_same = standstill is not None and standstill == self._standstill
        self._standstill, self._still = standstill, self._still + seconds if is_same else 0.0
        return self._still >= self.limits.deadlock

    def forget_standstill(self) -> None:
        """Have the time for which the threads have stood still begin again."""
        self._standstill, self._still = None, 0.0

    def advance(self, seconds: float, activity: Activity, in_init: bool) -> Literal["warn", "kill"] | None:
        """Add `seconds` that the worker spent at the same place without being suspended, and return what is due."""
        limits, baseline = self.limits, self._baseline
        self.seconds += seconds
        self._quiet += seconds
        if baseline is None:
            self._baseline = activity
        elif activity.io_bytes != baseline.io_bytes or abs(
            activity.cpu_seconds - baseline.cpu_seconds
        ) > _IDLE_SHARE * max(self._quiet, 5):
            self._baseline, self._quiet = activity, 0.0
        if (limits.in_init or not in_init) and (self.seconds >= limits.busy or self._quiet >= limits.quiet):
            return "kill"
        if self.seconds >= limits.warn and not self._warned:
            self._warned = True
            return "warn"
        return None
