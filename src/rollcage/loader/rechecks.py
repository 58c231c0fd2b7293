"""Tries blamed samples again when they are due, so that the blame can be taken back after an outage.

During an epoch, a sample that raised is loaded by a worker between two tasks, and the training loop does not wait for
the answer. Any other recheck is a trial.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import time
from typing import Any

from rollcage.dataset import samplers
from rollcage.diagnose.sample_trials import SampleTrials
from rollcage.loader.answers import recheck
from rollcage.loader.processes import Processes
from rollcage.loader.recover import Recovery
from rollcage.records import protocol
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.recovery.bad_samples import BadSamples, KnownBadSample, Status
from rollcage.recovery.outages import SECONDS_BETWEEN_ROUNDS, SURVEYED
from rollcage.recovery.questions import Recheck
from rollcage.recovery.state import Worker, WorkerState
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.trials import OutOfTime
from rollcage.transport.tasks import TaskPickler, with_keys

_HANG_SECONDS = 30.0
"""A sample that had raised, and now hangs, is not waited for any longer."""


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
        self._epoch_began = 0.0

    def begin_epoch(self) -> None:
        self._has_ended_epoch, self._epoch_began = False, time.monotonic()

    def is_time(self) -> bool:
        return time.monotonic() >= self._next_round

    def during_epoch(self) -> None:
        """Recheck the samples that are due."""
        self._next_round = time.monotonic() + SECONDS_BETWEEN_ROUNDS
        if self._has_ended_epoch or (model := self._any_task()) is None:
            return
        samples = self._bad_samples.take_due(time.monotonic(), is_epoch_over=False)
        self._by_trials([sample for sample in samples if sample.failure.kind != "exception"], model)
        raising = [sample for sample in samples if sample.failure.kind == "exception"]
        workers = [worker for worker in self._workers if worker.state is WorkerState.RUNNING]
        for start in range(min(len(raising), len(workers))):
            tasks = [with_keys(pickle.loads(model), [one.key], self._batched) for one in raising[start :: len(workers)]]
            worker = workers[next(self._turns) % len(workers)]
            self._processes.order(worker, protocol.RECHECK, 0, list(map(TaskPickler().dumps, tasks)))

    def accept(self, worker: Worker, outcomes: list[tuple[Any, Failure | None, str | None]]) -> None:
        """Take in a worker's answer."""
        statuses = {
            identity(key): Status.of(sample, failure, name)
            for key, failure, name in outcomes
            if (sample := self._bad_samples.blamed(identity(key))) is not None
        }
        self._recovery.note_rechecks(worker, statuses)

    def after_epoch(self) -> None:
        """Recheck in fresh processes all the samples that are not settled, and some that only workers have tried."""
        if self._has_ended_epoch or (model := self._any_task()) is None:
            return
        self._has_ended_epoch, known = True, self._bad_samples
        due = known.take_due(time.monotonic(), is_epoch_over=True)
        new = [one for one in known.reported.values() if one.failing_since >= self._epoch_began]
        settled = [one for one in new if identity(one.key) not in known.due and one.failure.stage == "fetch"]
        some = samplers.spread(settled, SURVEYED)
        loading = self._that_load([*(sample for sample in due if sample.failure.kind == "exception"), *some], model)
        if any(one is sample for one in some for sample in loading):  # The workers' own state had made those raise.
            loading = [*loading, *self._that_load(settled, model)]
        crashing = [sample for sample in due if sample.failure.kind != "exception"]
        self._by_trials(list({identity(one.key): one for one in (*loading, *crashing)}.values()), model)

    def _any_task(self) -> bytes | None:
        return next(filter(None, (worker.last_good for worker in self._workers)), None)

    def _trials(self, model: bytes) -> tuple[Worker, SampleTrials]:
        worker = min(self._workers, key=lambda worker: worker.is_working)  # One that is down need not make room.
        return worker, self._recovery.answerer.trials(worker, model, self._recovery.deadline)

    def _that_load(self, samples: list[KnownBadSample], model: bytes) -> list[KnownBadSample]:
        """Try many samples in one trial. That is quick, but does not show whether their keys still mean the same."""
        failures = self._trials(model)[1].survey([sample.key for sample in samples], math.inf, _HANG_SECONDS)
        with contextlib.suppress(OutOfTime, OSError, TemplateLost):
            return [sample for sample, failure in zip(samples, failures, strict=False) if failure is None]
        return []

    def _by_trials(self, samples: list[KnownBadSample], model: bytes) -> None:
        if samples:
            worker, trials = self._trials(model)
            found = recheck(trials, Recheck(samples), []).items()
            self._recovery.note_rechecks(worker, {name: one for name, one in found if isinstance(one, Status)})
