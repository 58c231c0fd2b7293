"""Records what a scan has found so far. The record is stored whole, so its progress and findings always agree."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import msgspec

from rollcage.records import reading
from rollcage.records.files import Unreadable, read_record
from rollcage.records.streams import StreamLog

FORMAT_VERSION = 1
FOLDER = "scans"
MOST_EXAMPLES = 1000
"""This many examples are kept for each kind of warning. The others are only counted."""
MOST_STRUCTURES = 64
SLOWEST = 5

_OTHER_STRUCTURES = "yet other structures"
_Position = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class FailedSample(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a sample that fails in a scan. docs/scan.md has the fields."""

    key: Any
    position: int
    name: str | None = None
    kind: str
    cause: str
    message: str = ""
    alone: bool = True
    companions: list[Any] = []
    incident: str | None = None
    node: str | None = None
    entry: list[str] | None = None
    """This is the sample's row in the quarantine file."""


class SampleWarning(msgspec.Struct, frozen=True):
    """Describes a sample that loads, but that the user should look at."""

    position: int
    key: Any
    name: str | None
    detail: str = ""
    seconds: float = 0.0


class Group(msgspec.Struct):
    """Counts the samples that have one kind of warning, and keeps some as examples."""

    count: int = 0
    examples: list[SampleWarning] = []

    def add(self, other: Group) -> None:
        self.count += other.count
        self.examples += other.examples[: MOST_EXAMPLES - len(self.examples)]


class PartialScan(msgspec.Struct, kw_only=True):
    """Holds the results for some ranges of positions among the keys."""

    done: list[tuple[_Position, _Position]] = []
    findings: list[FailedSample] = []
    node_faults: list[FailedSample] = []
    not_finite: Group = msgspec.field(default_factory=Group)
    unsteady: Group = msgspec.field(default_factory=Group)
    structures: dict[str, Group] = {}
    slowest: list[SampleWarning] = []
    end: int | None = None
    """This is the position at which a stream ended."""
    stopped: str | None = None
    """If the stream did not end by itself, this says why the scan could not go further."""
    stream_log: StreamLog | None = None
    """This has what a replay of a stream needs in order to give the same items at the same positions."""

    def add(self, other: PartialScan) -> None:
        """Merge other results into these."""
        spans: list[tuple[int, int]] = []
        for start, stop in sorted([*self.done, *other.done]):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(stop, spans[-1][1])
            elif start < stop:
                spans.append((start, stop))
        self.done = spans
        self.findings += other.findings
        self.node_faults += other.node_faults
        self.not_finite.add(other.not_finite)
        self.unsteady.add(other.unsteady)
        for structure, group in other.structures.items():
            fits = structure in self.structures or len(self.structures) < MOST_STRUCTURES
            self.structures.setdefault(structure if fits else _OTHER_STRUCTURES, Group()).add(group)
        self.slowest = sorted([*self.slowest, *other.slowest], key=lambda warning: -warning.seconds)[:SLOWEST]
        self.stream_log = other.stream_log or self.stream_log
        if other.end is not None:
            self.end, self.stopped = other.end, other.stopped

    def take_back(self, positions: set[int]) -> None:
        """Drop the findings at these positions, whose samples have loaded since."""
        if positions:
            self.findings = [finding for finding in self.findings if finding.position not in positions]

    @property
    def scanned(self) -> int:
        return sum(stop - start for start, stop in self.done)


class Scan(PartialScan, kw_only=True):
    """Holds all the results of one scan so far."""

    version: int = FORMAT_VERSION
    dataset: str
    time: str
    total: int | None
    """This is the number of samples to scan. It is None for a stream without a limit."""
    seconds: float = 0.0
    guard: bool = False

    def missing(self) -> list[range]:
        """Return the ranges of positions that have not been scanned yet."""
        end = min((end for end in (self.total, self.end) if end is not None), default=1 << 62)
        edges = [0, *(edge for span in self.done for edge in span), end]
        return [
            gap for start, stop in zip(edges[::2], edges[1::2], strict=True) if (gap := range(start, min(stop, end)))
        ]

    def odd_structures(self) -> tuple[str, dict[str, Group]]:
        """Return the structure that most samples have, and the groups of samples that have another."""
        usual, *others = sorted(self.structures, key=lambda name: -self.structures[name].count) or [""]
        return usual, {structure: self.structures[structure] for structure in others}

    def by_cause(self) -> dict[str, list[FailedSample]]:
        groups = defaultdict(list)
        for finding in sorted(self.findings, key=lambda finding: finding.position):
            groups[finding.cause].append(finding)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScanResult:
    """Holds the result of `rollcage.scan`. docs/scan.md has the fields, and printing it gives the report."""

    dataset: str
    scanned: int
    complete: bool
    bad_samples: list[Any]
    findings: list[dict[str, Any]]
    warnings: list[dict[str, Any]]
    node_faults: list[dict[str, Any]]
    _text: str

    def __repr__(self) -> str:
        return self._text


def encode(scan: Scan) -> str:
    return json.dumps(msgspec.to_builtins(scan))


def load(path: Path) -> Scan | None:
    """Read a scan's record, or return None if there is no such file. Raises Unreadable."""
    return read_record(path, Scan, FORMAT_VERSION, reading.SCAN)


def load_all(directory: Path) -> tuple[list[Scan], list[str]]:
    """Return the scans in a store, oldest first, and a sentence for each file that could not be read."""
    scans, problems = [], []
    for path in (directory / FOLDER).glob("*.json"):
        try:
            if scan := load(path):
                scans.append(scan)
        except Unreadable as why:
            problems.append(str(why))
    return sorted(scans, key=lambda scan: scan.time), problems
