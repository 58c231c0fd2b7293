"""Checks, between two batches, whether a worker has grown more than `Policy.max_worker_memory` allows."""

from __future__ import annotations

import mmap
import resource
from collections.abc import Callable
from typing import Protocol

import torch

from rollcage.capture import resources
from rollcage.machine import cgroups
from rollcage.machine.kernel import number, text
from rollcage.records import words
from rollcage.records.protocol import WorkerConfig
from rollcage.records.streams import WorkerWarning
from rollcage.recovery import growth
from rollcage.worker import status_page
from rollcage.worker.status_page import GROWTH, MADE

_NOT_APPLIED = (
    "Policy.max_worker_memory is not applied to a worker that is past it before its first batch, nor to an iterable "
    "dataset without state_dict and load_state_dict, as a new worker would be just as large. That is the case here."
)
_KEEPS_GROWING = (
    "a worker keeps growing while memory runs short, so the job may run out of memory. It is not replaced, because {}. "
    "To find what grows: rollcage check FILE.py:NAME"
)
_NO_STATE = "a new one could not take over its stream. For most streams that needs state_dict and load_state_dict"
_USES_CUDA = "it uses CUDA, and the loop may hold tensors that would end with it"
_WORK_PER_READING = 0.01
"""Under a `ulimit`, a worker reads its size after this many seconds of work, which keeps the cost under 1%."""
_ULIMITS = (("ulimit -v", resource.RLIMIT_AS, "VmSize"), ("ulimit -d", resource.RLIMIT_DATA, "VmData"))


class MemoryLimit(Protocol):
    def check(self, seconds: float) -> str | None:
        """After a batch that took so long, say why the worker should be replaced, as in "has grown past 2 GiB"."""


def limit_for(
    config: WorkerConfig, status: memoryview, has_state: bool, warn: Callable[[WorkerWarning], object]
) -> MemoryLimit | None:
    """Return the limit for a worker that is about to make its first batch, or None if it has none."""
    # Without a saved state, the new worker of a stream would grow as large again during its replay.
    is_replaceable = not config.iterable or (has_state and not config.unrecoverable)
    if config.max_memory is None:
        return None
    if config.max_memory == "auto":
        return _AutomaticLimit(status, is_replaceable, warn)
    limit = _FixedLimit(config.max_memory)
    if is_replaceable and not limit.check(0.0):
        return limit
    warn(WorkerWarning(_NOT_APPLIED))
    return None


class _FixedLimit:
    """Compares the worker's private memory with a limit, cheaply enough to do so after every batch.

    Measuring takes a walk of the page tables, so it is done only when two cheap counts say that the limit may have been
    passed. Both are needed: the resident size misses pages copied from the parent, and the count of page faults misses
    the size of huge pages.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._private = self._resident = self._faults = 0

    def check(self, seconds: float) -> str | None:
        resident, faults = resources.anonymous_bytes(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        most = self._private + max(0, resident - self._resident) + (faults - self._faults) * mmap.PAGESIZE
        if min(resident, most) <= self._limit:
            return None
        self._private, self._resident, self._faults = resources.unshared_bytes(), resident, faults
        return f"has grown past {words.size(self._limit)}" if self._private > self._limit else None


class _AutomaticLimit:
    """Watches the limits that apply to this process alone, and obeys the training process, which watches the others."""

    def __init__(self, status: memoryview, is_replaceable: bool, warn: Callable[[WorkerWarning], object]) -> None:
        self._status, self._is_replaceable, self._warn = status, is_replaceable, warn
        self._has_warned = False
        self._work_left = 0.0
        self._ulimits = [
            (name, field, growth.SizeUnderLimit(limit))
            for name, kind, field in _ULIMITS
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
        ]

    def check(self, seconds: float) -> str | None:
        status = self._status
        status[MADE] = 1
        if not (status[GROWTH] or self._ulimits) or self._has_warned:
            return None
        reason = self._near_a_shared_limit() or self._near_a_ulimit(seconds)
        if reason is None or (self._is_replaceable and not torch.cuda.is_initialized()):
            return reason
        self._has_warned = True
        self._warn(WorkerWarning(_KEEPS_GROWING.format(_USES_CUDA if self._is_replaceable else _NO_STATE)))
        return None

    def _near_a_shared_limit(self) -> str | None:
        if not status_page.is_asked_to_make_room(self._status) or (room := cgroups.least_room()) is None:
            return None
        left = f"{words.size(room.spare)} of the {room.owner}'s {words.size(room.limit)} are left"
        return f"has grown by {words.size(self._status[GROWTH])}, and only {left}"

    def _near_a_ulimit(self, seconds: float) -> str | None:
        self._work_left -= seconds
        if self._work_left > 0 or not self._ulimits:
            return None
        self._work_left, sizes = _WORK_PER_READING, text("/proc/self/status")
        passing = (number(sizes, "VmPeak") or 0) - (number(sizes, "VmSize") or 0)
        for name, field, size in self._ulimits:
            if size.is_too_near(number(sizes, field) or 0, passing):
                return f"has grown by {words.size(size.growth)}, and is near its {words.size(size.limit)} ({name})"
        return None
