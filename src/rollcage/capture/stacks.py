"""Reads Python stacks from a traceback, or from `faulthandler`, which writes them without the GIL or the heap."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
from collections.abc import Iterable
from types import TracebackType

from rollcage.records.failure import Failure
from rollcage.records.incident import Evidence, Frame
from rollcage.records.messages import PACKAGE

_FRAME = re.compile(r'  File "(.*)", line ([0-9]{1,10}|\?\?\?) in (.*)')
_HEADING = re.compile(r"Current thread(?!'s C stack)|Thread 0x|Stack \(")
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")
_MOST_FRAMES = 100
_MOST_LINES = 20_000
"""faulthandler writes at most 100 frames of 100 threads."""
_MOST_SOURCE_BYTES = 16 << 20


def frame(file: str, line: int | None, function: str) -> Frame:
    return Frame(function, file, line, source=_source(file, line or 0).strip()[:200] or None)


def _source(file: str, line: int) -> str:
    # linecache lets errors of decoding through, and would wait for ever on a script that came through a pipe.
    with contextlib.suppress(Exception):
        if not os.path.exists(file) or (os.path.isfile(file) and 0 < os.path.getsize(file) <= _MOST_SOURCE_BYTES):
            return linecache.getline(file, line)  # linecache also has a notebook's cells, which are not files.
    return ""


def trimmed(frames: Iterable[Frame], whole: bool) -> list[Frame]:
    """Return the stack without rollcage's frames.

    Unless `whole` is set, the frames outside a worker's loop are left out too. After a fork, those are its parent's.
    """
    stack = list(frames)
    if not whole:
        loops = [at for at, level in enumerate(stack) if level.function == "_worker_loop" or _is_worker_code(level)]
        stack = stack[loops[-1] if loops else 0 :]
    return ([level for level in stack if not (level.file or "").startswith(PACKAGE)] or stack[-1:])[-_MOST_FRAMES:]


def _is_worker_code(level: Frame) -> bool:
    # A loader without workers calls `fetch_samples` too, and such a loader may be part of a worker's dataset.
    in_package = (level.file or "").startswith((PACKAGE + "worker/", PACKAGE + "supervisor/"))
    return in_package and level.function != "fetch_samples"


def of_traceback(traceback: TracebackType | None) -> list[Frame]:
    frames = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        frames.append(frame(code.co_filename, traceback.tb_lineno, code.co_name))
        traceback = traceback.tb_next
    return trimmed(frames, whole=True)


def failure_of(error: BaseException, stage: str, position: int | None) -> Failure:
    """Describe an exception as a Failure, with which a trial's result can be compared."""
    name = type(error).__name__
    try:
        text = str(error).strip()
    except Exception:
        text = ""
    if len(text) > 2000:  # The end is kept, because an exception that comes from a worker has its real message there.
        text = f"{text[:1000]} ... {text[-1000:]}"
    return Failure(
        kind="exception",
        stage=stage,
        pid=os.getpid(),
        exception=name,
        message=f"{name}: {text}" if text else name,
        evidence=Evidence(python_stack=of_traceback(error.__traceback__)),
        position=position,
    )


def write(descriptor: int, stack: Iterable[Frame]) -> None:
    """Add a stack to the file in `faulthandler`'s form."""
    lines = [f'  File "{level.file}", line {level.line} in {level.function}\n' for level in stack]
    os.write(descriptor, "".join(["Current thread\n", *reversed(lines)]).encode("ascii", "backslashreplace"))


def parse(dump: str) -> tuple[list[Frame], list[list[Frame]]]:
    """Return the stack of the thread at fault, or the main thread's if that runs no Python, and the other stacks."""
    threads: list[list[Frame]] = []
    current = None
    for line in dump.splitlines()[-_MOST_LINES:]:
        if _HEADING.match(line):
            threads.append([])
            current = threads[-1] if line.startswith("Current") else current
        elif threads and (found := _FRAME.fullmatch(line)):
            number = int(found[2]) if found[2].isdigit() else None
            threads[-1].insert(0, frame(_unescape(found[1]), number, _unescape(found[3])))
    chosen = current or (threads[-1] if threads else [])
    return chosen, [stack for stack in threads if stack and stack is not chosen]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 0], 16)), text)
