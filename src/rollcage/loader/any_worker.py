"""The dispatcher for `seeding="batch"`, under which any worker can take any task.

A task goes to the worker that has the fewest. While the loop waits for a slow batch, the other workers are given later
tasks, so the loader gets further ahead than `prefetch_factor` says. It keeps that distance for the rest of the epoch,
as a reserve against the next slow batch.
"""

from __future__ import annotations

import operator
import time
from typing import Any

from rollcage.loader.dispatcher import Dispatcher
from rollcage.loader.epoch import Epoch
from rollcage.loader.headroom import Headroom
from rollcage.loader.read_ahead import ReadAhead
from rollcage.loader.record import LoaderRecord
from rollcage.loader.scaler import Scaler
from rollcage.loader.tally import Tally
from rollcage.records import protocol
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.recovery import assignment
from rollcage.recovery.state import Task, TaskState, Worker, WorkerState

_by_number = operator.attrgetter("number")


class AnyWorkerDispatcher(Dispatcher):
    """Takes tasks from the epoch's `ReadAhead` as workers have room for them."""

    def __init__(
        self, config: WorkerConfig, workers: list[Worker], policy: Policy, record: LoaderRecord, *args: Any, **more: Any
    ) -> None:
        super().__init__(config, workers, policy, record, *args, **more)
        self._moves_tasks = config.num_workers > 1
        self._next_relief = 0.0
        self._ahead = ReadAhead(0)
        self._distance = 0
        """The most tasks that have been out at once in this epoch."""
        self._replies.tally = self._tally = tally = Tally()
        self._headroom = Headroom(tally)
        self._scaler = None
        if policy.max_workers is not None:
            self._scaler = Scaler(config, record.scaling, self._processes, workers, self._headroom, tally)

    def begin_epoch(self, epoch: Epoch) -> None:
        super().begin_epoch(epoch)
        assert epoch.read_ahead is not None
        self._ahead, self._distance = epoch.read_ahead, 0
        if self._scaler is not None:
            self._scaler.begin_epoch()

    def reopen(self, shared_seed: int | None) -> None:
        self._ahead = ReadAhead(0)
        super().reopen(shared_seed)

    def give_out(self, is_waiting: bool = False) -> None:
        """Give tasks to the workers that have room. If the loop `is_waiting`, go further ahead than before."""
        ahead, queue, each = self._ahead, self.queue, self._config.prefetch_factor
        if not ahead.waiting:
            return
        usual = each * len(self.workers)
        most = usual + self._headroom.further_batches(len(queue) - usual)
        most = most if is_waiting else min(most, max(usual, self._distance))
        workers = self.workers if self._scaler is None else self._scaler.staying
        while ahead.ready and len(queue) < most and (worker := assignment.with_most_room(workers, each)) is not None:
            self._give_next(worker)
        if ahead.waiting and not queue:  # The loop has to have a task to wait for.
            self._give_next(assignment.least_busy(workers))
        self._distance = max(self._distance, len(queue))

    def _give_next(self, worker: Worker) -> None:
        sampled = self._ahead.waiting.popleft()
        self._epoch.count_task()
        self.submit(sampled.keys, sampled.origin, (worker.id, sampled.number, None), self._ahead.seed_of(sampled))

    def take(self) -> Task | None:
        if self.queue:
            self._collect(0)  # This shows which workers have room, even if the next batch is there already.
            self._scale()
        if (task := super().take()) is not None:
            self._ahead.count_taken()
        return task

    def _finished(self) -> Task | None:
        if (task := super()._finished()) is not None:
            return task
        self._scale()
        self.give_out(is_waiting=True)
        return super()._finished()

    def _scale(self) -> None:
        if self._scaler is not None and self._scaler.is_due():
            self._stalled.difference_update(self._scaler.adjust(self._ahead.left))

    def _collect(self, seconds: float | None) -> bool:
        if seconds == 0:
            has_news = super()._collect(0)
        else:
            began, most = time.monotonic(), self._scaler.seconds_to_next_step if self._scaler else None
            try:
                has_news = super()._collect(seconds if most is None else min(seconds or most, most))
            finally:
                self._tally.waited += time.monotonic() - began
        # torch's workers would have stopped at their prefetch, so the batches beyond that do not put off a timeout.
        return has_news and len(self.queue) <= self._config.prefetch_factor * len(self.workers)

    def _relieve_slow_workers(self) -> None:
        if (now := time.monotonic()) >= self._next_relief:  # With many workers it is too slow for every reply.
            self._next_relief = now + assignment.SLOW_SECONDS / 2
            super()._relieve_slow_workers()

    def _recover(self) -> tuple[float | None, bool]:
        began = time.monotonic()
        result = super()._recover()
        self._tally.recovering += time.monotonic() - began
        for worker in self._stalled:
            if worker.state is WorkerState.FAILED and worker.tasks:
                self._fail_first(worker)
        return result

    def _fail_first(self, worker: Worker) -> None:
        """Have a worker's fatal error come before the tasks that were moved to it, which nothing would finish."""
        fatal = (one for one in self.queue if one.worker_id == worker.id and one.state is TaskState.FAILED)
        last = max(fatal, key=operator.attrgetter("serial"), default=None)
        first = min((one for one in worker.tasks if one.kind != protocol.EPOCH), key=_by_number, default=None)
        if last is not None and first is not None and self.queue.index(first) < self.queue.index(last):
            worker.settle(first, last.body)
