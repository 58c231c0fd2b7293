"""Incidents for a terminal or a plain log: no colour, and nothing wider than the terminal but a path."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rollcage.cli.views import facts
from rollcage.machine import crash_patterns
from rollcage.records import messages, words
from rollcage.records.incident import Frame, Incident
from rollcage.records.verdict import Verdict, verdict_rows, verdict_title

_LISTED_PER_GROUP = 20
_MOST_GROUPS = 200


def wrapped(text: str, width: int, lead: str = "", hang: int = 4) -> list[str]:
    """Never inside a word, so that a path can be copied."""
    return textwrap.wrap(
        words.printable(text),
        width,
        initial_indent=lead,
        subsequent_indent=" " * hang,
        break_long_words=False,
        break_on_hyphens=False,
    )


def listing(incidents: Sequence[Incident], width: int) -> Iterator[str]:
    """Repeats of one failure together."""
    groups = facts.grouped(incidents, lambda incident: (incident.job, messages.signature(incident)))
    if len(groups) > _MOST_GROUPS:
        yield f"{len(groups) - _MOST_GROUPS:,} earlier groups are not shown; `rollcage show --json` has all.\n"
    for group in groups[-_MOST_GROUPS:]:
        first = group[0]
        count = words.counted(len(group), "incident")
        yield from wrapped(
            f"{count} in job {first.job}: {messages.manner(first)} at {first.stage}, {first.action}", width
        )
        for line in [*([f"over  {first.loader}"] if first.loader else []), *messages.place_lines(first)]:
            yield from wrapped(line, width, "  ", 8)
        if found := facts.verdict_among(group):
            yield from wrapped(f"cause {verdict_title(found)}: {found.summary}", width, "  ", 8)
        for incident in group[:_LISTED_PER_GROUP]:
            about = messages.subject(incident) or messages.who(incident)
            yield from wrapped(f"{incident.id}  {facts.local_time(incident)}  {about}", width, "  ", 12)
        if len(group) > _LISTED_PER_GROUP:
            yield f"  and {len(group) - _LISTED_PER_GROUP:,} more, which `rollcage show --json` lists"
        yield ""
    for lead in crash_patterns.leads(incidents):
        yield from wrapped(lead, width, hang=0)
        yield ""
    yield "One in full: rollcage show ID    A page to share: rollcage show --html FILE"


def details(incident: Incident, width: int) -> Iterator[str]:
    yield from wrapped(messages.headline(incident), width)
    for sentence in incident.explanation:
        yield from wrapped(sentence, width, "  ", 2)
    if incident.verdict is not None:
        same = incident.verdict.same_as
        yield "\nVerdict" + (f", from the trials for incident {words.printable(same)}" if same else "")
        yield from verdict(incident.verdict, width)
    yield ""
    yield from _table(facts.basics(incident), width)
    if stack := facts.stack(incident):
        yield "\nStack, innermost last"
        yield from _stack(stack, width)
    if incident.message:
        yield "\nException" if incident.kind == "exception" else "\nLast words"
        for line in incident.message.splitlines():
            yield from wrapped(line, width, "  ")
    if incident.threads:
        yield "\nOther threads"
    for _, alike in itertools.groupby(incident.threads, key=lambda thread: thread.stack):
        first, *rest = alike
        title = [first.name or "thread", str(first.id or ""), "(holds the GIL)" * first.holds_gil]
        yield from wrapped(" ".join(filter(None, title)) + f" and {len(rest)} like it" * bool(rest), width, "  ")
        yield from (f"  {line}" for line in _stack(first.stack[-4:], width - 2))
    for heading, rows in (("Memory and limits", facts.resources(incident)), ("Environment", incident.environment)):
        if rows:
            yield f"\n{heading}"
            yield from _table(rows, width)


def verdict(found: Verdict, width: int) -> Iterator[str]:
    for label, text in verdict_rows(found):
        yield from wrapped(text, width, f"  {label:7}", 11)


def _table(rows: Mapping[str, str], width: int) -> Iterator[str]:
    column = max(map(len, rows)) + 2
    for name, value in rows.items():
        lead = f"  {words.printable(name):{column}}"
        yield from wrapped(value, width, lead, len(lead))


def _stack(frames: Sequence[Frame], width: int) -> Iterator[str]:
    for frame, repeats in itertools.groupby(frames):
        times = sum(1 for _ in repeats)
        lead = "  C  " if facts.is_native(frame) else "  py "
        yield from wrapped(facts.place(frame) + f", {times} times" * (times > 1), width, lead, 9)
        for line in filter(None, [frame.source, *(f"| {n} = {v}" for n, v in (frame.locals or {}).items())]):
            text = " " * 9 + words.printable(line)
            # Code is cut short; a value may be the path that the reader came for.
            yield text if len(text) <= width or line is not frame.source else text[: width - 3] + "..."
