"""Describes the damage to memory that guard pages find, and the settings with which they look for it.

An incident stores the damage as the prose of its `fault_region`, so that text is written and parsed only here.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from rollcage.records.incident import Evidence

OVERRUN, UNDERRUN, USE_AFTER_FREE, DOUBLE_FREE = "overrun", "underrun", "use-after-free", "double-free"

_PLACES = {
    OVERRUN: "past the end of a block",
    UNDERRUN: "before the start of a block",
    USE_AFTER_FREE: "in a freed block",
    DOUBLE_FREE: "freeing a freed block",
}
_DEEDS = {
    OVERRUN: "wrote past the end of a block",
    UNDERRUN: "wrote before the start of a block",
    USE_AFTER_FREE: "used a freed block",
    DOUBLE_FREE: "freed a freed block",
}
_LATER, _EARLIER, _PADDING = "; noticed afterwards", "; it may date from an earlier sample", "; within its padding"
_TEXT = re.compile(
    rf"(?P<place>{'|'.join(_PLACES.values())}) of (?P<size>[\d,]{{1,30}}) bytes, at offset (?P<offset>-?[\d,]{{1,30}})"
    rf"(?P<later>{_LATER})?(?P<earlier>{_EARLIER})?(?P<padding>{_PADDING})?(?:; (?:allocated|freed) by (?P<by>.*))?",
    re.DOTALL,
)


class Guard(NamedTuple):
    """Says how a process is to use guard pages."""

    is_quick: bool = False
    """If this is true, of the uses of a freed block only a write near its start is noticed, which saves much time."""
    exact_size: int = 0
    """Blocks of this size lose their alignment, and are fully guarded, so that a misuse is stopped at once."""
    exact_in_python: bool = False
    """If this is true, that goes for Python's blocks too. An interpreter may crash on an object without alignment."""


class Damage(NamedTuple):
    """Describes one misuse of a block of the heap."""

    kind: str
    size: int
    offset: int
    """This is the position of the first byte that was seen to be misused, counted from the start of the block."""
    is_noticed_later: bool = False
    """If this is true, a check has found the damage, so the process's stack is not that of the write."""
    may_be_earlier: bool = False
    """If this is true, the write that a check has found, or the call of `free`, may have been in an earlier sample."""
    is_in_padding: bool = False
    """If this is true, the usual allocator would have left those bytes unused, so that the write did no harm."""
    by: str | None = None
    """This names the native function that freed the block or, if it is still in use, allocated it."""

    @property
    def is_freed(self) -> bool:
        return self.kind in (USE_AFTER_FREE, DOUBLE_FREE)

    @property
    def deed(self) -> str:
        """Return what the code did, as in "wrote past the end of a block"."""
        return _DEEDS[self.kind]

    def text(self) -> str:
        notes = _LATER * self.is_noticed_later + _EARLIER * self.may_be_earlier + _PADDING * self.is_in_padding
        by = f"; {'freed' if self.is_freed else 'allocated'} by {self.by}" if self.by else ""
        return f"{_PLACES[self.kind]} of {self.size:,} bytes, at offset {self.offset:,}{notes}{by}"

    @classmethod
    def of(cls, evidence: Evidence) -> Damage | None:
        """Return the damage for which guard pages stopped a process, or None if it failed for another reason."""
        if (found := _TEXT.fullmatch(evidence.fault_region or "")) is None:
            return None
        kind = next(kind for kind, place in _PLACES.items() if place == found["place"])
        size, offset = (int(found[name].replace(",", "") or 0) for name in ("size", "offset"))
        return cls(
            kind, size, offset, bool(found["later"]), bool(found["earlier"]), bool(found["padding"]), found["by"]
        )
