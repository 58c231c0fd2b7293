"""Implements the template, a copy of the training process at `iter(loader)` from which workers are forked.

By the time of a crash the training process has changed the dataset, opened its lazy handles and started
threads, so a replacement forked from it would be a different worker. The template is single-threaded,
runs no dataset code, and only answers requests.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from rollcage import _stdlib
from rollcage.capture import fork_threads
from rollcage.capture.fork_threads import ThreadAtFork
from rollcage.machine.processes import ExitWatch, rename
from rollcage.records.protocol import Descriptors, Start, Trial, WorkerConfig
from rollcage.supervisor.immortal import Marking
from rollcage.supervisor.launcher import UNKNOWN_STATUS, ProcessIdentity, TemplateLost, poll_intervals
from rollcage.transport import forks
from rollcage.transport.channel import Channel, Closed, socket_pair
from rollcage.worker import inherited_files, new_interpreter, serve
from rollcage.worker.fetch import reachable_from

_ANSWER_SECONDS = 60
_EXIT_SECONDS = 5.0
_NAME = "rollcage-fork"
"""`ps` shows the template under this name."""
_COPY = "copy"


class Template:
    """Sends requests from the training process to one template."""

    @classmethod
    def take(cls, config: WorkerConfig, marking: Marking | None = None) -> Template:
        """Fork a template from this process as it is now. It applies the marking before it forks a worker."""
        if multiprocessing.current_process().daemon:
            raise AssertionError("daemonic processes are not allowed to have children; use num_workers=0 here")
        config = dataclasses.replace(config, reachable=reachable_from(config))
        threads: list[ThreadAtFork] = []
        template = cls.started(lambda end: _fork(config, marking, threads, end))
        template.threads_at_fork = threads
        return template

    def copy(self) -> Template:
        """Return another template, which does not depend on this one. Raises OSError or TemplateLost."""
        template = self.started(lambda end: self._ask(_COPY, (end.fileno(),)))
        template.threads_at_fork = self.threads_at_fork
        return template

    @classmethod
    def started(cls, start: Callable[[socket.socket], int]) -> Template:
        """Return the template that `start` makes. That is given one end of a socket, and returns the pid."""
        ours, theirs = socket_pair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(forks.not_inherited(ours))
            template = cls(ours, start(theirs))
            undo.pop_all()
        return template

    def __init__(self, end: socket.socket, pid: int) -> None:
        self.threads_at_fork: list[ThreadAtFork] = []
        self._channel = forks.not_inherited(Channel(end))
        self._channel.limit_waits(1)
        self._lock = threading.RLock()
        self._lost = False
        self._process = ExitWatch(pid)

    def has_died(self) -> bool:
        return self._process.is_over()

    def _ask(self, request: object, descriptors: tuple[int, ...] = ()) -> Any:
        with self._lock:
            if self._lost:
                raise TemplateLost
            # It counts as lost until the answer is in. After an interruption, a late answer would be taken for that of
            # the next request.
            self._lost = True
            with contextlib.suppress(Closed):
                self._channel.send(pickle.dumps(request), descriptors)
                # The waits are counted and not timed, so that suspending the job is safe.
                for _ in range(_ANSWER_SECONDS):
                    # A fork on another thread may hold its end of the socket.
                    if not self._channel.read(wait=True) and self.has_died():
                        break
                    if (message := self._channel.take()) is not None:
                        self._lost = False
                        if isinstance(answer := pickle.loads(message), OSError):
                            raise answer
                        return answer
            raise TemplateLost

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity, afresh: bool = False) -> int:
        pid: int = self._ask((identity, afresh), descriptors)
        return pid

    def exit_code(self, pid: int) -> int | None:
        try:
            code: int | None = self._ask(pid)
        except TemplateLost:
            return _exit_code_of_orphan(pid)
        return code

    def let_go(self) -> None:
        """Have the template end, without waiting for that."""
        self._lost = True
        self._channel.hang_up()

    def close(self) -> None:
        self.let_go()
        with self._lock:
            self._channel.close()
        if not any(self.has_died() for _ in poll_intervals(_EXIT_SECONDS)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)
            any(self.has_died() for _ in poll_intervals(_EXIT_SECONDS))
        # The wait fails if this template is a copy, and so not our child, or if the job reaps its children itself.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._process.pid, os.WNOHANG)


def _exit_code_of_orphan(pid: int) -> int | None:
    """Return the exit code of a worker whose template has died, or None while it runs."""
    if not ExitWatch(pid).is_over():
        return None
    with contextlib.suppress(ChildProcessError):  # Orphans come to us if we are a container's first process.
        if (ended := os.waitpid(pid, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(ended[1])
    return UNKNOWN_STATUS


@contextlib.contextmanager
def _without_stray_pipes() -> Iterator[None]:
    """Close the two pipes that `multiprocessing` leaves open when its fork fails.

    The template has only one thread, so they have the lowest descriptors that were free before.
    """
    with contextlib.ExitStack() as probes:
        free = [probes.enter_context(open(os.devnull, "rb", 0)).fileno() for _ in range(4)]
    try:
        yield
    except OSError:
        for descriptor in free:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        raise


def _fork(config: WorkerConfig, marking: Marking | None, threads: list[ThreadAtFork], end: socket.socket) -> int:
    """Fork a template, and add to `threads` those that this process has at that moment."""
    for stream in (sys.stdout, sys.stderr):  # Otherwise every worker would print what is buffered again.
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()
    parent, collecting = ExitWatch(os.getpid()), gc.isenabled()
    positions = inherited_files.read_positions(reachable_from(config).descriptors)
    # The template always keeps signals blocked, because one sent to the whole job must neither end it nor run the
    # user's handlers in it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.disable()
    try:
        threads += fork_threads.threads_now()
        pid = os.fork()
        if not pid:
            # A child that collected the parent's dead CUDA events or pinned tensors would abort.
            gc.freeze()
            _Server(config, parent, mask, collecting, positions).run(end, marking)
        return pid
    finally:
        if collecting:
            gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _import_image_readers() -> None:
    """Import what Pillow would at its first image. That would cost each of perhaps 200 workers 17 ms and 6 MiB."""
    if (image := sys.modules.get("PIL.Image")) is not None:
        with contextlib.suppress(Exception):
            image.preinit()
        gc.freeze()


def become_template(config: WorkerConfig, parent: int, end: socket.socket) -> NoReturn:
    """Turn this spawned process into a template, whose forks report the start method that it was started by."""
    multiprocessing.current_process().daemon = False  # Otherwise it would not be allowed children.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    positions = inherited_files.read_positions()
    server = _Server(config, ExitWatch(parent), mask, gc.isenabled(), positions)
    server.start_method = multiprocessing.get_start_method()
    gc.disable()
    gc.freeze()
    server.run(end)


class _Server:
    """Runs in the template, and answers requests to fork a worker, to copy itself or to give an exit code."""

    def __init__(
        self, config: WorkerConfig, parent: ExitWatch, mask: Any, collecting: bool, positions: dict[int, int]
    ) -> None:
        self.start_method = "fork"
        self._config = config
        self._parent = parent
        self._mask = mask
        self._collecting = collecting
        self._positions = positions
        self._launched = 0
        self._children: dict[int, Any] = {}
        self._copy: int | None = None

    def run(self, end: socket.socket, marking: Marking | None = None) -> NoReturn:
        try:
            self._name = rename(_NAME)
            if self._config.seeds_batches:
                _import_image_readers()
            if marking is not None:
                marking.apply()
            self._ignored_children = signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN
            if self._ignored_children:  # The kernel would discard the workers' exit statuses.
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            while True:
                end = self._serve(forks.not_inherited(Channel(end)))
        finally:
            try:
                for child in self._children.values():
                    child.kill()
                for child in self._children.values():
                    child.join(1)
                self._reap_copy()
            finally:
                os._exit(0)

    def _serve(self, channel: Channel) -> socket.socket:
        """Answer requests. This returns only in a new copy of the template, with that copy's socket."""
        # Starting a process polls all known children, and the ones known so far are our parent's.
        _stdlib.forget_all_children()
        channel.limit_waits(1)
        while True:
            if (message := channel.take()) is None:
                if not channel.read(wait=True) and self._parent.is_over():
                    raise Closed
                continue
            answer: int | OSError | None
            try:
                if isinstance(request := pickle.loads(message), tuple):
                    answer = self._launch(channel, *request)
                elif request == _COPY:
                    with channel.files.popleft() as file:
                        if not (answer := self._fork_copy()):
                            return socket.socket(fileno=os.dup(file.fileno()))
                else:
                    answer = self._exit_code(request)
            except OSError as error:
                answer = error
            channel.send(pickle.dumps(answer))

    def _fork_copy(self) -> int:
        self._reap_copy()
        pid = self._copy = os.fork()
        if not pid:
            # Close these and no others, because the user's fork handlers may just have opened files.
            for child in self._children.values():
                for descriptor in _stdlib.descriptors_kept_for(child):
                    os.close(descriptor)
            self._children, self._copy = {}, None
        return pid

    def _reap_copy(self) -> None:
        if self._copy is not None and os.waitpid(self._copy, os.WNOHANG)[0]:
            self._copy = None

    def _launch(self, channel: Channel, identity: ProcessIdentity, afresh: bool) -> int:
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(channel.files.popleft()) for _ in Descriptors._fields]
            descriptors = Descriptors(*(file.fileno() for file in files))
            child = identity.process(multiprocessing.get_context("fork"), self._run_worker, (descriptors, afresh))
            with _without_stray_pipes():
                child.start()
        self._launched += 1
        pid: int = child.pid
        self._children[pid] = child
        return pid

    def _run_worker(self, descriptors: Descriptors, afresh: bool) -> None:
        """Undo the template's changes to this new fork, and run a worker in it."""
        rename(self._name)
        multiprocessing.set_start_method(self.start_method, force=True)
        if self._ignored_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if self._collecting:
            gc.enable()
        if afresh:
            os.dup2(descriptors.stderr, 2)
            inherited_files.make_private(self._positions)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            new_interpreter.exec_new(self._config, None, descriptors, "configured")

        def get_config(start: Start) -> WorkerConfig:  # This is called once the worker has its own signal handlers.
            # A stream's first workers may divide a file among themselves by sharing its position.
            shares = self._config.iterable and self._launched < self._config.num_workers
            if not (start.job.shares_files if isinstance(start.job, Trial) else shares):
                inherited_files.make_private(self._positions)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            return self._config

        serve.main(get_config, descriptors)

    def _exit_code(self, pid: int) -> int | None:
        code: int | None = self._children[pid].exitcode
        if code is not None:
            self._children.pop(pid).close()
        return code
