"""Finds the lines at which a worker spends its time, by having py-spy read its memory for a second at a time.

The worker is neither stopped nor signalled, either of which could interrupt a system call of a native library, and it
gets no thread. py-spy is a child of the training process, because under Yama only those may read a worker. pystack,
which takes the snapshots of crashes, was rejected here: it copies whole mappings, and took up to 180 ms for one stack.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import io
import os
import re
import shutil
import signal
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rollcage.machine import kernel
from rollcage.machine.processes import ExitWatch
from rollcage.records import messages
from rollcage.records.incident import Frame

_STACKS_PER_ROUND = 20
_ROUNDS_WITHOUT_PAUSE = 5
_PAUSE_PER_COST = 800
"""After the first rounds, the pause that follows one is this many times its processor time."""
_USUAL_COST = 0.04
_LONGEST_SECONDS = 10.0
_MOST_BYTES = 4 << 20
_LOADING = {
    (messages.PACKAGE + "worker/serve.py", "_answer"),
    (messages.PACKAGE + "loader/in_process.py", "_next_data"),
}
"""A thread is making a batch while one of these functions is on its stack."""


class Line(NamedTuple):
    """Identifies a line of Python code."""

    file: str
    number: int | None
    function: str


class Round(NamedTuple):
    """Holds the result of sampling one process for a second."""

    lines: Counter[Line | None]
    """This counts the stacks that were making a batch, by line. None stands for rollcage's code and the sampler."""
    unread: int


class _Frame(msgspec.Struct):
    """Describes a frame in speedscope's format, which py-spy writes."""

    name: str
    file: str | None = None
    line: int | None = None


class _Thread(msgspec.Struct):
    """Holds the stacks of one thread. Each lists the indices of its frames, outermost first."""

    samples: list[list[int]]


class _Recording(msgspec.Struct):
    """Holds the parts of a speedscope file that are needed here."""

    profiles: list[_Thread]
    shared: dict[str, list[_Frame]]


def _program() -> str | None:
    """Return the path of py-spy. Its environment need not be on PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("py-spy") or ():
            if file.name == "py-spy" and os.path.exists(path := str(file.locate())):
                return path
    return shutil.which("py-spy")


def _catches_sigchld() -> bool:
    """Return whether the end of a child would run a handler in this process, and so interrupt a system call."""
    caught = re.search(r"^SigCgt:\s*([0-9a-f]+)$", kernel.text("/proc/self/status"), re.MULTILINE)
    return caught is None or bool(int(caught[1], 16) >> (signal.SIGCHLD - 1) & 1)


class LineSampler:
    """Runs one round at a time, with pauses that keep the cost low, and never waits for a round."""

    def __init__(self) -> None:
        # The search may import modules. A fork would inherit their locks if another thread made it later.
        self._program = _program()
        self._rounds = 0
        self._started = self._next_start = 0.0
        self._pid: int | None = None
        self._target: ExitWatch | None = None
        self._files: list[io.FileIO] = []
        """These are py-spy's recording and its messages."""

    def is_due(self) -> bool:
        return self._target is None and time.monotonic() >= self._next_start

    def start(self, pid: int) -> None:
        """Begin a round on this process. If that is not possible, its result will say that nothing was read."""
        self._target, self._started, self._rounds = ExitWatch(pid), time.monotonic(), self._rounds + 1
        if (program := self._program) is None or _catches_sigchld():
            return
        flags = f"--nonblocking --idle --full-filenames -f speedscope -o /proc/self/fd/0 -d 1 -r {_STACKS_PER_ROUND}"
        with contextlib.suppress(OSError):  # The system may have no process or descriptor to give.
            for _ in range(2):
                self._files.append(io.FileIO(os.memfd_create("rollcage-stacks"), "r+"))
            recording, said = (file.fileno() for file in self._files)
            moves = [(os.POSIX_SPAWN_DUP2, *pair) for pair in [(recording, 0), (said, 1), (said, 2)]]
            command = [program, "record", *flags.split(), "-p", str(pid)]
            # `subprocess` would wait for a pipe to close, which a fork on the training loop's thread may keep open.
            self._pid = os.posix_spawn(program, command, {}, file_actions=moves, setpgroup=0)

    def result(self) -> Round | None:
        """Return the result of the present round, once that has ended."""
        if self._target is None:
            return None
        cost = self._reap()
        if cost is None and time.monotonic() - self._started < _LONGEST_SECONDS:
            return None
        if self._rounds >= _ROUNDS_WITHOUT_PAUSE:
            self._next_start = time.monotonic() + (cost or _USUAL_COST) * _PAUSE_PER_COST
        lines, unread = Counter[Line | None](), _STACKS_PER_ROUND
        with contextlib.suppress(OSError, ValueError, LookupError, msgspec.DecodeError):
            recording, said = (os.pread(file.fileno(), _MOST_BYTES, 0) for file in self._files)
            lines = _lines_in(msgspec.json.decode(recording, type=_Recording))
            unread = int(errors[1]) if (errors := re.search(rb"Errors: (\d+)", said)) else 0
        found = Round(lines, 0 if self._target.is_over() else unread)
        self.close()
        return found

    def _reap(self) -> float | None:
        """Return the processor time that py-spy has used if it has ended, or else None."""
        cost = _USUAL_COST
        if self._pid is not None:
            with contextlib.suppress(ChildProcessError):  # The job may reap every child, or ignore them.
                pid, _, usage = os.wait4(self._pid, os.WNOHANG)
                if not pid:
                    return None
                cost = usage.ru_utime + usage.ru_stime
        self._pid = None
        return cost

    def close(self) -> None:
        """End the present round, if there is one."""
        if self._reap() is None and self._pid is not None:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        while self._files:
            self._files.pop().close()
        self._pid = self._target = None


def _lines_in(recording: _Recording) -> Counter[Line | None]:
    # Later versions of py-spy put the class before a method's name.
    frames = [Line(one.file or "?", one.line, one.name.rpartition(".")[2]) for one in recording.shared["frames"]]
    stacks = Counter(tuple(stack) for thread in recording.profiles for stack in thread.samples)
    lines = Counter[Line | None]()
    for indices, count in stacks.items():
        stack = [frames[index] for index in indices]
        if starts := [at for at, line in enumerate(stack) if (line.file, line.function) in _LOADING]:
            lines[_innermost(stack[starts[-1] :])] += count
    return lines


def _innermost(stack: Sequence[Line]) -> Line | None:
    """Return the innermost line of the user's code, or else of a library's. Return None for a stack in the sampler."""
    if any(line.function == "_next_index" for line in stack):
        return None
    foreign = [line for line in reversed(stack) if not line.file.startswith(messages.PACKAGE)]
    return next((line for line in foreign if messages.is_users(Frame("", line.file))), foreign[0] if foreign else None)
