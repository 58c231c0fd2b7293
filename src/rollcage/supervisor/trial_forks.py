"""Makes trials quick under spawn and forkserver, by forking them from one spawned process that has the dataset.

That process is a template like the one under fork, but it has nothing of the training process. It is started for the
first trial, and is not used if it holds anything that forks would lose or share. `fork_trust` guards against what that
check cannot see.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
import os
import select
import socket
import time
from collections.abc import Callable, Sequence

from rollcage.records.protocol import Descriptors, WorkerConfig
from rollcage.supervisor.deaths import Deaths
from rollcage.supervisor.fork_trust import ForkTrust
from rollcage.supervisor.launcher import ProcessIdentity
from rollcage.supervisor.spares import Spares
from rollcage.supervisor.spawn_launcher import SpawnLauncher
from rollcage.supervisor.template import Template, become_template
from rollcage.transport import forks
from rollcage.transport.channel import socket_pair
from rollcage.worker import fork_safety
from rollcage.worker.fetch import reachable_from

_READY = b"+"
_START_SECONDS = 120.0


class TrialForks:
    """Implements `Launcher` for trials, once `has_started` has returned True and while `trust` is intact."""

    def __init__(
        self, spawner: SpawnLauncher, spares: Spares, identities: Sequence[ProcessIdentity], deaths: Deaths
    ) -> None:
        self.trust = ForkTrust(deaths)
        self._spawner = spawner
        self._spares = spares
        self._identities = identities
        self._template: Template | None = None
        self._pid: int | None = None
        self._starting: socket.socket | None = None
        """The template says on this socket that it is ready, or closes it to refuse."""
        self._start_by = 0.0

    def has_started(self, worker_id: int, seconds: float) -> bool:
        """Start the template if need be, wait for it at most that long, and return whether the wait is over."""
        if self._template is None:
            try:
                self._start(self._identities[worker_id])
            except OSError:
                self.give_up()
        if self._starting is not None:
            (poll := select.poll()).register(self._starting, select.POLLIN)
            if not (has_answered := poll.poll(seconds * 1000)) and time.monotonic() < self._start_by:
                return False
            if not has_answered or self._starting.recv(1) != _READY:
                self.give_up()
            self._stop_waiting()
        return True

    def _start(self, identity: ProcessIdentity) -> None:
        ours, theirs = socket_pair()
        self._starting, self._start_by = forks.not_inherited(ours), time.monotonic() + _START_SECONDS

        def spawn(end: socket.socket) -> int:
            self._pid = self._spawner.spawn(identity, _run_template, [end.fileno(), theirs.fileno()])
            self._spawner.count_reader()
            return self._pid

        with theirs:
            self._template = Template.started(spawn)
        self._spares.top_up(identity)  # Their imports run beside the template's.

    def _stop_waiting(self) -> None:
        if self._starting is not None:
            self._starting.close()
        self._starting = None

    def give_up(self) -> None:
        """Have every later trial spawned."""
        self.trust.is_intact = False
        self.close()

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        assert self._template is not None
        return self._template.launch(descriptors, identity)

    def exit_code(self, pid: int) -> int | None:
        assert self._template is not None
        return self._template.exit_code(pid)

    def maintain(self) -> None:
        """Do nothing, as a template that has died is noticed when it is needed."""

    def close(self) -> None:
        self._stop_waiting()
        if (pid := self._pid) is not None:
            self._pid = None
            self._spawner.kill(pid)
            if self._template is not None:
                self._template.close()


def _run_template(load_config: Callable[[], WorkerConfig], passed: Sequence[int]) -> None:
    """Load the dataset in the spawned process, and become a template if forks of it are safe."""
    end, answer = (socket.socket(fileno=descriptor) for descriptor in passed)
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    # Whatever goes wrong here also does in a spawned trial, which reports it.
    with contextlib.suppress(BaseException):
        config = load_config()
        config = dataclasses.replace(config, reachable=reachable_from(config))
        if fork_safety.obstacle(parent.pid, passed) is None:
            with answer:
                answer.sendall(_READY)
            become_template(config, parent.pid, end)
    answer.shutdown(socket.SHUT_RDWR)  # A process that an import has started may hold the socket too.
    os._exit(0)
