"""Defines what workers and the training process tell each other about the records of a stream.

A *step* is a place in a pipeline where records pass one at a time, ahead of the code that may fail on them. It is known
by a number that is the same in every process of a program.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

PARTLY_DELIVERED = -1
"""This is the number of a record that was taken in an earlier task, whose batch may have a part of it."""
READ_AHEAD = -2
"""This is the number of a record that a mapping step has taken before its turn, so that only its name tells it."""


class RecordPlace(NamedTuple):
    """Says which record a process had in hand when it failed."""

    step: int
    name: str
    """This is empty if the record has none. Only the end of a long name is kept."""
    number: int
    """This counts the records that had passed any step in this task or, on another thread, that had passed this one."""
    on_main_thread: bool = True


class RecordId(NamedTuple):
    """Recognises a record when it comes to its step again."""

    step: int
    key: str
    checksum: int | None
    """This covers the record's content. It is None if the record cannot be pickled."""


class LeftOut(NamedTuple):
    """Tells a worker to step over a record."""

    record: RecordId
    epoch: int
    at: tuple[int, int] | None
    """If another record could have the same id, it is left out only here. This is as in a `BadRecord`."""

    @classmethod
    def of(cls, record: BadRecord, epoch: int) -> LeftOut:
        return cls(record.id, epoch, None if record.is_unique else record.at)


class StreamLog(Struct, frozen=True):
    """Holds what a replay of one worker's stream has to repeat, and cannot work out by itself."""

    epoch: int = 0
    """This counts the epochs that the worker had begun before the present one."""
    seeds: dict[str, tuple[int, ...]] = {}
    """These are the seeds that the present epoch has given to generators, in order, by where that was done."""
    left_out: tuple[LeftOut, ...] = ()

    def with_seed(self, place: str, number: int, seed: int) -> StreamLog:
        seeds = self.seeds.get(place, ())
        return replace(self, seeds=self.seeds | {place: (*seeds[:number], seed, *seeds[number + 1 :])})

    def without(self, record: LeftOut) -> StreamLog:
        return replace(self, left_out=(*self.left_out, record))


class WorkerWarning(NamedTuple):
    """Tells the user that a worker, or a step of its pipeline, cannot do what the policy asks for."""

    text: str


class RecordCopy(NamedTuple):
    """Holds what a trial needs in order to send one record through the rest of the pipeline."""

    step: int
    name: str
    visit: int
    """This counts the iterators that the step had been given before in this epoch, such as one for each file."""
    number: int
    """This counts the records before it in its iterator."""
    data: bytes | None
    """This is the pickled record. Without it, the trial reads the iterator up to the record."""


class BadRecord(Struct, frozen=True, kw_only=True):
    """Describes a record that is suspected or blamed."""

    id: RecordId
    name: str
    at: tuple[int, int]
    """This has the position of the task in which it comes to its step, and its number as in a `RecordPlace`."""
    is_unique: bool
    """This is true if any record with the same id is the same record."""
    quarantine_key: str | None
    has_stand_in: bool
    """This is true if the worker would repeat another record in its place."""
    keeps_length: bool
    """This is true if the stream has as many records without this one, so that no rank would be left waiting."""
    why_not_left_out: str | None = None
    """If later code goes by the records' positions, this says so and gives the remedy."""


FEW_RECORDS, MANY_RECORDS = 16, 256
"""A worker reports its `Opening` when it has taken each of these numbers of records."""


class Opening(NamedTuple):
    """Describes the first records that a worker has taken from its stream."""

    checksums: tuple[int, ...]
    is_whole: bool
    """This is true if the stream has no more."""
    is_last: bool
    """This is true if no longer report will follow."""
    has_drawn: bool
    """This is true if the worker has used a global generator, so that it may have chosen its records by chance."""
