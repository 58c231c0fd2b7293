"""Collects a job's events in `rollcage run`. It also notes when a rank vanishes, which no other process can."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from rollcage.machine.processes import ExitWatch
from rollcage.records import nesting

_SYS_PIDFD_OPEN = 434
_MOST_EVENT_BYTES = 16 << 20
_libc = ctypes.CDLL(None)


class _ExitOrder:
    """Tells in which order processes have ended.

    A launcher may end the other ranks before we next look, but epoll lists descriptors in the order in which they
    became ready.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._pids: dict[int, int] = {}

    def watch(self, pid: int) -> None:
        # This is a raw system call because conda's Python lacks os.pidfd_open. The call fails if the process is gone,
        # and before Linux 5.3.
        if not self.awaits(pid) and (descriptor := _libc.syscall(_SYS_PIDFD_OPEN, pid, 0)) >= 0:
            self._pids[descriptor] = pid
            self._epoll.register(descriptor, select.EPOLLIN)

    def in_order(self) -> list[int]:
        """Return the pids of the processes that have ended since the last call, earliest first."""
        ended = []
        for descriptor, _ in self._epoll.poll(0):
            ended.append(self._pids.pop(descriptor))
            self._epoll.unregister(descriptor)
            os.close(descriptor)
        return ended

    def awaits(self, pid: int) -> bool:
        return pid in self._pids.values()

    def close(self) -> None:
        self._epoll.close()
        while self._pids:
            os.close(self._pids.popitem()[0])


class JobLog:
    """Owns the temporary file that a job's processes append their events to, and reads it into `events`."""

    def __init__(self) -> None:
        """Create the file. Raises OSError if there is no temporary folder to write in."""
        self._file = tempfile.NamedTemporaryFile(prefix="rollcage-", suffix=".events", buffering=0)  # noqa: SIM115
        self.path = self._file.name
        self.events: list[dict[str, Any]] = []
        self._unread = b""
        self._ranks: dict[int, tuple[ExitWatch, int]] = {}
        self._exits = _ExitOrder()

    def update(self) -> None:
        """Read the new events, and add one for each rank that has ended without reporting its exit."""
        # /proc shows a zombie while its threads are still leaving, so it decides only where there is no pidfd.
        gone = [pid for pid, (watch, _) in self._ranks.items() if not self._exits.awaits(pid) and watch.is_over()]
        gone += [pid for pid in self._exits.in_order() if pid in self._ranks]
        # The file is read after that check, so that a rank which reported its exit is not taken to have vanished.
        for line in self._new_lines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                nesting.check_json(text := line.decode("ascii"))
                self._take(json.loads(text))
        for pid in gone:
            if pid in self._ranks:
                self.events.append(
                    {"event": "vanished", "pid": pid, "rank": self._ranks.pop(pid)[1], "at": time.time()}
                )

    def _new_lines(self) -> Iterator[bytes]:
        while chunk := self._file.read(1 << 20):
            *lines, self._unread = (self._unread + chunk).split(b"\n")
            yield from lines
            if len(self._unread) > _MOST_EVENT_BYTES:
                self._unread = b"?"  # The rest of that line is then not JSON, so it is ignored.

    def _take(self, event: dict[str, Any]) -> None:
        pid = int(event["pid"])
        if event["event"] == "loader" and event["rank"] is not None:
            self._ranks[pid] = ExitWatch(pid), event["rank"]
            self._exits.watch(pid)
        elif event["event"] == "exit":  # Only an exit ends the watch, because a rank may survive an incident.
            self._ranks.pop(pid, None)
        self.events.append(event)

    def close(self) -> None:
        self._exits.close()
        with contextlib.suppress(OSError):
            self._file.close()
