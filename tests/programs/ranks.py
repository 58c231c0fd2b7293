"""For torchrun or, given a folder, mp.spawn: sample 9 crashes a worker, or rank 1 itself fails in the given way."""

import contextlib
import os
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader, DistributedSampler

import rollcage
from tests.datasets import Augmented, segfault, sigkill, unreadable
from tests.support import eventually


def lose_the_storage():
    raise ConnectionResetError(104, "Connection reset by peer")


FAULTS = {
    "crash": segfault,
    "raise": unreadable,
    "sigkill": sigkill,
    "exit": lambda: sys.exit(3),
    "reset": lose_the_storage,
}


def is_watched():
    """Whether the launcher has a pidfd for this rank. Until then it cannot tell which of two ended first."""
    for process in psutil.Process().parents()[:2]:
        for path in Path(f"/proc/{process.pid}/fdinfo").glob("*"):
            with contextlib.suppress(OSError):
                if f"Pid:\t{os.getpid()}\n" in path.read_text():
                    return True
    return False


@record
def main(how):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if how.endswith(" after a bad sample"):
        how, policy = how.split()[0], rollcage.Policy(skip_exceptions=(OSError,), on_bad_sample="skip")
        list(rollcage.DataLoader(Augmented(4, [1], unreadable), 2, policy=policy))
        assert [incident.pid for incident in rollcage.incidents()] == [os.getpid()]
    dataset = Augmented(32, [9] * (how == "worker"))
    for step, (keys, _) in enumerate(DataLoader(dataset, 4, sampler=DistributedSampler(dataset), num_workers=1)):
        if step == 0 and how == "sigkill":
            assert eventually(is_watched)
        if step == 2 and dist.get_rank() == 1 and how != "worker":
            FAULTS[how]()
        dist.all_reduce(keys)
    os.write(1, b"done\n")
    dist.destroy_process_group()


def spawned(rank, how, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    main(how)


if __name__ == "__main__" and len(sys.argv) > 2:
    torch.multiprocessing.spawn(spawned, tuple(sys.argv[1:]), nprocs=2)
elif __name__ == "__main__":
    main(sys.argv[1])
