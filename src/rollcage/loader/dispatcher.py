"""Gives tasks to workers and collects their replies. A worker that is interrupted is handed to `recover`."""

from __future__ import annotations

import functools
import itertools
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from rollcage.loader.activity import ActivityWatch
from rollcage.loader.bulk_orders import TAKEN_AT_ONCE, BulkOrders
from rollcage.loader.drill import Drill
from rollcage.loader.epoch import Epoch
from rollcage.loader.processes import Processes
from rollcage.loader.raised import ExceptionReporter
from rollcage.loader.rechecks import Rechecks
from rollcage.loader.record import LoaderRecord
from rollcage.loader.recover import Recovery
from rollcage.loader.replies import ReplyReader
from rollcage.loader.reporter import Reporter
from rollcage.loader.silent_faults import FaultWatch
from rollcage.loader.time_allowance import TimeAllowance
from rollcage.records import job, log, protocol
from rollcage.records.incident import Frame, WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.recovery import assignment, fork_rules
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.events import Died, Interruption
from rollcage.recovery.state import PENDING, Task, TaskState, Worker, WorkerState
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.immortal import Marking
from rollcage.supervisor.launcher import retry_start
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport import encoding
from rollcage.transport.pinning.by_copy import Pinner
from rollcage.transport.tasks import TaskPickler, with_seed
from rollcage.worker.error_reply import ErrorReply

_CUDA_LOST = (
    "worker {} died, and the CUDA tensors of a batch that it had made went with it. To survive a death, return CPU "
    "tensors from workers, and move them to the GPU in the loop with pin_memory=True."
)

_open: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _close_all() -> None:
    for dispatcher in list(_open):
        dispatcher.close()


def _holds_cuda(task: Task) -> bool:
    return task.result == protocol.BATCH and encoding.needs_its_worker(task.body)


