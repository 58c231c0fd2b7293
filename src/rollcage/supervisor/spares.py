"""Keeps spawned processes ready once a worker has died, so that the next that is needed has done its imports.

A spare is an ordinary spawned process that was started early. It gets its identity and loads the dataset only when it
is put to use, so it makes the same batches as one that is started then.

Replacements are never forked from a process that has the imports. Forks would share whatever an import has made for
one process, such as a scratch file or a generator seeded by the system, and their batches could be silently wrong.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import pickle
import socket
import sys
import threading
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rollcage import _stdlib
from rollcage.records.incident import Frame
from rollcage.records.messages import is_users
from rollcage.records.protocol import Descriptors, WorkerConfig
from rollcage.supervisor.deaths import Deaths
from rollcage.supervisor.launcher import ProcessIdentity, TemplateReplaced
from rollcage.supervisor.spawn_launcher import SpawnLauncher, run_worker
from rollcage.transport import forks
from rollcage.transport.channel import Channel, Closed, socket_pair


class _Spare(NamedTuple):
    """Describes a process that waits to be used, with the identity under which it does its imports."""

    pid: int
    identity: ProcessIdentity
    channel: Channel


class Spares:
    """Implements `Launcher` with a spare if one fits, and otherwise with a process that is spawned then."""

    def __init__(self, spawner: SpawnLauncher, deaths: Deaths, wanted: int) -> None:
        self._spawner = spawner
        self._deaths = deaths
        self._wanted = wanted
        self._lock = threading.RLock()
        self._waiting: list[_Spare] = []

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        with self._lock:
            if (spare := self._take(identity)) is None:
                pid = self._spawner.launch(descriptors, identity)
            else:
                pid = self._use(spare, descriptors, identity)
            # A process that failed as it started would only be followed by spares that do the same.
            if any(not failure.booting for failure in list(self._deaths.latest.values())):
                self.top_up(identity)
            return pid

    def _take(self, identity: ProcessIdentity) -> _Spare | None:
        """Return the oldest spare that can have this identity. One that cannot is ended."""
        while self._waiting:
            if (spare := self._waiting.pop(0)).identity == identity or not self._names_matter:
                return spare
            self._end(spare)
        return None

    def _use(self, spare: _Spare, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        try:
            spare.channel.send(pickle.dumps(identity), descriptors)
        except BaseException as error:
            self._end(spare)
            if isinstance(error, Closed):  # It has died while it waited, which is no worker's death.
                raise TemplateReplaced from None
            raise
        spare.channel.close()
        self._spawner.count_reader()
        return spare.pid

    @functools.cached_property
    def _names_matter(self) -> bool:
        """Return whether the user's modules may read the process's name as they are imported."""
        modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
        for file in {vars(module).get("__file__") for module in modules}:
            with contextlib.suppress(OSError):
                if (
                    isinstance(file, str)
                    and is_users(Frame("", file))
                    and b"current_process" in Path(file).read_bytes()
                ):
                    return True
        return False

    def top_up(self, identity: ProcessIdentity) -> None:
        """Start the spares that are missing, as far as the system allows."""
        with self._lock, contextlib.suppress(OSError):
            while len(self._waiting) < self._wanted:
                ours, theirs = socket_pair()
                with theirs, contextlib.ExitStack() as undo:
                    undo.callback((channel := forks.not_inherited(Channel(ours))).close)
                    pid = self._spawner.spawn(identity, _wait_to_be_used, [theirs.fileno()])
                    self._waiting.append(_Spare(pid, identity, channel))
                    undo.pop_all()

    def _end(self, spare: _Spare) -> None:
        spare.channel.close()
        self._spawner.kill(spare.pid)

    def exit_code(self, pid: int) -> int | None:
        return self._spawner.exit_code(pid)

    def maintain(self) -> None:
        """Do nothing, as a spare that has died is noticed when it is needed."""

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as stack:
            stack.callback(self._spawner.close)
            for spare in self._waiting:
                stack.callback(self._end, spare)
            self._waiting, self._wanted = [], 0


def _wait_to_be_used(load_config: Callable[[], WorkerConfig], passed: Sequence[int]) -> None:
    """Wait in a spare for an identity and a worker's descriptors, and then run that worker or trial."""
    with contextlib.closing(Channel(socket.socket(fileno=passed[0]))) as channel:
        try:
            while (message := channel.take()) is None:
                channel.read(wait=True)
        except (Closed, KeyboardInterrupt):
            return
        descriptors = [os.dup(file.fileno()) for file in channel.files]
    identity, process = pickle.loads(message), multiprocessing.current_process()
    process.name = identity.name
    _stdlib.set_process_identity(process, identity.numbers)
    run_worker(load_config, descriptors)
