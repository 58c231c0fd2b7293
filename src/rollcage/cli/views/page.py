"""Renders incidents as one self-contained HTML page, which runs no script and fetches nothing."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from rollcage.cli.views import charts, facts
from rollcage.machine import crash_patterns
from rollcage.records import messages, scan_messages, words
from rollcage.records import verdict as verdicts
from rollcage.records.incident import Incident
from rollcage.records.profile import Profile, stored
from rollcage.records.scan import Scan

_MOST_CAUSES = 50
_MOST_HOSTS = 20
_LISTED_PER_CAUSE = 200


def _cause(incident: Incident) -> Hashable:
    """Return the key by which the page groups incidents."""
    frame = incident.python_stack[-1] if incident.python_stack else None
    return messages.manner(incident), incident.library, frame and (frame.file, frame.line)


def _as_text(value: object) -> object:
    """Make control characters visible. The template passes every value through here before it escapes the value."""
    return re.sub("[^\n]+", lambda line: words.printable(line[0]), value) if type(value) is str else value


def _machines(incidents: Sequence[Incident], store: Path) -> list[Profile]:
    """Return the latest profile of each host, beginning with the hosts that had the most incidents."""
    hosts = facts.grouped([incident for incident in incidents if incident.profile], lambda incident: incident.host)
    latest = (own[-1].profile for own in sorted(hosts, key=len, reverse=True)[:_MOST_HOSTS])
    return [profile for profile_id in latest if (profile := stored(store, profile_id))]


def render(incidents: Sequence[Incident], with_locals: bool, scans: Sequence[Scan], store: Path) -> str:
    causes = facts.grouped(incidents, _cause)
    environment = jinja2.Environment(
        autoescape=True, finalize=_as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(resources.files("rollcage.cli.views").joinpath("page.html").read_text("utf-8"))
    return template.render(
        incidents=incidents,
        causes=causes[:_MOST_CAUSES],
        more_causes=max(0, len(causes) - _MOST_CAUSES),
        most_listed=_LISTED_PER_CAUSE,
        with_locals=with_locals,
        timeline=charts.timeline(causes),
        memory=charts.memory(causes),
        # A repeated crash has no snapshot, so each group is shown by an incident that has one.
        example=lambda cause: next((incident for incident in cause if not incident.missing), cause[0]),
        scans=scans,
        leads=crash_patterns.leads(incidents),
        machines=_machines(incidents, store),
        charts=charts,
        facts=facts,
        messages=messages,
        words=words,
        verdicts=verdicts,
        scan_messages=scan_messages,
    )
