"""Keeps the states that a worker reports in step with the batches that the training loop has taken from it."""

from __future__ import annotations

from rollcage.records import protocol
from rollcage.records.protocol import Reply
from rollcage.recovery.decisions import RestartState
from rollcage.recovery.history import History
from rollcage.recovery.state import Task, Worker, WorkerState
from rollcage.worker.state_reports import StateReport


class ReportingWorker(Worker):
    """A worker whose processes have a StateRequest."""

    def __init__(self, worker_id: int, history: History) -> None:
        super().__init__(worker_id, history, RestartState())
        self.start_report: StateReport | None = None
        """The state at the start of this epoch."""
        self.taken_report: StateReport | None = None
        """The state after the last task that the training loop took, or None if it has taken none in this epoch."""
        self._has_answered = False
        self._coming: StateReport | None = None
        self._reports: dict[int, StateReport] = {}

    def has_begun(self) -> bool:
        """Return whether the state at the start of this epoch has come, or will not come."""
        is_stopped = self.state is WorkerState.FAILED or not (self.tasks or self.is_working)
        return self.start_report is not None or self._has_answered or is_stopped

    def note_report(self, report: StateReport) -> None:
        if not report.is_start:
            self._coming = report
        elif not self._has_answered:  # A replacement reports where it starts too, which may be later in the epoch.
            self.start_report = report

    def accept(self, reply: Reply, epoch: int) -> Task | None:
        report, self._coming = self._coming, None
        if (task := super().accept(reply, epoch)) is not None:
            self._has_answered = reply.kind != protocol.READY
            if reply.kind == protocol.READY:
                self.start_report = None
            elif report is not None and reply.kind != protocol.ERROR:
                self._reports[task.serial] = report
        return task

    def hand_over(self, task: Task) -> None:
        super().hand_over(task)
        self.taken_report = None if task.kind == protocol.EPOCH else self._reports.pop(task.serial, self.taken_report)
