"""What one loader remembers from epoch to epoch. It is plain data, so a loader still pickles and copies."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from rollcage.records import messages
from rollcage.records.descriptions import LoaderDescription
from rollcage.records.failure import Failure
from rollcage.records.incident import Frame, Incident
from rollcage.records.quarantine import Entry
from rollcage.records.statistics import Statistics
from rollcage.records.verdict import Verdict

if TYPE_CHECKING:
    from rollcage.diagnose.context import FailureContext


@dataclass(frozen=True)
class KnownBadSample:
    key: Any
    failure: Failure
    incident: Incident
    listed_name: str | None = None
    """What the dataset's tables called it, to tell later whether the key still means the same sample."""
    delayed: bool = False
    """Whether it loads, and does damage that a later sample dies of."""


@dataclass
class FailureGroup:
    """The deaths that share one stack."""

    deaths: int = 0
    latest: list[Incident] = field(default_factory=list)
    verdict: Verdict | None = None
    origin: str = ""
    """The id of the incident that the verdict was found for."""


@dataclass
class LoaderRecord:
    built_at: str
    description: str | None = None
    epochs: int = 0
    drilled: bool = False
    batches: int = 0
    restarts: int = 0
    samples_left_out: int = 0
    seconds_waited: float = 0.0
    unexplained_deaths: int = 0
    unexplained_crashes: int = 0
    dockets: dict[Hashable, FailureGroup] = field(default_factory=dict)
    last_context: FailureContext | None = None
    snapshotted: list[int] = field(default_factory=list)
    convictions: dict[Hashable, KnownBadSample] = field(default_factory=dict)
    entries: list[Entry] | None = None
    """Of the quarantine file, which is read once."""
    quarantined: dict[str, Any] = field(default_factory=dict)
    """The keys that those mean in this epoch, by their cells."""
    reported: dict[Hashable, KnownBadSample] = field(default_factory=dict)
    """Samples once rejected for an exception. Each epoch tries them again, and says nothing if they fail."""
    spare_keys: list[Any] = field(default_factory=list)
    """Samples that were seen to load, for an epoch whose very first batch needs a stand-in."""

    def describe(self, dataset: Any) -> str:
        if self.description is None:
            from rollcage.dataset.labels import described

            self.description = LoaderDescription(described(dataset), self.built_at).text()
        return self.description

    def statistics(self) -> Statistics:
        return Statistics(
            batches=self.batches,
            restarts=self.restarts,
            samples_left_out=self.samples_left_out,
            seconds_waited=self.seconds_waited,
        )


def callers_line() -> str:
    """The innermost line of the user's own code that led here."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if messages.is_users(Frame("", frame.f_code.co_filename)):
            return f"{messages.file_name(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return "an installed package"
