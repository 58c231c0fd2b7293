"""Gives LitData's StreamingDataLoader our iterator.

That loader counts the batches itself for its state, and hands a loaded state to the dataset before the workers start.
So the iterator only has to prepare the dataset as LitData's does, and begin with the worker whose turn it was.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from litdata.streaming import dataloader

from rollcage import _torch
from rollcage.loader.dispatcher import Dispatcher
from rollcage.loader.iterator import MultiprocessIterator


def why_left_alone(loader: Any) -> str | None:
    if not isinstance(loader, dataloader.StreamingDataLoader):
        return "has an iterator of its own"
    if loader._profile_batches or loader._profile_cprofile:
        return "is being profiled"
    if loader.num_workers and loader.backend == "thread":
        return "uses threads for its workers"
    return "sends its batches through iceoryx2" if loader._use_iceoryx2 else None


def iterator_class(loader: Any) -> type | None:
    return LitDataIterator if loader.num_workers else None


def worker_init_fn(of_user: Callable[[int], None] | None) -> Callable[[int], None]:
    return functools.partial(_start_worker, of_user)


def _start_worker(of_user: Callable[[int], None] | None, worker_id: int) -> None:
    # LitData would move each large batch to /dev/shm and send only the name of that file. No replay could match the
    # checksum of such a name, and the files of a dead worker would be left behind.
    dataloader.maybe_coalesce_batch = lambda batch, **_: batch
    if of_user is not None:
        of_user(worker_id)


class LitDataIterator(MultiprocessIterator, dataloader._StreamingMultiProcessingDataLoaderIter):  # type: ignore[misc]
    """The iterator of a StreamingDataLoader.

    It runs none of its second base class's code. The loader tests for that class before it ends the workers of an
    epoch that is left early.
    """

    def _open(self, loader: Any) -> None:
        dataset = loader.dataset
        if isinstance(dataset, dataloader.StreamingDataset | dataloader.CombinedStreamingDataset):
            dataset.prepare_shared_plan(loader.num_workers, loader.batch_size or 1, keep_reader=False)
        if isinstance(dataset, dataloader.CombinedStreamingDataset):
            dataset._ensure_cross_process_weights()
        self._saved_turn: int = loader._latest_worker_idx
        super()._open(loader)

    @_torch.uncompiled
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._is_restoring: bool = loader.restore
        super()._reset(loader, first_iter)

    def _begin_epoch(self, dispatcher: Dispatcher) -> None:
        super()._begin_epoch(dispatcher)
        if self._is_restoring:
            turn, self._saved_turn = self._saved_turn, 0
            dispatcher.assignment.begin_at(turn if turn < self._num_workers else 0)
