"""Notes on the status page which record of a stream each thread has in hand, so that a death can name it.

Hugging Face runs a pipeline on several threads, so there is a slot for the thread that loads and a few for others. Like
the rest of the page, a slot is only a hint: trials have to confirm it before a record is left out.
"""

from __future__ import annotations

import os
import struct
import threading
import time
from threading import get_ident

from rollcage.records.streams import PARTLY_DELIVERED, READ_AHEAD, RecordPlace
from rollcage.transport.memory import PAGE

_LONGEST_NAME = 216
_SLOT = struct.Struct(f"qqqq{_LONGEST_NAME + 1}p7x")
"""This has the step, or 0 if the slot is free; the record's number; the thread's id; the time; and the name."""
_FIRST, _SLOTS = 1024, 12
_MAIN_STEP, _MAIN_NUMBER = _FIRST // 8, _FIRST // 8 + 1
ONLY_A_NAME = -1
"""This is the step of a mark that no guard has made, so that its record cannot be left out."""
assert _FIRST + _SLOTS * _SLOT.size <= PAGE


class RecordMarks:
    """Writes the slots of one process."""

    def __init__(self, status: memoryview) -> None:
        self._status, self._main = status, get_ident()
        self._count = 0
        self.latest: tuple[int, int] | None = None
        """This has the step and the number of the last record that the loading thread has marked."""
        self._free = [_FIRST + number * _SLOT.size for number in range(1, _SLOTS)]
        self._of_thread: dict[int, int] = {}

    def begin_task(self) -> None:
        self._count, self._status[_MAIN_NUMBER] = 0, PARTLY_DELIVERED

    def mark(self, step: int, name: str, number: int) -> None:
        """Say that this thread has a record in hand. `number` is the record's place in its iterator."""
        text = _stored(name)
        if get_ident() == self._main:
            _SLOT.pack_into(self._status, _FIRST, step, self._count, 0, 0, text)
            self._count += 1
            self.latest = step, number
        elif (offset := self._slot()) is not None:
            _SLOT.pack_into(self._status, offset, step, number, threading.get_native_id(), time.monotonic_ns(), text)

    def mark_again(self, step: int, name: str) -> None:
        """Say that this thread has gone back to a record that it had read ahead."""
        if get_ident() == self._main:
            _SLOT.pack_into(self._status, _FIRST, step, READ_AHEAD, 0, 0, _stored(name))
        else:
            self.mark(step, name, READ_AHEAD)

    def name_only(self, name: str | None) -> None:
        """Name what the loading thread is at, or with None take that back, unless a guard has marked a record."""
        if self._status[_MAIN_STEP] in (0, ONLY_A_NAME):
            _SLOT.pack_into(self._status, _FIRST, ONLY_A_NAME if name else 0, 0, 0, 0, _stored(name or ""))

    def place_of_next(self, step: int, name: str, number: int) -> RecordPlace:
        """Return what `read` would give after `mark` with these arguments."""
        text = _stored(name).decode(errors="ignore")
        return RecordPlace(step, text, self.number_of_next(number), get_ident() == self._main)

    def number_of_next(self, number: int) -> int:
        return self._count if get_ident() == self._main else number

    def _slot(self) -> int | None:
        try:
            return self._of_thread.get(get_ident()) or self._of_thread.setdefault(get_ident(), self._free.pop())
        except IndexError:
            return None

    def clear(self) -> None:
        """Say that this thread has no record in hand."""
        if get_ident() == self._main:
            self._status[_MAIN_STEP] = 0
        elif (offset := self._of_thread.pop(get_ident(), None)) is not None:
            self._status[offset // 8] = 0
            self._free.append(offset)

    def in_hand(self) -> RecordPlace | None:
        """Return the record that an exception has just left in hand, on whichever thread."""
        return _chosen(self._status.tobytes(), None, True)


def _stored(name: str) -> bytes:
    return name.encode(errors="backslashreplace")[-_LONGEST_NAME:]


def read(descriptor: int, thread: int | None, is_fetching: bool) -> RecordPlace | None:
    """Return the record that a process had in hand. `thread` is the id of the one that crashed, if that is known."""
    return _chosen(os.pread(descriptor, PAGE, 0), thread, is_fetching)


def _chosen(page: bytes, thread: int | None, is_fetching: bool) -> RecordPlace | None:
    main, *others = _SLOT.iter_unpack(page[_FIRST : _FIRST + _SLOTS * _SLOT.size])
    others = sorted((slot for slot in others if slot[0]), key=lambda slot: slot[3])
    if thread is not None:
        others = [slot for slot in others if slot[2] == thread]
    candidates = [main] if main[0] and is_fetching else []
    # Without a thread to go by, the oldest of the others is the likeliest to hang.
    for slot in [*candidates, *others] if thread is None else [*others, *candidates]:
        return RecordPlace(slot[0], slot[4].decode(errors="ignore"), slot[1], slot is main)
    return None
