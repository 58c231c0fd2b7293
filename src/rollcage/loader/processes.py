"""Keeps track of the present process of each worker, and launches it, sends to it and closes it."""

from __future__ import annotations

from rollcage.records import protocol
from rollcage.records.protocol import Resume
from rollcage.recovery.state import Task, Worker
from rollcage.supervisor.poller import Poller
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.process import WorkerProcess


class Processes:
    """Links the workers of one iterator to their present processes."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.poller = Poller()
        """It listens to the process of each worker that is STARTING or RUNNING."""
        self.by_worker: dict[Worker, WorkerProcess] = {}
        self.workers: dict[WorkerProcess, Worker] = {}

    def launch(self, worker: Worker, resume: Resume) -> None:
        """Give the worker a process, and send that all its tasks. Raises OSError or TemplateLost."""
        process = self.by_worker[worker] = self.pool.start(worker.id, resume)
        self.workers[process] = worker
        worker.start()
        self._send_all(worker)

    def send(self, worker: Worker, task: Task) -> None:
        process = self.by_worker[worker]
        process.order(task.kind, task.serial, task.payload)
        if process.channel.backlog:  # The watcher thread sends what the socket has no room for yet.
            self.pool.wake_watcher()

    def send_again(self, worker: Worker) -> None:
        """Send all its tasks again to a process that has dropped them after a listed exception."""
        self.by_worker[worker].order(protocol.REWIND, 0, None)
        worker.go_on()
        self._send_all(worker)

    def _send_all(self, worker: Worker) -> None:
        self.poller.add(self.by_worker[worker])
        for task in worker.tasks:
            self.send(worker, task)

    def release(self, worker: Worker) -> WorkerProcess | None:
        """Take the worker's process away from it, if it has one, and return that. The pool still closes it."""
        if (process := self.by_worker.pop(worker, None)) is not None:
            del self.workers[process]
            self.poller.remove(process)
        return process

    def close(self, worker: Worker, grace: float = 0.0) -> None:
        if (process := self.release(worker)) is not None:
            process.close(grace)
