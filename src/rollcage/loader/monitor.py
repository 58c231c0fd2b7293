"""Runs the thread that answers `rollcage top`, and that under `rollcage run` measures why the training loop waits.

A process has one such thread while any loader that it has iterated is alive. A pool's own thread would not do, because
there is none between epochs or without workers. A worker never has one, since recovery relies on its having no threads
of ours.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import select
import socket
import threading
import time
import weakref

import msgspec
from torch.utils.data import get_worker_info

from rollcage import _torch
from rollcage.capture import handler
from rollcage.loader.sightings import Watched
from rollcage.loader.wait_profile import WaitProfile
from rollcage.records import activity, events, job, log
from rollcage.records.activity import Activity, LoaderActivity, WorkerActivity
from rollcage.records.store import default_directory
from rollcage.transport import forks

_TICK_SECONDS = 0.25
_SEND_SECONDS = 1.0


class _Monitor:
    """Owns the thread and its socket."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._pause = _TICK_SECONDS
        self._loaders: list[weakref.ref[Watched]] = []
        self._rank: int | None = None
        self._thread: threading.Thread | None = None
        self._store = default_directory()
        self._listener: socket.socket | None = None
        self._profile: WaitProfile | None = None

    def follow(self, loader: Watched) -> None:
        self._rank = _torch.rank()
        if events.VARIABLE in os.environ:
            self._profile = self._profile or WaitProfile()
            self._profile.follow(loader, self._rank)
        if self._store != default_directory():
            self._stop()
        with self._lock:
            loaders = [*(other for other in self._alive() if other is not loader), loader]
            self._loaders = [weakref.ref(one, self._on_collected) for one in loaders]
            if self._thread is None:
                with contextlib.suppress(OSError, RuntimeError):  # The next epoch tries again.
                    self._start()

    def _alive(self) -> list[Watched]:
        return [loader for reference in self._loaders if (loader := reference()) is not None]

    def _on_collected(self, _: object) -> None:
        if self._thread is not None and os.getpid() == self._pid:
            self._stop(if_unused=True)

    def _start(self) -> None:
        self._store = default_directory()
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(forks.not_inherited(socket.socket(socket.AF_UNIX)))
            listener.bind(f"\0{activity.prefix_for(self._store)}{os.getpid()}-{secrets.token_hex(4)}")
            listener.listen()
            listener.setblocking(False)
            thread = threading.Thread(target=self._run, args=[listener], name="rollcage-monitor", daemon=True)
            thread.start()
            self._thread, self._listener = thread, listener
            undo.pop_all()

    def _stop(self, if_unused: bool = False) -> None:
        with self._lock:
            thread, listener = self._thread, self._listener
            if thread is None or listener is None or (if_unused and self._alive()):
                return
            self._thread = None
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        if thread is not threading.current_thread():
            thread.join(_SEND_SECONDS)

    def finish(self) -> None:
        self._stop()
        if self._profile is not None:
            with log.guarded("report why the loop waited"):
                self._profile.report()

    def _is_needed(self) -> bool:
        with self._lock:
            # A spawned process may have iterated a loader in its imports, before it knew that it is a worker.
            return self._thread is threading.current_thread() and not handler.settings.worker

    def _run(self, listener: socket.socket) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        with log.guarded("follow the loaders for `rollcage top`"), listener, contextlib.ExitStack() as ending:
            if self._profile is not None:
                ending.callback(self._profile.pause)
            while True:
                is_asked = bool(poller.poll(self._pause * 1000))
                if not self._is_needed():
                    return
                if is_asked:
                    self._answer(listener)
                self._pause = self._look()

    def _look(self) -> float:
        """Look at every loader, and return the seconds until that is due again."""
        loaders = self._alive()
        for loader in loaders:
            for watch in loader.watches():
                if not watch.setup().num_workers:  # Otherwise the pool's thread keeps the times.
                    loader.pace.seconds_waiting(watch.sightings()[0].state == "loading")
        return _TICK_SECONDS if self._profile is None else self._profile.look(loaders, _TICK_SECONDS)

    def _answer(self, listener: socket.socket) -> None:
        """Send one line to a process of the same user, or of root. Nothing is ever read from it."""
        try:
            connection = forks.not_inherited(listener.accept()[0])
        except OSError:  # The process may be out of descriptors, and then the request stays pending.
            time.sleep(_TICK_SECONDS)
            return
        with connection, contextlib.suppress(OSError):
            if activity.peer_of(connection)[1] in (0, os.geteuid()):
                answer = Activity(loaders=[self._activity_of(loader) for loader in self._alive()])
                connection.settimeout(_SEND_SECONDS)
                connection.sendall(json.dumps(msgspec.to_builtins(answer)).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _activity_of(self, loader: Watched) -> LoaderActivity:
        watches, pace = loader.watches(), loader.pace
        is_awaited = any(watch.is_awaited() for watch in watches)
        workers = [
            WorkerActivity(
                worker=one.worker,
                pid=one.pid,
                state=one.state,
                sample=one.name() if one.state == "loading" else None,
                seconds=one.seconds,
                memory_bytes=one.memory_bytes(),
            )
            for watch in watches
            for one in sorted(watch.sightings(), key=lambda one: one.worker or 0)
        ]
        return LoaderActivity(
            job=job.job_id(),
            pid=os.getpid(),
            rank=self._rank,
            loader=loader.description or "",
            epoch=max(0, loader.epochs - 1),
            in_epoch=pace.in_epoch or is_awaited,
            seconds_waiting=pace.seconds_waiting(is_awaited),
            seconds_unused=0.0 if is_awaited else time.perf_counter() - pace.last_call,
            statistics=loader.statistics(with_states=False),
            workers=workers,
        )


_monitors: dict[int, _Monitor] = {}
"""This has the monitor of this process under its pid. A forked child has no use for its parent's."""


def forget() -> None:
    """Stop reporting on the loaders so far, as if this process had just begun."""
    if (monitor := _monitors.pop(os.getpid(), None)) is not None:
        monitor.finish()


def follow(loader: Watched) -> None:
    """Report on a loader from now on, for as long as it is alive. Call this as each of its epochs begins."""
    if handler.settings.worker or get_worker_info() is not None:
        return
    monitor = _monitors.get(os.getpid()) or _monitors.setdefault(os.getpid(), _Monitor())
    job.at_exit(monitor.finish, priority=15)
    monitor.follow(loader)
