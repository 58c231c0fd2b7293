"""Keeps track of the bad records that a scan finds in a stream, so that its next worker steps over them."""

from __future__ import annotations

import pickle

from rollcage.diagnose.record_trials import RecordTrials
from rollcage.records.failure import Failure
from rollcage.records.protocol import Resume, Step
from rollcage.records.scan import Scan
from rollcage.records.streams import BadRecord, LeftOut, StreamLog
from rollcage.recovery.blame import LONG_EPOCH, BlameResult, repeats_needed
from rollcage.recovery.outages import Counts
from rollcage.recovery.questions import BlameRecord
from rollcage.supervisor.pool import Pool


class StreamRecords:
    """Holds the log of the scan's one worker, and runs the trials of its records."""

    def __init__(self, pool: Pool, batched: bool) -> None:
        self.log = StreamLog()
        self._pool = pool
        self._one_item = pickle.dumps([None] if batched else None)
        self._reported: set[tuple[str | None, str | None]] = set()

    def continue_from(self, earlier: Scan) -> None:
        self.log = earlier.stream_log or self.log
        self._reported = {(one.name, one.entry and one.entry[1]) for one in earlier.findings}  # type: ignore[misc]

    def is_new(self, name: str | None, key_cell: str | None) -> bool:
        """Note that a record is reported. Return False if it has been, since each replay meets it again."""
        count = len(self._reported)
        self._reported.add((name, key_cell))
        return len(self._reported) > count

    def blame(
        self, position: int, failure: Failure, by_chance: int, outage_is_lasting: bool
    ) -> tuple[BlameResult, BadRecord | None]:
        """Test the record that the item at this position failed on. Return it if later workers will step over it."""
        question = BlameRecord(
            failure=failure,
            position=position + 1,
            resumes=[Resume(steps=(Step(self._one_item, position),), init_worked=True, log=self.log)],
            repeats=repeats_needed(by_chance, position + 100, LONG_EPOCH),
            counts=Counts(position, len(self._reported)),
            outage_is_lasting=outage_is_lasting,
        )
        result, record = RecordTrials(self._pool, 0, None, self.log, None).blame(question, self._one_item)
        if record is None or result.culprit is None:
            return result, None
        if (left_out := LeftOut.of(record, 0)) in self.log.left_out:
            return result, None
        self.log = self.log.without(left_out)
        return result, record
