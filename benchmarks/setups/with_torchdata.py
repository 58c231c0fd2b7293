"""Sets up torchdata's StatefulDataLoader, which its docs present as a drop-in replacement for torch's."""

from functools import partial

from torchdata.stateful_dataloader import StatefulDataLoader
from workloads import Workload

from setups import Epoch, with_torch


def processes(workload: Workload, workers: int) -> Epoch:
    # By default its workers send their state with every batch. Nobody here saves it, so spare them that.
    return with_torch.processes(workload, workers, partial(StatefulDataLoader, snapshot_every_n_steps=None))
