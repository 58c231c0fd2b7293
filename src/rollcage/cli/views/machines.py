"""Shows a machine's findings, and a comparison of machines, in a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rollcage.cli.views import facts
from rollcage.cli.views.layout import Row, section
from rollcage.machine.comparison import Comparison
from rollcage.records import words
from rollcage.records.profile import ERROR, SEVERITIES, WARNING, Profile

_MOST_DIFFERENCES = 15
_SEVERITY_STYLES = {ERROR: "bold red", WARNING: "bold yellow"}


def findings(profile: Profile) -> Iterator[Row]:
    yield Row(facts.machine(profile), hang=4, style="bold")
    for finding in profile.findings:
        yield Row()
        yield Row(finding.seen, f"{finding.severity:9}", label_style=_SEVERITY_STYLES.get(finding.severity, "bold"))
        yield from (Row(finding.fix, "  fix    "), Row(finding.source or "", "  source "))
    yield from _sentences("Not checked", profile.not_checked)
    yield from _sentences("Stress test", [profile.stress] if profile.stress else [])
    counts = {name: sum(finding.severity == name for finding in profile.findings) for name in SEVERITIES}
    yield from (Row(), Row(", ".join(words.counted(count, name) for name, count in counts.items()) + "."))
    if not profile.stress:
        yield Row("To test the hardware: rollcage doctor --stress 600", overflow="keep")


def comparison(found: Comparison) -> Iterator[Row]:
    if found.differences:
        yield Row("What sets the bad side apart, most telling first. Each is a lead, not a cause.")
    else:
        yield Row("Nothing in these profiles sets the bad side apart.")
        yield Row("To test the hardware there: rollcage doctor --stress 600", overflow="keep")
    for rank, difference in enumerate(found.differences[:_MOST_DIFFERENCES], 1):
        yield Row()
        yield Row(difference.what + ", on the crash's stack" * difference.on_stack, f"{rank:2}. ", style="bold")
        for side, colour, values in (("bad", "red", difference.bad), ("good", "green", difference.good)):
            for value in dict.fromkeys(values.values()):
                names = ", ".join(name for name in values if values[name] == value)
                yield Row(f"{value}  ({names})", f"    {side:6}", label_style=colour)
        yield from (Row(difference.note or "", "    note  "), Row(difference.fix or "", "    fix   "))
    if (more := len(found.differences) - _MOST_DIFFERENCES) > 0:
        yield from (Row(), Row(f"And {more:,} more, which --json lists."))
    if found.hidden:
        count = words.counted(found.hidden, "difference")
        yield from (Row(), Row(f"Hidden: {count} too small to matter, or not between the sides."))
    yield from _sentences("Not compared", found.not_compared)


def _sentences(heading: str, sentences: list[str]) -> list[Row]:
    return section(heading, (Row(sentence, "  ", 4) for sentence in sentences))
