"""Carries out `Policy.max_workers`: measures each period, and adds or removes the workers that `Scaling` chooses.

It runs on the training loop's thread, inside `next()`. The workers always have the ids from 0 up, so one is added or
removed only at the end of their list, and an id is used again only after its process has ended.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time

import psutil

from rollcage.capture import resources
from rollcage.loader.headroom import Headroom
from rollcage.loader.processes import Processes
from rollcage.loader.tally import Tally
from rollcage.records import log
from rollcage.records.protocol import Resume, WorkerConfig
from rollcage.recovery.decisions import RestartState
from rollcage.recovery.history import MapHistory
from rollcage.recovery.scaling import SHORTEST_PERIOD, Period, Room, Scaling
from rollcage.recovery.state import Worker, WorkerState
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import GRACE_SECONDS
from rollcage.supervisor.process import WorkerProcess

_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_PER_WEIGHING = 10.0


class Scaler:
    """Changes the number of workers of one iterator."""

    def __init__(
        self,
        config: WorkerConfig,
        scaling: Scaling,
        processes: Processes,
        workers: list[Worker],
        headroom: Headroom,
        tally: Tally,
    ) -> None:
        self._config, self._scaling, self._processes = config, scaling, processes
        self._workers, self._headroom, self._tally = workers, headroom, tally
        self.staying = list(workers)
        """These workers get new tasks. Any others are removed once the loop has had all their batches."""
        self._fewest = len(workers)
        self._ending: list[WorkerProcess] = []
        self._booting: list[WorkerProcess] = []
        self._next_look = self._next_weighing = 0.0
        self._worker_bytes = 0
        self._has_begun = False
        self._begin_period()

    def begin_epoch(self) -> None:
        self._go_to(len(self.staying))
        self._begin_period()

    def _begin_period(self) -> None:
        self._began, self._before, self._cpu_before = time.monotonic(), dataclasses.replace(self._tally), self._cpu()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def adjust(self, tasks_left: int) -> list[Worker]:
        """Change the number of workers if it is time, and return those that have been removed.

        `tasks_left` is how many tasks could be given to new workers now.
        """
        if not self._has_begun and self._tally.batches:  # The limits are known only once there is a batch.
            self._has_begun = True
            self._go_to(min(self._scaling.workers or 0, self._room(tasks_left).most))
        elif self._booting:  # A new interpreter takes seconds to start, which say nothing about its rate.
            self._booting = [one for one in self._booting if one.is_live and one.current_step().booting]
            if not self._booting and not self._processes.pool.forks:
                self._begin_period()
        elif (period := self._period()) is not None and tasks_left:
            self._go_to(self._scaling.choose(period, self._room(tasks_left)))
            self._begin_period()
        removed = self._remove_finished()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return removed

    # A period is measured.

    def _cpu(self) -> dict[int, float]:
        """Return the processor time of each worker's process, with that of the commands which it has waited for."""
        seconds = {}
        for process in self._processes.by_worker.values():
            with contextlib.suppress(psutil.Error, OSError):
                seconds[process.pid] = sum(psutil.Process(process.pid).cpu_times()[:4])
        return seconds

    def _period(self) -> Period | None:
        """Return what has been measured, if the period is long enough."""
        now, before, workers = self._tally, self._before, len(self.staying)
        seconds = time.monotonic() - self._began - (now.recovering - before.recovering)
        if seconds < SHORTEST_PERIOD or now.batches - before.batches < workers:
            return None
        cpu = sum(used - self._cpu_before.get(pid, 0.0) for pid, used in self._cpu().items())
        waited, working = now.waited - before.waited, now.working - before.working
        return Period(
            workers, seconds, now.batches - before.batches, waited / seconds, working / seconds, cpu / seconds
        )

    def _room(self, tasks_left: int) -> Room:
        processes, workers = self._processes, len(self.staying)
        if time.monotonic() >= self._next_weighing:  # This takes milliseconds for each GiB.
            self._next_weighing = time.monotonic() + _SECONDS_PER_WEIGHING
            oldest = sorted(processes.by_worker, key=lambda worker: worker.made)[-2:]
            sizes = [resources.unshared_bytes(processes.by_worker[worker].pid) for worker in oldest]
            self._worker_bytes = max(sizes, default=self._worker_bytes)
        each = self._worker_bytes + (self._config.prefetch_factor + 1) * self._tally.batch_bytes
        added = self._headroom.added_workers(workers - self._fewest, each)
        most = min(self._config.num_workers, self._fewest + added, workers + tasks_left)
        if self._tally.has_cuda:  # Each worker takes GPU memory, and the loop may still hold its tensors.
            return Room(workers, workers, self._headroom.cores)
        return Room(self._fewest, most, self._headroom.cores, step=4 if processes.pool.forks else 2)

    # Workers come and go.

    def _go_to(self, count: int) -> None:
        count = max(count, self._fewest)
        if is_growing := count > len(self._workers):
            self._end_removed(GRACE_SECONDS)
        try:
            while len(self._workers) < count:
                worker = Worker(len(self._workers), MapHistory(), RestartState())
                self._processes.launch(worker, Resume())
                self._workers.append(worker)
                self._booting.append(self._processes.by_worker[worker])
        except (OSError, TemplateLost) as error:
            # Some are given up, because recovery needs processes too.
            count = max(self._fewest, len(self._workers) * 3 // 4)
            self._scaling.note_refusal(count)
            log.say_once("no more workers", f"a loader can start no more workers ({error}), and goes on with {count}.")
        self.staying = self._workers[:count]
        for worker in self._workers:
            worker.set_active(worker.id < count)
        if is_growing:
            self._begin_period()

    def _remove_finished(self) -> list[Worker]:
        removed = []
        while len(self._workers) > len(self.staying) and self._can_go(worker := self._workers[-1]):
            removed.append(self._workers.pop())
            if (process := self._processes.release(worker)) is not None:
                process.ask_to_stop()
                self._ending.append(process)
        self._end_removed(0.0)
        return removed

    def _can_go(self, worker: Worker) -> bool:
        """Return whether the loop has had all the worker's batches, and no death of its has yet to be reported."""
        if worker.load or worker.state is WorkerState.INTERRUPTED:
            return False
        return (process := self._processes.by_worker.get(worker)) is None or not process.has_failed()

    def _end_removed(self, grace: float) -> None:
        """Close the processes that have exited. With a `grace`, close them all."""
        for process in self._ending:
            if grace or process.wait(0):
                process.close(grace)
        self._ending = [process for process in self._ending if not process.closed]
