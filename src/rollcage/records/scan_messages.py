"""Puts the results of a scan into plain text, for both the terminal and the HTML page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from rollcage.records.scan import FailedSample, SampleWarning, Scan, ScanResult
from rollcage.records.words import counted, key_list, printable, samples

_LISTED = 20


class Section(NamedTuple):
    """Holds one heading of a scan's report, with a row for each sample under it."""

    title: str
    rows: list[str]
    total: int
    """This counts all the samples of the section. `rows` may list only the first of them."""
    fails: bool
    """This is false for samples that load and only get a warning."""


def warnings(scan: Scan) -> Iterator[tuple[str, str, list[SampleWarning], int]]:
    """Yield the kind, title, examples and count of each warning."""
    usual, others = scan.odd_structures()
    for kind, group, noun, what in (
        ("not-finite", scan.not_finite, "sample", "with NaN or infinite values"),
        *(("structure", group, "sample", f"with {odd}, where most have {usual}") for odd, group in others.items()),
        ("unsteady", scan.unsteady, "failure", "that did not come again"),
    ):
        if group.count:
            yield kind, f"{counted(group.count, noun)} {what}", group.examples, group.count
    if scan.slowest:
        yield "slow", "The slowest samples", scan.slowest, len(scan.slowest)


def sections(scan: Scan) -> Iterator[Section]:
    for cause, group in scan.by_cause().items():
        details = next((f"  (rollcage show {finding.incident})" for finding in group if finding.incident), "")
        rows = [_row(finding, _failure(finding)) for finding in group]
        yield Section(f"{counted(len(rows), 'sample')} {cause}{details}", rows, len(rows), True)
    for node in dict.fromkeys(fault.node for fault in scan.node_faults):
        rows = [_row(fault, _failure(fault), fault.cause) for fault in scan.node_faults if fault.node == node]
        yield Section(f"Node {node} is at fault: what fails there loads on another", rows, len(rows), True)
    for kind, title, examples, count in warnings(scan):
        rows = [_row(warning, warning.detail) for warning in examples]
        yield Section(title if kind == "slow" else f"Warning: {title}", rows, count, False)


def lines(scan: Scan) -> Iterator[str]:
    for title, rows, total, _ in sections(scan):
        yield printable(title)
        yield from (f"  {row}" for row in rows[:_LISTED])
        if (more := total - len(rows[:_LISTED])) > 0:
            yield f"  and {more:,} more; --json lists {'all' if total <= len(rows) else 'many'}"
        yield ""
    yield summary(scan)


def summary(scan: Scan) -> str:
    of = f" of {scan.total:,}" if scan.missing() and scan.total is not None else ""
    found = counted(len(scan.findings), "bad sample") if scan.findings else "no bad sample"
    stopped = f" {scan.stopped}" if scan.stopped else ""
    scanned = f"{scan.scanned:,}{of}{' with guard pages' * scan.guard}"
    return printable(f"{scan.dataset}: scanned {scanned} in {scan.seconds:,.1f} s, {found}.{stopped}")


def result(scan: Scan) -> ScanResult:
    """Turn a scan's record into what `rollcage.scan` returns."""

    def public(finding: FailedSample) -> dict[str, Any]:
        return {
            name: value for name, value in msgspec.structs.asdict(finding).items() if name not in ("entry", "position")
        }

    return ScanResult(
        dataset=scan.dataset,
        scanned=scan.scanned,
        complete=not scan.missing() and scan.stopped is None,
        bad_samples=[finding.key for finding in sorted(scan.findings, key=lambda f: f.position) if finding.alone],
        findings=[public(finding) for group in scan.by_cause().values() for finding in group],
        warnings=[
            {"kind": kind, "key": one.key, "name": one.name, "detail": one.detail or title}
            for kind, title, examples, _ in warnings(scan)
            for one in (examples if kind == "slow" else sorted(examples, key=lambda one: one.position))
        ],
        node_faults=list(map(public, scan.node_faults)),
        _text="\n".join(lines(scan)),
    )


def _failure(finding: FailedSample) -> str:
    together = f"together with {key_list(finding.companions)}  " if finding.companions else ""
    return together + finding.message.strip().rpartition("\n")[2][:160]


def _row(sample: FailedSample | SampleWarning, *details: str) -> str:
    key = "" if sample.key is None else samples([sample.key])
    return printable("  ".join(filter(None, [key, sample.name, *map(str.strip, details)])))
