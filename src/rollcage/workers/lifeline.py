"""Has the kernel kill a worker when the training process is gone, whatever the worker is doing.

The training process holds the only write end of a pipe, and the read end is set to raise SIGKILL instead
of SIGIO. This needs no thread and no GIL, and works under every start method. `PR_SET_PDEATHSIG` does
not: it fires when the forking *thread* ends, and a fork server's children have another parent.

Each worker has its own pipe, because kernels before 5.6 signal when any end of one is closed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal

_STATE, _START_TIME = 0, 19
"""In /proc/PID/stat, counted from after the name."""


def hold(read_end: int, pid: int) -> None:
    # Where a sandbox refuses, a worker still leaves once it is idle or its template sees the death.
    with contextlib.suppress(OSError):
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


class Vigil:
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
