"""Implements the guard, an iterator that stands in a stream's pipeline ahead of the code that may fail on a record.

A generator that has died or raised is finished, so a bad record has to be left out before that code sees it. A guard
notes each record that it hands on, and passes over those that the training process has blamed or the user has put in
quarantine.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rollcage.records.protocol import WorkerConfig
from rollcage.records.streams import BadRecord, LeftOut, RecordId, StreamLog
from rollcage.worker.record_kinds import RecordKind
from rollcage.worker.record_marks import RecordMarks

_WITH_CHECKSUM = re.compile(r" #[0-9a-f]{8}$")
_NO_STAND_IN = (
    "No good record is at hand to take a bad one's place, and a shorter stream would leave other ranks waiting."
)


def unnamed(number: int) -> str:
    """Return what to call a record that has no name, by its place in its iterator."""
    return f"record {number:,} of its source, counted from 0"


class Guards:
    """Holds what all the guards of one process go by."""

    def __init__(self, config: WorkerConfig, status: memoryview) -> None:
        self.marks = RecordMarks(status)
        self.epoch = -1
        self.position = 0
        self.is_selective = False
        """This is false while every record passes, which saves looking each one up."""
        self.owed = 0
        """This counts the stand-ins that have yet to be handed on."""
        self.observer: Callable[[Guard, Any, str], None] | None = None
        """If this is set, it sees each record that passes, with its guard and its name."""
        self.avoided: frozenset[tuple[int, str]] = frozenset()
        """A trial sets this, as in `Trial.avoided`."""
        self.visits: Counter[int] = Counter()
        self._config = config
        self._quarantined_keys = {_WITH_CHECKSUM.sub("", text) for text in config.quarantined_records}
        self._log = StreamLog()
        self._left_out: dict[tuple[int, str], list[LeftOut]] = {}

    def follow(self, log: StreamLog) -> None:
        """Leave out the records in this log, each in its epoch."""
        self._log, self._left_out = log, {}
        for one in log.left_out:
            if one.epoch == self.epoch:
                self._left_out.setdefault(one.record[:2], []).append(one)
        self.is_selective = bool(self._left_out or self._quarantined_keys or self.observer or self.avoided)

    def begin_epoch(self) -> None:
        self.epoch, self.owed = self.epoch + 1, 0
        self.visits.clear()
        self.marks.clear()
        self.marks.latest = None
        self.follow(self._log)

    def place(self) -> str:
        """Return a text for the latest record that the loading thread has taken, which is the same in a replay."""
        if self.marks.latest is None:
            return ""
        step, number = self.marks.latest
        return f" after {step}.{self.visits[step]}.{number}"

    def begin_task(self, position: int) -> None:
        self.position = position
        self.marks.begin_task()

    def needs_stand_ins(self, kind: RecordKind, for_quarantine: bool = False) -> bool:
        config = self._config
        is_wanted = config.replaces_records or (for_quarantine and bool(config.quarantined_records))
        return is_wanted and config.in_process_group and not kind.has_fixed_length

    def describe(self, step: int, kind: RecordKind, record: Any, number: int) -> BadRecord:
        key, name = kind.names(record) or ("", "")
        return BadRecord(
            id=RecordId(step, key, kind.checksum(record)),
            name=name or unnamed(number),
            at=(self.position, self.marks.number_of_next(number)),
            is_unique=kind.is_unique and bool(key),
            quarantine_key=kind.quarantine_key(record, key),
            has_stand_in=self.needs_stand_ins(kind),
            keeps_length=kind.has_fixed_length or self.needs_stand_ins(kind),
            why_not_left_out=kind.why_none_is_left_out,
        )

    def leaves_out(self, step: int, kind: RecordKind, record: Any, key: str, number: int) -> bool:
        if key in self._quarantined_keys and (
            key in self._config.quarantined_records
            or kind.quarantine_key(record, key) in self._config.quarantined_records
        ):
            if kind.why_none_is_left_out is not None:
                raise RuntimeError(f"The record {key} is in quarantine, but {kind.why_none_is_left_out}")
            return True
        for one in self._left_out.get((step, key), ()):
            if one.at in (
                None,
                (self.position, self.marks.number_of_next(number)),
            ) and one.record.checksum == kind.checksum(record):
                if one.at is not None:
                    self._left_out[step, key].remove(one)
                return True
        return False


class Guard(Iterator[Any]):
    """Hands on the records of one iterator, but for those that are to be left out."""

    def __init__(self, guards: Guards, step: int, kind: RecordKind, records: Iterator[Any]) -> None:
        self.step, self.kind, self.records = step, kind, records
        self.visit = guards.visits[step]
        guards.visits[step] += 1
        self.number = -1
        """This is the latest record's place in `records`."""
        self._guards, self._marks = guards, guards.marks
        self._stands_in = guards.needs_stand_ins(kind, for_quarantine=True)
        self._last: list[Any] = []
        self._owed = 0

    def __next__(self) -> Any:
        self._marks.clear()
        while True:
            record = self._next_or_stand_in() if self._stands_in else next(self.records)
            self.number += 1
            if (names := self.kind.names(record)) is None:
                return record
            if not self._guards.is_selective or self._admits(record, *names):
                break
        if self._stands_in:
            self._last = [self.kind.detached(record)]
        self._marks.mark(self.step, names[1], self.number)
        return record

    def close(self) -> None:
        """Close the source, for code that expects a generator."""
        if (close := getattr(self.records, "close", None)) is not None:
            close()

    def _admits(self, record: Any, key: str, name: str) -> bool:
        avoided = self._guards.avoided
        is_avoided = bool(avoided) and self._marks.place_of_next(self.step, name, self.number)[:2] in avoided
        if is_avoided or self._guards.leaves_out(self.step, self.kind, record, key, self.number):
            self._marks.clear()  # An earlier step has marked it.
            self._owe(self._stands_in)
            return False
        if self._guards.observer is not None:
            self._guards.observer(self, record, name)
        return True

    def _owe(self, count: int) -> None:
        self._owed += count
        self._guards.owed += count

    def _next_or_stand_in(self) -> Any:
        """Return the last good record again if one is owed, and otherwise the next."""
        if self._owed and self._last:
            self._owe(-1)
            self.number -= 1
            return self._last[0]
        try:
            return next(self.records)
        except StopIteration:
            if self._owed:
                raise RuntimeError(_NO_STAND_IN) from None
            raise
