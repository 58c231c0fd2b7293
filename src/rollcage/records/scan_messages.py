"""A scan in plain text, for the terminal and the HTML page alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from rollcage.records.messages import counted, key_list, printable, samples

if TYPE_CHECKING:
    from rollcage.records.scan import FailedSample, SampleWarning, Scan

_LISTED = 20


class Section(NamedTuple):
    title: str
    rows: list[str]
    total: int
    """Of which the rows may be only the first."""
    fails: bool
    """False for samples that load, and only deserve a look."""


def warnings(scan: Scan) -> Iterator[tuple[str, str, list[SampleWarning], int]]:
    """Each one's kind, title, examples and count."""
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
        rows = [_row(remark, remark.detail) for remark in examples]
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
    return printable(f"{scan.dataset}: scanned {scan.scanned:,}{of} in {scan.seconds:,.1f} s, {found}.{stopped}")


def _failure(finding: FailedSample) -> str:
    together = f"together with {key_list(finding.companions)}  " if finding.companions else ""
    return together + finding.message.strip().rpartition("\n")[2][:160]


def _row(sample: FailedSample | SampleWarning, *details: str) -> str:
    key = "" if sample.key is None else samples([sample.key])
    return printable("  ".join(filter(None, [key, sample.name, *map(str.strip, details)])))
