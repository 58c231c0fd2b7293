"""Defines what the ways of starting workers have in common."""

from __future__ import annotations

import errno
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from rollcage import _stdlib
from rollcage.records import log
from rollcage.records.protocol import Descriptors

UNKNOWN_STATUS = 1 << 16
"""This stands for the exit code of a process whose parent had died, so that nobody could collect the real one."""

_START_PAUSES = (0.1, 0.4, 1.5, 3.0, 5.0, 10.0, 20.0, 20.0)
_T = TypeVar("_T")


class TemplateLost(RuntimeError):
    """No more workers can be made as they were at `iter(loader)`."""

    def __str__(self) -> str:
        return "The process that workers are forked from was killed. Look for what ends processes, and start again."


class TemplateReplaced(Exception):
    """The template died during a launch.

    Launch from the spare with new descriptors, because a process may already have been forked with the old ones.
    """


class ProcessIdentity(NamedTuple):
    """Holds what `multiprocessing.current_process()` shows in a worker. Datasets derive seeds from it."""

    name: str
    numbers: tuple[int, ...]

    @classmethod
    def issue(cls) -> ProcessIdentity:
        """Take the name and number that `multiprocessing` would give its next process."""
        process = multiprocessing.Process()
        return cls(process.name, _stdlib.process_identity(process))

    def process(self, context: Any, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        """Return a daemon process with this identity, without using up a number that torch's workers would not."""
        process = _stdlib.uncounted_process(context, target=target, args=args, name=self.name, daemon=True)
        _stdlib.set_process_identity(process, self.numbers)
        return process


class Launcher(Protocol):
    """Starts the processes of one pool, and collects their exit codes."""

    def launch(self, descriptors: Descriptors, identity: ProcessIdentity) -> int:
        """Start a process that runs `serve.main`, and return its pid."""

    def exit_code(self, pid: int) -> int | None:
        """Return the exit code as `Process.exitcode` does, without waiting. After that, the pid is forgotten."""

    def maintain(self) -> None:
        """Do any periodic work. The pool's thread calls this."""

    def close(self) -> None: ...


def retry_start(start: Callable[[], _T]) -> _T:
    """Start a process or a thread, trying for a minute while the system has none to give."""
    for pause in _START_PAUSES:
        try:
            return start()
        except (OSError, RuntimeError) as error:
            no_thread = isinstance(error, RuntimeError) and str(error) == "can't start new thread"
            if not no_thread and getattr(error, "errno", None) not in (errno.EAGAIN, errno.ENOMEM):
                raise
            log.say_once(
                "no processes",
                f"a loader cannot start its workers ({error}), and keeps trying for a minute. The usual causes are "
                "too little memory and a limit on processes (ulimit -u, the container's pids limit).",
            )
        time.sleep(pause)
    return start()


def poll_intervals(seconds: float) -> Iterator[None]:
    """Yield at once, and then at growing intervals until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.0003
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(pause * 1.2, 0.05))
        yield
