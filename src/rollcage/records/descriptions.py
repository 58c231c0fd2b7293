"""Writes and reads the three fields that an incident stores as prose: `fault_region`, `loader` and `sender`.

Their wording is part of the stored format, so each is written and parsed here and nowhere else. A verdict uses the
parsed values, and never searches the text.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_NULL = "a null pointer"
_OVERFLOW = "just past the end of the stack: a stack overflow"
_UNMAPPED = "not mapped"
_MAPPED = re.compile(
    r"(?P<name>.*?)(?: at offset (?P<offset>[\d,]+))? \((?P<permissions>[rwxsp-]{4})\)"
    r"(?:, beyond its end: the file has (?P<size>[\d,]+) bytes)?",
    re.DOTALL,
)
_BUILT_AT = ", built at "
_SENDER = re.compile(r"(?P<name>.*?)(?: \(pid (?P<pid>\d+)\))?", re.DOTALL)


class FaultRegion(NamedTuple):
    """Describes the memory that a crashed process was touching."""

    name: str
    """This is the path of a mapped file, the name of some other memory, or what is wrong with the address."""
    permissions: str | None = None
    """These are written as in /proc/PID/maps, such as "rw-s". They are None if nothing is mapped there."""
    offset: int | None = None
    """This is the position of the address within the mapped file."""
    size_of_short_file: int | None = None
    """This is the size of the mapped file. It is set only if the file ends before the offset."""

    @property
    def is_writable(self) -> bool:
        return (self.permissions or "").startswith("rw")

    @property
    def is_shared_for_writing(self) -> bool:
        return self.permissions == "rw-s"

    def text(self) -> str:
        offset = "" if self.offset is None else f" at offset {self.offset:,}"
        permissions = "" if self.permissions is None else f" ({self.permissions})"
        size = self.size_of_short_file
        return f"{self.name}{offset}{permissions}" + (
            "" if size is None else f", beyond its end: the file has {size:,} bytes"
        )

    @classmethod
    def parse(cls, text: str | None) -> FaultRegion:
        if (found := _MAPPED.fullmatch(text or "")) is None:
            return cls(text or "")
        return cls(found["name"], found["permissions"], _number(found["offset"]), _number(found["size"]))


NULL_POINTER, STACK_OVERFLOW, NOT_MAPPED = map(FaultRegion, (_NULL, _OVERFLOW, _UNMAPPED))


class LoaderDescription(NamedTuple):
    """Says which loader an incident belongs to."""

    dataset: str
    """This gives the dataset's class and length, as in "Clips of 32 samples"."""
    built_at: str
    """This is the user's line that built the loader, such as "train.py:12", or else words such as `A_SCAN`."""

    @property
    def has_line(self) -> bool:
        return ":" in self.built_at

    def text(self) -> str:
        return f"{self.dataset}{_BUILT_AT}{self.built_at}"

    @classmethod
    def parse(cls, text: str | None) -> LoaderDescription:
        dataset, _, built_at = (text or "").partition(_BUILT_AT)
        return cls(dataset, built_at)


A_SCAN = "a scan"
"""The incidents of `rollcage scan` have these words in `built_at`."""


class Sender(NamedTuple):
    """Identifies the process that sent a signal."""

    name: str
    pid: int | None = None

    def text(self) -> str:
        return self.name if self.pid is None else f"{self.name} (pid {self.pid})"

    @classmethod
    def parse(cls, text: str | None) -> Sender:
        found = _SENDER.fullmatch(text or "")
        assert found is not None
        return cls(found["name"], _number(found["pid"]))


def _number(digits: str | None) -> int | None:
    return None if digits is None else int("0" + digits.replace(",", "")[:30])
