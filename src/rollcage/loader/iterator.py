"""The iterator for `num_workers > 0`.

It subclasses torch's because frameworks check for that class, but skips its constructor. What it keeps is
the base class, so that seeds are drawn and the sampler is called exactly when torch would.
"""

from __future__ import annotations

import multiprocessing
import pickle
import sys
import time
from typing import Any, NoReturn

from torch.utils.data import DataLoader, IterableDataset

from rollcage import _torch
from rollcage.loader import epoch_start
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.dispatcher import Feed
from rollcage.loader.drill import Drill
from rollcage.loader.lane import DROPPED, FAILED, PINNING, Item
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, protocol, settings
from rollcage.records.incident import WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.transport import encoding
from rollcage.transport.pinning.by_copy import Pinner
from rollcage.transport.pinning.in_place import InPlacePinner

# What an exception that leaves `next()` would cost: nothing, a batch, or a batch's own error.
_NOTHING, _BATCH, _ERROR = range(3)


class MultiprocessIterator(_torch.WorkerIterator):
    _feed: Feed | None = None
    _in_hand = _NOTHING
    _is_exiting = staticmethod(sys.is_finalizing)  # Kept here, because a module's globals are cleared at exit.

    def __init__(self, loader: DataLoader[Any], policy: Policy, ledger: LoaderRecord) -> None:
        self._policy = policy
        self._ledger = ledger
        self._open(loader)

    def _open(self, loader: DataLoader[Any]) -> None:
        _torch.BaseIterator.__init__(self, loader)
        self._prefetch_factor = prefetch_factor = loader.prefetch_factor
        if prefetch_factor is None or prefetch_factor <= 0:
            raise AssertionError(f"prefetch_factor must be greater than 0 with workers; it is {prefetch_factor}")
        config = WorkerConfig(
            dataset=self._dataset,
            collate_fn=self._collate_fn,
            worker_init_fn=_torch.with_sharding(self._dataset, loader.worker_init_fn, self._world_size, self._rank),
            iterable=isinstance(self._dataset, IterableDataset),
            batched=self._auto_collation,
            drop_last=self._drop_last,
            num_workers=self._num_workers,
            prefetch_factor=prefetch_factor,
            base_seed=int(self._base_seed),
            shared_seed=self._shared_seed,
            skip_exceptions=self._policy.skip_exceptions,
            max_memory=self._policy.max_worker_memory,
        )
        context = loader.multiprocessing_context
        if self._policy.start_method is not None or context is None:
            context = multiprocessing.get_context(self._policy.start_method)
        self._finished = self._interrupted = False
        self._in_place = InPlacePinner.if_possible(self._pin_memory_device) if self._pin_memory else None
        epoch_start.before_forking()
        self._feed = self._make_feed(
            config,
            self._policy,
            self._ledger,
            context,
            in_order=getattr(loader, "in_order", True),
            timeout=self._timeout,
            pinner=Pinner(self._pin_memory_device) if self._pin_memory and not self._in_place else None,
        )
        self._reset(loader, first_iter=True)

    def _make_feed(self, config: WorkerConfig, *arguments: Any, **options: Any) -> Feed:
        return Feed(config, *arguments, **options)

    @_torch.uncompiled
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        feed = self._feed
        if feed is None or feed.closed or self._interrupted:  # An error or an interruption ends persistent workers.
            self._shutdown_workers()
            self._open(loader)
            return
        try:
            _torch.BaseIterator._reset(self, loader, first_iter)
            if not first_iter:
                feed.reopen(self._shared_seed)
            self._begin_epoch(feed)
            assert self._prefetch_factor is not None
            for _ in range(self._prefetch_factor * self._num_workers):
                self._order_another(feed)
        except BaseException:
            self._shutdown_workers()
            raise

    def _begin_epoch(self, feed: Feed) -> None:
        bad_samples = BadSamples(self._policy, self._index_sampler, self._auto_collation, self._dataset)
        iterable = isinstance(self._dataset, IterableDataset)
        epoch = epoch_start.begin_epoch(self._ledger, self._dataset, bad_samples, iterable, self._num_workers)
        feed.begin_epoch(epoch, bad_samples)
        if settings.of_job().drill and not self._ledger.drilled:
            feed.hold(Drill(self._ledger, self._dataset, head_start=self._has_two_rounds()))

    def _has_two_rounds(self) -> bool:
        try:
            return len(self) > self._num_workers
        except TypeError:
            return True

    def _order_another(self, feed: Feed) -> None:
        try:
            task = self._next_index()
        except StopIteration:
            return
        except Exception:  # As in torch, the sampler's error takes the place of the batch in hand.
            self._in_hand = _ERROR
            raise
        try:
            feed.submit(task)
        except BaseException:
            feed.close()
            raise

    def __next__(self) -> Any:
        # Ctrl-C, or any signal handler, can raise after any call. So the guard is the outermost frame, and it calls
        # nothing between getting the batch and returning it, nor before it has noted a loss.
        self._in_hand = _NOTHING
        try:
            return self._next_batch()
        except Exception:
            if self._in_hand == _BATCH:
                self._interrupted = True
                self._abandon_call()
            raise
        except BaseException:
            if self._in_hand != _NOTHING:
                self._interrupted = True
                self._abandon_call()
            raise

    def _abandon_call(self) -> None:
        """End the epoch after an exception that may have cost a batch, which going on would skip in silence."""
        self._shutdown_workers()

    @_torch.uncompiled
    def _next_batch(self) -> Any:
        # The base class opens a profiler span even with no profiler, which costs a fifth of a small batch.
        if self._IterableDataset_len_called is not None or _torch.profiler_is_on():
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        began = time.perf_counter()
        try:
            if self._in_place:
                self._in_place.catch_up()
            return self._hand_out(self._take())
        finally:
            self._ledger.seconds_waited += time.perf_counter() - began

    def _take(self) -> Item:
        feed = self._feed
        if self._finished:
            raise StopIteration
        if feed is None or feed.closed or self._interrupted:
            raise WorkerError(
                "This iterator's workers were shut down before the end of the epoch, by an error, an "
                "interruption or a fork. Call iter(loader) again."
            )
        self._in_hand = _BATCH
        while True:
            try:
                item = feed.take()
            except BaseException:
                # Anywhere but in the wait, a batch may be half taken in, and going on could lose it.
                if feed.waiting:
                    self._in_hand, feed.waiting = _NOTHING, False
                else:
                    feed.close()
                raise
            if item is None:
                self._in_hand = _NOTHING
                if not self._persistent_workers:
                    self._finished = True
                    feed.close()
                raise StopIteration
            if item.result == FAILED and isinstance(item.body, WorkerError):
                feed.close()
                return item
            if item.result == protocol.END:
                if not item.lane.active:
                    continue
                feed.end_lane(item.lane, for_good=not self._persistent_workers)
            elif item.trouble and item.trouble.batch and item.trouble.batch.bad:
                self._ledger.samples_left_out += len(item.trouble.batch.bad)
                log.add_losses(samples=len(item.trouble.batch.bad))
            self._order_another(feed)
            if item.result not in (protocol.END, DROPPED):
                return item

    def _hand_out(self, item: Item) -> Any:
        body, item.body = item.body, None
        if item.result == protocol.BATCH and self._in_place:
            batch = self._in_place.unpack(body)
        elif item.result == protocol.BATCH:
            batch = encoding.unpack(body)
        elif item.result == PINNING:
            batch = body.result()
        elif item.result == protocol.ERROR:
            batch = pickle.loads(body)
        else:
            self._in_hand = _ERROR
            raise body
        if isinstance(batch, _torch.ExceptionWrapper):
            self._in_hand = _ERROR
            _reraise(batch)
        self._ledger.batches += 1
        return batch

    def _shutdown_workers(self) -> None:
        # torch's `__del__` calls this, perhaps while modules are being torn down. Every feed is closed before then.
        if not self._is_exiting():
            self._close_feed()

    @_torch.uncompiled
    def _close_feed(self) -> None:
        if self._feed is not None:
            self._feed.close()


def _reraise(wrapper: _torch.ExceptionWrapper) -> NoReturn:
    try:
        wrapper.reraise()
    except Exception as error:
        # Without the frame of `reraise`, which refers to the error: that cycle would keep the iterator,
        # and so its workers, alive until the next collection.
        raise error.with_traceback(None)  # noqa: B904
    raise AssertionError("unreachable")
