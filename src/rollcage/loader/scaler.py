"""Carries out `Policy.max_workers`: measures each period, and adds or removes the workers that `Scaling` chooses.

It runs on the training loop's thread, inside `next()`. The workers always have the ids from 0 up, so one is added or
removed only at the end of their list, and an id is used again only after its process has ended. Each call starts or
closes only a few processes, so that batches keep coming meanwhile.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import deque

import psutil

from rollcage.capture import resources
from rollcage.loader.headroom import Headroom
from rollcage.loader.processes import Processes
from rollcage.loader.tally import Tally
from rollcage.machine import share
from rollcage.records import log, words
from rollcage.records.protocol import Resume, WorkerConfig
from rollcage.recovery.decisions import RestartState
from rollcage.recovery.history import MapHistory
from rollcage.recovery.scaling import SHORTEST_PERIOD, Period, Room, Scaling
from rollcage.recovery.state import Worker, WorkerState
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import GRACE_SECONDS
from rollcage.supervisor.process import WorkerProcess

_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_PER_CALL = 0.02
_SECONDS_WHILE_ADDING = 0.002
_STARTED_AT_FIRST = 4
_SECONDS_BETWEEN_WEIGHINGS = 2.0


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
        self._fewest = self._wanted = len(workers)
        self._ending: list[tuple[WorkerProcess, float]] = []
        """The processes of removed workers, each with the time at which it is killed if it has not exited."""
        self._starting: deque[WorkerProcess] = deque()
        """These processes get no task until they have been set up, so that a failure to start costs no batch."""
        self._next_look = self._next_weighing = 0.0
        self._began: float | None = None
        """When the period began. It is None while the number of workers is changing."""
        self._before = tally
        self._times_before: dict[int, tuple[float, float]] = {}
        self._has_begun = scaling.workers is None

    @property
    def staying(self) -> list[Worker]:
        """The workers that get new tasks. Any others are removed once the loop has had all their batches."""
        return self._workers[: self._wanted]

    @property
    def seconds_to_next_step(self) -> float | None:
        """How long the loop may wait before it calls `adjust` again, if that is sooner than for any other reason."""
        return _SECONDS_WHILE_ADDING if len(self._workers) < self._wanted else None

    def begin_epoch(self) -> None:
        self._want(self._wanted)
        if self._has_settled():
            self._begin_period()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def adjust(self, tasks_left: float) -> list[Worker]:
        """Take the next step towards the right number of workers, and return those that have been removed.

        `tasks_left` is how many of the epoch's tasks no worker has yet, as far as that is known.
        """
        if not self._has_begun:  # The epoch before has shown how many help.
            self._has_begun = True
            self._want(min(self._scaling.workers or 0, self._room(tasks_left).most))
        elif self._began is None:
            if self._has_settled():
                self._begin_period()
        elif tasks_left and (period := self._end_period(self._began)) is not None:
            self._weigh()
            self._want(self._scaling.choose(period, self._room(tasks_left)))
        until = time.monotonic() + _SECONDS_PER_CALL
        removed = self._remove(until)
        self._add(until)
        self._next_look = time.monotonic() + (0.0 if self._has_yet_to_start else _SECONDS_BETWEEN_LOOKS)
        return removed

    # A period is measured.

    def _has_settled(self) -> bool:
        """Return whether just the wanted workers are at work."""
        return len(self._workers) >= self._wanted and not any(worker.tasks for worker in self._workers[self._wanted :])

    def _begin_period(self) -> None:
        self._began, self._before = time.monotonic(), dataclasses.replace(self._tally)
        self._times_before = self._times()

    def _times(self) -> dict[int, tuple[float, float]]:
        """Return how long each process has had a core, with the commands that it has run, and has waited for one."""
        times = {}
        for process in self._processes.by_worker.values():
            with contextlib.suppress(psutil.Error, OSError):
                times[process.pid] = sum(psutil.Process(process.pid).cpu_times()[:4]), share.seconds_queued(process.pid)
        return times

    def _end_period(self, began: float) -> Period | None:
        """If the period is long enough, begin the next, and return what has been measured."""
        now, before, workers = self._tally, self._before, len(self.staying)
        seconds = time.monotonic() - began - (now.recovering - before.recovering)
        batches, working = now.batches - before.batches, now.working - before.working
        if batches < workers or seconds < max(SHORTEST_PERIOD, working / batches):
            return None
        cpu, queued, at_start = 0.0, 0.0, self._times_before
        self._begin_period()
        for pid, times in self._times_before.items():
            earlier = at_start.get(pid, (0.0, 0.0))
            cpu, queued = cpu + times[0] - earlier[0], queued + times[1] - earlier[1]
        waiting, busy = (now.waited - before.waited) / seconds, min(workers, working / seconds)
        return Period(workers, seconds, batches, waiting, busy, cpu / seconds, queued / seconds)

    def _weigh(self) -> None:
        """Measure what one more worker would take, by the two that have done most. That takes milliseconds per GiB."""
        if (began := time.monotonic()) < self._next_weighing:
            return
        processes = self._processes.by_worker
        if used := sorted(filter(lambda worker: worker.made, processes), key=lambda worker: worker.made)[-2:]:
            own = max(resources.unshared_bytes(processes[worker].pid) for worker in used)
            self._scaling.bytes_each = own + (self._config.prefetch_factor + 1) * self._tally.batch_bytes
            self._next_weighing = began + max(_SECONDS_BETWEEN_WEIGHINGS, 200 * (time.monotonic() - began))

    def _room(self, tasks_left: float) -> Room:
        workers, cores = len(self.staying), self._headroom.cores
        if self._tally.has_cuda:  # Each worker takes GPU memory, and the loop may still hold its tensors.
            return Room(workers, workers, cores)
        added = self._headroom.added_workers(workers - self._fewest, self._scaling.bytes_each)
        most = int(min(self._config.num_workers, self._fewest + added, workers + tasks_left))
        return Room(self._fewest, most, cores, step=8 if self._processes.pool.forks else 2)

    # Workers come and go.

    def _want(self, count: int) -> None:
        if (count := max(count, self._fewest)) != self._wanted:
            self._wanted, self._began = count, None
        for worker in self._workers:
            worker.set_active(worker.id < count)

    def _add(self, until: float) -> None:
        while self._starting and self._take_on_first():
            pass
        # Few are tried at first, in case they all fail.
        at_once = max(_STARTED_AT_FIRST, 2 * (len(self._workers) - self._fewest))
        try:
            while self._has_yet_to_start and len(self._starting) < at_once and time.monotonic() < until:
                worker_id = len(self._workers) + len(self._starting)
                self._starting.append(self._processes.pool.start(worker_id, Resume(init_worked=True)))
        except (OSError, TemplateLost) as error:
            # Some are given up, because recovery needs processes too.
            self._give_up((len(self._workers) + len(self._starting)) * 3 // 4, f"it could not be started ({error})")
            self._scaling.note_refusal(self._wanted)

    @property
    def _has_yet_to_start(self) -> bool:
        return len(self._workers) + len(self._starting) < self._wanted and not self._ending

    def _take_on_first(self) -> bool:
        """Make a worker of the first process that is starting, if it has finished its set-up. Return whether it has."""
        process = self._starting[0]
        if (failure := process.failure) is not None:
            how = failure.signal or next(reversed(failure.message.splitlines()), "") or failure.kind
            self._give_up(len(self._workers), f"worker {process.worker_id} failed as it started ({how})")
            self._scaling.note_failed_start(self._wanted, is_lasting=failure.kind == "exit")
            return False
        if process.current_step().stage != "idle":
            return False
        worker = Worker(len(self._workers), MapHistory(), RestartState())
        self._processes.adopt(worker, self._starting.popleft())
        self._workers.append(worker)
        return True

    def _give_up(self, count: int, why: str) -> None:
        while self._starting:
            self._end(self._starting.pop())
        self._want(min(count, len(self._workers)))
        text = f"max_workers could not add a worker, because {why}. The loader goes on with {self._wanted}."
        log.say_once("no more workers", words.printable(text))

    def _end(self, process: WorkerProcess) -> None:
        process.ask_to_stop()
        self._ending.append((process, time.monotonic() + GRACE_SECONDS))

    def _remove(self, until: float) -> list[Worker]:
        for process, deadline in self._ending:
            if (now := time.monotonic()) < until and (now >= deadline or process.wait(0)):
                process.close()
        self._ending, removed = [pair for pair in self._ending if not pair[0].closed], []
        while len(self._workers) > self._wanted and time.monotonic() < until and self._can_go(self._workers[-1]):
            removed.append(self._workers.pop())
            if (released := self._processes.release(removed[-1])) is not None:
                self._end(released)
        return removed

    def _can_go(self, worker: Worker) -> bool:
        """Return whether the loop has had all the worker's batches, and no death of its has yet to be reported."""
        if worker.load or worker.state is WorkerState.INTERRUPTED:
            return False
        return (process := self._processes.by_worker.get(worker)) is None or not process.has_failed()
