"""Keeps the records that workers have passed over in a stream, until the training loop comes to their batch.

They are reported and counted only then. So a batch that is made again, after a death or from a saved state, has its
records counted once.
"""

from __future__ import annotations

import weakref

from rollcage.recovery.events import RecordBlamed
from rollcage.recovery.state import Task
from rollcage.supervisor.process import WorkerProcess


class BlamedRecords:
    """Matches what a process says about records with the task that it answers next."""

    def __init__(self) -> None:
        self.has_had_any = False
        self._of_process: weakref.WeakKeyDictionary[WorkerProcess, list[RecordBlamed]] = weakref.WeakKeyDictionary()
        self._of_task: dict[Task, list[RecordBlamed]] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._of_task)

    def note(self, process: WorkerProcess, event: RecordBlamed) -> None:
        self.has_had_any = True
        self._of_process.setdefault(process, []).append(event)

    def note_answer(self, process: WorkerProcess, task: Task) -> None:
        if process in self._of_process:
            self._of_task[task] = self._of_process.pop(process)

    def take(self, task: Task) -> list[RecordBlamed]:
        return self._of_task.pop(task, [])
