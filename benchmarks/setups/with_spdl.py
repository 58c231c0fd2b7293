"""Sets up SPDL in the three forms of its page "Execution Models: MT, MTP, and MP".

Each task is a whole batch, as on that page, since a task per sample would spend its time in the event loop. That page's
continuous source is left out, because it is SPDL's form of persistent workers, which short-epochs does without.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, run_pipeline_in_subprocess
from spdl.pipeline.defs import MAIN_PROCESS, ProcessPoolExecutorConfig
from workloads import Workload

from setups import Epoch

_SINK = 3
_ARENA_FROM = 1 << 20
"""The page "Shared-Memory Arena" advises one for batches of this many bytes, and none for smaller ones."""

_inherited: list[Any] = []


class _Keys:
    def __init__(self, length: int, batch_size: int) -> None:
        self.length, self.batch_size = length, batch_size

    def __iter__(self) -> Iterator[range]:
        return (range(first, first + self.batch_size) for first in range(0, self.length, self.batch_size))


def _threaded(workload: Workload, dataset: Any, workers: int) -> PipelineBuilder:
    if workload.batch_size is None:
        return PipelineBuilder().add_source(dataset).add_sink(_SINK)
    return (
        PipelineBuilder()
        .add_source(_Keys(len(dataset), workload.batch_size))
        .pipe(partial(workload.load, dataset), concurrency=workers, output_order="input")
        .add_sink(_SINK)
    )


def _run(builder: PipelineBuilder, workers: int) -> Iterator[Any]:
    pipeline = builder.build(num_threads=workers, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline


def _size(batch: Any) -> int:
    if isinstance(batch, dict | list | tuple):
        return sum(map(_size, batch.values() if isinstance(batch, dict) else batch))
    return np.asarray(batch).nbytes


def threads(workload: Workload, workers: int) -> Epoch:
    dataset = workload.dataset()
    return lambda: _run(_threaded(workload, dataset, workers), workers)


def subprocess(workload: Workload, workers: int) -> Epoch:
    dataset = workload.dataset()
    size = _size(workload.load(dataset, range(workload.batch_size))) if workload.batch_size else 0

    def epoch() -> Iterator[Any]:
        # The arena has a segment for each batch in the queue, for the one being written and for the one being read,
        # with room for alignment.
        arena = SharedMemorySegmentPool(size + (1 << 16), _SINK + 2) if size >= _ARENA_FROM else None
        config = _threaded(workload, dataset, workers).get_config()
        yield from run_pipeline_in_subprocess(
            config, num_threads=workers, use_thread_output_queue=True, buffer_size=_SINK, arena=arena
        )

    return epoch


def _load_inherited(keys: range) -> Any:
    workload, dataset = _inherited
    return workload.load(dataset, keys)


def processes(workload: Workload, workers: int) -> Epoch:
    if workload.batch_size is None:
        raise NotImplementedError("its workers cannot run the source")
    # The pool's workers are forked, so this way the dataset is not pickled.
    _inherited[:] = workload, (dataset := workload.dataset())

    def epoch() -> Iterator[Any]:
        builder = (
            PipelineBuilder()
            .add_source(_Keys(len(dataset), workload.batch_size))
            .to(ProcessPoolExecutorConfig(max_workers=workers, mp_context="fork"))
            .pipe(_load_inherited)
            .to(MAIN_PROCESS)
            .add_sink(_SINK)
        )
        return _run(builder, workers)

    return epoch
