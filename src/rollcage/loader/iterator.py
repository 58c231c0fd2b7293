"""The iterator for `num_workers > 0`.

It subclasses torch's because frameworks check for that class, but skips its constructor. What it keeps is
the base class, so that seeds are drawn and the sampler is called exactly when torch would.
"""

from __future__ import annotations

import multiprocessing
import pickle
import sys
import time
from collections import deque
from typing import Any, NoReturn

from torch.utils.data import DataLoader, IterableDataset

from rollcage import _libraries, _torch
from rollcage.dataset import random_state, samplers
from rollcage.loader import epoch, quarantine, read_ahead, silent_faults
from rollcage.loader.any_worker import AnyWorkerDispatcher
from rollcage.loader.bulk_orders import MOST_EACH
from rollcage.loader.dispatcher import Dispatcher
from rollcage.loader.drill import Drill
from rollcage.loader.read_ahead import ReadAhead
from rollcage.loader.record import LoaderRecord
from rollcage.records import protocol, settings
from rollcage.records.incident import WorkerError
from rollcage.records.policy import MOST_WORKERS, Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.recovery import record_rules
from rollcage.recovery.decisions import RestartState
from rollcage.recovery.history import MapHistory, StreamHistory
from rollcage.recovery.state import PINNING, Task, TaskState, Worker
from rollcage.transport import encoding
from rollcage.transport.pinning.by_copy import Pinner
from rollcage.transport.pinning.in_place import InPlacePinner

# These say what an exception that leaves `next()` would cost: nothing, a batch, or a batch's own error.
_NOTHING, _BATCH, _ERROR = range(3)


