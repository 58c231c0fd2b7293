"""Takes in the replies of workers. Most finish a task, some only inform, and some call for a decision."""

from __future__ import annotations

from rollcage.capture import stream_hints
from rollcage.loader.blamed_records import BlamedRecords
from rollcage.loader.bulk_orders import BulkOrders
from rollcage.loader.processes import Processes
from rollcage.loader.rechecks import Rechecks
from rollcage.loader.record import LoaderRecord
from rollcage.loader.recover import Recovery
from rollcage.loader.reporter import Reporter
from rollcage.loader.reporting_worker import ReportingWorker
from rollcage.loader.silent_faults import FaultWatch
from rollcage.loader.tally import Tally
from rollcage.records import log, protocol, words
from rollcage.records.failure import Failure
from rollcage.records.protocol import Reply
from rollcage.records.streams import Opening, WorkerWarning
from rollcage.recovery.events import Died, Interruption
from rollcage.recovery.state import Worker
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport.pinning.by_copy import Pinner

_ANSWERS = frozenset({protocol.BATCH, protocol.ERROR, protocol.END, protocol.READY})
"""The kinds of reply that finish a task."""
_EVENTS = frozenset({protocol.DIVERGED, protocol.OVER_MEMORY})
"""The kinds of reply whose body is always an event for recovery."""
_UNLIKE_WORKERS = (
    "batches may depend on the worker that makes them, in spite of seeding='batch'. After worker_init_fn, the workers "
    "differ in which private generators they have, or in which of those are in step. Leave out its seeding, which is "
    "no longer needed."
)


class ReplyReader:
    """Passes each reply of one iterator's workers on to the part that it is meant for."""

    def __init__(
        self,
        processes: Processes,
        recovery: Recovery,
        rechecks: Rechecks,
        reporter: Reporter,
        record: LoaderRecord,
        pinner: Pinner | None,
        iterable: bool,
    ) -> None:
        self.blamed = BlamedRecords()
        self.watch: FaultWatch | None = None
        """This is set only until it has seen the first few answers."""
        self._generators: set[int] = set()
        self.tally: Tally | None = None
        self.bulk: BulkOrders | None = None
        self._processes, self._recovery, self._rechecks = processes, recovery, rechecks
        self._reporter, self._record, self._pinner, self._iterable = reporter, record, pinner, iterable

    def accept(self, worker: Worker, process: WorkerProcess, reply: Reply) -> Interruption | None:
        """Take in one reply. Returns an event if the worker cannot go on without a decision."""
        kind, standbys = reply.kind, worker.history.standbys
        if kind not in _ANSWERS:
            if self._take_note(worker, reply):
                return None
            if kind == protocol.FOUND and self._iterable:
                self.blamed.note(process, reply.body)
                return None
            if kind == protocol.FOUND:
                return self._recovery.take_findings(worker, *reply.body)
        if (drill := self._recovery.drill) is not None and not worker.id and drill.withholds(process, reply):
            return None
        if kind in _ANSWERS and (task := worker.accept(reply, self._reporter.epoch)) is not None:
            if self._iterable:
                if self.blamed.has_had_any:
                    self.blamed.note_answer(process, task)
                if worker.history.standbys is not standbys:
                    self._processes.drop_old_standbys(worker)
            if self.watch is not None and not self.watch.note_answer(worker, reply.kind):
                self.watch = None
            if self.tally is not None and reply.kind == protocol.BATCH:
                self.tally.count_batch(reply)
            if self._pinner is not None and reply.kind == protocol.BATCH:
                task.begin_pinning(self._pinner.submit(reply.body))
        elif reply.kind == protocol.SEEDED:
            worker.note_seed(*reply.body)
        elif reply.kind == protocol.STANDBY:
            self._processes.pool.standbys.add(worker.id, *reply.body)
            worker.note_standby(reply.body[0])
            self._processes.drop_old_standbys(worker)
        elif reply.kind in _EVENTS or (reply.kind == protocol.RAISED and worker.accept_exception(reply)):
            event: Interruption = reply.body
            return event
        elif not worker.accept_withdrawn(reply):
            return self.death(process, process.reject_reply())
        elif reply.kind == protocol.RAISED:  # Another worker has that task now, but this process awaits its own again.
            self._processes.send_again(worker)
        return None

    def _take_note(self, worker: Worker, reply: Reply) -> bool:
        """Deal with a reply that only informs. Returns False for any other."""
        if reply.kind == protocol.FIRST_SAMPLE:
            worker.note_first_sample(reply.body)
        elif reply.kind == protocol.QUICK and self.bulk is not None:
            self.bulk.note_quick(worker)
        elif reply.kind == protocol.LARGE and self.bulk is not None:
            self.bulk.note_large(reply.body)
        elif reply.kind == protocol.GENERATORS:
            self._generators.add(reply.body)
            if len(self._generators) > 1:
                log.say_once(_UNLIKE_WORKERS, _UNLIKE_WORKERS)
        elif reply.kind == protocol.RECHECKED:
            self._rechecks.accept(worker, reply.body)
        elif reply.kind == protocol.NOTE and isinstance(reply.body, WorkerWarning):
            log.say_once(reply.body.text, words.printable(reply.body.text))
        elif reply.kind == protocol.NOTE and isinstance(reply.body, Opening):
            if self.watch is not None:
                self.watch.note_opening(worker, reply.body)
        elif reply.kind == protocol.NOTE and isinstance(worker, ReportingWorker) and not isinstance(reply.body, str):
            worker.note_report(reply.body)
        elif reply.kind == protocol.NOTE:
            self._reporter.note_inexact(worker, str(reply.body))
        else:
            return False
        return True

    def death(self, process: WorkerProcess, failure: Failure) -> Died:
        """Count a process's death, and return the event for it."""
        drill = self._recovery.drill
        self._record.note_death()
        with log.guarded("name a stream's record"):
            failure = stream_hints.with_hints(failure) if self._iterable else failure
        return Died(failure, in_drill=drill is not None and drill.killed is process)
