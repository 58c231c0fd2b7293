"""Reads the report that handler.c writes. The writer was dying, so any part may be missing or nonsense."""

from __future__ import annotations

import contextlib
import json
import os
import re
from dataclasses import dataclass
from typing import TypeVar

import msgspec

_Record = TypeVar("_Record")

_SECTION = re.compile(rb"\n@@rollcage (\w+)\n")
_NUMBER = re.compile(r"^(\w+) ([0-9a-f]{1,16})$", re.MULTILINE)
_REGION = re.compile(r"^([0-9a-f]{1,16})-([0-9a-f]{1,16}) (\S{4}) ([0-9a-f]{1,16}) \S+ \d+ *([^\0\n]*)$", re.M)
_MOST_BYTES = 32 << 20
_MOST_FRAMES = 400  # handler.c has the same limit.


@dataclass(frozen=True)
class Region:
    """Describes one line of /proc/PID/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    path: str


def read(descriptor: int, start: int = 0) -> bytes:
    return os.pread(descriptor, max(0, min(_MOST_BYTES, os.fstat(descriptor).st_size - start)), start)


def append(descriptor: int, name: str, text: str) -> None:
    """Add a section to the report."""
    os.write(descriptor, f"\n@@rollcage {name}\n{text}".encode())


class Report:
    """Splits a crash report into its named sections."""

    def __init__(self, data: bytes) -> None:
        bare, *parts = _SECTION.split(data)
        self._sections: dict[str, str] = {}
        for name, body in zip(parts[::2], parts[1::2], strict=True):
            if name == b"start":  # Only the last report counts.
                self._sections.clear()
            self._sections[name.decode()] = os.fsdecode(body)
        self.python = self._sections.get("python") or os.fsdecode(bare)
        """This is faulthandler's dump of the Python stacks. If our handler did not run, the report has nothing else."""
        self.numbers = self.numbers_in("start")
        frames = _NUMBER.findall(self.text("frames"))[:_MOST_FRAMES]
        self.frames = [(how == "at", int(value, 16)) for how, value in frames]
        """Each entry says whether a signal interrupted the frame, and has its address. The innermost comes first."""
        self._regions = _REGION.findall(self.text("maps"))

    def __contains__(self, name: str) -> bool:
        return name in self._sections

    def text(self, name: str) -> str:
        return self._sections.get(name, "")

    def data(self, name: str) -> bytes:
        return os.fsencode(self.text(name))

    def numbers_in(self, name: str) -> dict[str, int]:
        return {field: int(value, 16) for field, value in _NUMBER.findall(self.text(name))}

    def record(self, name: str, kind: type[_Record]) -> _Record:
        """Decode a section of JSON. If it is missing or does not fit the class, return the class's defaults."""
        with contextlib.suppress(ValueError, RecursionError, OverflowError, msgspec.ValidationError):
            return msgspec.convert(json.loads(self.text(name)), kind)
        return kind()

    def region_at(self, address: int) -> Region | None:
        low, high = 0, len(self._regions)
        while low < high:
            start, end, permissions, offset, path = self._regions[middle := (low + high) // 2]
            if address < int(start, 16):
                high = middle
            elif address >= int(end, 16):
                low = middle + 1
            else:
                return Region(int(start, 16), int(end, 16), permissions, int(offset, 16), path)
        return None
