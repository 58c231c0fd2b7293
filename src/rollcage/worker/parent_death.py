"""Has the kernel kill a worker when the training process is gone, whatever the worker is doing.

The training process holds the only write end of a pipe, and the read end is set to raise SIGKILL instead
of SIGIO. This needs no thread and no GIL, and works under every start method. `PR_SET_PDEATHSIG` does
not: it fires when the forking *thread* ends, and a fork server's children have another parent.

Each worker has its own pipe, because kernels before 5.6 signal when any end of one is closed.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal

_PR_SET_PDEATHSIG = 1


def kill_on_close(read_end: int, pid: int) -> None:
    """Have the kernel kill the process when the pipe's write end is closed."""
    # If a sandbox refuses this, the worker still ends once it is idle, or once its template sees that the training
    # process has died.
    with contextlib.suppress(OSError):
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def kill_with_forking_thread() -> None:
    """Have the kernel kill this process when the thread that forked it ends. That suits a thread that waits for it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
