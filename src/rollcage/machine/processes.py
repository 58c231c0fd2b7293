"""Tells when another process has ended."""

from __future__ import annotations

_STATE, _START_TIME = 0, 19
"""In /proc/PID/stat, counted from after the name."""


class ExitWatch:
    """Tells when a process has ended, whoever its parent is, and also if its pid has been used again.

    Not through psutil, some versions of which take a process for another once the clock has been set.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._born: bytes | None = None
        self._over = False
        self.is_over()

    def is_over(self) -> bool:
        try:
            with open(f"/proc/{self.pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            self._born = self._born or fields[_START_TIME]
            self._over |= fields[_STATE] in (b"Z", b"X") or fields[_START_TIME] != self._born
        except (FileNotFoundError, ProcessLookupError, IndexError):
            self._over = True
        except OSError:  # Out of descriptors, say.
            pass
        return self._over
