"""Tries blamed samples again when they are due, so that the blame can be taken back after an outage.

A sample that raised is loaded by a worker between two tasks, and the training loop does not wait for the answer. Any
other gets a trial.
"""

from __future__ import annotations

import itertools
import pickle
import time
from typing import Any

from rollcage.loader.answers import recheck
from rollcage.loader.processes import Processes
from rollcage.loader.recover import Recovery
from rollcage.records import protocol
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.recovery.bad_samples import BadSamples, KnownBadSample, Status
from rollcage.recovery.outages import SECONDS_BETWEEN_ROUNDS
from rollcage.recovery.questions import Recheck
from rollcage.recovery.state import Worker, WorkerState
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport.tasks import TaskPickler, with_keys


class Rechecks:
    """Runs the rechecks of one iterator, and hands their results to recovery."""

    def __init__(
        self, processes: Processes, recovery: Recovery, bad_samples: BadSamples, workers: list[Worker], batched: bool
    ) -> None:
        self._processes, self._recovery, self._bad_samples = processes, recovery, bad_samples
        self._workers, self._batched = workers, batched
        self._turns = itertools.count()
        self._next_round = 0.0
        self._has_ended_epoch = False
        self._awaited: set[WorkerProcess] = set()
        """The processes that have yet to answer the order that ends an epoch."""

    def begin_epoch(self) -> None:
        self._has_ended_epoch, self._awaited = False, set()

    def is_time(self) -> bool:
        return time.monotonic() >= self._next_round

    @property
    def are_awaited(self) -> bool:
        """Whether a working process has yet to answer."""
        workers = (self._processes.workers.get(process) for process in self._awaited)
        return any(worker is not None and worker.is_working for worker in workers)

    def start(self, is_epoch_over: bool) -> None:
        """Recheck the samples that are due. At the end of an epoch, that is all which are not settled."""
        self._next_round = time.monotonic() + SECONDS_BETWEEN_ROUNDS
        model = next(filter(None, (worker.last_good for worker in self._workers)), None)
        if self._has_ended_epoch or model is None:
            return
        self._has_ended_epoch = is_epoch_over
        samples = self._bad_samples.take_due(time.monotonic(), is_epoch_over)
        raising = [sample for sample in samples if sample.failure.kind == "exception"]
        others = [sample for sample in samples if sample.failure.kind != "exception"]
        if others:
            self._by_trials(others, model)
        if raising and (running := [worker for worker in self._workers if worker.state is WorkerState.RUNNING]):
            self._by_workers(raising, running, pickle.loads(model))
        elif raising and is_epoch_over:
            self._by_trials(raising, model)

    def _by_trials(self, samples: list[KnownBadSample], model: bytes) -> None:
        worker = min(self._workers, key=lambda worker: worker.is_working)  # One that is down need not make room.
        found = recheck(self._recovery.answerer.trials(worker, model, self._recovery.deadline), Recheck(samples), [])
        self._recovery.note_rechecks(worker, {name: one for name, one in found.items() if isinstance(one, Status)})

    def _by_workers(self, samples: list[KnownBadSample], workers: list[Worker], model: Any) -> None:
        pickler = TaskPickler()
        for start in range(min(len(samples), len(workers))):
            worker, share = workers[next(self._turns) % len(workers)], samples[start :: len(workers)]
            tasks = [pickler.dumps(with_keys(model, [sample.key], self._batched)) for sample in share]
            self._processes.order(worker, protocol.RECHECK, 0, (self._has_ended_epoch, tasks))
            if self._has_ended_epoch:
                self._awaited.add(self._processes.by_worker[worker])

    def accept(self, worker: Worker, is_awaited: bool, outcomes: list[tuple[Any, Failure | None, str | None]]) -> None:
        """Take in a worker's answer."""
        if is_awaited:
            self._awaited.discard(self._processes.by_worker[worker])
        statuses = {
            identity(key): Status.of(sample, failure, name)
            for key, failure, name in outcomes
            if (sample := self._bad_samples.blamed(identity(key))) is not None
        }
        self._recovery.note_rechecks(worker, statuses)
