"""Holds the standby copies that the workers of a stream have made of themselves. `worker/standby.py` explains them."""

from __future__ import annotations

import contextlib
import io
import os
import socket
import threading
from collections.abc import Container

from rollcage.records.protocol import Descriptors
from rollcage.supervisor.launcher import ProcessIdentity, TemplateLost, poll_intervals
from rollcage.supervisor.template import Template


class StandbyLost(Exception):
    """The copy that a worker was to come from has ended."""


class Standby:
    """Implements `Launcher` by asking one copy to fork."""

    def __init__(self, end: io.FileIO, pid: int) -> None:
        with end:
            self._template = Template(socket.socket(fileno=os.dup(end.fileno())), pid)
        self._running: set[int] = set()
        self.is_wanted = True

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        try:
            self._running.add(pid := self._template.launch(descriptors, identity))
        except TemplateLost:
            raise StandbyLost from None
        return pid

    def exit_code(self, pid: int) -> int | None:
        if (code := self._template.exit_code(pid)) is not None:
            self._running.discard(pid)
        return code

    @property
    def _may_end(self) -> bool:
        """This is true once the copy is not wanted, unless it has yet to give a worker's exit code."""
        return not self.is_wanted and not self._running

    def maintain(self) -> None:
        if self._may_end:
            self._template.let_go()

    def is_ending(self) -> bool:
        return self._may_end and not self._template.has_died()

    def is_over(self) -> bool:
        return self._may_end and self._template.has_died()

    def close(self) -> None:
        self._template.close()


class Standbys:
    """Keeps the copies of one pool, by the worker's id and the copy's pid."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._all: dict[tuple[int, int], Standby] = {}

    def add(self, worker_id: int, pid: int, end: io.FileIO) -> None:
        with self._lock:
            self._all[worker_id, pid] = Standby(end, pid)

    def get(self, worker_id: int, pid: int) -> Standby:
        if (standby := self._all.get((worker_id, pid))) is None:
            raise StandbyLost
        return standby

    def keep_only(self, worker_id: int, pids: Container[int]) -> None:
        with self._lock:
            for (owner, pid), standby in self._all.items():
                if owner == worker_id and pid not in pids:
                    standby.is_wanted = False
                    standby.maintain()

    def maintain(self) -> None:
        with self._lock:
            for key, standby in list(self._all.items()):
                standby.maintain()
                if standby.is_over():
                    self._all.pop(key).close()

    def end_unused(self) -> None:
        """End the copies that have no running worker, and wait for that, so that their own workers can reap them."""
        with self._lock:
            for worker_id in {owner for owner, _ in self._all}:
                self.keep_only(worker_id, ())
        for _ in poll_intervals(1.0):
            if not any(standby.is_ending() for standby in list(self._all.values())):
                return

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as stack:
            while self._all:
                stack.callback(self._all.popitem()[1].close)
