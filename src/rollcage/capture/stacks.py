"""Reads Python stacks from a traceback, or from `faulthandler`, which writes them without the GIL or the heap."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Iterable
from traceback import walk_tb
from types import FrameType, TracebackType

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
        frames.append(frame(_file_of(traceback.tb_frame), traceback.tb_lineno, traceback.tb_frame.f_code.co_name))
        traceback = traceback.tb_next
    return trimmed(frames, whole=True)


def _file_of(level: FrameType) -> str:
    """Return a frame's source file. Cython gives a relative path, which would pass for the user's own code."""
    file, name = level.f_code.co_filename, level.f_code.co_name
    # Only Cython puts the module into a function's name, as in "av.error.err_check".
    while not os.path.isabs(file) and (name := name.rpartition(".")[0]):
        if isinstance(module := getattr(sys.modules.get(name), "__file__", None), str):
            return os.path.join(os.path.dirname(module), os.path.basename(file))
    return file


def before_recursion(error: BaseException) -> BaseException:
    """Return the exception that set off a RecursionError, or else the error itself.

    A dataset that answers an exception by loading the next sample ends in a RecursionError if many in a row fail.
    """
    if not isinstance(error, RecursionError):
        return error
    # An exception that was caught in any other frame is the caller's, and has nothing to do with this one.
    own = {level for level, _ in walk_tb(error.__traceback__)}
    first: BaseException = error
    for earlier in _chain(error, "__context__"):
        if earlier.__traceback__ is not None and earlier.__traceback__.tb_frame in own:
            first = earlier
    return first


def causes_of(error: BaseException) -> list[BaseException]:
    """Return the exceptions that this one was raised from, the earliest last."""
    return _chain(error, "__cause__")


def _chain(error: BaseException, link: str) -> list[BaseException]:
    """Return the exceptions that led to this one by `__cause__` or by `__context__`, the earliest last."""
    found = {id(error): error}
    while (error := getattr(error, link)) is not None and id(error) not in found:
        found[id(error)] = error
    return list(found.values())[1:]


def _text_of(error: BaseException) -> str:
    """Return an exception's class and text, as in "OSError: truncated"."""
    try:
        text = str(error).strip()
    except Exception:
        text = ""
    if len(text) > 2000:  # The end is kept, because an exception that comes from a worker has its real message there.
        text = f"{text[:1000]} ... {text[-1000:]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def failure_of(error: BaseException, stage: str, position: int | None) -> Failure:
    """Describe an exception as a Failure, with which a trial's result can be compared."""
    origin, message = before_recursion(error), _text_of(error)
    if (first := [origin, *causes_of(origin)][-1]) is not error:
        line = _text_of(first).partition("\n")[0]
        if line.partition(": ")[2] not in message or ":" not in line:
            message += f"{':' * (':' not in message)}\nIt began with {line}"
    return Failure(
        kind="exception",
        stage=stage,
        pid=os.getpid(),
        exception=type(error).__name__,
        message=message,
        evidence=Evidence(python_stack=of_traceback(origin.__traceback__)),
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
