"""Owns the processes of one iterator, and the thread that watches them whatever the training loop is doing.

The thread only notices deaths and kills hung workers. Recovery happens inside `next()`. The thread holds no strong
reference to the dataset or the loader, or an abandoned iterator could never be collected.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import socket
import threading
import time
import weakref
from typing import Any, Protocol

from rollcage import _stdlib, _torch
from rollcage.capture.fork_threads import ThreadAtFork
from rollcage.records import log
from rollcage.records.incident import Frame
from rollcage.records.protocol import Resume, Start, Trial, WorkerConfig
from rollcage.supervisor.deaths import Deaths
from rollcage.supervisor.fork_launcher import ForkLauncher
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.immortal import Marking
from rollcage.supervisor.launcher import Launcher, ProcessIdentity, TemplateReplaced, poll_intervals, retry_start
from rollcage.supervisor.lost_locks import LostLocks
from rollcage.supervisor.memory_watch import MemoryWatch
from rollcage.supervisor.process import SNAPSHOT_THREAD, WorkerProcess
from rollcage.supervisor.spares import Spares
from rollcage.supervisor.spawn_launcher import SpawnLauncher
from rollcage.supervisor.standbys import Standbys
from rollcage.supervisor.stderr_relay import RelayShell
from rollcage.supervisor.trial_forks import TrialForks
from rollcage.transport import forks
from rollcage.transport.channel import socket_pair

GRACE_SECONDS = 5.0
"""Workers get this long to finish their current sample when they are stopped, as in torch."""
_IDLE_SECONDS = 0.05
_BEYOND_ALL_RANKS = 100_000


class Observer(Protocol):
    """Receives what the pool's thread notices. Its methods are called on that thread, except for `make_room`."""

    def make_room(self, worker: WorkerProcess) -> None:
        """End a worker if it can be replaced exactly, because a trial is about to use its id."""

    def awaits(self, worker: WorkerProcess) -> bool: ...

    def is_slow(self, worker: WorkerProcess, stack: tuple[Frame, ...]) -> None: ...

    def on_death(self, worker: WorkerProcess) -> None: ...

    def after_check(self) -> None:
        """Note that every process has been checked."""


