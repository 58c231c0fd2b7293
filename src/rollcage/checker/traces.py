"""Defines what an experiment records of each worker, and compares such records. Nothing here starts a process."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollcage.transport.encoding import Packer

Record = tuple[int, ...]
"""A sample is recorded as a checksum of each of its fields, so that a random field does not hide a steady one."""

FAILED: Record = (-1,)
"""This stands for a sample that raised an exception."""
_MOST_FIELDS = 16
_UNKNOWN = 0


def record_of(sample: Any, packer: Packer) -> Record:
    return tuple(_checksum(field, packer) for field in _fields(sample))


def _fields(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping) and 0 < len(sample) <= _MOST_FIELDS:
        return [sample[key] for key in sorted(sample, key=str)]
    return list(sample) if isinstance(sample, tuple | list) and 0 < len(sample) <= _MOST_FIELDS else [sample]


def _checksum(field: Any, packer: Packer) -> int:
    try:
        return packer.pack(field).digest(0, whole=True)
    except Exception:  # A sample need not pickle; only a batch must.
        return _UNKNOWN


@dataclasses.dataclass
class Trace:
    """Holds what one worker did in one epoch. It loads in steps, each of which is a very small batch."""

    worker: int
    tasks: list[Any] = dataclasses.field(default_factory=list)
    """These are the keys of each step that loaded without an error, for a map-style dataset."""
    records: list[Record] = dataclasses.field(default_factory=list)
    batches: list[Record] = dataclasses.field(default_factory=list)
    """These are the results of `collate_fn`, if that is the user's own."""
    states: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """These are the states of the generators after the first step, when those that are made on first use exist."""
    drawn: set[str] = dataclasses.field(default_factory=set)
    """These are the generators whose states have changed since then."""
    moved: set[int] = dataclasses.field(default_factory=set)
    """These are the inherited descriptors whose positions have changed."""
    errors: list[str] = dataclasses.field(default_factory=list)
    count: int = 0
    """This counts the records, including any that were not kept."""
    first_seconds: float = 0.0
    ended: bool = False
    """This is true if the worker came to the end of its stream."""
    failure: str | None = None
    """This says how the worker crashed or that it got stuck, if it did."""


def steady_fields(first: Sequence[Record], second: Sequence[Record]) -> list[int]:
    """Return the fields that agree in two runs, wherever both have a record."""
    pairs = [pair for pair in zip(first, second, strict=False) if FAILED not in pair]
    width = min((len(record) for pair in pairs for record in pair), default=0)
    return [field for field in range(width) if all(one[field] == other[field] for one, other in pairs)]


def only(fields: Sequence[int], records: Iterable[Record]) -> list[Record]:
    """Return the records with only these fields."""
    return [tuple(record[field] for field in fields if field < len(record)) for record in records]


def differences(first: Sequence[Record], second: Sequence[Record]) -> int:
    return sum(one != other for one, other in zip(first, second, strict=False))


def loaded(trace: Trace) -> list[Record]:
    return [record for record in trace.records if record != FAILED]


def is_varied(records: Sequence[Record]) -> bool:
    """Return whether nearly every record is unlike the others, so that a match with another worker's means much."""
    return len(records) >= 3 and len(set(records)) >= 0.9 * len(records)
