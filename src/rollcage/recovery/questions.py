"""What the rules may ask for before they decide, and the answers.

Most answers take trials, so `decide` cannot find them itself. It returns the question, and its caller adds the answer
to the facts and calls it again.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from rollcage.records.failure import Failure
from rollcage.records.protocol import Resume
from rollcage.records.streams import BadRecord
from rollcage.records.verdict import Verdict
from rollcage.recovery.bad_samples import KnownBadSample, Status
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys
from rollcage.recovery.decisions import Publish
from rollcage.recovery.outages import Counts


class Blame(Struct, frozen=True):
    """Is one of these samples at fault?"""

    request: BlameRequest


class BlameRecord(Struct, frozen=True, kw_only=True):
    """Is the record of a stream that this failure had in hand at fault?"""

    failure: Failure
    position: int
    """The place of the record's task in the worker's epoch, counted from 1."""
    resumes: Sequence[Resume]
    """The ways to get a process to the start of that task, best first."""
    repeats: int
    counts: Counts
    outage_is_lasting: bool = False
    """Whether failures of the records after the suspect are by now taken for damage."""


class TryOtherDraws(Struct, frozen=True):
    """Does this batch fail with the random draws that it got, and load with others?"""

    keys: Keys
    failure: Failure
    redraw: int
    repeats: int


class Recheck(Struct, frozen=True):
    """Are these samples, which were blamed earlier, still the same samples and still bad?"""

    samples: Sequence[KnownBadSample]
    optional: Sequence[KnownBadSample] = ()
    """These are tried too as far as that is quick, because each round of trials interrupts a worker."""


class KeepTrying(Struct, frozen=True):
    """Does this sample fail in the same way after each of these pauses?"""

    key: Any
    failure: Failure
    pauses: Sequence[float]


class LookUpNames(Struct, frozen=True):
    """What are these samples called in the dataset's attributes?"""

    keys: Keys


class Investigate(Struct, frozen=True):
    """What is the cause of this death? The answer is None if no search is due."""

    notice: Publish
    """What would be published without a verdict. A search is always due before the job stops."""
    blame: BlameResult | None
    no_trials: str | None
    """Why no trial may be run, if there is a reason."""


class RenewTemplate(Struct, frozen=True):
    """Can a new template be forked from the training process? If it can, later workers come from that one."""


Question = Blame | BlameRecord | TryOtherDraws | Recheck | KeepTrying | LookUpNames | Investigate | RenewTemplate


class NoAnswer(enum.Enum):
    """Why a question has no answer."""

    NOT_ASKED = enum.auto()
    OUT_OF_TIME = enum.auto()
    COULD_NOT_START = enum.auto()


class SampleName(Struct, frozen=True):
    """What the user calls a sample."""

    text: str | None = None
    """The name to show, such as "path='a.jpg'"."""
    listed: str | None = None
    """The name as found in the dataset's attributes, such as `ImageFolder.samples`, without loading the sample."""


class FatalDraws(Struct, frozen=True):
    """A batch has proved to fail with the random draws that it got, and to load with others."""

    redraw: int
    """The number of the draws that it loads with."""
    last_file: str | None
    """The file at which the fatal draws ended, if the others never reach it."""


class Answers(Struct, frozen=True, kw_only=True):
    """The answers so far, with one field for each kind of question."""

    blame: tuple[BlameResult, SampleName] | NoAnswer = NoAnswer.NOT_ASKED
    record: tuple[BlameResult, BadRecord | None] | NoAnswer = NoAnswer.NOT_ASKED
    draws: FatalDraws | NoAnswer | None = NoAnswer.NOT_ASKED
    statuses: Mapping[Hashable, Status | NoAnswer] = {}
    keeps_failing: bool | NoAnswer = NoAnswer.NOT_ASKED
    names: list[str | None] | NoAnswer = NoAnswer.NOT_ASKED
    verdict: Verdict | NoAnswer | None = NoAnswer.NOT_ASKED
    has_renewed_template: bool | NoAnswer = NoAnswer.NOT_ASKED
