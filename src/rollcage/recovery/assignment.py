"""Which worker gets the next task. Each rule gives the tasks to the same workers as torch's loader would."""

from __future__ import annotations

from collections.abc import Sequence

from rollcage.recovery.state import PENDING, Worker, WorkerState

SLOW_SECONDS = 0.1
"""A worker whose last batch took longer than this is not given the tasks of a slow one."""


class InOrder:
    """The workers take turns, so that the batches can be handed out in the sampler's order."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.turn = 0
        """The id of the worker that is considered first for the next task."""
        self._workers = workers

    def begin_at(self, turn: int) -> None:
        self.turn = turn

    def next_worker(self) -> Worker | None:
        """Return the worker for the next task, or None if every stream has ended."""
        workers = self._workers
        for _ in workers:
            worker = workers[self.turn]
            self.turn = (self.turn + 1) % len(workers)
            if worker.is_active:
                return worker
        return None


class AnyOrder(InOrder):
    """With `in_order=False`, a worker that has its share of the tasks or is stuck on a slow one loses its turn."""

    def __init__(self, workers: Sequence[Worker], prefetch_factor: int) -> None:
        super().__init__(workers)
        self._most_tasks = prefetch_factor * len(workers)

    def next_worker(self) -> Worker | None:
        active = sum(worker.is_active for worker in self._workers)
        turn, fallback = self.turn, None
        for _ in range(active):
            worker = super().next_worker()
            assert worker is not None
            is_stuck = worker.stuck_on is not None and worker.stuck_on.state is PENDING
            if worker.load < self._most_tasks // active and not is_stuck:
                return worker
            if fallback is None or not is_stuck:
                fallback = worker
        self.turn = turn
        return fallback


def is_worth_relieving(slow: Worker, quick: Sequence[Worker]) -> bool:
    """Return whether to move the tasks that wait behind a slow one. That is of no use where all samples are slow."""
    has_room = any(not other.tasks or other.seconds < SLOW_SECONDS for other in quick)
    return has_room and slow.stuck_on is not slow.tasks[0] and slow.has_only_plain_tasks_waiting


def with_most_room(workers: Sequence[Worker], most_tasks: int) -> Worker | None:
    """Return the worker for the next task where any may take it, or None if none has room.

    One without a process gets a single task, which is what makes recovery start a new one.
    """
    chosen, fewest = None, most_tasks
    for worker in workers:
        if (tasks := len(worker.tasks)) >= fewest or worker.state is WorkerState.FAILED:
            continue
        if not tasks:
            return worker
        if worker.is_working and worker.stuck_on is not worker.tasks[0]:
            chosen, fewest = worker, tasks
    return chosen


def least_busy(workers: Sequence[Worker]) -> Worker:
    return min(workers, key=lambda worker: len(worker.tasks))
