"""Tests whether a worker grows with each sample, and whether by a leak or by copy-on-read.

Memory that a worker allocates and keeps makes its resident size grow. A page that it copies from the training process
does not, and only makes its private size grow. Growth counts as a leak only if it is still steady at the end of the
experiment, so that neither a library's warm-up nor a cache that fills up is taken for one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from rollcage.capture import resources
from rollcage.checker import children, containers, schedule
from rollcage.checker.experiments import Experiments, Untested
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.simulation import STEP
from rollcage.dataset.parts import sample_reader
from rollcage.records import words
from rollcage.records.check import Finding, Kind
from rollcage.worker.fetch import fetch_samples

KIND: Kind = "growing-memory"

_MIB = 1 << 20
_LEAST_LEAK = 4 * _MIB
"""A leak must add this much in the second half of the experiment."""
_LEAST_COPIED = 32 * _MIB
_MOST_GROWTH = 1024 * _MIB
_FEWEST_SAMPLES = 32
_FEWEST_ITEMS = 20_000
_FLAT_SECONDS, _MOST_SECONDS = 1.5, 12.0
_READING_SECONDS = 0.05


class Reading(NamedTuple):
    """Says how far a worker has grown since its first step, in bytes."""

    samples: int
    resident: int
    private: int

    @property
    def copied(self) -> int:
        return self.private - max(0, self.resident)


class Holdings(NamedTuple):
    """Says what the dataset holds at the end of the experiment."""

    growing: dict[str, containers.Container]
    """These have gained items since the middle of the experiment or so, the fastest first."""
    largest: tuple[str, int] | None
    copied_by_all: int
    """The worker has copied this many bytes once it has read every item of the largest container."""


def _at(readings: Sequence[Reading], share: float) -> Reading:
    return min(readings, key=lambda reading: abs(reading.samples - share * readings[-1].samples))


def _slope(readings: Sequence[Reading], start: float, end: float) -> float:
    first, last = _at(readings, start), _at(readings, end)
    return (last.resident - first.resident) / max(1, last.samples - first.samples)


def leak_in(readings: Sequence[Reading]) -> float:
    """Return the bytes that are kept for each sample, or 0 unless that goes on steadily to the last reading."""
    if readings[-1].samples < _FEWEST_SAMPLES or readings[-1].resident - _at(readings, 0.5).resident < _LEAST_LEAK:
        return 0.0
    slope = _slope(readings, 0.5, 1)
    parts = [_slope(readings, start, end) for start, end in itertools.pairwise((0.25, 0.5, 0.7, 0.85, 1))]
    return slope if min(parts) > slope / 3 and slope > parts[0] / 3 else 0.0


def is_copying(readings: Sequence[Reading], holdings: Holdings) -> bool:
    last, middle = readings[-1], _at(readings, 0.5)
    if holdings.largest is None:
        return last.copied >= 2 * _LEAST_COPIED and last.copied > 4 * last.resident
    # A run of slow samples copies little, but its rate shows that every sample takes new pages.
    late = last.copied - middle.copied
    goes_on = late >= _MIB and late >= 1024 * (last.samples - middle.samples) >= 1024 * _FEWEST_SAMPLES
    return holdings.copied_by_all >= _LEAST_COPIED and (last.copied >= holdings.copied_by_all / 2 or goes_on)


def examine(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline = experiments.pipeline
    readings, holdings, ending = _measure(experiments, None)
    if holdings is None and not pipeline.iterable:  # A bad sample has ended the worker.
        yield f"a worker {ending}, so only the few samples that are known to load were tried"
        readings, holdings, ending = _measure(experiments, experiments.tasks)
    if holdings is None:
        raise Untested(f"a worker {ending}")
    if readings[-1].samples < _FEWEST_SAMPLES:
        raise Untested(f"only {words.counted(readings[-1].samples, 'sample')} loaded in the time")
    if slope := leak_in(readings):
        yield _leak(pipeline, readings, slope, holdings)
    if pipeline.workers and pipeline.forks:
        if is_copying(readings, holdings):
            yield _copy_on_read(pipeline, readings[-1], holdings)
        elif (
            holdings.largest and holdings.copied_by_all >= _LEAST_COPIED and readings[-1].samples < holdings.largest[1]
        ):
            yield f"workers may copy {holdings.largest[0]}, but too few samples loaded in the time to show that"


def _leak(pipeline: Pipeline, readings: Sequence[Reading], slope: float, holdings: Holdings) -> Finding | str:
    name, last = next(iter(holdings.growing), None), readings[-1]
    grown = f"{words.size(last.resident)} in {last.samples:,} samples"
    if name is not None and all(one.may_be_bounded for one in holdings.growing.values()):
        return f"a worker grew by {grown}, but {name} seems to have a limit that it had not reached"
    evidence = [
        f"Its resident size grew by {grown}, and as steadily at the end as before. Copying pages from the training "
        "process would not add to that size."
    ]
    if name is None:
        fix = (
            f"Free what {pipeline.name} opens or allocates for each sample. No list or dict of yours grew, so look for "
            "a native library's objects that are never closed."
        )
    else:
        name = next(path for path, one in holdings.growing.items() if not one.may_be_bounded)
        evidence.append(f"{name} grew with it, to {words.counted(holdings.growing[name].length, 'item')}.")
        fix = f"Stop adding to {name} for each sample, or give it a limit, as `functools.lru_cache(maxsize=N)` has."
    who = "Each worker" if pipeline.workers else "The process"
    message = f"{who} of {pipeline.name} keeps about {words.size(slope)} more for every sample: a leak."
    return Finding(kind=KIND, message=message, evidence=evidence, fix=fix)


def _copy_on_read(pipeline: Pipeline, last: Reading, holdings: Holdings) -> Finding:
    what = "its Python objects" if holdings.largest is None else holdings.largest[0]
    evidence = [
        f"A worker copied {words.size(last.copied)} in {last.samples:,} samples. Reading a Python object writes its "
        "reference count, and so copies its page."
    ]
    if holdings.largest is not None:
        evidence.append(
            f"Reading all {holdings.largest[1]:,} items of {what} brought that to {words.size(holdings.copied_by_all)}."
        )
    return Finding(
        kind=KIND,
        message=f"Each worker of {pipeline.name} grows by copy-on-read, until it has its own copy of {what}.",
        evidence=evidence,
        fix=f"Hold {what} in NumPy arrays (not of dtype object), tensors or an Arrow table, which stay shared. On "
        "Python 3.12 and later, rollcage's loader prevents the copying by itself.",
    )


def _measure(experiments: Experiments, tasks: list[Any] | None) -> tuple[list[Reading], Holdings | None, str | None]:
    experiments.require_time(4)
    seconds = min(_MOST_SECONDS, experiments.seconds_left - 2 * experiments.pace - 2)
    job = functools.partial(_grow, experiments, tasks, seconds)
    outcome = children.run_all([job], min(experiments.seconds_left, seconds + 2 * experiments.pace + 4), True)[0]
    readings = [value for value in outcome.values if isinstance(value, Reading)]
    return readings, next((value for value in outcome.values if isinstance(value, Holdings)), None), outcome.ending


def _grow(experiments: Experiments, tasks: list[Any] | None, seconds: float) -> Iterator[Reading | Holdings]:
    """Load samples as a worker, for as long as its size may be growing."""
    children.silence()
    children.stop_sharing(experiments.pipeline.file_positions)
    # Free memory that came with the fork would hide the first part of a leak, and count as copied once it is used.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    pipeline = experiments.pipeline.become_worker(0, experiments.base_seeds[0])
    steps = _steps(experiments, pipeline, tasks)
    next(steps)
    held = deque([containers.held_by(pipeline.roots)], 2)
    largest = max(held[0].items(), key=lambda item: item[1].length, default=None)
    most = min(_MOST_GROWTH, resources.available_bytes() // 4)
    start = Reading(0, resources.anonymous_bytes(), resources.unshared_bytes())
    readings, samples, began = [Reading(0, 0, 0)], 0, time.monotonic()
    due, next_look = began, _FEWEST_SAMPLES // 4
    for count in steps:
        samples, now = samples + count, time.monotonic()
        # A fast leak is read more often, so that it has enough readings before it comes to the limit.
        if now < due and samples < 1.05 * readings[-1].samples:
            continue
        gc.collect()  # Garbage in cycles is no leak. It is quick, since all that came with the fork is frozen.
        resident, private = resources.anonymous_bytes() - start.resident, resources.unshared_bytes() - start.private
        readings.append(Reading(samples, resident, private))
        yield readings[-1]
        due = (after := time.monotonic()) + max(_READING_SECONDS, 4 * (after - now))
        is_flat = private - _at(readings, 0.7).private < _MIB // 8 and samples >= 16 * _FEWEST_SAMPLES
        if resident > most or now - began > (_FLAT_SECONDS if is_flat else seconds):
            break
        if samples >= next_look:
            held.append(containers.held_by(pipeline.roots))
            next_look = 4 * samples
    yield _holdings(pipeline, held[0], largest, start)


def _holdings(
    pipeline: Pipeline,
    before: dict[str, containers.Container],
    largest: tuple[str, containers.Container] | None,
    start: Reading,
) -> Holdings:
    now = containers.held_by(pipeline.roots)
    gains = {path: one.length - before[path].length for path, one in now.items() if path in before}
    gains = {path: gain for path, gain in gains.items() if gain >= max(_FEWEST_SAMPLES // 4, *gains.values()) / 100 + 4}
    growing = {path: now[path] for path in sorted(gains, key=gains.__getitem__, reverse=True)}
    if largest is None or largest[1].length < _FEWEST_ITEMS or largest[0] not in pipeline.objects:
        return Holdings(growing, None, 0)
    with contextlib.suppress(TypeError):
        containers.read_items(pipeline.objects[largest[0]])
    end = Reading(0, resources.anonymous_bytes() - start.resident, resources.unshared_bytes() - start.private)
    return Holdings(growing, (largest[0], largest[1].length), end.copied)


def _steps(experiments: Experiments, pipeline: Pipeline, tasks: list[Any] | None) -> Iterator[int]:
    """Load and drop very small batches, epoch after epoch, and yield the size of each."""
    dataset, collate, size = pipeline.dataset, pipeline.loader.collate_fn, STEP if pipeline.batched else 1

    def from_stream() -> Iterator[list[Any]]:
        while next(records := iter(dataset), _steps) is not _steps:
            yield []
            while samples := list(itertools.islice(records, size)):
                yield samples

    def from_keys() -> Iterator[list[Any]]:
        keys, read = schedule.keys_from_all_over(pipeline, experiments.schedule), sample_reader(dataset)
        for task in itertools.cycle(tasks) if tasks else iter(lambda: list(itertools.islice(keys, size)), []):
            try:
                yield fetch_samples(dataset, read, task, True, [0]) if pipeline.batched else [dataset[task[0]]]
            except Exception:  # Bad samples are for `rollcage scan` to find.
                yield []

    for samples in from_stream() if pipeline.iterable else from_keys():
        if len(samples) and collate is not default_collate:
            with contextlib.suppress(Exception):
                collate(samples if pipeline.batched else samples[0])
        yield size
