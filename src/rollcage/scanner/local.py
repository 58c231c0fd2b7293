"""Runs a scan on this machine. It hands ranges of positions to workers, and replaces the workers that fail."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import multiprocessing
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rollcage.diagnose.damage_reports import damage_in
from rollcage.records import log, protocol
from rollcage.records.failure import Failure
from rollcage.records.protocol import Reply, Resume, WorkerConfig
from rollcage.scanner.checker import SampleChecker, ScanReply, ScanTask
from rollcage.scanner.failures import QUICK, CannotScan, FailureClassifier, Outage, ScanUpdate
from rollcage.scanner.plan import Plan
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.poller import Poller
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.process import WorkerProcess

_TASK_SECONDS = 0.1
"""Tasks are sized to take about this long. A death loses the task's work, but each task costs a message."""
_PAUSES = (0.5, 2.0, 8.0, 20.0)
_MOST_MISFITS = 20
"""After this many samples that fail only with others, the scan stops if most batches have one."""


@dataclass
class _ScanWorker:
    """Holds one worker's process, and the serial number and the positions of each task that it has yet to answer."""

    id: int
    process: WorkerProcess | None = None
    tasks: deque[tuple[int, range]] = field(default_factory=deque)


class LocalScan:
    """Scans the samples of a plan with a pool of workers."""

    def __init__(self, plan: Plan, workers: int, snapshotted: list[int] | None = None) -> None:
        self._plan = plan
        self._workers = [_ScanWorker(number) for number in range(1 if plan.keys is None else workers)]
        guard = QUICK if plan.guard else None
        config = WorkerConfig(
            dataset=plan.dataset,
            collate_fn=plan.collate_fn or len,
            worker_init_fn=plan.worker_init_fn,
            iterable=plan.keys is None,
            batched=plan.batched,
            num_workers=len(self._workers),
            skip_exceptions=(Exception,) if plan.keys is None else (),
            record_pauses=_PAUSES[:2],
            checker=functools.partial(
                SampleChecker, plan.collate_fn, plan.batch_size, plan.batched, plan.grouped, plan.uniform, guard
            ),
            guard=guard,
        )
        limits = HangLimits.of(plan.hang_timeout, iterable=False, deadline=None)
        context = multiprocessing.get_context(plan.start_method)
        self._pool = Pool(config, context, True, limits, [] if snapshotted is None else snapshotted)
        self.classifier = FailureClassifier(plan, self._pool)
        self._poller = Poller()
        self._todo: deque[range] = deque()
        self._singly: deque[range] = deque()
        """These batches are sent one to a task, because their task failed and it is not known in which batch."""
        self._serials = itertools.count(1)
        self._batches_per_task = 1
        self._outages = self._outage_at = self._misfits = self._unsteady = 0

    def close(self) -> None:
        self._pool.close()

    def run(self, spans: Iterable[range]) -> Iterator[ScanUpdate]:
        """Scan these positions, and yield an update several times a second, even if it is empty. Raises CannotScan."""
        self._todo.extend(spans)
        try:
            if not self.classifier.controls:
                self.classifier.find_controls()
            while self._todo or self._singly or any(worker.tasks for worker in self._workers):
                for worker in self._workers:
                    self._supply(worker)
                for process, replies, failure in self._poller.wait(0.2):
                    yield from self._receive(self._workers[process.worker_id], replies, failure)
                yield ScanUpdate()
            for worker in self._workers:
                if worker.process is not None:
                    self._close_process(worker)
            yield self.classifier.recheck()
            for pause in _PAUSES:
                if self.classifier.has_recent_timeouts:
                    log.say(f"some samples fail as in an outage of the storage; trying them again in {pause:g} s.")
                    time.sleep(pause)
                    yield self.classifier.recheck()
        except (TemplateLost, OSError) as error:
            why = str(error) or "the process that workers are forked from was killed"
            raise CannotScan(
                f"no worker could be started: {why}. Check free memory and ulimit, or use fewer --workers."
            ) from None

    def _supply(self, worker: _ScanWorker) -> None:
        """Send the worker tasks, and start its process if it has none."""
        # A worker gets a second task only while plenty are left, or that might wait behind a slow one at the end.
        size, keys = self._batches_per_task * self._plan.batch_size, self._plan.keys
        while (self._todo or self._singly) and len(worker.tasks) < 1 + (
            sum(map(len, self._todo)) > size * len(self._workers)
        ):
            if self._singly:
                span = self._singly.popleft()
            else:
                whole = self._todo.popleft()
                span = whole[:size]
                self._todo.extendleft(filter(None, [whole[size:]]))
            if worker.process is None:
                worker.process = self._pool.start(worker.id, Resume(init_worked=True, log=self.classifier.records.log))
                self._poller.add(worker.process)
            task = ScanTask(
                span,
                None if keys is None else keys[span.start : span.stop],
                next(iter(self.classifier.controls), None),
                (self._unsteady, self.classifier.scanned, self._plan.total or 0),
                list(reversed(self.classifier.loaded)),
                self.classifier.most_in_a_row,
            )
            worker.tasks.append((next(self._serials), span))
            worker.process.order(protocol.TASK_UNFILTERED, worker.tasks[-1][0], pickle.dumps(task))
            if worker.process.channel.backlog:
                self._pool.wake_watcher()

    def _receive(self, worker: _ScanWorker, replies: list[Reply], failure: Failure | None) -> Iterator[ScanUpdate]:
        process = worker.process
        for reply in replies:
            if reply.kind == protocol.SEEDED:
                self.classifier.records.log = self.classifier.records.log.with_seed(*reply.body)
            # Past the end of a stream there may be a reply to a task that has been withdrawn.
            if worker.process is process and worker.tasks and reply.serial == worker.tasks[0][0]:
                if reply.kind != protocol.BATCH:
                    raise CannotScan(f"a worker could not examine its samples: {pickle.loads(reply.body).exc_msg}")
                yield from self._accept(worker, pickle.loads(reply.body[0]))
        if failure is None or worker.process is not process:
            return
        if not worker.tasks:
            self._close_process(worker)
            return
        serial, span = worker.tasks[0]
        if (damage := damage_in(failure)) and damage.is_noticed_later and damage.may_be_earlier:
            failure = dataclasses.replace(failure, position=None)
        if failure.serial != serial or failure.is_outside_tasks:
            yield from self._replace(worker, None, failure)
        elif failure.position is not None:
            yield from self._replace(worker, span[failure.position : failure.position + 1], failure)
        else:
            yield from self._replace(worker, span, failure)

    def _close_process(self, worker: _ScanWorker) -> None:
        assert worker.process is not None
        process, worker.process = worker.process, None
        self._poller.remove(process)
        process.close(GRACE_SECONDS)

    def _accept(self, worker: _ScanWorker, reply: ScanReply) -> Iterator[ScanUpdate]:
        serial, span = worker.tasks.popleft()
        update, reached = ScanUpdate(reply.part), reply.part.done[0][1]
        self._unsteady += reply.part.unsteady.count
        for position, failure in reply.raised:
            update.add(self.classifier.raised(position, failure))
        for position, event in reply.records:
            update.add(self.classifier.passed_over(position, event))
        if self._plan.keys is None:
            update.part.stream_log = self.classifier.records.log
        if reached > span.start:
            self.classifier.note_loaded(range(span.start, reached), {position for position, _ in reply.raised})
            if reply.unfinished is None and span.start >= self._outage_at:  # Other tasks may escape an outage.
                self._outages = 0
            fits = int((reached - span.start) / self._plan.batch_size * _TASK_SECONDS / max(reply.seconds, 1e-6))
            self._batches_per_task = max(1, min(fits, 4 * self._batches_per_task))
        yield update
        if reply.unfinished is not None:
            worker.tasks.appendleft((serial, range(reached, span.stop)))
            yield from self._replace(worker, *reply.unfinished)
        elif reply.part.end is not None:
            worker.tasks.clear()
            self._end_at(reply.part.end)

    def _end_at(self, end: int) -> None:
        """Drop the positions past the end of a stream."""
        self._todo, self._singly = (
            deque(range(span.start, min(span.stop, end)) for span in queue if span.start < end)
            for queue in (self._todo, self._singly)
        )

    def _replace(self, worker: _ScanWorker, suspects: range | None, failure: Failure) -> Iterator[ScanUpdate]:
        """Close a failed worker, classify its failure, and queue the positions that remain of its tasks."""
        self._close_process(worker)
        spans, size = [span for _, span in worker.tasks], self._plan.batch_size
        update = ScanUpdate()
        worker.tasks.clear()
        if suspects is not None and len(suspects) > size:
            self._singly.extend(suspects[start : start + size] for start in range(0, len(suspects), size))
            del spans[0]
        else:
            try:
                # No sample was being loaded, and that is no reason to stop unless it keeps happening.
                if suspects is None:
                    raise Outage
                update = self.classifier.classify(suspects, failure, worker.id)
            except Outage:
                self._outage_at = self._outage_at if self._outages or not suspects else suspects.start
                self._wait_out(failure)
            # The range is split in two. Another of its samples may raise, which hides this failure from the trials. And
            # a long range with random crashes would be redone until one position had had enough of them to be reported.
            is_unconfirmed = update.part.unsteady.count and self._plan.keys is not None
            if suspects and is_unconfirmed and (len(suspects) > 1 or self.classifier.fails_at_random_in(spans[0])):
                middle = (suspects.start + suspects.stop) // 2
                spans[:1] = range(spans[0].start, middle), range(middle, spans[0].stop)
        for start, stop in update.part.done:
            first = spans.pop(0)
            spans[:0] = range(first.start, start), range(stop, first.stop)
        # The ranges stay in order, as a stream cannot go back. Batches that were queued singly stay so.
        queue = self._singly if self._singly else self._todo
        for span in filter(None, reversed(spans)):
            (queue if span.stop <= (queue[0].start if queue else span.stop) else self._todo).appendleft(span)
        if update.part.end is not None:
            self._end_at(update.part.end)
        self._misfits += any(sample.companions for sample in update.part.findings)
        if self._misfits >= _MOST_MISFITS and self._misfits * size * 2 > self.classifier.scanned:
            raise CannotScan(self.classifier.set_up_fault(failure, "most batches, of samples that load alone,"))
        yield update

    def _wait_out(self, failure: Failure) -> None:
        """Pause during an outage, for longer each time. Raises CannotScan if it lasts."""
        if self._outages >= len(_PAUSES):
            if self.classifier.take_for_damage():
                return
            raise CannotScan(self.classifier.set_up_fault(failure, "samples that had loaded before have now"))
        if failure.stage != "idle":
            log.say(f"other samples fail too, as in an outage; trying again in {_PAUSES[self._outages]:g} s.")
        time.sleep(_PAUSES[self._outages])
        self._outages += 1
