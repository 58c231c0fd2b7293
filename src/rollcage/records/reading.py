"""Reads the files that rollcage is given or has stored, within limits, and turns their bytes into text.

A path may name the wrong thing: a checkpoint of many gigabytes, /dev/zero, or a pipe that nothing writes to. Each
is refused before it costs much time or memory. docs/formats.md states the limits.
"""

from __future__ import annotations

import json
import os
import select
import stat
import time
from typing import NamedTuple

_CHUNK = 1 << 20
_WRITER_SECONDS = 2.0
"""A pipe may go this long without a writer, because the program that fills it may start just after us."""


class Limit(NamedTuple):
    """Limits how much is read from one kind of file."""

    kind: str
    """Messages call the kind of file by this name."""
    mebibytes: int
    pipe_seconds: float = 0.0
    """A pipe or a device may take this long to give all of its bytes. With 0, only a regular file is read."""


QUARANTINE = Limit("a quarantine file", 128, pipe_seconds=20)
PROFILE = Limit("a profile", 16, pipe_seconds=300)  # The pipe may come from a `rollcage doctor` that is still at work.
INCIDENT = Limit("an incident", 16)
REPLAY = Limit("a replay", 256)
SCAN = Limit("a scan's progress", 512)
PACKAGE_RECORD = Limit("a package's list of files", 64)


class Refused(ValueError):
    """The file is past a limit, or is not text. The message says why, and the caller adds the path and a remedy."""


def read_text(path: str | os.PathLike[str], limit: Limit) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32. Raises OSError or Refused.

    No other encoding is guessed at, because a wrong guess would turn one sample's name into another's. A byte that
    is not UTF-8 becomes a lone surrogate, so that the caller can tell whether it stands in a place that matters.
    """
    data = _read_bytes(path, limit)
    try:
        # The standard library tells these encodings apart by a byte-order mark, or else by an ASCII first character.
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError:
        raise Refused("it is not text, or is cut short") from None


def _read_bytes(path: str | os.PathLike[str], limit: Limit) -> bytearray:
    most = limit.mebibytes << 20
    too_large = f"it is larger than {limit.mebibytes} MiB, the limit for {limit.kind}"
    with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
        status = os.fstat(file.fileno())
        if not (limit.pipe_seconds or stat.S_ISREG(status.st_mode)):
            raise Refused("it is not a regular file")
        if status.st_size > most:
            raise Refused(too_large)
        data, deadline = bytearray(), time.monotonic() + limit.pipe_seconds
        is_pipe, may_get_writer = stat.S_ISFIFO(status.st_mode), True
        while len(data) <= most:
            chunk = file.read(min(_CHUNK, status.st_size + 1) if status.st_size else _CHUNK)
            if chunk:
                data += chunk
            elif chunk is None:
                if not _await_input(file.fileno(), deadline - time.monotonic()):
                    raise Refused(f"it is a pipe or a device that did not end within {limit.pipe_seconds:.0f} s")
            elif data or not is_pipe:
                return data
            elif may_get_writer:
                may_get_writer = False
                _await_input(file.fileno(), _WRITER_SECONDS)
            else:
                raise Refused("it is a pipe that nothing writes to, or that has been read already")
    raise Refused(too_large)


def _open_without_waiting(path: str, flags: int) -> int:
    """Open a file. Without the flag, opening a pipe would wait until it has a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _await_input(descriptor: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return seconds > 0 and bool(poller.poll(seconds * 1000))
