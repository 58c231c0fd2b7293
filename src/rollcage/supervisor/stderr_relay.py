"""Keeps standard error open for the commands that a dataset leaves running.

A worker's standard error is a pipe to the training process, and whatever the worker starts inherits it. Once the
pipe has no reader, the next write kills such a command with SIGPIPE, whereas under torch it would finish. So a pipe
that still has writers when its worker is closed is given to a `cat`, which ends when the last of them does.

A training process that is killed can give nothing away. For that case one idle shell holds all the workers' pipes,
and starts a `cat` for each when the training process has gone.
"""

from __future__ import annotations

import contextlib
import io
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rollcage.capture.stderr_tail import StderrTail
from rollcage.transport import forks

# Opening the pipe anew gives `cat` a descriptor that blocks, which ours does not.
_SCRIPT = 'cd /; read -r line; for pipe do cat "/proc/self/fd/$pipe" >&2 & done'


class _Shell:
    """Runs a shell that starts a `cat` for each pipe once it reads a line, or the end of its input.

    It is not started by `subprocess`, which waits for a pipe of its own to close. If another thread forked at that
    moment, as one that iterates another loader does, the wait would last as long as that fork runs.
    """

    def __init__(self, descriptors: Sequence[int], echo: bool) -> None:
        """Start the shell with these pipes. Raises OSError."""
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_CLOSE, other) for other in _inheritable()]
        for descriptor in descriptors:  # Copying one there and back makes it inheritable in the child alone.
            actions += [(os.POSIX_SPAWN_DUP2, descriptor, 1), (os.POSIX_SPAWN_DUP2, 1, descriptor)]
        actions += [(os.POSIX_SPAWN_OPEN, output, os.devnull, os.O_WRONLY, 0) for output in ([1] if echo else [1, 2])]
        read_end, write_end = os.pipe()
        with io.FileIO(read_end, "r"), contextlib.ExitStack() as undo:
            self._input = undo.enter_context(forks.not_inherited(io.FileIO(write_end, "w")))
            self._pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _SCRIPT, "rollcage-stderr", *map(str, descriptors)],
                {"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
                file_actions=[*actions, (os.POSIX_SPAWN_DUP2, read_end, 0)],
                setpgroup=0,  # A command in a group of its own outlives a signal to the job's group too.
            )
            undo.pop_all()

    def pass_on(self) -> None:
        with self._input, contextlib.suppress(OSError):
            self._input.write(b"\n")
            os.waitpid(self._pid, 0)

    def end(self) -> None:
        with self._input, contextlib.suppress(OSError):
            if not os.waitpid(self._pid, os.WNOHANG)[0]:  # This raises if the job has reaped it, and the pid is free.
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _inheritable() -> Iterator[int]:
    """Yield the descriptors that native code has left open to children, such as a process group's sockets."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                yield descriptor


def pass_on(stderr_tail: StderrTail) -> None:
    """Have another process read the pipe of a worker that has ended, if anything can still write to it."""
    if not stderr_tail.ended:
        with contextlib.suppress(OSError):
            _Shell([stderr_tail.pipe.fileno()], stderr_tail.echo).pass_on()


class RelayShell:
    """Keeps a shell ready to take over the workers' pipes if the training process is killed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shell: _Shell | None = None
        self._held: list[StderrTail] = []
        self._closed = False

    def hold(self, wanted: list[StderrTail]) -> None:
        """Make sure that the shell has these pipes. If there is no shell to be had, the job goes on without."""
        with self._lock:
            if self._closed or all(pipe in self._held for pipe in wanted):
                return
            self._held = wanted
            with contextlib.suppress(OSError), contextlib.ExitStack() as copies:
                descriptors = [copies.enter_context(copy).fileno() for pipe in wanted if (copy := pipe.copy())]
                self._replace(_Shell(descriptors, echo=True))

    def _replace(self, shell: _Shell | None) -> None:
        former, self._shell = self._shell, shell
        if former is not None:
            former.end()

    def close(self) -> None:
        with self._lock:
            self._closed, self._held = True, []
            self._replace(None)
