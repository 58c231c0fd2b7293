"""Watches the memory that the whole job shares, and has grown workers replaced before it runs out.

Under Kubernetes one out-of-memory kill ends every process of the container, so it can only be prevented. The pool's
thread calls this. While there is memory to spare, it reads a few small files every second or two.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from rollcage.machine import cgroups
from rollcage.recovery import growth
from rollcage.supervisor.process import WorkerProcess

_FASTEST_GROWTH = 4 << 30
"""The next reading comes before the reserve could be reached at so many bytes per second."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_REST_PER_MEASUREMENT = 10
"""Measuring large workers is slow, so the pause after that is at least this many times as long."""
_RATE_SECONDS = 0.5
"""The rate of growth is measured over at least this long, because memory is taken and freed in bursts."""


class MemoryWatch:
    """Implements `max_worker_memory="auto"` for the limits of the cgroup and of the machine."""

    def __init__(self) -> None:
        self.due = time.monotonic() + _SHORTEST_PAUSE
        self._earlier: tuple[float, int] | None = None
        self._rate = self._batch_seconds = 0.0
        self._leaving: set[WorkerProcess] = set()

    def check(self, processes: Sequence[WorkerProcess]) -> None:
        """Read how much memory is spare, and if that is too little, ask the workers that have grown most to leave."""
        began = time.monotonic()
        self.due = began + _LONGEST_PAUSE
        if (room := cgroups.least_room()) is None:
            return
        workers = [process for process in processes if process.is_live and not process.is_trial]
        self._leaving.intersection_update(workers)
        self._note_rate(began, room.spare)
        self._batch_seconds = max([self._batch_seconds / 2, *(worker.task_seconds for worker in workers)])
        wanted = growth.reserve(room.limit, self._rate, self._batch_seconds)
        pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, (room.spare - wanted) / _FASTEST_GROWTH))
        if room.spare < wanted:
            growths = {worker: worker.growth() for worker in workers}
            for worker in growth.to_replace(room.spare, wanted, growths, self._leaving):
                self._leaving.add(worker)
                worker.ask_to_make_room(growths[worker])
        self.due = began + max(pause, (time.monotonic() - began) * _REST_PER_MEASUREMENT)

    def _note_rate(self, now: float, spare: int) -> None:
        if self._earlier is None:
            self._earlier = now, spare
        elif (seconds := now - self._earlier[0]) >= _RATE_SECONDS:
            # A replacement frees memory without ending the leak, so an earlier rate is forgotten only gradually.
            self._rate = max((self._earlier[1] - spare) / seconds, self._rate * 0.8)
            self._earlier = now, spare
