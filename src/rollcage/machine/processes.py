"""Tells when another process has ended, and names this one."""

from __future__ import annotations

import contextlib

_STATE, _START_TIME = 0, 19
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


def rename(name: str) -> str:
    """Set the name that `ps` shows for this process, and return the one that it had."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "r+", errors="replace") as file:
        before = file.read().strip()
        file.write(name)
        return before
    return name
