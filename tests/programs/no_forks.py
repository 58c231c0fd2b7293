"""Starts a loader while the kernel refuses new processes, until rollcage says so: no_forks.py START_METHOD"""

import logging
import resource
import sys

import rollcage
from tests.datasets import Augmented


def relent(record):
    resource.setrlimit(resource.RLIMIT_NPROC, usual)
    return True


if __name__ == "__main__":
    loader = rollcage.DataLoader(Augmented(4), num_workers=1, multiprocessing_context=sys.argv[1])
    logging.getLogger("rollcage").addFilter(relent)
    usual = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (0, usual[1]))
    print([key.item() for key, _ in loader])
