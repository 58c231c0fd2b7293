"""Keeps track of the present process of each worker, and launches it, sends to it and closes it."""

from __future__ import annotations

from rollcage.records import protocol
from rollcage.records.protocol import Resume
from rollcage.recovery.history import StandbyCopy, StreamHistory
from rollcage.recovery.sample_loop import Routine
from rollcage.recovery.state import Task, Worker, WorkerState
from rollcage.supervisor.poller import Poller
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.process import WorkerProcess

_SECONDS_TO_FINISH = 60.0
"""A healthy worker that has to make room gets this long to finish its sample."""


class Processes:
    """Links the workers of one iterator to their present processes."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.poller = Poller()
        """It listens to the process of each worker that is STARTING or RUNNING."""
        self.by_worker: dict[Worker, WorkerProcess] = {}
        self.workers: dict[WorkerProcess, Worker] = {}
        self.routine: Routine | None = None
        self._standbys: dict[Worker, tuple[StandbyCopy, ...]] = {}

    def launch(self, worker: Worker, resume: Resume) -> None:
        """Give the worker a process, and send that all its tasks. Raises OSError or TemplateLost."""
        self.adopt(worker, self.pool.start(worker.id, resume))

    def adopt(self, worker: Worker, process: WorkerProcess) -> None:
        """Give the worker a process that has been started, and send that all its tasks."""
        self.by_worker[worker] = process
        self.workers[process] = worker
        worker.start()
        self._send_all(worker)

    def send(self, worker: Worker, task: Task) -> None:
        self.order(worker, task.kind, task.serial, task.payload)

    def order(self, worker: Worker, kind: int, serial: int, payload: object) -> None:
        process = self.by_worker[worker]
        process.order(kind, serial, payload)
        if process.channel.backlog:  # The watcher thread sends what the socket has no room for yet.
            self.pool.wake_watcher()

    def set_routine(self, routine: Routine | None) -> None:
        """Give the present and later processes the permission to blame samples by themselves, or end that."""
        if routine is not None or self.routine is not None:
            self.routine = routine
            for worker in self.by_worker:
                if worker.is_working:
                    self.order(worker, protocol.ROUTINE, 0, routine)

    def send_again(self, worker: Worker) -> None:
        """Send all its tasks again to a process that has dropped them after a listed exception."""
        self.order(worker, protocol.REWIND, 0, None)
        worker.go_on()
        self._send_all(worker)

    def _send_all(self, worker: Worker) -> None:
        self.poller.add(self.by_worker[worker])
        if self.routine is not None or worker.state is WorkerState.RUNNING:  # A process drops it as it does tasks.
            self.order(worker, protocol.ROUTINE, 0, self.routine)
        for task in worker.tasks:
            self.send(worker, task)

    def drop_old_standbys(self, worker: Worker) -> None:
        """End the copies of a stream's worker that its history no longer has."""
        if isinstance(history := worker.history, StreamHistory) and history.standbys != self._standbys.get(worker, ()):
            self._standbys[worker] = history.standbys
            self.pool.standbys.keep_only(worker.id, [standby.pid for standby in history.standbys])

    def release(self, worker: Worker) -> WorkerProcess | None:
        """Take the worker's process away from it, if it has one, and return that. The pool still closes it."""
        if (process := self.by_worker.pop(worker, None)) is not None:
            del self.workers[process]
            self.poller.remove(process)
        return process

    def vacate(self, worker: Worker, makes_room: bool = False) -> None:
        """End a living process between two samples. A new one redoes the tasks whose replies have not been read."""
        worker.leave_process(makes_room)
        if worker.state is WorkerState.INTERRUPTED or worker.state is WorkerState.FAILED:
            self.by_worker[worker].close(_SECONDS_TO_FINISH)
        else:
            self.close(worker, _SECONDS_TO_FINISH)
            worker.go_down(worker.restart_at)

    def close(self, worker: Worker, grace: float = 0.0) -> None:
        if (process := self.release(worker)) is not None:
            process.close(grace)
