"""Measures how a worker grows as it loads samples, and what the dataset holds by then."""

from __future__ import annotations

import contextlib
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
from rollcage.checker.experiments import Experiments
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.simulation import STEP
from rollcage.dataset.parts import sample_reader
from rollcage.diagnose.leak_watcher import Leak, LeakWatcher
from rollcage.records.protocol import WorkerConfig
from rollcage.worker.fetch import fetch_samples

FEWEST_SAMPLES = 32
_MIB = 1 << 20
_MOST_GROWTH, _MOST_WATCHED = 1024 * _MIB, 256 * _MIB
_FEWEST_ITEMS = 20_000
_FLAT_SECONDS, _MOST_SECONDS, _LEAK_SECONDS = 1.0, 12.0, 4.0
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
    """This has the largest container, and how many of its items the worker has then read in a row."""
    copied_by_all: int
    """The worker has copied this many bytes once it has read those."""


class Growth(NamedTuple):
    """Holds the result of one measurement. It has no holdings if the worker did not get to its end."""

    readings: list[Reading]
    holdings: Holdings | None
    ending: str | None


def reading_at(readings: Sequence[Reading], share: float) -> Reading:
    """Return the reading that was taken after about this share of the samples."""
    return min(readings, key=lambda reading: abs(reading.samples - share * readings[-1].samples))


def measure(experiments: Experiments, tasks: list[Any] | None, least: float) -> Growth:
    """Watch a worker load these tasks in turn, or with None, samples from all over. Raises Untested.

    It stops early if it grows by much less than `least` bytes for each sample.
    """
    experiments.require_time(4)
    seconds = min(_MOST_SECONDS, experiments.seconds_left - 2 * experiments.pace - 2)
    job = functools.partial(_grow, experiments, tasks, seconds, least)
    outcome = children.run_all([job], min(experiments.seconds_left, seconds + 2 * experiments.pace + 4), True)[0]
    readings = [value for value in outcome.values if isinstance(value, Reading)]
    holdings = next((value for value in outcome.values if isinstance(value, Holdings)), None)
    return Growth(readings, holdings, outcome.ending)


def find_leak(experiments: Experiments, tasks: list[Any] | None, samples: int) -> Leak:
    """Look for what keeps the memory, in a worker that loads up to so many samples. It may find nothing."""
    if (seconds := min(_LEAK_SECONDS, (experiments.seconds_left - 2 * experiments.pace) / 3)) < 1:
        return Leak()

    def watch() -> Iterator[Leak]:
        pipeline = _as_worker(experiments)
        steps = _steps(experiments, pipeline, tasks)
        watcher = LeakWatcher(samples // STEP, _MOST_WATCHED, seconds, counts_mapped=False)
        config = WorkerConfig(**pipeline.roots, iterable=pipeline.iterable, batched=pipeline.batched, num_workers=1)
        for answer in watcher(config):
            if answer is None:
                next(steps)
            else:
                yield answer

    return [Leak(), *children.run_all([watch], experiments.seconds_left)[0].values][-1]


def _as_worker(experiments: Experiments) -> Pipeline:
    children.silence()
    children.stop_sharing(experiments.pipeline.file_positions)
    # Free memory that came with the fork would hide the first part of a leak, and count as copied once it is used.
    resources.give_back_free_memory()
    return experiments.pipeline.become_worker(0, experiments.base_seeds[0])


def _grow(
    experiments: Experiments, tasks: list[Any] | None, seconds: float, least: float
) -> Iterator[Reading | Holdings]:
    """Load samples as a worker, for as long as its size may be growing."""
    pipeline = _as_worker(experiments)
    steps = _steps(experiments, pipeline, tasks)
    next(steps)
    held = deque([containers.held_by(pipeline.roots)], 2)
    largest = max(held[0].items(), key=lambda item: item[1].length, default=None)
    most = min(_MOST_GROWTH, resources.available_bytes() // 4)
    start = Reading(0, resources.anonymous_bytes(), resources.unshared_bytes())
    readings, samples, began = [Reading(0, 0, 0)], 0, time.monotonic()
    due, measuring, next_look = began, 0.0, FEWEST_SAMPLES // 4
    for count in steps:
        samples, now = samples + count, time.monotonic()
        # A fast leak is read more often, so that it has enough readings before it comes to the limit.
        if now < due and samples < 1.1 * readings[-1].samples:
            continue
        gc.collect()  # Garbage in cycles is no leak. It is quick, since all that came with the fork is frozen.
        resident, private = resources.anonymous_bytes() - start.resident, resources.unshared_bytes() - start.private
        readings.append(Reading(samples, resident, private))
        yield readings[-1]
        due = (after := time.monotonic()) + max(_READING_SECONDS, 4 * (after - now))
        measuring += after - now
        earlier = reading_at(readings, 0.7)
        is_small = private - earlier.private < max(_MIB // 8, least * (samples - earlier.samples) / 2)
        is_flat = is_small and samples >= 16 * FEWEST_SAMPLES
        if resident > most or now - began > seconds or (is_flat and after - began - measuring > _FLAT_SECONDS):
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
    least = 4 + max(gains.values(), default=0) // 100
    gains = {path: gain for path, gain in gains.items() if gain >= least}
    growing = {path: now[path] for path in sorted(gains, key=gains.__getitem__, reverse=True)}
    if largest is None or largest[1].length < _FEWEST_ITEMS or largest[0] not in pipeline.objects:
        return Holdings(growing, None, 0)
    read = 0
    with contextlib.suppress(TypeError):  # A cached function has a length, but does not show its items.
        read = containers.read_items(pipeline.objects[largest[0]], _FLAT_SECONDS)
    end = Reading(0, resources.anonymous_bytes() - start.resident, resources.unshared_bytes() - start.private)
    return Holdings(growing, (largest[0], read), end.copied)


def _steps(experiments: Experiments, pipeline: Pipeline, tasks: list[Any] | None) -> Iterator[int]:
    """Load and drop very small batches, epoch after epoch, and yield the size of each."""
    dataset, collate, size = pipeline.dataset, pipeline.loader.collate_fn, STEP if pipeline.batched else 1

    def from_stream() -> Iterator[list[Any]]:
        has_records = True
        while has_records:
            records, has_records = iter(dataset), False
            while samples := list(itertools.islice(records, size)):
                has_records = True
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
