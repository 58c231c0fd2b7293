"""Keeps what a pool has to know about the processes that it has lost."""

from __future__ import annotations

from dataclasses import dataclass, field

from rollcage.records.failure import Failure


@dataclass
class Deaths:
    """Records the abrupt ends of one pool's processes."""

    count: int = 0
    """This goes up whenever a worker or a trial fails or is killed."""
    latest: dict[int, Failure] = field(default_factory=dict)
    """This has the latest failure of each worker, by its id."""
    previous: dict[int, Failure] = field(default_factory=dict)
    """This has the one before that."""

    def is_repeat(self, worker_id: int) -> bool:
        """Return whether the worker's last two processes failed in the same way on the same sample of one task."""
        if (previous := self.previous.get(worker_id)) is None:
            return False
        return previous.serial == self.latest[worker_id].serial and previous.is_at_same_place_as(self.latest[worker_id])

    def add(self, worker_id: int | None, failure: Failure) -> None:
        """Record a failure. A trial's has no `worker_id`."""
        self.count += 1
        if worker_id is not None:
            if worker_id in self.latest:
                self.previous[worker_id] = self.latest[worker_id]
            self.latest[worker_id] = failure
