"""Gives torchdata's StatefulDataLoader our iterator, with states in torchdata's own format.

Such a state is a snapshot and the number of batches since. The snapshot has the sampler's state from when the latest
batch was asked for, and each worker's state from after its latest batch. It has no random generators, so resumed
workers are seeded anew, here as in torchdata. The sampler is started and loaded in the same order as there, because
each `iter()` may draw from its generator.
"""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from rollcage import _torch
from rollcage.dataset import samplers
from rollcage.loader.dispatcher import Dispatcher
from rollcage.loader.iterator import MultiprocessIterator
from rollcage.loader.reporting_worker import ReportingWorker
from rollcage.records import protocol
from rollcage.records.incident import WorkerError
from rollcage.records.protocol import WorkerConfig
from rollcage.recovery.state import PINNING, Task, Worker
from rollcage.worker.state_reports import StateReport, StateRequest, is_stateful, state_of

_SAMPLERS = "torchdata.stateful_dataloader.sampler"
_NO_STATES = pickle.dumps((None, None))


def shuffles(sampler: Any) -> bool | None:
    return samplers.shuffles_by_name(sampler, _SAMPLERS, ["RandomSampler"], ["StatefulDistributedSampler"])


def why_left_alone(loader: Any) -> str | None:
    return None if loader.num_workers else "has no workers and an iterator of its own"


def iterator_class(loader: Any) -> type | None:
    return TorchdataIterator if loader.num_workers else None


class _Origin(NamedTuple):
    """Says how many tasks the sampler had given with this one, and its state then if a snapshot may need that."""

    tasks: int
    main: dict[str, Any] | None


class _Snapshot(NamedTuple):
    """Holds a point from which the loader can resume."""

    step: int
    last_worker: int
    main: dict[str, Any]
    reports: list[StateReport | None]
    """None stands for the worker's state at the start of the epoch."""


