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


def hold(read_end: int, pid: int) -> None:
    # Where a sandbox refuses, a worker still leaves once it is idle or its template sees the death.
    with contextlib.suppress(OSError):
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
