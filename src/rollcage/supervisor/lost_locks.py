"""Finds the workers that wait for a lock which a dead process has taken with it.

A `multiprocessing.Lock` does not record its holder, and nothing releases it when that dies. So a lock counts as lost
only when everything else is excluded: it has not been seen free since the latest death, no live process of the pool
could be holding it, and it is not a semaphore on which processes wait for news, as those of an `Event` are.
A plain `Semaphore` counts as a lock only where it is taken by a `with` statement.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Sequence

from rollcage import _stdlib
from rollcage.capture import blocking
from rollcage.capture.blocking import SharedLock
from rollcage.supervisor.deaths import Deaths
from rollcage.supervisor.process import WorkerProcess


class LostLocks:
    """Measures how long a pool's processes have waited for lost locks. It does nothing until one has died."""

    def __init__(self, deaths: Deaths) -> None:
        self._deaths = deaths
        self._deaths_seen = 0
        self._taken: dict[SharedLock, int] = {}
        """This has the addresses of this process's semaphores that have not been seen free since the latest death."""
        self._cleared: set[SharedLock] = set()
        self._waited: dict[WorkerProcess, float] = {}

    def overdue(
        self, seconds: float, processes: Sequence[WorkerProcess], awaited: Sequence[WorkerProcess]
    ) -> list[WorkerProcess]:
        """Count `seconds` more, and return the awaited processes that have waited for a lost lock past their limit."""
        if not self._deaths.count:
            return []
        self._clear_free_locks()
        locks = self._awaited_by_all([process for process in processes if process.is_live])
        self._waited = {process: self._waited.get(process, 0) + seconds * (process in awaited) for process in locks}
        overdue = [process for process in awaited if self._waited.get(process, 0) >= process.clock.limits.lost_lock]
        return overdue if overdue and self._are_all_locks(locks) else []

    def _are_all_locks(self, awaited: dict[WorkerProcess, SharedLock]) -> bool:
        """Return whether none of the processes is waiting for news. While a stack is being read, return False."""
        semaphores = _addresses_of_plain_semaphores()
        for process, lock in awaited.items():
            if self._taken.get(lock, 0) not in semaphores:
                continue
            if (stack := process.stack_if_read()) is None:
                return False
            if not stack or stack[-1].function != "__enter__":
                self._cleared.add(lock)
                return False
        return True

    def _clear_free_locks(self) -> None:
        if self._deaths_seen != self._deaths.count:
            self._deaths_seen, self._taken, self._cleared = self._deaths.count, blocking.own_semaphores(), set()
        if not self._taken:
            return
        # The memory is read through the file, because another thread may unmap a semaphore at any time.
        with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
            for lock, address in list(self._taken.items()):
                with contextlib.suppress(OSError):
                    # The value is the first word of a semaphore, under glibc and musl alike.
                    if int.from_bytes(os.pread(memory.fileno(), 4, address), sys.byteorder, signed=True) > 0:
                        self._cleared.add(lock)
                        del self._taken[lock]

    def _awaited_by_all(self, live: list[WorkerProcess]) -> dict[WorkerProcess, SharedLock]:
        """Return the lock that each process at work waits for, or nothing if any process may yet release one."""
        if any(process.has_moved for process in live):
            return {}
        locks = {}
        for process in live:
            if process.was_in_dataset:
                if (lock := blocking.shared_lock_awaited(process.pid)) is None or lock in self._cleared:
                    return {}
                locks[process] = lock
        return {} if locks and any(blocking.has_working_threads(process.pid) for process in live) else locks


def _addresses_of_plain_semaphores() -> set[int | None]:
    """Return where this process's `multiprocessing.Semaphore` objects are, those within a `Condition` included."""
    kind = getattr(sys.modules.get("multiprocessing.synchronize"), "Semaphore", None)
    return {_stdlib.semaphore_address(thing) for thing in gc.get_objects() if type(thing) is kind}
