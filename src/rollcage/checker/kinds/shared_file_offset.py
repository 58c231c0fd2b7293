"""Tests whether workers that read through one inherited descriptor get each other's bytes.

The workers first load with positions of their own, and then the same samples with the shared ones that torch's workers
have. Only a difference is a finding, so reading with `pread`, through a mapping or under a lock is never accused.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence

from rollcage.checker import traces
from rollcage.checker.experiments import Experiments
from rollcage.checker.traces import FAILED, Trace
from rollcage.dataset import reachable
from rollcage.dataset.loading_code import LoadingCode
from rollcage.records import remedies, words
from rollcage.records.check import Finding, Kind

KIND: Kind = "shared-file-offset"

_LEAST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2
_MOST_RECORDS = 1024
_LONG_STEPS, _LONG_SECONDS = 10_000, 3.0


def examine(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline = experiments.pipeline
    if pipeline.workers < 2 or not pipeline.forks or not pipeline.file_positions:
        return
    holders = reachable.file_holders(pipeline.objects)
    moved = sorted({descriptor for trace in experiments.survey for descriptor in trace.moved})
    # A reader that puts the position back after each sample has not been seen to move it.
    seeks = LoadingCode(pipeline.objects).names & {"seek", "lseek"}
    if not (suspects := moved or sorted(holders.keys() & pipeline.file_positions.keys() if seeks else ())):
        return
    is_likely = bool(moved) and not reachable.has_lock_for_processes(pipeline.objects)
    evidence = _race_in_stream(experiments) if pipeline.iterable else _race(experiments, is_likely)
    paths = [os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in suspects]
    others = f" and {words.counted(len(paths) - 1, 'more file')}" * (len(paths) > 1)
    if not evidence:
        if is_likely:
            yield f"workers move their shared position in {paths[0]}{others}, though no wrong sample was seen"
        return
    holder = holders.get(suspects[0])
    cured = "rollcage's loader gives each worker of a map-style dataset its own position, but torch's does not."
    yield Finding(
        kind=KIND,
        message=f"The workers of {pipeline.name} share one position in {paths[0]}{others}, which was opened before "
        f"they started{f' as {holder}' if holder else ''}, so some get another's bytes.",
        evidence=[*evidence, *[cured] * (not pipeline.iterable)],
        fix=remedies.for_shared_file(holder),
    )


def _pause(experiments: Experiments) -> float:
    """Return a pause that is long enough for another worker to come to its own seek."""
    return min(_LONGEST_PAUSE, max(_LEAST_PAUSE, experiments.pace / 10))


def _new_error(shared: Sequence[Trace], private: Sequence[Trace]) -> list[str]:
    known = {error for trace in private for error in trace.errors}
    return [f"One raised {error}" for trace in shared for error in trace.errors if error not in known][:1]


def _race(experiments: Experiments, is_likely: bool) -> list[str]:
    racing = experiments.plan(shares_files=True, pause=_pause(experiments))
    shared, control = (epochs[0] for epochs in experiments.run(racing, experiments.plan()))
    evidence = _compare(experiments.usual[0], control, shared)
    if evidence or not is_likely or experiments.seconds_left < 8 * _LONG_SECONDS:
        return evidence
    # No pause can be put after a seek in native code, so there it takes many samples for two workers to meet.
    long = experiments.plan(steps=_LONG_STEPS, seconds=_LONG_SECONDS)
    private, control = (epochs[0] for epochs in experiments.run(long, long))
    return _compare(private, control, experiments.run(dataclasses.replace(long, shares_files=True))[0][0])


def _compare(private: Sequence[Trace], control: Sequence[Trace], shared: Sequence[Trace]) -> list[str]:
    wrong = compared = 0
    for usual, again, raced in zip(private, control, shared, strict=True):
        fields = traces.steady_fields(usual.records, again.records)
        for first, second, record in zip(usual.records, again.records, raced.records, strict=False):
            if FAILED not in (first, second):
                compared += 1
                wrong += record == FAILED or traces.only(fields, [record]) != traces.only(fields, [first])
    if not wrong:
        return []
    return [
        f"With a shared position, {wrong:,} of {compared:,} samples were wrong or failed to load. With a position for "
        "each worker, they loaded the same twice.",
        *_new_error(shared, private),
    ]


def _race_in_stream(experiments: Experiments) -> list[str]:
    """Compare whole sets of records, since workers may divide a file among themselves by sharing its position."""
    pipeline, private = experiments.pipeline, experiments.usual
    everyone = range(min(pipeline.workers, 32))
    plan = experiments.plan(everyone, 2, shares_files=True, pause=_LEAST_PAUSE, most_records=_MOST_RECORDS)
    shared, control = experiments.run(plan, experiments.plan(everyone, 2))
    if error := _new_error(shared[0], [*private[0], *control[0]]):
        return ["With a shared position the stream failed, and with a position for each worker it did not.", *error]
    # Fields that are the same in both epochs do not depend on the draws. A shuffled stream has none such.
    fields = traces.steady_fields(private[0][0].records, private[1][0].records)
    fields = fields or traces.steady_fields(private[0][0].records, control[0][0].records)
    for epoch, (own, raced) in enumerate(zip(control, shared, strict=True)):
        right, got = ([r for trace in run for r in traces.only(fields, traces.loaded(trace))] for run in (own, raced))
        is_whole = all(trace.ended for trace in own)
        if fields and (is_whole or 4 * len(got) <= len(right)) and (foreign := len(set(got) - set(right))):
            return [f"With a shared position, {foreign:,} of {len(got):,} records were not among the stream's own."]
        lost = len(set(right) - set(got))
        if all(trace.ended for trace in raced) and lost and (fields or not got):
            return [
                f"With a shared position, {lost:,} records never came in the {('first', 'second')[epoch]} epoch. With "
                "a position for each worker, they did."
            ]
    return []