class MultiprocessIterator(_torch.WorkerIterator):
    """Takes keys from the sampler for the dispatcher, and hands the batches to the training loop."""

    _dispatcher: Dispatcher | None = None
    _at_risk = _NOTHING
    _origin: Any = None
    """A subclass may note here which step of the sampler gave the latest keys."""
    _why_not_by_batch: str | None = None
    """A subclass that cannot seed each batch says here why."""
    _is_exiting = staticmethod(sys.is_finalizing)  # It is kept here because a module's globals are cleared at exit.

    def __init__(self, loader: DataLoader[Any], policy: Policy, record: LoaderRecord) -> None:
        self._policy = policy
        self._record = record
        self._ready: deque[encoding.ReceivedBatch] = deque()
        """These are the next batches of a quick stream, which have been taken from the dispatcher together."""
        self._seeds_batches = read_ahead.applies(policy, loader.dataset, record, self._why_not_by_batch)
        self._open(loader)

    def _open(self, loader: DataLoader[Any]) -> None:
        _torch.BaseIterator.__init__(self, loader)
        self._prefetch_factor = prefetch_factor = loader.prefetch_factor
        if prefetch_factor is None or prefetch_factor <= 0:
            raise AssertionError(f"prefetch_factor must be greater than 0 with workers; it is {prefetch_factor}")
        self._iterable = isinstance(self._dataset, IterableDataset)
        # Seeding each batch cures the only fault that a map-style dataset is watched for.
        is_watched = silent_faults.is_due(self._record, self._num_workers) and not self._seeds_batches
        most_workers = (self._seeds_batches and self._policy.max_workers) or self._num_workers
        config = WorkerConfig(
            dataset=self._dataset,
            collate_fn=self._collate_fn,
            worker_init_fn=_torch.with_sharding(self._dataset, _init_fn_of(loader), self._world_size, self._rank),
            iterable=self._iterable,
            batched=self._auto_collation,
            drop_last=self._drop_last,
            num_workers=MOST_WORKERS if most_workers == "auto" else most_workers,
            prefetch_factor=prefetch_factor,
            base_seed=int(self._base_seed),
            shared_seed=self._shared_seed,
            skip_exceptions=self._policy.skip_exceptions,
            retry_exceptions=self._policy.retry_exceptions if self._policy.max_retries else (),
            record_pauses=record_rules.record_pauses(self._policy),
            replaces_records=self._policy.on_bad_sample == "replace",
            quarantined_records=quarantine.records_of(self._dataset, self._policy, self._record),
            unrecoverable=_libraries.check_stream(self._dataset) if self._iterable else None,
            in_process_group=_torch.in_process_group(),
            reports_opening=is_watched and self._iterable,
            max_memory=self._policy.max_worker_memory,
            takes_bulk_orders=self._may_read_far_ahead(loader, prefetch_factor),
            can_seed_batches=not self._iterable and self._why_not_by_batch is None,
            seeds_batches=self._seeds_batches,
        )
        context = loader.multiprocessing_context
        chosen = None if self._policy.start_method == "auto" else self._policy.start_method
        if chosen is not None or context is None:
            context = multiprocessing.get_context(chosen)
        self._finished = self._interrupted = False
        self._in_place = InPlacePinner.if_possible(self._pin_memory_device) if self._pin_memory else None
        epoch.before_forking()
        forks = context.get_start_method() == "fork"
        watch = silent_faults.FaultWatch(config, self._record, forks) if is_watched else None
        self._attributes = silent_faults.AttributeWatch(config, self._record) if self._persistent_workers else None
        self._dispatcher = (AnyWorkerDispatcher if self._seeds_batches else Dispatcher)(
            *self._prepare_workers(config),
            self._policy,
            self._record,
            context,
            in_order=getattr(loader, "in_order", True),
            timeout=self._timeout,
            pinner=Pinner(self._pin_memory_device) if self._pin_memory and not self._in_place else None,
            samples_read=self._samples_read,
        )
        if watch is not None:
            self._dispatcher.watch_for_faults(watch)
        self._reset(loader, first_iter=True)

    def _may_read_far_ahead(self, loader: DataLoader[Any], prefetch_factor: int) -> bool:
        """Persistent workers would begin their next epoch in another state, and a subclass keeps track of each task."""
        is_plain = type(self) is MultiprocessIterator and not (self._persistent_workers or self._pin_memory)
        return (
            is_plain and self._iterable and getattr(loader, "in_order", True) and 1 < prefetch_factor < MOST_EACH // 2
        )

    def _samples_read(self) -> int | None:
        """Return how many samples the workers read together. Persistent ones may each come to read them all."""
        with random_state.kept():  # A sampler may shuffle in order to count its batches.
            samples = samplers.samples_per_epoch(self._index_sampler, self._auto_collation, self._dataset)
        return samples and samples * (self._num_workers if self._persistent_workers else 1)

    def _prepare_workers(self, config: WorkerConfig) -> tuple[WorkerConfig, list[Worker]]:
        history = StreamHistory() if config.iterable else MapHistory()
        first_ids = range(min(self._num_workers, config.num_workers))
        return config, [Worker(worker_id, history, RestartState()) for worker_id in first_ids]

    @_torch.uncompiled
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        dispatcher = self._dispatcher
        # An error or an interruption ends persistent workers too.
        if dispatcher is None or dispatcher.closed or self._interrupted:
            self._shutdown_workers()
            self._open(loader)
            return
        try:
            # Under `seeding="batch"` the sampler is started and the seed is drawn as they are without workers.
            if not (first_iter and self._seeds_batches):
                _torch.BaseIterator._reset(self, loader, first_iter)
            if not first_iter:
                if self._seeds_batches:
                    self._base_seed = _torch.draw_seed(loader.generator)
                if self._attributes is not None:
                    self._attributes.before_epoch()
                self._record.pace.note_reopening()
                dispatcher.reopen(self._shared_seed)
            self._begin_epoch(dispatcher)
            assert self._prefetch_factor is not None
            for _ in range(1 if self._seeds_batches else self._prefetch_factor * self._num_workers):
                self._submit_another(dispatcher)
        except BaseException:
            self._shutdown_workers()
            raise

    def _begin_epoch(self, dispatcher: Dispatcher) -> None:
        self._epoch = epoch.begin(self._record, self._policy, self, self._iterable)
        self._epoch.read_ahead = self._new_read_ahead() if self._seeds_batches else None
        dispatcher.begin_epoch(self._epoch)
        if settings.of_job().drill and not self._record.drilled:
            dispatcher.hold_drill(Drill(self._record, self._dataset, head_start=self._has_two_rounds()))

    def _new_read_ahead(self) -> ReadAhead:
        return ReadAhead(int(self._base_seed))

    def _has_two_rounds(self) -> bool:
        try:
            return len(self) > self._num_workers
        except TypeError:
            return True

    def _submit_another(self, dispatcher: Dispatcher) -> None:
        if self._seeds_batches:
            self._read_further(dispatcher)
            return
        try:
            keys = self._next_index()
        except StopIteration:
            return
        except Exception:  # As in torch, the sampler's error takes the place of the batch in hand.
            self._at_risk = _ERROR
            raise
        try:
            self._submit(dispatcher, keys)
        except BaseException:
            dispatcher.close()
            raise

    def _read_further(self, dispatcher: Dispatcher) -> None:
        assert self._epoch.read_ahead is not None and isinstance(dispatcher, AnyWorkerDispatcher)
        try:
            self._epoch.read_ahead.fill(lambda: (self._next_index(), self._origin))
        except Exception:
            self._at_risk = _ERROR
            raise
        finally:
            self._give_out(dispatcher)

    def _give_out(self, dispatcher: AnyWorkerDispatcher) -> None:
        try:
            dispatcher.give_out()
        except BaseException:
            dispatcher.close()
            raise

    def _submit(self, dispatcher: Dispatcher, keys: Any) -> None:
        dispatcher.submit(keys, self._origin)

    def __next__(self) -> Any:
        # Ctrl-C, or any signal handler, can raise after any call. So the guard is the outermost frame, and it calls
        # nothing between getting the batch and returning it, nor before it has noted a loss.
        self._at_risk = _NOTHING
        try:
            return self._next_batch()
        except Exception:
            if self._at_risk == _BATCH:
                self._interrupted = True
                self._abandon_call()
            raise
        except BaseException:
            if self._at_risk != _NOTHING:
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
        began, batches = time.perf_counter(), 0
        try:
            if self._in_place:
                self._in_place.catch_up()
            if ready := self._ready:
                self._at_risk = _BATCH
                if isinstance(batch := encoding.unpack(ready.popleft()), _torch.ExceptionWrapper):
                    self._at_risk = _ERROR
                    _reraise(batch)
            else:
                batch = self._unpack(self._take())
            batches = 1
            return batch
        finally:
            self._record.count_call(time.perf_counter() - began, batches)

    def _take(self) -> Task:
        """Return the next task that has a batch or an error for the training loop, and submit another."""
        dispatcher = self._dispatcher
        if self._finished:
            raise StopIteration
        if dispatcher is None or dispatcher.closed or self._interrupted:
            raise WorkerError(
                "This iterator's workers were shut down before the end of the epoch, by an error, an "
                "interruption or a fork. Call iter(loader) again."
            )
        self._at_risk = _BATCH
        while True:
            try:
                task = dispatcher.take()
            except BaseException:
                # Anywhere but in the wait, a batch may be half taken in, and going on could lose it.
                if dispatcher.poller.is_waiting:
                    self._at_risk, dispatcher.poller.is_waiting = _NOTHING, False
                else:
                    dispatcher.close()
                raise
            if task is None:
                self._at_risk = _NOTHING
                dispatcher.end_epoch()
                if not self._persistent_workers:
                    self._finished = True
                    dispatcher.close()
                raise StopIteration
            if self._iterable:
                dispatcher.report_records(task)
            result = task.result
            if result is None and isinstance(task.body, WorkerError):
                dispatcher.close()
                return task
            if result == protocol.END:
                if not (worker := dispatcher.workers[task.worker_id]).is_active:
                    continue
                dispatcher.end_stream(worker, for_good=not self._persistent_workers)
            elif task.edit is not None and task.edit.bad:
                self._record.count_left_out(len(task.edit.bad))
            if dispatcher.bulk.is_on:
                dispatcher.submit_in_bulk(task)
                self._ready.extend(dispatcher.take_plain_run() if result == protocol.BATCH else ())
            else:
                self._submit_another(dispatcher)
            if not dispatcher.queue:  # Frameworks that count the batches never ask for one after the last.
                dispatcher.end_epoch(task)
            if result != protocol.END and (result is not None or task.state is TaskState.FAILED):
                return task

    def _unpack(self, task: Task) -> Any:
        result, body = task.result, task.take_body()
        if result == protocol.BATCH:
            batch = self._in_place.unpack(body) if self._in_place else encoding.unpack(body)
        elif result == PINNING:
            batch = body.result()
        elif result == protocol.ERROR:
            reply = pickle.loads(body)
            self._at_risk = _ERROR
            try:
                _reraise(reply)
            except Exception as error:
                assert self._dispatcher is not None
                self._dispatcher.report_exception(error, reply, task)
                raise
        else:
            self._at_risk = _ERROR
            raise body
        if isinstance(batch, _torch.ExceptionWrapper):
            self._at_risk = _ERROR
            _reraise(batch)
        return batch

    def _shutdown_workers(self) -> None:
        # torch's `__del__` calls this, perhaps while modules are being torn down. Every dispatcher is closed by then.
        if not self._is_exiting():
            self._close_dispatcher()

    @_torch.uncompiled
    def _close_dispatcher(self) -> None:
        if self._dispatcher is not None:
            self._ready.clear()
            self._dispatcher.close()


def _init_fn_of(loader: DataLoader[Any]) -> Any:
    """Return the loader's `worker_init_fn`, with what the library of its dataset or `collate_fn` needs before it."""
    for part in (loader.dataset, loader.collate_fn) if isinstance(loader.dataset, IterableDataset) else ():
        if (extend := _libraries.function_for(part, "worker_init_fn")) is not None:
            return extend(loader.worker_init_fn)
    return loader.worker_init_fn


def _reraise(wrapper: Any) -> NoReturn:
    try:
        wrapper.reraise()
    except Exception as error:
        # The frame of `reraise` is dropped, because it refers to the error. That cycle would keep the iterator, and
        # so its workers, alive until the next collection.
        raise error.with_traceback(None)  # noqa: B904
    raise AssertionError("unreachable")
