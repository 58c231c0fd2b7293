import sys

import torch

import rollcage
from tests.datasets import Augmented, Passing, sigkill

if __name__ == "__main__":
    torch.multiprocessing.set_sharing_strategy("file_system")
    torch.multiprocessing.set_forkserver_preload(["rollcage.supervisor.spawn_launcher"])
    dataset = Augmented(8, [5], Passing(sigkill, sys.argv[1], times=0))
    dataset.table = torch.ones(100)
    loader = rollcage.DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver")
    for _ in range(3):
        dataset.fault.times += 1
        count = len(list(loader))
    print(f"{count} samples, {loader.statistics().restarts} restarts")