class TorchdataIterator(MultiprocessIterator):
    """The iterator of torchdata's StatefulDataLoader. That loader reads `_finished`, and calls `state_dict`."""

    _why_not_by_batch = "torchdata's states are by worker. rollcage.StatefulDataLoader can seed each batch"

    def _open(self, loader: Any) -> None:
        self._keeps_order: bool = loader.in_order
        self._interval: int = loader.snapshot_every_n_steps or 0
        # This is also called to replace persistent workers, and a state that is waiting then is not meant for those.
        self._loaded: dict[str, Any] | None = loader.next_iter_state if self._dispatcher is None else None
        if self._loaded is not None:
            _check_workers(self._loaded, loader.num_workers)
        super()._open(loader)
        if self._loaded is not None:
            self._loaded = loader.next_iter_state = None

    def _prepare_workers(self, config: WorkerConfig) -> tuple[WorkerConfig, list[Worker]]:
        config, plain = super()._prepare_workers(config)
        self._members = [ReportingWorker(worker.id, worker.history) for worker in plain]
        self._first_states: dict[int, bytes] = {}
        if self._loaded is not None:
            snapshot = self._loaded["_snapshot"]
            main, saved = snapshot["_main_snapshot"], snapshot.get("_worker_snapshots", {})
            config = dataclasses.replace(config, base_seed=int(main["_base_seed"]), shared_seed=main["_shared_seed"])
            states = {worker.id: saved.get(f"worker_{worker.id}") for worker in plain}
            self._first_states = {key: pickle.dumps(_both_states(one)) for key, one in states.items() if one}
        self._has_reports = config.iterable or is_stateful(config.dataset)
        if self._has_reports:
            request = StateRequest(self._first_states, after_batches=bool(self._interval))
            config = dataclasses.replace(config, state_request=request, always_save=not config.iterable)
        return config, list(self._members)

    @_torch.uncompiled
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        assert self._dispatcher is not None
        try:
            for worker in self._members if self._has_reports and self._dispatcher.queue else ():
                self._dispatcher.wait_for(worker, worker.has_begun)
            if first_iter and self._loaded is not None:
                self._catch_up(self._loaded)
        except BaseException:
            self._shutdown_workers()
            raise

    def _begin_epoch(self, dispatcher: Dispatcher) -> None:
        self._finished, self._tasks, self._step = False, 0, 0
        self._last_worker = self._num_workers - 1
        main = self._main_state()
        super()._begin_epoch(dispatcher)
        if self._loaded is not None:
            snapshot = self._loaded["_snapshot"]
            self._load_sampler(main := snapshot["_main_snapshot"])
            if not self._iterable:
                self._step, self._last_worker = self._tasks, snapshot["_last_yielded_worker_id"]
                self._epoch.continue_after(self._tasks)
            elif not self._starts_again():
                self._step, self._last_worker = snapshot["_snapshot_step"], snapshot["_last_yielded_worker_id"]
                self._epoch.continue_after(self._step)
            dispatcher.assignment.begin_at((self._last_worker + 1) % self._num_workers)
        else:
            self._first_states = {}
        self._num_yielded = self._step
        self._snapshot = _Snapshot(self._step, self._last_worker, main, [None] * self._num_workers)

    def _main_state(self) -> dict[str, Any]:
        return {
            "_num_workers": self._num_workers,
            "_sampler_iter_state": state_of(self._sampler_iter),
            "_index_sampler_state": state_of(self._index_sampler),
            "_sampler_iter_yielded": self._tasks,
            "_IterableDataset_len_called": self._IterableDataset_len_called,
            "_shared_seed": self._shared_seed,
            "_base_seed": self._base_seed,
        }

    def _load_sampler(self, main: dict[str, Any]) -> None:
        self._tasks = main["_sampler_iter_yielded"]
        sampler: Any = self._index_sampler
        if is_stateful(sampler) or is_stateful(self._sampler_iter):
            if is_stateful(sampler):
                sampler.load_state_dict(main["_index_sampler_state"])
            self._sampler_iter = keys = iter(sampler)
            if main["_sampler_iter_state"] is not None and is_stateful(keys):
                keys.load_state_dict(main["_sampler_iter_state"])
        elif not self._iterable:
            self._sampler_iter = itertools.islice(sampler, self._tasks, None)
        self._IterableDataset_len_called = main["_IterableDataset_len_called"]
        self._shared_seed, self._base_seed = main["_shared_seed"], main["_base_seed"]

    def _starts_again(self) -> bool:
        """Return whether the loaded state is of a stream that has none, which is then read again from its start."""
        first = next(iter(self._first_states.values()), None)
        return self._iterable and first == _NO_STATES

    def _catch_up(self, state: dict[str, Any]) -> None:
        """Drop the batches between the place where the workers have started and that where the state was taken."""
        snapshot = state["_snapshot"]
        if self._starts_again():
            self._drop_until(snapshot["_snapshot_step"])
            if self._last_worker != snapshot["_last_yielded_worker_id"]:
                raise ValueError("This state does not fit the dataset, whose workers now take other turns.")
        self._drop_until(self._step + state["_steps_since_snapshot"])
        self._finished = state["_iterator_finished"]

    def _drop_until(self, step: int) -> None:
        dispatcher = self._dispatcher
        assert dispatcher is not None
        while self._step < step:
            # A task at a time is taken from a map-style dataset, as `next()` would go on past a skipped batch.
            if self._iterable:
                if next(self, self) is self:
                    raise ValueError("This state does not fit the dataset, which now gives fewer batches.")
            elif (task := dispatcher.take()) is None:
                raise ValueError("This state does not fit the sampler, which now gives fewer batches.")
            else:
                self._submit_another(dispatcher)
                self._step += 1
                if isinstance(body := task.take_body(), WorkerError):
                    raise body
        self._num_yielded = self._step

    def _next_index(self) -> Any:
        keys = next(self._sampler_iter)
        self._tasks += 1
        is_due = self._interval and (self._iterable or not self._tasks % self._interval)
        self._origin = _Origin(self._tasks, self._main_state() if is_due else None)
        return keys

    def _take(self) -> Task:
        try:
            task = super()._take()
        except StopIteration:
            self._finished = True
            raise
        self._count(task)
        return task

    def _count(self, task: Task) -> None:
        """Note a task that the training loop gets, and take a snapshot if one is due."""
        if task.result not in (protocol.BATCH, PINNING):
            return
        # A batch that has failed or was skipped counts as a step too, so that a resumed sampler starts after it.
        counts_tasks = not self._iterable and self._keeps_order
        self._step = task.origin.tasks if counts_tasks else self._step + 1
        self._last_worker = task.worker_id
        if task.origin.main is not None and not self._step % self._interval:
            reports = [worker.taken_report for worker in self._members]
            # While a stream has read ahead to test a bad record, the snapshot before has to serve.
            if all(report is None or report.states is not None or report.error for report in reports):
                self._snapshot = _Snapshot(self._step, self._last_worker, task.origin.main, reports)

    def state_dict(self) -> dict[str, Any]:
        step, last_worker, main, reports = self._snapshot
        workers = zip(self._members, reports, strict=True)
        return {
            "_snapshot": {
                "_snapshot_step": step,
                "_last_yielded_worker_id": last_worker,
                "_main_snapshot": main,
                "_worker_snapshots": {f"worker_{one.id}": self._worker_state(one, report) for one, report in workers},
            },
            "_steps_since_snapshot": self._step - step,
            "_iterator_finished": self._finished,
        }

    def _worker_state(self, worker: ReportingWorker, report: StateReport | None) -> dict[str, Any] | None:
        report = report or worker.start_report
        if report is None:  # The dataset has no state, or the worker has not reported one.
            if (states := self._first_states.get(worker.id) if self._has_reports else _NO_STATES) is None:
                return None
            report = StateReport(True, states)
        if report.states is None:
            raise RuntimeError(f"Worker {worker.id} could not give its dataset's state: {report.error}")
        of_dataset, of_iterator = pickle.loads(report.states)
        fetcher = {"fetcher_ended": report.has_ended, "dataset_iter_state": of_iterator} if self._iterable else None
        return {"worker_id": worker.id, "dataset_state": of_dataset, "fetcher_state": fetcher}


def _both_states(of_worker: dict[str, Any]) -> tuple[Any, Any]:
    return of_worker["dataset_state"], (of_worker["fetcher_state"] or {}).get("dataset_iter_state")


def _check_workers(state: dict[str, Any], workers: int) -> None:
    saved = state["_snapshot"]["_main_snapshot"]["_num_workers"] if "_snapshot" in state else 0
    if saved != workers:  # The type of the error is torchdata's.
        raise AssertionError(f"This state was taken with num_workers={saved}, but the loader has {workers}.")
