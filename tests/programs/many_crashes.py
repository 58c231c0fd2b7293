"""Prints how many cores a loader with three bad samples leaves in the working directory, and how many a scan does."""

import os
import resource
from pathlib import Path

import rollcage
from tests.datasets import Augmented, segfault


def allow_cores(_=None):
    resource.setrlimit(resource.RLIMIT_CORE, (8192, resource.RLIM_INFINITY))  # A core this short costs no time.


def crash_in_own_folder():
    os.mkdir(folder := f"crash-{os.getpid()}")
    os.chdir(folder)
    segfault()


allow_cores()
dataset = Augmented(12, [2, 5, 9], crash_in_own_folder)
loader = rollcage.DataLoader(
    dataset, 4, shuffle=True, num_workers=1, worker_init_fn=allow_cores, multiprocessing_context="fork"
)
list(loader)
print(len(cores := list(Path().glob("crash-*/*"))))
rollcage.scan(loader, workers=1)
print(len(list(Path().glob("crash-*/*"))) - len(cores))
