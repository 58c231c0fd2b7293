"""Sets up torch's loader, or any subclass of it, with its defaults."""

from collections.abc import Callable

from torch.utils.data import DataLoader
from workloads import Workload

from setups import Epoch


def processes(workload: Workload, workers: int, kind: Callable[..., DataLoader] = DataLoader) -> Epoch:
    dataset = workload.dataset()
    return lambda: kind(dataset, workload.batch_size, num_workers=workers, collate_fn=workload.collate)
