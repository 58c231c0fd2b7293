"""A worker's notes: a shared page that says what it is doing, followed by its crash report.

The page outlives SIGKILL. It lies in the worker's address space, so anything read from it is a hint to
be checked, and never a reason to leave a sample out.
"""

from __future__ import annotations

import fcntl
import io
import os
import struct
from collections.abc import Sequence

from rollcage.capture import report
from rollcage.transport.memory import PAGE, Mapping, memory_file

# Fields of the page.
STAGE, SERIAL, POSITION, REPLAYED, STOP, WITHDRAWN, CRASHING, _WITHDRAWN_AGAIN = range(8)
_KNOWN_OFFSET, MOST_KNOWN = 256, 64  # capture/handler.c has these too, and where CRASHING is.
# Stages. A new page is all zeros, which reads as BOOT.
BOOT, INIT, FETCH, COLLATE, SEND, BLOCKED, IDLE = range(7)

_STAGE_NAMES = {BOOT: "init", INIT: "init", FETCH: "fetch", COLLATE: "collate", SEND: "send", BLOCKED: "send"}
_FIELDS = struct.Struct("7q")
_TWIST = 0x5DEECE66DA3B9F1
_BOOTED = os.O_NONBLOCK
"""Means nothing for a file in memory. Both sides see the flag, and no write to the page can clear it."""


def stage_name(stage: int) -> str:
    return _STAGE_NAMES.get(stage, "idle")


def attach(descriptor: int) -> memoryview:
    """The worker's side: the fields, mapped for the rest of its life."""
    return Mapping(descriptor, 0, PAGE).bytes.cast("q")


def end_boot(descriptor: int) -> None:
    """The dataset's code is about to run, so from now on the process can hang."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, _BOOTED)


def is_withdrawn(status: memoryview, serial: int) -> bool:
    """The limit stands twice, so that a stray write cannot make a worker pass over tasks that are awaited."""
    return serial <= status[WITHDRAWN] == status[_WITHDRAWN_AGAIN] ^ _TWIST


class StatusPage:
    """The training process's side. It reads through the descriptor, so there is no mapping to outlive."""

    def __init__(self) -> None:
        self.file: io.FileIO = memory_file("notes")
        self.file.write(bytes(PAGE))  # Which also leaves the shared file position where stacks belong.
        self._dump_start = PAGE

    def fields(self) -> tuple[int, ...]:
        return _FIELDS.unpack(os.pread(self.file.fileno(), _FIELDS.size, 0))

    def is_booting(self) -> bool:
        """Whether the process has yet to get its modules and its dataset."""
        return not fcntl.fcntl(self.file, fcntl.F_GETFL) & _BOOTED

    def ask_to_stop(self) -> None:
        os.pwrite(self.file.fileno(), struct.pack("q", 1), STOP * 8)

    def withdraw(self, serial: int) -> None:
        """Have the worker pass over the tasks up to this one that it has not begun."""
        for field, value in [(_WITHDRAWN_AGAIN, serial ^ _TWIST), (WITHDRAWN, serial)]:
            os.pwrite(self.file.fileno(), struct.pack("q", value), field * 8)

    def list_known(self, signatures: Sequence[int]) -> None:
        """Tell the crash handler which crashes need no further snapshot. A full list ends them all."""
        listed = signatures[:MOST_KNOWN]
        os.pwrite(self.file.fileno(), struct.pack(f"{len(listed)}Q", *listed), _KNOWN_OFFSET)

    def dump(self) -> bytes:
        return report.read(self.file.fileno(), self._dump_start)

    def forget_dump(self) -> None:
        self._dump_start = os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        self.file.close()
