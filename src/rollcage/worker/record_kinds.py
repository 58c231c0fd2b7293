"""Says how the records of a step are named and recognised. Each library has its own kind of record."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollcage.records.keys import shown
from rollcage.recovery.mapping_step import shallow_copy
from rollcage.transport.encoding import Packer


class RecordKind:
    """Describes records about which nothing is known. A subclass overrides what it knows."""

    is_unique = False
    """This is true if records with the same key and content are the same record, wherever in the stream they are."""
    has_fixed_length = False
    """This is true if the stream gives as many records when one is left out."""
    why_none_is_left_out: str | None = None
    """If leaving a record out would change what becomes of the later ones, this says so and gives the remedy."""

    def names(self, record: Any) -> tuple[str, str] | None:
        """Return the record's key and the name to show, which may be empty. Return None if it is no single record."""
        return "", ""

    def quarantine_key(self, record: Any, key: str) -> str | None:
        """Return the text that means this record, and no other, in any job. It is the key, or that with a checksum."""
        return None

    def content(self, record: Any) -> Any:
        """Return what of the record is the same each time that the stream comes to it."""
        return record

    def detached(self, record: Any) -> Any:
        """Return a copy that the next step does not change, and that does not hold on to other records."""
        return shallow_copy(record)

    def checksum(self, record: Any) -> int | None:
        try:
            return Packer().pack(self.content(record)).digest(0, whole=True) & 0xFFFFFFFF
        except Exception:  # A record need not pickle; only a batch must.
            return None


@dataclass
class PlainRecords(RecordKind):
    """Names a record by the user's key for it or, if it is a path, a string or an integer, by itself."""

    key: Callable[[Any], Any] | None = None
    why_none_is_left_out: str | None = None

    def names(self, record: Any) -> tuple[str, str]:
        value = record if self.key is None else self.key(record)
        if type(value) is int:
            name = f"key={value}"
        elif (isinstance(value, str) and "." in value[-8:] and len(value) < 1024) or isinstance(value, os.PathLike):
            name = f"path={os.fsdecode(value)!r}"
        elif self.key is not None or isinstance(value, str):
            name = f"key={shown(value)}"
        else:
            name = ""
        return name, name

    def quarantine_key(self, record: Any, key: str) -> str | None:
        # A number, or a name within an archive, may well come again in another file.
        is_file = key.startswith("path=") and self.key is None and ("://" in key or os.path.lexists(record))
        return key if is_file or (self.key is not None and not key.endswith("...")) else None
