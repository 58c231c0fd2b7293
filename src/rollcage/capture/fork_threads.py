"""Notes what the threads of the training process are doing at a fork, and finds the one that held a worker's lock.

A fork has only the thread that made it, so a lock that another held at that instant stays locked for ever. A mutex of
glibc's records its holder. A Python lock does not, so its holder is looked for in the source: a thread that was inside
a `with` statement on the same expression, in the same file.
"""

from __future__ import annotations

import ast
import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from rollcage.capture.source_code import nodes_in
from rollcage.machine.kernel import text
from rollcage.records import messages
from rollcage.records.incident import Frame

NATIVE = "native"
"""This stands for the name of a thread that Python did not start."""
_MOST_FRAMES = 64
_WAITING_FRAMES = 3
"""The line that takes a lock is among the innermost frames, as `Condition.__enter__` is written in Python."""


class ThreadAtFork(NamedTuple):
    """Describes one thread of the training process at the moment of a fork."""

    id: int
    name: str
    stack: tuple[Frame, ...]
    """These are its Python frames, innermost first."""

    def described(self, frame: Frame | None = None) -> str:
        """Return words for the thread, such as "thread 'uploader' (data.py:31 in flush)"."""
        name = self.name if self.name != NATIVE else text(f"/proc/self/task/{self.id}/comm") or self.id
        frame = frame or next(filter(messages.is_users, self.stack), None)
        return f"thread {name!r}" + (f" ({messages.frame_line(frame)})" if frame else "")


def threads_now() -> list[ThreadAtFork]:
    """Return this process's threads, apart from rollcage's own. The first is the calling thread."""
    own, ids = threading.get_native_id(), set[int]()
    with contextlib.suppress(OSError):
        ids = set(map(int, os.listdir("/proc/self/task")))
    known = {thread.native_id: thread for thread in threading.enumerate()}
    # The frames are read last, because any call to the system lets the other threads move on.
    frames = sys._current_frames()
    try:
        found = []
        for number in (own, *sorted(ids - {own})):
            name, ident = (known[number].name, known[number].ident or 0) if number in known else (NATIVE, 0)
            if number == own or not name.startswith("rollcage"):
                found.append(ThreadAtFork(number, name, tuple(_stack_of(frames.get(ident)))))
        return found
    finally:
        frames.clear()  # It has this function's frame, and that cycle would keep every caller's variables alive.


def _stack_of(frame: FrameType | None) -> Iterator[Frame]:
    for _ in range(_MOST_FRAMES):
        if frame is None:
            return
        yield Frame(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back


def holder_of(threads: Sequence[ThreadAtFork], owner: int | None, waiting: Sequence[Frame]) -> str | None:
    """Describe the thread that held a worker's lock at the fork, if exactly one is known to have.

    `owner` is the id that the lock records, if any, and `waiting` is the worker's Python stack, outermost first.
    """
    if owner is not None:
        return next((thread.described() for thread in threads if thread.id == owner), None)
    if (lock := next(filter(None, map(_lock_taken_at, waiting[: -_WAITING_FRAMES - 1 : -1])), None)) is None:
        return None
    holders = [
        thread.described(frame)
        for thread in threads
        for frame in [frame for frame in thread.stack if frame.file == lock.file and _holds(frame, lock)][:1]
    ]
    return holders[0] if len(holders) == 1 else None


class _Lock(NamedTuple):
    file: str
    expression: str


def _receiver(node: ast.AST, method: str) -> str | None:
    """Return the expression on which this node calls the method, if it is such a call."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == method:
        return ast.unparse(node.func.value)
    return None


def _lock_taken_at(frame: Frame) -> _Lock | None:
    for node in nodes_in(frame.file or ""):
        if frame.file and getattr(node, "lineno", None) == frame.line:
            if isinstance(node, ast.With) and isinstance(lock := node.items[0].context_expr, ast.Name | ast.Attribute):
                return _Lock(frame.file, ast.unparse(lock))
            if expression := _receiver(node, "acquire"):
                return _Lock(frame.file, expression)
    return None


def _holds(frame: Frame, lock: _Lock) -> bool:
    """Return whether the frame's line lies in a `with` on the lock, or between its `acquire` and its `release`."""
    line = frame.line or 0
    for node in nodes_in(frame.file or ""):
        if isinstance(node, ast.With | ast.FunctionDef) and node.body[0].lineno <= line <= (node.end_lineno or 0):
            if isinstance(node, ast.With):
                if any(ast.unparse(item.context_expr) == lock.expression for item in node.items):
                    return True
                continue
            taken, released = (
                [getattr(call, "lineno", 0) for call in ast.walk(node) if _receiver(call, name) == lock.expression]
                for name in ("acquire", "release")
            )
            if len(taken) == len(released) == 1 and taken[0] < line < released[0]:
                return True
    return False
