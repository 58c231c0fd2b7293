"""Runs the trials that decide whether a failure in a stream is one record's fault.

The rule is that of any sample, in `recovery/blame.py`. What differs is how a record gets into a trial, which
`worker/record_trials.py` explains.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rollcage.records import protocol
from rollcage.records.failure import Failure
from rollcage.records.protocol import Checkpoint, Resume, Step, Trial
from rollcage.records.streams import BadRecord, RecordCopy, StreamLog
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame
from rollcage.recovery.outages import OutageCheck
from rollcage.recovery.questions import BlameRecord
from rollcage.supervisor.poller import Poller
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.standbys import StandbyLost
from rollcage.supervisor.trials import OutOfTime, run_trials

_TASKS_AHEAD = 1000
"""A record that another thread reads ahead is looked for in at most so many further tasks."""
_NOT_FOUND = "A replay of the stream did not come to that record again, so it was not blamed."
_FEW = 2
_MOST_AVOIDED = 8


@dataclass
class _Copies:
    """Holds the suspect and its neighbours. The nearest of those before it is first."""

    record: BadRecord
    suspect: RecordCopy
    before: list[RecordCopy]
    after: list[RecordCopy] = dataclasses.field(default_factory=list)


@dataclass
class RecordTrials:
    """Runs trials on the records of one worker's stream. `start` and `log` say how its epoch began."""

    pool: Pool
    worker_id: int
    start: Checkpoint | None
    log: StreamLog
    deadline: float | None

    def blame(self, question: BlameRecord, task: bytes) -> tuple[BlameResult, BadRecord | None]:
        """Test the record that the failure had in hand. Raises OutOfTime, OSError or TemplateLost."""
        found = next(filter(None, (self._collect(resume, question, task) for resume in question.resumes)), None)
        if found is None:
            return BlameResult(text=_NOT_FOUND), None
        copies = {copy.name: copy for copy in (*found.after, *found.before, found.suspect)}
        before, after = ([copy.name for copy in some] for some in (found.before, found.after))
        redraws, avoided = itertools.count(1), set[tuple[int, str]]()

        def run(batches: Sequence[Keys]) -> list[Failure | None]:
            trials = [self._trial([copies[name] for name in names], next(redraws)) for names in batches]
            return self._failures(trials, found.suspect.step, avoided)

        def survey(names: Keys) -> Iterator[Failure | None]:
            all_load = len(names) > 1 and run([names]) == [None]
            return (None if all_load else run([[name]])[0] for name in names)

        # Each other record that hangs costs the whole time limit.
        coming = [] if question.outage_is_lasting else after[::-1][: _FEW if question.failure.kind == "hang" else None]
        request = BlameRequest(
            failure=question.failure,
            suspects=[found.suspect.name],
            controls=[[name] for name in (*before[:2], *after[::-1])],
            outage_check=OutageCheck(loaded=before, coming=coming, counts=question.counts),
            repeats=question.repeats,
        )
        return blame(request, run, survey), found.record

    def _failures(self, trials: list[Trial], step: int, avoided: set[tuple[int, str]]) -> list[Failure | None]:
        """Run the trials. A mix reads its other sources too, so they are run again without any bad record of those."""
        while True:
            runs = [dataclasses.replace(trial, avoided=frozenset(avoided)) for trial in trials]
            failures = [outcome.failure for outcome in run_trials(self.pool, runs, self.deadline)]
            places = (failure.record for failure in failures if failure is not None)
            others = {place[:2] for place in places if place is not None and place.step != step and place.name}
            if others <= avoided or len(avoided) >= _MOST_AVOIDED:
                return failures
            avoided |= others

    def _trial(self, copies: list[RecordCopy], redraw: int) -> Trial:
        return Trial(
            records=tuple(copies), worker_id=self.worker_id, checkpoint=self.start, log=self.log, redraw=redraw
        )

    def _collect(self, resume: Resume, question: BlameRecord, task: bytes) -> _Copies | None:
        """Have a process replay the stream up to the record. Return None if that gives other data, or fails before."""
        place = question.failure.record
        assert place is not None
        steps = (*resume.steps, Step(task, 1 if place.on_main_thread else _TASKS_AHEAD))
        try:
            job = dataclasses.replace(resume, steps=steps, collect=(place, question.position))
            process = self.pool.start(self.worker_id, job)
        except StandbyLost:
            return None
        found: _Copies | None = None
        try:
            (poller := Poller()).add(process)
            while self.deadline is None or time.monotonic() < self.deadline:
                for _, replies, failure in poller.wait(0.2):
                    for reply in replies:
                        if reply.kind != protocol.COPIED or reply.body is None:
                            return found
                        if found is None:
                            found = _Copies(*reply.body)
                        else:
                            found.after.append(reply.body)
                    if failure is not None:
                        return found
            raise OutOfTime
        finally:
            process.close()
