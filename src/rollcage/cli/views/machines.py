"""Shows profiles and comparisons in a terminal, and chooses the profiles for the HTML page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rollcage.cli.views import facts
from rollcage.cli.views.terminal import wrapped
from rollcage.machine.comparison import Comparison
from rollcage.records import words
from rollcage.records.incident import Incident
from rollcage.records.profile import SEVERITIES, Profile, stored

_MOST_DIFFERENCES = 15
_MOST_HOSTS = 20


def of_incidents(incidents: Sequence[Incident], store: Path) -> list[Profile]:
    """Return the latest profile of each host, beginning with the hosts that had the most incidents."""
    hosts = facts.grouped([incident for incident in incidents if incident.profile], lambda incident: incident.host)
    latest = (own[-1].profile for own in sorted(hosts, key=len, reverse=True)[:_MOST_HOSTS])
    return [profile for profile_id in latest if (profile := stored(store, profile_id))]


def findings(profile: Profile, width: int) -> Iterator[str]:
    yield from wrapped(facts.machine(profile), width)
    for finding in profile.findings:
        yield ""
        yield from wrapped(finding.seen, width, f"{finding.severity:9}", 9)
        yield from wrapped(finding.fix, width, "  fix    ", 9)
        if finding.source:
            yield f"  source {finding.source}"
    yield from _list("Not checked", profile.not_checked, width)
    if profile.stress:
        yield from _list("Stress test", [profile.stress], width)
    counts = {name: sum(finding.severity == name for finding in profile.findings) for name in SEVERITIES}
    yield "\n" + ", ".join(words.counted(count, name) for name, count in counts.items()) + "."
    if not profile.stress:
        yield "To test the hardware: rollcage doctor --stress 600"


def _list(heading: str, sentences: list[str], width: int) -> Iterator[str]:
    if sentences:
        yield f"\n{heading}"
    for sentence in sentences:
        yield from wrapped(sentence, width, "  ")


def comparison(found: Comparison, width: int) -> Iterator[str]:
    if found.differences:
        yield "What sets the bad side apart, most telling first. Each is a lead, not a cause."
    else:
        yield "Nothing in these profiles sets the bad side apart."
        yield "To test the hardware there: rollcage doctor --stress 600"
    for rank, difference in enumerate(found.differences[:_MOST_DIFFERENCES], 1):
        yield ""
        yield from wrapped(difference.what + ", on the crash's stack" * difference.on_stack, width, f"{rank:2}. ")
        rows = [*_side("bad", difference.bad), *_side("good", difference.good)]
        for label, text in [*rows, ("note", difference.note), ("fix", difference.fix)]:
            yield from wrapped(text or "", width, f"    {label:6}", 10)
    if (more := len(found.differences) - _MOST_DIFFERENCES) > 0:
        yield f"\nAnd {more:,} more, which --json lists."
    if found.hidden:
        yield f"\nHidden: {words.counted(found.hidden, 'difference')} too small to matter, or not between the sides."
    yield from _list("Not compared", found.not_compared, width)


def _side(label: str, values: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for value in dict.fromkeys(values.values()):
        yield label, f"{value}  ({', '.join(name for name in values if values[name] == value)})"
