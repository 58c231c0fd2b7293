"""Tests whether a worker grows with each sample, and whether by a leak or by copy-on-read.

Memory that a worker allocates and keeps makes its resident size grow. A page that it copies from the training process
does not, and only makes its private size grow. Growth counts as a leak only if it is still steady at the end of the
experiment, so that neither a library's warm-up nor a cache that fills up is taken for one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from rollcage.checker import growth
from rollcage.checker.experiments import Experiments, Untested
from rollcage.checker.growth import FEWEST_SAMPLES, Holdings, Reading, reading_at
from rollcage.checker.pipeline import Pipeline
from rollcage.dataset import samplers
from rollcage.diagnose import leaks
from rollcage.diagnose.leak_watcher import Leak
from rollcage.records import words
from rollcage.records.check import Finding, Kind

KIND: Kind = "growing-memory"

_MIB = 1 << 20
_LEAST_LEAK = 4 * _MIB
"""A leak must add this much in the second half of the experiment."""
_LARGE_LEAK = 1024
"""This many bytes for each sample are reported however short an epoch is, as the real dataset may be larger."""
_ASSUMED_EPOCHS = 100
_LEAST_COPIED = 32 * _MIB
_LARGEST_CACHE = 256 * _MIB


def _slope(readings: Sequence[Reading], start: float, end: float) -> float:
    first, last = reading_at(readings, start), reading_at(readings, end)
    return (last.resident - first.resident) / max(1, last.samples - first.samples)


def leak_in(readings: Sequence[Reading]) -> float:
    """Return the bytes that are kept for each sample, or 0 unless that goes on steadily to the last reading."""
    if (
        readings[-1].samples < FEWEST_SAMPLES
        or readings[-1].resident - reading_at(readings, 0.5).resident < _LEAST_LEAK
    ):
        return 0.0
    slope = _slope(readings, 0.5, 1)
    parts = [_slope(readings, start, end) for start, end in itertools.pairwise((0.25, 0.5, 0.7, 0.85, 1))]
    return slope if min(parts) > slope / 3 and slope > parts[0] / 3 else 0.0


def _least_slope(experiments: Experiments) -> float:
    """Return the smallest leak for each sample that is worth a finding, given how long a worker lives."""
    pipeline, size = experiments.pipeline, None
    if not pipeline.iterable:
        size = samplers.samples_per_epoch(pipeline.index_sampler, pipeline.batched, pipeline.dataset)
    elif all(trace.ended for trace in experiments.survey):
        size = sum(trace.count for trace in experiments.survey)
    if not size:
        return 1.0
    life = size / max(1, pipeline.workers) * (_ASSUMED_EPOCHS if pipeline.keeps_workers else 1)
    return max(1.0, min(_LARGE_LEAK, _LEAST_COPIED / life))


def is_copying(readings: Sequence[Reading], holdings: Holdings) -> bool:
    last, middle = readings[-1], reading_at(readings, 0.5)
    if holdings.largest is None:
        return last.copied >= 2 * _LEAST_COPIED and last.copied > 4 * last.resident
    # A run of slow samples copies little, but its rate shows that every sample takes new pages.
    late = last.copied - middle.copied
    goes_on = late >= _MIB and late >= 1024 * (last.samples - middle.samples) >= 1024 * FEWEST_SAMPLES
    return holdings.copied_by_all >= _LEAST_COPIED and (last.copied >= holdings.copied_by_all / 2 or goes_on)


def examine(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline, least, tasks = experiments.pipeline, _least_slope(experiments), None
    readings, holdings, ending = growth.measure(experiments, tasks, least)
    if holdings is None and not pipeline.iterable:  # A bad sample has ended the worker.
        yield f"a worker {ending}, so only the few samples that are known to load were tried"
        readings, holdings, ending = growth.measure(experiments, tasks := experiments.tasks, least)
    if holdings is None:
        raise Untested(f"a worker {ending}")
    if readings[-1].samples < FEWEST_SAMPLES:
        raise Untested(f"only {words.counted(readings[-1].samples, 'sample')} loaded in the time")
    if (slope := leak_in(readings)) >= least:
        yield from _leak(experiments, tasks, readings[-1], slope, holdings)
    if pipeline.workers and pipeline.forks:
        if is_copying(readings, holdings):
            yield _copy_on_read(pipeline, readings[-1], holdings)
        elif (
            holdings.largest and holdings.copied_by_all >= _LEAST_COPIED and readings[-1].samples < holdings.largest[1]
        ):
            yield f"workers may copy {holdings.largest[0]}, but too few samples loaded in the time to show that"


def _leak(
    experiments: Experiments, tasks: list[Any] | None, last: Reading, slope: float, holdings: Holdings
) -> Iterator[Finding | str]:
    pipeline, growing = experiments.pipeline, holdings.growing
    grown = f"{words.size(last.resident)} in {last.samples:,} samples"
    unbounded = next((path for path, one in growing.items() if not one.may_be_bounded), None)
    if growing and unbounded is None:
        yield f"a worker grew by {grown}, but {next(iter(growing))} seems to have a limit that it had not reached"
        return
    leak = growth.find_leak(experiments, tasks, last.samples)
    # A cache with a place for each sample, by key or in a list of that length, stops growing once it has them all.
    is_cache = all(one.has_keys for one in growing.values()) and bool(growing or leak.container)
    size = len(pipeline.dataset) if isinstance(pipeline.dataset, Sized) and not pipeline.iterable else 0
    if is_cache and last.samples < size < _LARGEST_CACHE / slope:
        return
    evidence = [
        f"Its resident size grew by {grown}, and as steadily at the end as before. Copying pages from the training "
        "process would not add to that size.",
        *leaks.evidence(leak),
    ]
    if unbounded is not None and leak.container is None:
        evidence.append(f"{unbounded} grew with it, to {words.counted(growing[unbounded].length, 'item')}.")
    who = "Each worker" if pipeline.workers else "The process"
    cause = "a leak, or a cache that grows until it has every key" if is_cache else "a leak"
    message = f"{who} of {pipeline.name} keeps about {words.size(slope)} more for every sample: {cause}."
    yield Finding(
        kind=KIND,
        message=" ".join(filter(None, [message, leaks.summary(leak)])),
        evidence=evidence,
        fix=f"{_cure(pipeline, leak, unbounded)}.",
    )


def _cure(pipeline: Pipeline, leak: Leak, unbounded: str | None) -> str:
    if unbounded is not None and leak.container is None and not leak.native_stack:
        return f"Give {unbounded} a bound, or stop adding to it"
    return leaks.cure(leak) or (
        f"Close or free what {pipeline.name} opens or allocates for each sample. If it holds a library's handle from "
        "before the workers started, open that in each worker"
    )


def _copy_on_read(pipeline: Pipeline, last: Reading, holdings: Holdings) -> Finding:
    what = "the dataset's Python objects" if holdings.largest is None else holdings.largest[0]
    evidence = [
        f"A worker copied {words.size(last.copied)} in {last.samples:,} samples. Reading a Python object writes its "
        "reference count, and so copies its page."
    ]
    if holdings.largest is not None:
        evidence.append(
            f"Reading {holdings.largest[1]:,} items of {what} brought that to {words.size(holdings.copied_by_all)}."
        )
    return Finding(
        kind=KIND,
        message=f"Each worker of {pipeline.name} grows by copy-on-read, until it has its own copy of {what}.",
        evidence=evidence,
        fix=f"Hold {what} in NumPy arrays (not of dtype object), tensors or an Arrow table, which stay shared. On "
        "Python 3.12 and later, rollcage's loader prevents the copying by itself.",
    )
