"""Follows what the workers of one iterator spend their time on, from their status pages."""

from __future__ import annotations

import contextlib
import functools
import pickle
import struct
import time
import weakref
from collections.abc import Hashable

from rollcage.loader.processes import Processes
from rollcage.loader.record import LoaderRecord
from rollcage.loader.sightings import Sighting, name_of
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.records.waiting import Setup
from rollcage.recovery.state import Worker
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport.tasks import keys_in
from rollcage.worker.status_page import BLOCKED, COLLATE, FETCH, POSITION, REPLAYED, SERIAL, STAGE


class ActivityWatch:
    """Looks at the workers from any thread. It changes nothing, and the loader's record refers to it only weakly."""

    def __init__(self, config: WorkerConfig, policy: Policy, record: LoaderRecord, processes: Processes) -> None:
        self._config, self._policy, self._record, self._processes = config, policy, record, processes
        self._steps: dict[int, tuple[Hashable, float]] = {}
        """This says since when each process of a stream has been on its record, which its stage does not show."""
        record.add_watch(self)
        record.pace.note_launch(functools.partial(_seconds_of_first_batch, weakref.ref(processes)))

    def look(self) -> None:
        """Note whether the training loop is waiting and which records are in hand, so as to know since when."""
        self._record.pace.seconds_waiting(self.is_awaited())
        if self._config.iterable:
            self._steps = {one.pid: (one.step, time.monotonic() - one.seconds) for one in self.sightings()}

    def close(self) -> None:
        """Note that the workers are about to be ended."""
        self._record.remove_watch(self)

    def setup(self) -> Setup:
        config, policy = self._config, self._policy
        return Setup(
            num_workers=config.num_workers,
            iterable=config.iterable,
            seeds_batches=config.seeds_batches,
            can_seed_batches=config.can_seed_batches,
            max_workers=policy.max_workers if config.seeds_batches else None,
        )

    def is_awaited(self) -> bool:
        return self._processes.poller.is_waiting

    def streams_ended(self) -> int:
        if not self._config.iterable:
            return 0
        return self._config.num_workers - sum(not one.history.exhausted for one in self._processes.by_worker.copy())

    def sightings(self) -> list[Sighting]:
        found = []
        for worker, process in self._processes.by_worker.copy().items():
            with contextlib.suppress(OSError, ValueError, struct.error):  # Another thread has closed the process.
                found.append(self._sighting(worker, process))
        return found

    def _sighting(self, worker: Worker, process: WorkerProcess) -> Sighting:
        place, seconds = process.place()
        stage, step = place[STAGE], (place, process.record_in_hand() if self._config.iterable else None)
        if step[1]:
            seen, since = self._steps.get(process.pid, (None, 0.0))
            seconds = time.monotonic() - since if seen == step else 0.0
        if not process.is_live:
            state, seconds = "recovering", 0.0
        elif stage < FETCH or place[REPLAYED]:
            state = "starting" if worker.open_incident is None else "recovering"
        else:
            state = "loading" if stage < BLOCKED else "idle"
        return Sighting(
            worker=worker.id,
            pid=process.pid,
            thread=process.pid,
            state=state,
            batch=place[SERIAL],
            step=step,
            seconds=seconds,
            is_on_sample=state == "loading" and stage == FETCH,
            name=functools.partial(self._name, worker, process, place),
            memory_bytes=process.memory_bytes,
        )

    def _name(self, worker: Worker, process: WorkerProcess, place: tuple[int, ...]) -> str | None:
        with contextlib.suppress(Exception):  # The task may be over, and the status page is only a hint.
            task = next(task for task in worker.tasks.copy() if task.serial == place[SERIAL])
            if task.number is None:
                return None
            if place[STAGE] != FETCH:
                return f"{'collating' if place[STAGE] == COLLATE else 'sending'} batch {task.number}"
            if self._config.iterable:
                return process.record_in_hand() or f"batch {task.number}"
            keys = keys_in(pickle.loads(task.payload), self._config.batched)
            return name_of(self._config.dataset, keys if place[POSITION] < 0 else [keys[place[POSITION]]])
        return None


def _seconds_of_first_batch(processes: weakref.ref[Processes]) -> float:
    """Return the longest time that a worker has reported for a batch, or infinity if that is not known."""
    workers = alive.by_worker if (alive := processes()) else ()
    return max((worker.seconds for worker in workers if worker.made), default=float("inf"))
