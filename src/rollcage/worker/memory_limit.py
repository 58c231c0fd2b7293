"""Checks whether a worker has exceeded `Policy.max_worker_memory`."""

from __future__ import annotations

import mmap
import resource

from rollcage.capture import resources


class MemoryLimit:
    """Compares the worker's private memory with a limit, cheaply enough to do so after every batch.

    Measuring takes a walk of the page tables, so it is done only when two cheap counts say that the limit may have been
    passed. Both are needed: the resident size misses pages copied from the parent, and the count of page faults misses
    the size of huge pages.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._private = self._resident = self._faults = 0

    def is_exceeded(self) -> bool:
        resident, faults = resources.anonymous_bytes(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        most = self._private + max(0, resident - self._resident) + (faults - self._faults) * mmap.PAGESIZE
        if min(resident, most) <= self._limit:
            return False
        self._private, self._resident, self._faults = resources.unshared_bytes(), resident, faults
        return self._private > self._limit
