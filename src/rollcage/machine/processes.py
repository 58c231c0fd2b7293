"""Tells whether another process is computing and when it has ended, and names this one."""

from __future__ import annotations

import contextlib
import os

_STATE, _THREADS, _START_TIME = 0, 17, 19
"""These are positions of fields in /proc/PID/stat, counted from after the process's name."""


class ExitWatch:
    """Tells when a process has ended, whoever its parent is, and also if its pid has been used again.

    It does not use psutil, because some versions of that mistake a process for another once the clock has been set.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._start_time: bytes | None = None
        self._over = False
        self.is_over()

    def is_over(self) -> bool:
        try:
            with open(f"/proc/{self.pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            self._start_time = self._start_time or fields[_START_TIME]
            self._over |= fields[_STATE] in (b"Z", b"X") or fields[_START_TIME] != self._start_time
        except (FileNotFoundError, ProcessLookupError, IndexError):
            self._over = True
        except OSError:  # We may be out of descriptors, for example, which says nothing about the process.
            pass
        return self._over


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def is_computing(pid: int, thread: int | None = None) -> bool:
    """Return whether a process is using a core, or is ready to. That includes its threads and its descendants.

    So a process that waits for its own pool of threads, or for an ffmpeg that it has started, is computing. If it is
    this very process, only `thread` and its descendants count.
    """
    thread = thread or pid
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = _read(f"/proc/{pid}/task/{thread}/stat").rpartition(b")")[2].split()
        if fields[_STATE] == b"R":
            return True
        for other in os.listdir(f"/proc/{pid}/task") if pid != os.getpid() and fields[_THREADS] != b"1" else ():
            with contextlib.suppress(OSError):
                if _read(f"/proc/{pid}/task/{other}/stat").rpartition(b")")[2].startswith(b" R"):
                    return True
        return any(is_computing(int(child)) for child in _read(f"/proc/{pid}/task/{thread}/children").split())
    return False


def rename(name: str) -> str:
    """Set the name that `ps` shows for this process, and return the one that it had."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "r+", errors="replace") as file:
        before = file.read().strip()
        file.write(name)
        return before
    return name
