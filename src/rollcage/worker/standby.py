"""Keeps a sleeping copy of a stream's worker, from which a replacement replays only the last few batches.

A running generator cannot be saved, but a fork of its process has it, with any shuffle buffer. So the worker forks
between two batches, and hands the training process a socket to the copy. The copy answers the same requests as a
template does: it forks a new worker, and gives that one's exit code. It ends when the socket is closed.

A fork has only one thread, and shares pipes and sockets with the process that goes on. So no copy is made while the
dataset has any of those. Whether a copy is right is still shown by the checksums of its replay.

Workers may also claim their work from a counter or a queue in shared memory. A replay from a copy would not pass the
earlier claims, and so would not show that they cannot be repeated. So no copy is made once such memory has changed.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable

from rollcage.dataset import random_state
from rollcage.machine.processes import rename
from rollcage.records.protocol import Descriptors
from rollcage.transport.channel import Channel, Closed, socket_pair
from rollcage.transport.memory import forget_use
from rollcage.worker import fork_safety, inherited_files

NAME = "rollcage-copy"
"""`ps` shows a copy under this name."""
_LEAST_SECONDS = 0.25
_WORK_PER_FORK = 60
"""The worker loads for so many times as long as the last fork took, before it forks again. The pages that it then has
to copy and the end of the old copy cost about as much again as the fork."""


class StandbyMaker:
    """Makes the copies of one worker, whenever enough work has been done since the last."""

    def __init__(self, announce: Callable[[int, int], None], let_go: Callable[[], None]) -> None:
        """`announce` gets a copy's pid and socket. A copy calls `let_go` to close what belongs to its worker."""
        self._announce, self._let_go = announce, let_go
        self._at_start = fork_safety.Holdings.now()
        self._counters = fork_safety.small_shared_memory()
        self._counted = fork_safety.content_of(self._counters)
        self._seconds = self._interval = _LEAST_SECONDS
        self._batches = 0
        self._copies: list[int] = []

    def after_batch(self, seconds: float, batches_between: int) -> Descriptors | None:
        """Make a copy if one is due. This returns descriptors only in a new worker that a copy has forked."""
        self._seconds -= seconds
        self._batches += 1
        if self._seconds > 0 or self._batches < batches_between:
            return None
        self._seconds, self._batches = self._interval, 0
        self.reap()
        with contextlib.suppress(OSError):  # Without a copy, a death only takes a longer replay.
            if self.is_self_contained():
                return self._fork()
        return None

    def is_self_contained(self) -> bool:
        """Return whether the dataset has gained no thread, pipe or socket, and no shared counter has changed."""
        return not self._at_start.has_gained_any() and fork_safety.content_of(self._counters) == self._counted

    def leave_counters_unread(self) -> None:
        """Undo the traces of reading the shared counters, and do not read them for a while, so that other uses show."""
        self._seconds = max(self._seconds, _LEAST_SECONDS)
        for address, size in self._counters:
            forget_use(address, size)

    def _fork(self) -> Descriptors | None:
        began, generators, positions = time.perf_counter(), random_state.capture(), inherited_files.read_positions()
        for stream in (sys.stdout, sys.stderr):  # Otherwise a new worker would print what is buffered again.
            with contextlib.suppress(AttributeError, ValueError):
                stream.flush()
        ours, theirs = socket_pair()
        # A signal to the whole job must neither end a copy nor run the user's handlers in it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with ours, theirs:
                if not (pid := os.fork()):
                    ours.close()
                    descriptors = _sleep(theirs, self._let_go, positions)
                    random_state.restore(generators)  # Python seeds `random` anew in each fork.
                    self._copies = []
                    return descriptors
                self._seconds = self._interval = max(_LEAST_SECONDS, _WORK_PER_FORK * (time.perf_counter() - began))
                self._copies.append(pid)
                if not fork_safety.other_threads():  # A library that expects forks, like OpenBLAS, has ended its own.
                    self._announce(pid, ours.fileno())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return None

    def reap(self) -> None:
        """Collect the copies that the training process has let go."""
        self._copies = [pid for pid in self._copies if _exit_code(pid) is None]

    def end_all(self) -> None:
        """End the copies because the epoch is over, and begin to count the work of the next."""
        self.reap()
        for pid in self._copies:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        self._copies, self._seconds, self._batches = [], self._interval, 0
        self._counted = fork_safety.content_of(self._counters)


def _exit_code(pid: int) -> int | None:
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # The job reaps its children by itself.
        return 0
    return os.waitstatus_to_exitcode(status) if ended else None


def _sleep(end: socket.socket, let_go: Callable[[], None], positions: dict[int, int]) -> Descriptors:
    """Be a copy, and answer requests. This returns only in a new worker."""
    try:
        name = rename(NAME)
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are discarded.
        let_go()
        inherited_files.make_private(positions)
        channel = Channel(end)
        while (descriptors := _answer(channel)) is None:
            pass
        channel.close()
        inherited_files.make_private(positions)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if on_child is None else on_child)
        rename(name)
        return descriptors
    except BaseException as error:  # Nothing of the worker's may be finalised here.
        os._exit(0 if isinstance(error, Closed) else 1)


def _answer(channel: Channel) -> Descriptors | None:
    """Answer one request, which is a pid for its exit code, or anything else for a new worker."""
    while (message := channel.take()) is None:
        channel.read(wait=True)
    answer: int | OSError | None
    if isinstance(request := pickle.loads(message), int):
        answer = _exit_code(request)
    else:
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(channel.files.popleft()) for _ in Descriptors._fields]
            try:
                if not (answer := os.fork()):
                    return Descriptors(*(os.dup(file.fileno()) for file in files))
            except OSError as error:
                answer = error
    channel.send(pickle.dumps(answer))
    return None