class Pool:
    """Starts workers and trials, watches them from a thread, and ends them all when it is closed."""

    def __init__(
        self,
        config: WorkerConfig,
        context: Any,
        by_value: bool,
        limits: HangLimits,
        snapshotted: list[int],
        marking: Marking | None = None,
        first_workers: int | None = None,
    ) -> None:
        """Start the launcher and the watcher thread.

        `snapshotted` has the signatures of failures that need no further snapshot, and the pool adds to it.
        `first_workers` is how many are about to be started, if that is fewer than there may come to be.
        """
        _torch.require_recognised()
        _stdlib.require_recognised()
        self._snapshotted = snapshotted
        self.pid = os.getpid()
        self.start_method: str = context.get_start_method()
        self.forks = self.start_method == "fork"
        self._limits = limits
        self._tick = min(0.25, max(0.01, limits.quiet / 8))
        self._most_workers, self._first_workers = config.num_workers, first_workers or config.num_workers
        self._identities = [ProcessIdentity.issue() for _ in range(self._first_workers)]
        self._workers: list[WorkerProcess] = []
        self._observer: weakref.ref[Observer] | None = None
        self._closing = False
        self._deaths = Deaths()
        self._lost_locks = LostLocks(self._deaths)
        self._memory = MemoryWatch() if config.max_memory == "auto" else None
        self._relay_shell = RelayShell()
        self.standbys = Standbys()
        self.trial_forks: TrialForks | None = None
        """Under spawn and forkserver, this makes the trials of a map-style dataset quick."""
        self._launcher: Launcher
        if self.forks:
            self._launcher = ForkLauncher(config, marking)
        else:
            spawner = SpawnLauncher(config, context, by_value)
            # A bad sample takes two processes, one to confirm it and one to replace its worker.
            self._launcher = spares = Spares(spawner, self._deaths, wanted=1 if config.iterable else 2)
            if not config.iterable:
                self.trial_forks = TrialForks(spawner, spares, self._identities, self._deaths)
        with contextlib.ExitStack() as undo:
            undo.callback(self._launcher.close)
            self._wake_reader, self._wake_writer = (
                undo.enter_context(forks.not_inherited(end)) for end in socket_pair()
            )
            retry_start(self._start_watching)
            undo.pop_all()

    def _start_watching(self) -> None:
        """Start a new watcher thread. From Python 3.13 on, a thread that has failed to start cannot be tried again."""
        self._thread = threading.Thread(target=self._watch, name="rollcage-watch", daemon=True)
        self._thread.start()

    @property
    def threads_at_fork(self) -> list[ThreadAtFork]:
        """The threads of the process that the workers are forks of, first the one that made the fork."""
        return self._launcher.threads_at_fork if self.forks and isinstance(self._launcher, ForkLauncher) else []

    def report_to(self, observer: Observer) -> None:
        self._observer = weakref.ref(observer)

    def start(self, worker_id: int, job: Resume | Trial, as_fork: bool = False) -> WorkerProcess:
        """Start a worker or a trial, with `as_fork` from `trial_forks`. Raises OSError, TemplateLost, StandbyLost."""
        if isinstance(job, Trial) and (observer := self._observer and self._observer()):
            for holder in [worker for worker in self._workers if worker.holds_id(worker_id)]:
                observer.make_room(holder)
        if isinstance(job, Trial) and any(worker.holds_id(worker_id) for worker in self._workers):
            # The trial gets another id, or its worker_init_fn would overwrite what the running worker keeps under that
            # id. In a distributed job the id is far larger, as the next few may be those of another rank's workers.
            shift = self._most_workers if _torch.rank() is None else _BEYOND_ALL_RANKS
            job = dataclasses.replace(job, worker_id=worker_id + shift, workers=self._most_workers + shift)
        self._identities += [ProcessIdentity.issue() for _ in range(len(self._identities), worker_id + 1)]
        start = Start(worker_id=worker_id, parent_pid=self.pid, job=job)
        limits = self._limits
        if isinstance(job, Trial) and job.hang_seconds is not None:
            limits = HangLimits.of(job.hang_seconds, iterable=False, deadline=None)
        launcher = self.trial_forks if as_fork and self.trial_forks else self._launcher
        if isinstance(job, Resume) and job.standby is not None:
            launcher = self.standbys.get(worker_id, job.standby)
        worker = None
        while worker is None:
            with contextlib.suppress(TemplateReplaced):
                identity, threads = self._identities[worker_id], self.threads_at_fork
                worker = WorkerProcess(launcher, identity, start, limits, self._snapshotted, self._deaths, threads)
        self._workers = [*(other for other in self._workers if not other.closed), worker]
        self.wake_watcher()
        # This is done once for all the first workers. The watcher thread does it for later ones.
        if worker_id == self._first_workers - 1:
            self._hold_stderr()
        return worker

    def _hold_stderr(self) -> None:
        """Give the workers' standard error pipes to the shell that reads them if this process is killed."""
        pipes = [worker.stderr_tail for worker in self._workers if not worker.is_trial]
        self._relay_shell.hold([pipe for pipe in pipes if not pipe.ended])

    def set_limits(self, limits: HangLimits) -> None:
        """Change when a worker counts as hung, for the present workers and for later ones."""
        self._limits = limits
        for worker in self._workers:
            if not worker.is_trial:
                worker.clock.limits = limits

    def settle(self, seconds: float) -> None:
        """Wait until the workers have done all their tasks, so that a trial runs alone."""
        idle_since = time.monotonic()
        for _ in poll_intervals(seconds):
            if any(worker.is_at_work() for worker in self._workers):
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > _IDLE_SECONDS:
                return

    def renew_template(self, config: WorkerConfig) -> None:
        """Fork later workers from the training process as it is now."""
        assert isinstance(self._launcher, ForkLauncher)
        self._launcher.renew(config)

    def start_afresh(self) -> None:
        """Have every later worker and trial start as a new interpreter, with the dataset that the template has."""
        assert isinstance(self._launcher, ForkLauncher)
        self.start_method, self.forks, self._launcher.starts_afresh = "spawn", False, True

    def wake_watcher(self) -> None:
        """Have the thread look again at which descriptors to watch."""
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._closing:
            with log.guarded("watch the workers"):
                self._serve_descriptors()
                if (now := time.monotonic()) - last >= self._tick:
                    # A long gap means that the whole job was suspended, or that we could not get the GIL.
                    seconds, last = min(now - last, 2 * self._tick + 0.1), now
                    self._check(seconds)
                    self._launcher.maintain()
                    self.standbys.maintain()
                    self._hold_stderr()
                if self._memory is not None and now >= self._memory.due:
                    self._memory.check(self._workers)

    def _serve_descriptors(self) -> None:
        """Wait for up to one tick, passing on standard error and sending the messages that are queued."""
        poller, owners = select.poll(), {}
        for worker in self._workers:
            with contextlib.suppress(ValueError):  # The other thread may have closed it.
                if not worker.stderr_tail.ended:
                    poller.register(descriptor := worker.stderr_tail.pipe.fileno(), select.POLLIN)
                    owners[descriptor] = worker.stderr_tail.drain
                if worker.channel.backlog and not worker.closed:
                    poller.register(descriptor := worker.channel.fileno(), select.POLLOUT)
                    owners[descriptor] = worker.channel.flush
        poller.register(self._wake_reader, select.POLLIN)
        seconds = self._tick if self._memory is None else min(self._tick, self._memory.due - time.monotonic())
        for descriptor, _ in poller.poll(max(0.001, seconds) * 1000):
            if descriptor in owners:
                owners[descriptor]()
            elif not self._closing:
                self._wake_reader.recv(4096)

    def _check(self, seconds: float) -> None:
        observer = self._observer and self._observer()
        in_snapshot = any(worker.is_in_snapshot for worker in self._workers)
        workers = self._workers
        awaited = [worker for worker in workers if worker.is_trial or (observer and observer.awaits(worker))]
        for worker in workers:
            stack = worker.check(seconds, worker in awaited, may_read_stack=not in_snapshot)
            in_snapshot |= worker.is_in_snapshot
            if observer and not worker.is_trial and not worker.closed:
                with log.guarded("report on a worker"):
                    if stack is not None:
                        observer.is_slow(worker, stack)
                    if worker.failure:
                        observer.on_death(worker)
        for worker in self._lost_locks.overdue(seconds, workers, awaited):
            worker.end_as_hung()
        if observer:
            observer.after_check()

    def close(self) -> None:
        if self._closing or os.getpid() != self.pid:
            return
        self._closing = True
        if (thread := threading.current_thread()) is self._thread or thread.name == SNAPSHOT_THREAD:
            # The garbage collector called this on a thread of ours, possibly in the middle of a worker's check.
            threading.Thread(target=self._shut_down, name="rollcage-close").start()
        else:
            self._shut_down()

    def _shut_down(self) -> None:
        with contextlib.ExitStack() as stack:  # The stack runs every callback, even after a second Ctrl-C.
            stack.enter_context(self._wake_reader)
            stack.enter_context(self._wake_writer)
            stack.callback(self._thread.join, GRACE_SECONDS)
            stack.callback(self._launcher.close)
            if self.trial_forks is not None:
                stack.callback(self.trial_forks.close)
            stack.callback(self._relay_shell.close)
            stack.callback(self.standbys.close)
            for worker in self._workers:
                stack.callback(worker.close)
            self.wake_watcher()
            self.standbys.end_unused()
            for worker in self._workers:
                worker.ask_to_stop()
            deadline = time.monotonic() + GRACE_SECONDS
            for worker in self._workers:
                worker.wait(deadline - time.monotonic())
