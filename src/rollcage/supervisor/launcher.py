"""What every way of starting workers offers."""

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
"""The exit code of a process that ended after whoever could have told us how."""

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
    """What `multiprocessing.current_process()` shows in a worker. Datasets derive seeds from it."""

    name: str
    identity: tuple[int, ...]

    @classmethod
    def issue(cls) -> ProcessIdentity:
        process = multiprocessing.Process()
        return cls(process.name, _stdlib.process_identity(process))

    def process(self, context: Any, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
        """A daemon process that wears this badge, and uses up no number that torch's workers would not."""
        process = _stdlib.uncounted_process(context, target=target, args=args, name=self.name, daemon=True)
        _stdlib.set_process_identity(process, self.identity)
        return process


class Launcher(Protocol):
    def launch(self, ends: Descriptors, identity: ProcessIdentity) -> int:
        """Start a process that runs `loop.main`, and return its pid."""

    def exit_code(self, pid: int) -> int | None:
        """As `Process.exitcode`, without waiting. It is given once; after that the pid is forgotten."""

    def maintain(self) -> None:
        """Called now and then on the pool's thread."""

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
    """For polling a process's end: at once, then at growing intervals until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.0003
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(pause * 1.2, 0.05))
        yield
