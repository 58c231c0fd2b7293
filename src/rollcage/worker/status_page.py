"""Implements the status page, a page of shared memory on which a worker says what it is doing.

The worker's crash report follows the page in the same file, and both outlast a SIGKILL. The page lies in the worker's
address space, where a stray write can damage it. So anything read from it is a hint to be checked, and never a reason
to leave a sample out.
"""

from __future__ import annotations

import fcntl
import io
import os
import struct
from collections.abc import Sequence

from rollcage.capture import report
from rollcage.transport.memory import PAGE, Mapping, memory_file

# These are the indices of the page's fields. The worker writes its stage, the serial number of its task, the position
# in that task, the number of steps that it has replayed, and a count of the loads that it repeats. The training process
# writes STOP and the two limits of withdrawn tasks, and the crash handler writes CRASHING.
STAGE, SERIAL, POSITION, REPLAYED, STOP, WITHDRAWN, CRASHING, _WITHDRAWN_AGAIN, TRIES = range(9)
# The worker sets MADE after its first batch. The training process writes GROWTH to have it replaced.
MADE, GROWTH, _GROWTH_AGAIN = range(9, 12)
_KNOWN_OFFSET, MOST_KNOWN = 256, 64  # capture/handler.c repeats these numbers and the offset of CRASHING.
# The rest of the page belongs to `record_marks`.
# These are the values of STAGE. A new page is all zeros, which reads as BOOT.
BOOT, INIT, FETCH, COLLATE, SEND, BLOCKED, IDLE = range(7)

_STAGE_NAMES = {BOOT: "init", INIT: "init", FETCH: "fetch", COLLATE: "collate", SEND: "send", BLOCKED: "send"}
_FIELDS = struct.Struct("9q")
_CHECK_MASK = 0x5DEECE66DA3B9F1
_BOOTED = os.O_NONBLOCK
"""This file flag marks the end of booting. It does nothing to a file in memory, and no stray write can clear it."""


class Stopped(BaseException):
    """The training process wants no more batches."""


def show_progress(status: memoryview) -> None:
    """Count one more attempt, so that the worker is not taken to hang. Raises Stopped if it has been told to stop."""
    if status[STOP]:
        raise Stopped
    status[TRIES] += 1


def stage_name(stage: int) -> str:
    return _STAGE_NAMES.get(stage, "idle")


def attach(descriptor: int) -> memoryview:
    """Map the page in the worker for as long as that runs, and return its fields."""
    return Mapping(descriptor, 0, PAGE).bytes.cast("q")


def end_boot(descriptor: int) -> None:
    """Record that the dataset's code is about to run, so that from now on the process can be taken for hung."""
    fcntl.fcntl(descriptor, fcntl.F_SETFL, _BOOTED)


def is_withdrawn(status: memoryview, serial: int) -> bool:
    """Return whether the training process has taken this task back.

    The limit is stored twice, so that a stray write cannot make a worker skip tasks that are awaited.
    """
    return serial <= status[WITHDRAWN] == status[_WITHDRAWN_AGAIN] ^ _CHECK_MASK


def is_asked_to_make_room(status: memoryview) -> bool:
    """Return whether the training process wants this worker replaced, because it has grown by `GROWTH` bytes."""
    return 0 < status[GROWTH] == status[_GROWTH_AGAIN] ^ _CHECK_MASK


class StatusPage:
    """Gives the training process access to a page. It goes through the descriptor, so there is nothing to unmap."""

    def __init__(self) -> None:
        self.file: io.FileIO = memory_file("notes")
        self.file.write(bytes(PAGE))  # This also moves the shared file position to where the report belongs.
        self._dump_start = PAGE

    def fields(self) -> tuple[int, ...]:
        return _FIELDS.unpack(os.pread(self.file.fileno(), _FIELDS.size, 0))

    def is_booting(self) -> bool:
        """Return whether the process has yet to get its modules and its dataset."""
        return not fcntl.fcntl(self.file, fcntl.F_GETFL) & _BOOTED

    def ask_to_stop(self) -> None:
        os.pwrite(self.file.fileno(), struct.pack("q", 1), STOP * 8)

    def withdraw(self, serial: int) -> None:
        """Have the worker pass over the tasks up to this one that it has not begun."""
        self._write_twice(WITHDRAWN, _WITHDRAWN_AGAIN, serial)

    def has_made_a_batch(self) -> bool:
        """Return whether the worker has made a batch. It says so only under `max_worker_memory="auto"`."""
        return any(os.pread(self.file.fileno(), 8, MADE * 8))

    def ask_to_make_room(self, growth: int) -> None:
        """Have the worker ask for a replacement after its present batch."""
        self._write_twice(GROWTH, _GROWTH_AGAIN, growth)

    def _write_twice(self, field: int, again: int, value: int) -> None:
        for index, written in [(again, value ^ _CHECK_MASK), (field, value)]:
            os.pwrite(self.file.fileno(), struct.pack("q", written), index * 8)

    def list_known(self, signatures: Sequence[int]) -> None:
        """Tell the crash handler which crashes need no further snapshot.

        If the list is full, it takes no more at all.
        """
        listed = signatures[:MOST_KNOWN]
        os.pwrite(self.file.fileno(), struct.pack(f"{len(listed)}Q", *listed), _KNOWN_OFFSET)

    def dump(self) -> bytes:
        """Return the report that has been written since the last `forget_dump`."""
        return report.read(self.file.fileno(), self._dump_start)

    def forget_dump(self) -> None:
        self._dump_start = os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        self.file.close()
