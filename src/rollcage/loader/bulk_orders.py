"""Orders the batches of a quick stream hundreds at a time, once each of its workers has said that it can be.

Each batch still has its own task and its own reply, so recovery is the same. But both sides now get through many
before they sleep. A worker that makes a large batch after all waits until the loop has taken it, and the loader goes
back to one order for each batch.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator

from rollcage.loader.epoch import Epoch
from rollcage.loader.processes import Processes
from rollcage.records import protocol
from rollcage.recovery.assignment import InOrder
from rollcage.recovery.state import PENDING, Task, Worker

MOST_EACH = 256
"""A worker has at most this many tasks."""
_ORDERED_AT_ONCE = TAKEN_AT_ONCE = 64


class BulkOrders:
    """Submits the tasks of one iterator in place of the iterator itself, while `is_on`."""

    def __init__(self, workers: list[Worker], processes: Processes, usual: int) -> None:
        """`usual` is how many tasks a worker has at other times."""
        self.is_on = False
        self.awaited: set[int] = set()
        """A worker waits until the loop has taken the task with each of these serial numbers."""
        self._workers, self._processes, self._usual = workers, processes, usual
        self._quick: set[Worker] = set()
        self._has_ordered = False
        self._most, self._fewest = MOST_EACH, MOST_EACH - _ORDERED_AT_ONCE
        """Once a worker is down to the fewest tasks, they are all given more."""

    @property
    def is_deep(self) -> bool:
        """Whether every worker has many tasks, as it does from the first bulk order until a large batch."""
        return self._has_ordered and self._most == MOST_EACH

    def note_quick(self, worker: Worker) -> None:
        self._quick.add(worker)
        self.is_on = self.is_on or all(one in self._quick or one.history.exhausted for one in self._workers)

    def note_large(self, serial: int) -> None:
        self.awaited.add(serial)
        self._most, self._fewest = self._usual, self._usual - 1

    def is_held_up(self, worker: Worker) -> bool:
        """Return whether the worker may be waiting for the loop, and not the loop for the worker."""
        return bool(self.awaited) and worker.load > len(worker.tasks)

    def after_take(self, taken: Task) -> bool:
        """Note that the loop has taken a task, and return whether it is time for `order_more`."""
        worker = self._workers[taken.worker_id]
        if self.awaited and taken.serial in self.awaited:
            self.awaited.remove(taken.serial)
            if worker.is_working:
                self._processes.order(worker, protocol.GO_ON, 0, None)
        return worker.load <= self._fewest

    def order_more(
        self, payload: bytes, queue: deque[Task], turns: InOrder, serials: Iterator[int], epoch: Epoch
    ) -> list[Worker]:
        """Add whole rounds of tasks to the queue, and send them. Returns the workers that need a process for theirs."""
        active = [worker for worker in self._workers if worker.is_active]
        in_turn = [worker for _ in active if (worker := turns.next_worker()) is not None]
        rounds = self._most - min((worker.load for worker in active), default=self._most)
        self._has_ordered = True
        to_send: dict[Worker, list[int]] = {}
        stalled = []
        for worker in itertools.chain.from_iterable(itertools.repeat(in_turn, rounds)):
            queue.append(task := Task(worker.id, next(serials), protocol.TASK, payload, epoch.count_task()))
            if worker.add(task):
                to_send.setdefault(worker, []).append(task.serial)
            elif task.state is PENDING:
                stalled.append(worker)
        for worker, own in to_send.items():
            self._processes.order(worker, protocol.TASKS, 0, (own, payload))
        return stalled
