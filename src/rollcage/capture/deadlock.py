"""Proves that a process can never wake, from the system calls that its threads are in.

A thread that waits on a futex in private memory, with no time limit, can be woken only by another thread of its process
or by a signal. So if every thread waits like that, and the process expects no signal, it is deadlocked. The threads
cannot all be read at one instant, so the proof is two equal readings: none of them has run in between.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from rollcage.capture import blocking, handler
from rollcage.machine.kernel import mappings, number

_NEVER_AWAITED = {*handler.CRASH_SIGNALS, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, handler.REPORT_SIGNAL, 32, 33}
"""No code waits for these signals in order to go on. glibc uses the last two for its threads."""
_LOCKED_WITH_WAITERS = 2


class Standstill(NamedTuple):
    """Describes a process of which every thread waits for another."""

    switches: tuple[tuple[int, int], ...]
    """This has each thread's id, and how often that has given up a CPU."""
    address: int
    """The first thread waits on the futex at this address."""


class Proof(NamedTuple):
    """Holds what can be read of a deadlock while the process lives."""

    threads: int
    owner: int | None
    """This is the id of the thread that holds the lock, if the lock records that."""
    library: str | None
    """This is the library of which the lock is a variable, if it is one."""


def proof(pid: int) -> Proof | None:
    """Return the proof if the process is deadlocked now. A process that has children may yet get a signal."""
    if (first := standstill(pid)) is None or standstill(pid) != first:
        return None
    return Proof(len(first.switches), _mutex_owner(pid, first.address), _library_at(pid, first.address))


def standstill(pid: int) -> Standstill | None:
    """Read the process's threads. Return None if any can be woken from outside, or if they may not be read."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        if blocking.private_futex_of(pid, pid) is None:  # This is all that is read of a process that is merely slow.
            return None
        switches, addresses = [], {}
        for thread in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
            status = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace")
            if (address := blocking.private_futex_of(pid, thread)) is None or "\nState:\tS" not in status:
                return None
            counts = (number(status, f"{kind}voluntary_ctxt_switches") for kind in ("", "non"))
            switches.append((thread, sum(filter(None, counts))))
            addresses[thread] = address
        return None if _may_expect_a_signal(pid) else Standstill(tuple(switches), addresses[pid])
    return None


def _may_expect_a_signal(pid: int) -> bool:
    """Return whether the process has a timer, or a signal handler that it has not just inherited from this one.

    Whether an alarm is set cannot be read, so a handler for it is enough.
    """
    caught = _signals_caught(pid)
    timers = Path(f"/proc/{pid}/timers")
    has_timers = timers.exists() and bool(timers.read_text())
    return has_timers or signal.SIGALRM in caught or bool(caught - _signals_caught(os.getpid()) - _NEVER_AWAITED)


def _signals_caught(pid: int) -> set[int]:
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    mask = int(status.partition("\nSigCgt:")[2].partition("\n")[0], 16)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def _mutex_owner(pid: int, address: int) -> int | None:
    """Return the id of the thread that holds the mutex at this address, if a mutex of glibc's seems to be there."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        words = os.pread(memory.fileno(), 12, address)
        state, _, owner = (int.from_bytes(words[at : at + 4], sys.byteorder) for at in (0, 4, 8))
        return owner if state == _LOCKED_WITH_WAITERS and owner else None
    return None


def _library_at(pid: int, address: int) -> str | None:
    """Return the path of the library that has a variable at this address, if there is one."""
    with contextlib.suppress(OSError):
        for start, end, path in mappings(pid):
            if start <= address < end:
                return path if ".so" in os.path.basename(path) else None
    return None