class Dispatcher:
    """The workers of one iterator, with the tasks that the training loop has yet to take from them."""

    def __init__(
        self,
        config: WorkerConfig,
        workers: list[Worker],
        policy: Policy,
        record: LoaderRecord,
        context: Any,
        in_order: bool,
        timeout: float,
        pinner: Pinner | None,
        samples_read: Callable[[], int | None],
    ) -> None:
        self.workers = workers
        self.queue: deque[Task] = deque()
        """The tasks that the training loop has yet to take, in the order in which they were submitted."""
        self.assignment = (
            assignment.InOrder(workers) if in_order else assignment.AnyOrder(workers, config.prefetch_factor)
        )
        self._is_closed = False
        self._in_order = in_order
        self._moves_tasks = not in_order and not config.iterable and len(workers) > 1
        self._timeout = timeout
        self._pinner = pinner
        self._bad_samples = None if config.iterable else record.bad_samples
        self._serials = itertools.count(1)
        self._pickler = TaskPickler()
        self._stalled: set[Worker] = set()
        """The workers that are interrupted, lack a process for their tasks, or are recovering from a death."""
        self._allowance = TimeAllowance()
        self._hang_limits = functools.partial(HangLimits.of, policy.hang_timeout, config.iterable)
        self._reporter = Reporter(record, policy, config.dataset, config.iterable, config.batched)
        limits = self._hang_limits(self._allowance.seconds)
        forks = context.get_start_method() == "fork"
        verdicts = (group.verdict for group in record.failure_groups.values())
        starts_afresh = forks and any(fork_rules.calls_for_new_interpreters(policy, one) for one in verdicts)
        marking = Marking.if_it_pays(config, samples_read) if forks and not starts_afresh else None
        by_value = policy.start_method not in (None, "auto")
        self._pool = Pool(config, context, by_value, limits, record.snapshotted, marking, len(workers))
        if starts_afresh:
            self._pool.start_afresh()
        self._processes = Processes(self._pool)
        self._recovery = Recovery(self._processes, config, policy, record, self._reporter, workers)
        self._rechecks = Rechecks(self._processes, self._recovery, record.bad_samples, workers, config.batched)
        self._replies = ReplyReader(
            self._processes, self._recovery, self._rechecks, self._reporter, record, pinner, config.iterable
        )
        self.bulk = self._replies.bulk = BulkOrders(workers, self._processes, config.prefetch_factor)
        self._config = config
        self._exceptions = ExceptionReporter(self._reporter, policy, config.dataset, config.collate_fn, config.batched)
        self._activity = ActivityWatch(config, policy, record, self._processes)
        self.poller = self._processes.poller
        _open.add(self)
        job.at_exit(_close_all, priority=20)
        try:
            self._pool.report_to(self)
            for worker in workers:
                if not worker.history.exhausted:  # That one gets a process if another epoch needs it.
                    retry_start(functools.partial(self._recovery.launch_first, worker))
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._is_closed or os.getpid() != self._pool.pid

    # Epochs begin and end.

    def begin_epoch(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._recovery.begin_epoch(epoch)
        self._rechecks.begin_epoch()
        self._reporter.epoch = epoch.number
        self.assignment.begin_at(0)
        self._set_deadline(time.monotonic())
        for worker in self.workers:
            worker.set_active(True)

    def end_epoch(self, last: Task | None = None) -> None:
        """Try the epoch's blamed samples again, as the job may have no later chance. `last` is a task still in hand."""
        has_blamed = self._bad_samples is not None and (self._bad_samples.due or self._bad_samples.reported)
        if has_blamed and not (last is not None and _holds_cuda(last)):
            self._set_deadline(time.monotonic())
            self._rechecks.after_epoch()

    def hold_drill(self, drill: Drill) -> None:
        self._recovery.drill = drill

    def watch_for_faults(self, watch: FaultWatch) -> None:
        self._replies.watch = watch

    def reopen(self, shared_seed: int | None) -> None:
        """Let persistent workers finish what they were sent, drop that, and start their next epoch."""
        self._drop_all()
        for worker in self.workers:
            self._enqueue(worker, Task(worker.id, next(self._serials), protocol.EPOCH, shared_seed))
        self._drop_all()

    def _drop_all(self) -> None:
        while (task := self.take()) is not None:
            self._replies.blamed.take(task)
            holds_cuda, body = _holds_cuda(task), task.take_body()
            if isinstance(body, WorkerError):
                raise body
            if holds_cuda:  # torch frees the worker's memory only once it has been opened here and let go.
                encoding.unpack(body)

    def end_stream(self, worker: Worker, for_good: bool) -> None:
        """Note that the training loop has reached the end of this worker's stream."""
        worker.set_active(False)
        if for_good and worker.is_working and not (process := self._processes.by_worker[worker]).has_failed():
            self._processes.release(worker)
            worker.go_down()
            process.ask_to_stop()
            if process.wait(0.05):  # One that takes longer is left to the pool's closing.
                process.close(GRACE_SECONDS)

    def close(self) -> None:
        if self.closed:
            return
        self._is_closed = True
        try:
            if self._pinner is not None:
                self._pinner.close()
            with log.guarded("report on a worker"):
                self._recovery.close()
            self._activity.close()
        finally:
            while self.queue:
                self.queue.pop().take_body()
            self._pool.close()

    # Tasks go out.

    def submit(
        self, keys: Any, origin: Any, placed: tuple[int, int, BatchEdit | None] | None = None, seed: int | None = None
    ) -> None:
        """Give what the sampler has yielded to the worker whose turn it is.

        A task that is `placed` already, as one from a saved state is, comes with its worker's id, number and edit.
        """
        if placed is not None:
            worker, number, edit = self.workers[placed[0]], placed[1], placed[2]
        elif (turn := self.assignment.next_worker()) is not None:
            worker, number, edit = turn, self._epoch.count_task(), None
        else:
            return
        try:
            payload = with_seed(self._pickler.dumps(keys), seed)
            task = Task(worker.id, next(self._serials), protocol.TASK, payload, number, origin)
        except Exception as error:
            task = Task(worker.id, next(self._serials), protocol.TASK, None, number, origin)
            worker.settle(task, TypeError(f"The sampler's keys must pickle, to be sent to a worker: {error}"))
        else:
            if edit is not None:
                self._recovery.edit(worker, task, edit)
            elif (bad_samples := self._bad_samples) is not None and (bad_samples.known or bad_samples.quarantined):
                self._recovery.remove_known_bad(worker, task, keys)
        self._enqueue(worker, task)

    def submit_in_bulk(self, taken: Task) -> None:
        """Submit more tasks of a quick stream, if it is time. `taken` is the one that the loop has just taken."""
        if self.bulk.after_take(taken):
            stalled = self.bulk.order_more(taken.payload, self.queue, self.assignment, self._serials, self._epoch)
            self._stalled.update(stalled)

    def _enqueue(self, worker: Worker, task: Task) -> None:
        self.queue.append(task)
        if worker.add(task):
            self._processes.send(worker, task)
        elif task.state is PENDING:
            self._stalled.add(worker)

    def _relieve_slow_workers(self) -> None:
        """Move the tasks that wait behind a slow sample to workers that are getting on."""
        processes = self._processes.by_worker
        working = [worker for worker in self.workers if worker.is_working]
        slow = [worker for worker in working if worker.tasks and processes[worker].clock.seconds]
        quick = [worker for worker in working if worker not in slow and worker.is_active] if slow else []
        for worker in slow:
            first, last = worker.tasks[0].serial, worker.tasks[-1].serial
            if assignment.is_worth_relieving(worker, quick) and processes[worker].withdraw(first, last):
                for task in worker.withdraw_waiting():
                    (other := assignment.least_busy(quick)).adopt(task, next(self._serials))
                    self._processes.send(other, task)

    # Replies come in.

    def take(self) -> Task | None:
        """Wait for the next finished task and return it, or return None if none has been submitted."""
        if not self.queue:
            return None
        if self._bad_samples is not None and self._bad_samples.due and self._rechecks.is_time():
            self._set_deadline(time.monotonic())
            self._rechecks.during_epoch()
        if self._pinner is not None:  # Batches are pinned ahead of their turn.
            self._collect(0)
        task = self._finished()
        if task is None or self._stalled:
            task = self._wait(self._finished)
        self.queue.remove(task)
        self.workers[task.worker_id].hand_over(task)
        return task

    def take_plain_run(self) -> list[Any]:
        """Take the batches of a quick stream that are next and need nothing but unpacking, and submit more tasks."""
        queue, workers, bodies, task = self.queue, self.workers, [], None
        if self._stalled or not self.bulk.is_deep or self._replies.blamed.has_any:
            return []
        for _ in range(TAKEN_AT_ONCE):
            if not queue or queue[0].result != protocol.BATCH:
                break
            task = queue.popleft()
            workers[task.worker_id].hand_over(task)
            bodies.append(task.body)
        if task is not None:
            self.submit_in_bulk(task)
        return bodies

    def report_records(self, task: Task) -> None:
        """Report the records that a stream has passed over in a task that was taken. This may make the task fail."""
        if events := self._replies.blamed.take(task):
            self._recovery.leave_out_records(self.workers[task.worker_id], task, events)

    def report_exception(self, error: Exception, reply: ErrorReply, task: Task) -> None:
        """Report a task's exception, which is about to be raised in the training loop."""
        self._exceptions.from_worker(
            error, reply, task, self._epoch, self.workers, self._config, self._pool.start_method
        )

    def _finished(self) -> Task | None:
        if self._in_order:
            return task if (task := self.queue[0]).state is not PENDING else None
        return next((task for task in self.queue if task.state is not PENDING), None)

    def wait_for(self, worker: Worker, is_done: Callable[[], bool]) -> None:
        """Wait for news from a worker, recovering it as if its batch were needed next. There has to be a task."""
        place = self.queue.index(worker.tasks[0]) if worker.tasks else 0
        self.queue.rotate(-place)
        try:
            self._wait(lambda: self.queue[0] if is_done() else None)
        finally:
            self.queue.rotate(place)

    def _wait(self, finished: Callable[[], Task | None]) -> Task:
        began = last_news = time.monotonic()
        self._set_deadline(began)
        recovering = False
        # With a pinner the next task may always be finished, so that recovery would never get its turn below.
        if self._stalled and self._pinner is not None and finished():
            self._recover()
        while (task := finished()) is None:
            limit = None
            if self._stalled:
                self._set_deadline(began)
                recovering = recovering or any(
                    one.tasks and not one.restart_state.from_saved_state for one in self._stalled
                )
                limit, acted = self._recover()
                if acted:  # torch's timeout is on waiting for workers, not on our trials and pauses.
                    last_news = time.monotonic()
                if finished() is not None:
                    continue
            if self._timeout:
                left = last_news + self._timeout - time.monotonic()
                if left <= 0 and not self._collect(0):
                    self.poller.is_waiting = True  # Like an exception during the wait, this one loses nothing.
                    raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
                limit = max(0.0, left if limit is None else min(left, limit))
            if self._moves_tasks:
                self._relieve_slow_workers()
                limit = assignment.SLOW_SECONDS if limit is None else min(limit, assignment.SLOW_SECONDS)
            if self._collect(limit) and self._timeout:
                last_news = time.monotonic()
        if recovering:
            log.add_losses(seconds=time.monotonic() - began)
        return task

    def _collect(self, seconds: float | None) -> bool:
        """Take in what the workers have sent, waiting for that at most `seconds`. Returns whether anything came."""
        news = self.poller.wait(seconds)
        for process, replies, failure in news:
            worker, event = self._processes.workers[process], None
            for reply in replies:
                if (event := self._replies.accept(worker, process, reply)) is not None or process.closed:
                    break
            if process.closed:
                self._stalled.add(worker)
                continue
            if event is None and failure is not None:
                event = self._replies.death(process, failure)
            if event is not None:
                self._interrupt(worker, process, event)
            elif self._stalled and worker.open_incident is None:
                self._stalled.discard(worker)
        return bool(news)

    # Recovery takes over.

    def _interrupt(self, worker: Worker, process: WorkerProcess, event: Interruption) -> None:
        self.poller.remove(process)
        worker.interrupt(event)
        self._stalled.add(worker)
        for task in self._made_on_cuda(worker) if isinstance(event, Died) else ():
            task.finish(TaskState.FAILED, body=WorkerError(_CUDA_LOST.format(worker.id)))

    def _made_on_cuda(self, worker: Worker) -> list[Task]:
        """Return the batches that the training loop has yet to take, and that last only as long as their process."""
        return [task for task in self.queue if task.worker_id == worker.id and _holds_cuda(task)]

    def _recover(self) -> tuple[float | None, bool]:
        """Move each stalled worker on. Returns the seconds until one needs that again, and whether any did now."""
        recovery, acted, alarms = self._recovery, False, []
        for worker in sorted(self._stalled, key=lambda worker: worker.tasks[0].serial if worker.tasks else 0):
            is_needed_next = worker.id == self.queue[0].worker_id
            if worker.state is WorkerState.INTERRUPTED:
                if not recovery.recover(worker, is_needed_next, holds_cuda_batches=bool(self._made_on_cuda(worker))):
                    continue
                acted = True
            while worker.awaits_restart and time.monotonic() >= worker.restart_at:
                recovery.restart(worker)
                acted = True
            is_recovering = worker.tasks and worker.open_incident is not None and worker.state is not WorkerState.FAILED
            if is_recovering and recovery.deadline is not None:
                alarms.append(recovery.deadline)
                if time.monotonic() >= recovery.deadline and is_needed_next:
                    recovery.give_up(worker)
        # These are listed last, because one worker's trials may have needed another's place.
        pauses = [worker.restart_at for worker in self._stalled if worker.awaits_restart]
        alarms, acted = alarms + pauses, acted or bool(pauses)
        return (max(0.01, min(alarms) - time.monotonic()) if alarms else None), acted

    def _set_deadline(self, began: float) -> None:
        """Give recovery its time, counted from `began`."""
        if self._allowance.has_changed(began, must_read=bool(self._stalled)):
            self._pool.set_limits(self._hang_limits(self._allowance.seconds))
        self._recovery.deadline = None if (seconds := self._allowance.seconds) is None else began + seconds

    def make_room(self, process: WorkerProcess) -> None:
        """End a worker's process because a trial needs its id. The pool calls this on the training loop's thread."""
        worker = self._processes.workers.get(process)
        # A stream may not be resumable, and CUDA batches last only as long as their process.
        if worker is not None and not self._config.iterable and not self._made_on_cuda(worker):
            self._processes.vacate(worker, makes_room=True)
            self._stalled.add(worker)

    # The pool's watcher thread calls these. They report, and decide nothing.

    def awaits(self, process: WorkerProcess) -> bool:
        worker = self._processes.workers.get(process)
        is_at_work = (
            worker is not None and bool(worker.tasks) and worker.is_working and not self.bulk.is_held_up(worker)
        )
        return self.poller.is_waiting and is_at_work

    def is_slow(self, process: WorkerProcess, stack: tuple[Frame, ...]) -> None:
        if (worker := self._processes.workers.get(process)) is not None:
            self._reporter.slow(worker, process, stack)

    def on_death(self, process: WorkerProcess) -> None:
        if (worker := self._processes.workers.get(process)) is not None:
            self._reporter.unattended(worker, process)

    def after_check(self) -> None:
        self._activity.look()
