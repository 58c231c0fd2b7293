"""Takes a snapshot of a running process with pystack: every thread's stack, with its Python variables.

Only the inspector process imports pystack.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import time
from collections.abc import Callable

import msgspec

from rollcage.capture.report import Report

SECONDS = 10.0

_MOST_THREADS = 64
_MOST_FRAMES = 200
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class PythonFrame(msgspec.Struct):
    """Describes one Python frame as pystack saw it."""

    function: str
    file: str
    line: int
    entry: bool
    """This is true if native code entered the interpreter here."""
    shim: bool
    """This is true for a frame that the interpreter inserts for its own use."""
    variables: dict[str, str]


class NativeFrame(msgspec.Struct):
    """Describes one native frame as pystack saw it."""

    address: int
    function: str
    file: str
    line: int
    module: str


class SeenThread(msgspec.Struct):
    """Holds the stacks of one thread, outermost frame first."""

    id: int
    name: str | None
    holds_gil: bool
    python: list[PythonFrame]
    native: list[NativeFrame]


class Snapshot(msgspec.Struct):
    """Holds all that the inspector adds to a report."""

    threads: list[SeenThread] = []
    missing: str | None = None
    """This says why there are no threads, or why they lack variables or native frames."""
    core: str | None = None

    @classmethod
    def of(cls, report: Report) -> Snapshot:
        return report.record("snapshot", cls)

    def thread(self, thread_id: int | None) -> SeenThread | None:
        return next((thread for thread in self.threads if thread.id == thread_id), None)


def take(pid: int, native: bool, seconds: float = SECONDS) -> Snapshot:
    """Take the fullest snapshot that the time and the permission to use ptrace allow."""
    deadline = time.monotonic() + seconds
    # Stopping the process needs ptrace, and waits for ever on one in uninterruptible sleep. Locals can take
    # seconds, as pystack copies each mapping that it looks into, and its cache holds only 50 MB.
    threads = _in_child(lambda: _threads(pid, stop=True, native=native, with_locals=True), seconds * 0.7)
    if threads:
        return Snapshot(threads)
    in_time = (left := deadline - time.monotonic()) > seconds * 0.4
    threads = _in_child(lambda: _threads(pid, stop=False, native=False, with_locals=in_time), left) or []
    if not in_time:
        missing = "the snapshot ran out of time, so locals are missing"
    elif threads:
        missing = "ptrace is not allowed here, so other threads lack native frames"
    else:
        missing = "the process could not be read (ptrace is not allowed?), so locals are missing"
    return Snapshot(threads, missing)


def take_without_stopping(pid: int) -> Snapshot:
    """Take Python frames only, without stopping or signalling the process, which would interrupt its system calls."""
    return Snapshot(_in_child(lambda: _threads(pid, stop=False, native=False, with_locals=False), SECONDS) or [])


def _in_child(work: Callable[[], list[SeenThread]], seconds: float) -> list[SeenThread] | None:
    """Run `work` in a child, and return its result, or None if it fails or takes too long.

    A child is used because ending the tracer is what releases the traced process.
    """
    read_end, write_end = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(seconds) + 2)  # The alarm ends the child if its parent is killed first.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # pystack's messages would only confuse our users.
            _keep_freed_memory()
            with open(write_end, "w") as pipe:
                json.dump(msgspec.to_builtins(work()), pipe)
        finally:
            os._exit(0)
    os.close(write_end)
    deadline, data = time.monotonic() + seconds, b""
    with open(read_end, "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0] and (more := pipe.read(1 << 20)):
            data += more
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    with contextlib.suppress(ValueError, msgspec.ValidationError):
        return msgspec.convert(json.loads(data), list[SeenThread])
    return None


def _keep_freed_memory() -> None:
    """Have malloc reuse large blocks. pystack may copy one mapping hundreds of times, and new pages double the cost."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _threads(pid: int, stop: bool, native: bool, with_locals: bool) -> list[SeenThread]:
    from pystack.engine import NativeReportingMode, get_process_threads

    mode = NativeReportingMode.ALL if native else NativeReportingMode.OFF
    return [
        SeenThread(
            id=thread.tid,
            name=thread.name,
            holds_gil=thread.holds_the_gil > 0,
            python=[
                PythonFrame(
                    function=frame.code.scope,
                    file=frame.code.filename,
                    line=frame.code.location.lineno,
                    entry=bool(frame.is_entry),
                    shim=bool(frame.is_shim),
                    variables=_bound({**frame.arguments, **frame.locals}),
                )
                for frame in list(thread.all_frames)[-_MOST_FRAMES:]
            ],
            native=[
                NativeFrame(frame.address, frame.symbol[:400], frame.path, frame.linenumber, frame.library)
                for frame in thread.native_frames[-_MOST_FRAMES:]
            ],
        )
        for thread in get_process_threads(pid, stop_process=stop, native_mode=mode, locals=with_locals)[:_MOST_THREADS]
    ]


def _bound(variables: dict[str, str]) -> dict[str, str]:
    """Leave out the variables that have no value yet, which pystack lists under newer Pythons."""
    return {name: value for name, value in variables.items() if value != "<invalid object at 0x0>"}
