"""Knows which of timm's samplers shuffle, and where the epochs of its MultiEpochsDataLoader end.

That loader wraps its sampler in one that repeats for ever, and keeps one iterator for all epochs. Its iterators here
begin a new epoch, with a new budget of bad samples, at each pass of the sampler.
"""

from __future__ import annotations

from typing import Any

from timm.data.loader import _RepeatSampler

from rollcage.dataset import samplers
from rollcage.loader import epoch
from rollcage.loader.dispatcher import Dispatcher
from rollcage.loader.epoch import Epoch
from rollcage.loader.in_process import InProcessIterator
from rollcage.loader.iterator import MultiprocessIterator
from rollcage.recovery.state import Task

_ONE_ITERATOR = "MultiEpochsDataLoader has one iterator for all epochs. Use persistent_workers=True in its place"


def shuffles(sampler: Any) -> bool | None:
    return samplers.shuffles_by_name(sampler, "timm.data.distributed_sampler", (), ["RepeatAugSampler"])


def repeated_sampler(index_sampler: Any) -> Any:
    return index_sampler.sampler if isinstance(index_sampler, _RepeatSampler) else None


def iterator_class(loader: Any) -> type | None:
    if repeated_sampler(loader._index_sampler) is None:
        return None
    return MultiEpochsIterator if loader.num_workers else MultiEpochsInProcessIterator


def _is_full(one: Epoch) -> bool:
    return one.length is not None and one.tasks >= one.length


class MultiEpochsIterator(MultiprocessIterator):
    """Gives each task its epoch as its origin, because workers begin an epoch before the loop has ended the last."""

    _why_not_by_batch = _ONE_ITERATOR

    def _begin_epoch(self, dispatcher: Dispatcher) -> None:
        super()._begin_epoch(dispatcher)
        self._origin = self._epoch

    def _submit(self, dispatcher: Dispatcher, keys: Any) -> None:
        if _is_full(self._origin):
            self._origin = epoch.begin(self._record, self._policy, self, self._iterable)
        if (worker := dispatcher.assignment.next_worker()) is not None:
            dispatcher.submit(keys, self._origin, (worker.id, self._origin.count_task(), None))

    def _take(self) -> Task:
        task, dispatcher = super()._take(), self._dispatcher
        assert dispatcher is not None
        if dispatcher.queue and (coming := dispatcher.queue[0].origin) is not self._epoch:
            dispatcher.end_epoch(task)
            self._epoch, turn = coming, dispatcher.assignment.turn
            dispatcher.begin_epoch(coming)
            dispatcher.assignment.begin_at(turn)
        return task


class MultiEpochsInProcessIterator(InProcessIterator):
    """The iterator of a MultiEpochsDataLoader without workers."""

    _why_not_by_batch = _ONE_ITERATOR

    def _count_task(self) -> int:
        if _is_full(self._epoch):
            self._begin_next_epoch()
        return super()._count_task()
