"""Sets up rollcage's loader with the default policy, so with recovery and crash capture on."""

from workloads import Workload

import rollcage.loader.in_process
import rollcage.loader.iterator  # noqa: F401  The first iter() would import these, and no peer's imports are timed.
from rollcage import DataLoader
from setups import Epoch, with_torch


def processes(workload: Workload, workers: int) -> Epoch:
    return with_torch.processes(workload, workers, DataLoader)
