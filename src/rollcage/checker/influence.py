"""Finds out whether a generator's draws change the samples.

Many generators are drawn from to no effect, as in a pipeline whose transforms all have a probability of 1. Others are
seeded again for each sample. So one worker loads the same samples twice from the same states, and once more for each
generator with only that one moved to other draws.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from rollcage.checker import traces
from rollcage.checker.experiments import Experiments, Untested, why_stopped
from rollcage.checker.traces import Record, Trace

_MOST_GENERATORS = 6
_MOST_RECORDS = 2048
_FEWEST_RECORDS, _ENOUGH_RECORDS = 4, 16


class Influence(NamedTuple):
    """Says what became of a worker's samples when one generator alone gave other draws."""

    changed: int
    compared: int
    what: str
    """This is "samples", or "batches" if only the results of `collate_fn` changed."""
    only_reorders: bool
    records: list[Record]

    def __str__(self) -> str:
        return f"With other draws from that generator alone, {self.changed:,} of {self.compared:,} {self.what} changed."


def of(experiments: Experiments, trace: Trace, names: Collection[str]) -> dict[str, Influence]:
    """Return the influence of each of these generators that has any, in the worker of the trace. Raises Untested."""
    tried = [name for name in trace.states if name in names][:_MOST_GENERATORS]
    if (key := (trace.worker, *tried)) not in experiments.remembered:
        experiments.remembered[key] = _measure(experiments, trace, tried) if tried else {}
    found: dict[str, Influence] = experiments.remembered[key]
    if not found and len(names) > len(tried):
        raise Untested(f"only {len(tried)} of {len(names)} suspect generators were tried")
    return found


def _measure(experiments: Experiments, trace: Trace, tried: list[str]) -> dict[str, Influence]:
    runs = [
        experiments.plan([trace.worker], states=trace.states, redrawn=name, most_records=_MOST_RECORDS)
        for name in [None, *tried]
    ]
    control, *others = (epochs[0][0] for epochs in experiments.run(*runs))
    if min(len(one.records) for one in (trace, control, *others)) < _FEWEST_RECORDS and not control.ended:
        raise Untested(why_stopped([control, *others]) or "too few samples loaded in the time")
    if not traces.steady_fields(trace.records, control.records):
        raise Untested(f"the samples differ from run to run even with the same draws, which hides what {tried[0]} does")
    found = {name: _compare(trace, control, other) for name, other in zip(tried, others, strict=True)}
    if not any(found.values()) and len(control.records) < _ENOUGH_RECORDS and not control.ended:
        raise Untested(f"too few samples loaded in the time to show what {tried[0]} does")
    return {name: influence for name, influence in found.items() if influence is not None}


def _compare(trace: Trace, control: Trace, other: Trace) -> Influence | None:
    for what, column in (("samples", "records"), ("batches", "batches")):
        first, second, third = (getattr(one, column) for one in (trace, control, other))
        size, fields = min(len(first), len(second), len(third)), traces.steady_fields(first, second)
        before, after = traces.only(fields, first[:size]), traces.only(fields, third[:size])
        if changed := traces.differences(before, after):
            # A shuffle buffer still holds some records when the worker stops.
            common = (Counter(traces.only(fields, first)) & Counter(after)).total()
            only_reorders = what == "samples" and not trace.tasks and traces.is_varied(before) and common > 0.9 * size
            return Influence(changed, size, what, only_reorders and changed > 0.2 * size, other.records)
    return None


def divides_the_data(influence: Influence, own: Trace, other: Trace) -> bool:
    """Return whether two readers of a stream need the same draws, as with others they take each other's records."""
    theirs = set(other.records)
    return not own.tasks and len(theirs.intersection(influence.records)) > len(theirs.intersection(own.records))
