"""Prints how many descriptors a failed fork leaves open, as the template starts a worker."""

import multiprocessing
import os
import resource

from rollcage.supervisor.template import _without_stray_pipes

resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
child, before = multiprocessing.get_context("fork").Process(), len(os.listdir("/proc/self/fd"))
try:
    with _without_stray_pipes():
        child.start()
except BlockingIOError:
    print(len(os.listdir("/proc/self/fd")) - before)
