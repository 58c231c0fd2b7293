"""Shows incidents and verdicts in a terminal or a plain log."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rollcage.cli.views import facts
from rollcage.cli.views.layout import Row, render, section, table
from rollcage.machine import crash_patterns
from rollcage.records import messages, shared_files, words
from rollcage.records.incident import Frame, Incident, Thread
from rollcage.records.keys import identity
from rollcage.records.verdict import Verdict, verdict_rows, verdict_title

_LISTED_PER_GROUP = 20
_MOST_GROUPS = 200
_FAILURE = "bold red"


def listing(incidents: Sequence[Incident]) -> Iterator[Row]:
    """List the incidents, with the repeats of one failure together."""
    groups = facts.grouped(incidents, lambda incident: (incident.job, messages.signature(incident)))
    if len(groups) > _MOST_GROUPS:
        yield Row(f"{len(groups) - _MOST_GROUPS:,} earlier groups are not shown; `rollcage show --json` has all.")
        yield Row()
    for group in groups[-_MOST_GROUPS:]:
        first = group[0]
        what = f"{messages.manner(first)} at {first.stage}, {first.action}"
        yield Row(f"{words.counted(len(group), 'incident')} in job {first.job}: {what}", hang=4, style=_FAILURE)
        yield Row(first.loader or "", "  over  ")
        yield from (Row(line[6:], f"  {line[:6]}") for line in messages.place_lines(first))
        if found := facts.verdict_among(group):
            yield Row(f"{verdict_title(found)}: {found.summary}", "  cause ")
        by_file = facts.grouped(group, lambda incident: shared_files.file_of(incident) or id(incident))
        for incident, *alike in by_file[:_LISTED_PER_GROUP]:
            about = messages.subject(incident) or messages.who(incident)
            if alike and (file := shared_files.file_of(incident)):
                keys = {identity(one.bad_samples[0]): one.bad_samples[0] for one in (incident, *alike)}
                about = shared_files.in_words(file, list(keys.values()))
            label = f"  {words.printable(incident.id)}  "
            yield Row(f"{facts.local_time(incident)}  {about}", label, label_style="yellow")
        if unlisted := sum(map(len, by_file[_LISTED_PER_GROUP:])):
            yield Row(f"and {unlisted:,} more, which `rollcage show --json` lists", "  ")
        yield Row()
    for lead in crash_patterns.leads(incidents):
        yield from (Row(lead), Row())
    yield Row("One in full: rollcage show ID    A page to share: rollcage show --html FILE", overflow="keep")


def details(incident: Incident, width: int = 0) -> list[str]:
    """Return the lines that show one incident in full. `width` defaults to the terminal's."""
    rows = [Row(messages.headline(incident), hang=4, style=_FAILURE)]
    rows += [Row(sentence, "  ") for sentence in [incident.difference, *incident.explanation] if sentence]
    if found := incident.verdict:
        source = f", from the trials for incident {found.same_as}" if found.same_as else ""
        rows += section(f"Verdict{source}", verdict(found))
    rows += [Row(), *table(facts.basics(incident))]
    rows += section("Stack, innermost last", _stack(facts.stack(incident), "  "))
    said = [Row(line, "  ", 4) for line in incident.message.splitlines()]
    rows += section("Exception" if incident.kind == "exception" else "End of standard error", said)
    rows += section("Other threads", _threads(incident.threads))
    rows += section("Memory and limits", table(facts.resources(incident)))
    rows += section("Environment", table(incident.environment))
    return render(rows, width).split("\n")


def verdict(found: Verdict) -> list[Row]:
    styles = {"cause": "bold", "fix": "green"}
    return [Row(text, f"  {label:7}", 11, styles.get(label, "")) for label, text in verdict_rows(found)]


def _threads(threads: Sequence[Thread]) -> Iterator[Row]:
    for _, alike in itertools.groupby(threads, key=lambda thread: thread.stack):
        first, *rest = alike
        title = [first.name or "thread", str(first.id or ""), "(holds the GIL)" * first.holds_gil]
        yield Row(" ".join(filter(None, title)) + f" and {len(rest)} like it" * bool(rest), "  ", 4)
        yield from _stack(first.stack[-4:], "    ")


def _stack(frames: Sequence[Frame], indent: str) -> Iterator[Row]:
    below = indent + " " * 7
    for frame, repeats in itertools.groupby(frames):
        times, native = sum(1 for _ in repeats), facts.is_native(frame)
        place = facts.place(frame) + f", {times} times" * (times > 1)
        style = "bold" if not native and messages.is_users(frame) else ""
        yield Row(place, indent + ("C  " if native else "py "), len(below), style)
        yield Row(frame.source or "", below, overflow="cut")
        # A value is never cut, because it may be the path that the reader is looking for.
        yield from (Row(f"| {name} = {value}", below, overflow="keep") for name, value in (frame.locals or {}).items())
