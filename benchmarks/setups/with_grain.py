"""Sets up Grain's Dataset API, on threads and in processes.

Grain is built for NumPy, and stacks arrays straight into shared memory. So it gets the samples as arrays, and the
training process wraps each batch as tensors, which copies nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

import grain
import numpy as np
import torch
from absl import flags
from workloads import Workload

from setups import Epoch

_SHARED_FROM = 1 << 20
"""This is Grain's `min_shm_size`. Smaller arrays are cheaper to pickle than to give a shared-memory file."""

flags.FLAGS.mark_as_parsed()  # Grain reads absl's flags, which only `absl.app.run` would parse.


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(part) for key, part in value.items()}
    return tuple(map(convert, value)) if isinstance(value, list | tuple) else convert(value)


def _batches(workload: Workload) -> grain.MapDataset:
    if workload.array_dataset:
        source = workload.array_dataset()
    else:
        source = workload.dataset()
        source.samples = [_each(np.asarray, sample) for sample in source.samples]
    samples = grain.MapDataset.source(source)
    return samples.batch(workload.batch_size, batch_fn=workload.array_collate) if workload.batch_size else samples


def _epoch(workload: Workload, dataset: grain.IterDataset) -> Epoch:
    as_they_are = workload.batch_size is None or workload.layout.startswith("numpy.")

    def epoch() -> Iterator[Any]:
        batches = iter(dataset)
        yield from batches if as_they_are else (_each(torch.from_numpy, batch) for batch in batches)
        batches.close()

    return epoch


def threads(workload: Workload, workers: int) -> Epoch:
    # The buffer holds whole batches, so the default of 500 would be many gigabytes. This is torch's depth.
    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
    return _epoch(workload, _batches(workload).to_iter_dataset(options))


def processes(workload: Workload, workers: int) -> Epoch:
    # `ReadOptions` advises no threads where the data is already in memory.
    dataset = _batches(workload).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    dataset = grain.experimental.WithOptionsIterDataset(
        dataset, grain.experimental.DatasetOptions(min_shm_size=_SHARED_FROM)
    )
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
    return _epoch(workload, dataset.mp_prefetch(options))
