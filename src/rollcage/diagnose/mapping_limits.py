"""Tests whether a process had grown until `ulimit -v` or `ulimit -d` left it too little room for a batch.

These limits count what is mapped, touched or not, so the resident size says nothing about them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from rollcage.diagnose import experiments
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.incident import Incident
from rollcage.records.protocol import ResourceUse

_PEAK, _SIZE = "peak_address_space_bytes", "address_space_bytes"
_LEAST_NEED = 2 << 20
"""Allocators ask the kernel for up to this much at a time, however little is asked of them."""
_LEAST_GROWTH = 16 << 20


@dataclass(frozen=True)
class Limit:
    """Names one of the two limits, in words and among an incident's resources."""

    command: str
    what: str
    used: str
    allowed: str


_LIMITS = (
    Limit("ulimit -v", "address space", _SIZE, "address_space_limit_bytes"),
    Limit("ulimit -d", "data", "data_bytes", "data_limit_bytes"),
)


@dataclass(frozen=True, kw_only=True)
class Reached:
    """Describes, in bytes, how a process came to a limit."""

    limit: Limit
    allowed: int
    grown: int
    left: int
    needed: int
    slope: float
    """This is the growth for each sample."""


def in_reach(incident: Incident) -> list[Limit]:
    """Return the limits that are set, and that the process was not seen to be far below."""
    held = incident.resources if incident.kind in ("crash", "exit", "exception") else {}
    return [one for one in _LIMITS if one.allowed in held and held.get(one.used, 1 << 62) > held[one.allowed] // 4]


def reached(runner: TrialRunner) -> Reached | None:
    """Return how the process grew to a limit, or None if it did not. Raises Untested."""
    context, held = runner.context, runner.context.incident.resources
    if experiments.blame_in_flight(runner).blamed:
        return None
    if len(first := experiments.measure_growth(runner).resource_use) < 3:  # That trial stops early if growth is steep.
        first = runner.one(None, runner.trial(context.task_runs, measure=True, rounds_until=3)).resource_use
    if len(first) < 3:
        return None
    latest = first
    if context.in_flight:  # This batch may need more than any of the first ones.
        latest = runner.one(None, runner.loading(context.batch, context.batch, measure=True)).resource_use
    for limit in in_reach(context.incident):
        needed = max(_LEAST_NEED, _most_needed(first, limit), _most_needed(latest, limit))
        # Only a crash records the size itself: an exit leaves no report, and an exception frees memory on its way.
        used = held.get(limit.used) if context.incident.kind == "crash" else None
        if used is None and (used := _used_in_replay(runner, limit)) is None:
            continue
        # The first batch is left out, as it loads libraries and starts threads.
        allowed, base = held[limit.allowed], first[1].mapped[limit.used]
        slope = (first[-1].mapped[limit.used] - base) / ((len(first) - 2) * context.batch_size)
        if slope > 0 and used - base >= _LEAST_GROWTH and (left := max(0, allowed - used)) < needed:
            return Reached(limit=limit, allowed=allowed, grown=used - base, left=left, needed=needed, slope=slope)
    return None


def _most_needed(uses: Sequence[ResourceUse], limit: Limit) -> int:
    """Return the most room that a task after the first one took, counting what it gave back before its end."""
    most = 0
    for before, after in itertools.pairwise(use.mapped for use in uses[1:]):
        given_back = after[_PEAK] - after[_SIZE] if after[_PEAK] > before[_PEAK] else 0
        most = max(most, after[limit.used] - before[limit.used] + given_back)
    return most


def _used_in_replay(runner: TrialRunner, limit: Limit) -> int | None:
    """Return the size that a replay had before the task in which it failed, or None if it does not fail."""
    trial = runner.trial(runner.context.task_runs, measure=True, most_seconds=runner.share(6))
    outcome = runner.one("the same batches, measuring what the worker has mapped", trial)
    return outcome.resource_use[-1].mapped[limit.used] if runner.repeats(outcome) and outcome.resource_use else None
