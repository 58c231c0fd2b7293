"""Simulates a loader's workers under conditions that an experiment chooses, and traces what they load.

Each run is a process that stands for the training process, with a fork of it for each worker.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import random
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate, default_convert

from rollcage import _torch
from rollcage.checker import children, seeding, traces
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.traces import FAILED, Trace
from rollcage.dataset.parts import sample_reader
from rollcage.transport.encoding import Packer
from rollcage.worker import inherited_files
from rollcage.worker.fetch import fetch_samples

STEP = 2
"""A step has at most this many samples, so that slow ones leave time for several steps."""
_REPORT_SECONDS = 0.05
_MOST_ERRORS = 8
_FEWEST_STEPS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """Says which workers load what, and how the conditions differ from the loader's own."""

    tasks: Mapping[int, Sequence[Any]]
    """This has the keys of each step, by worker. For a stream only the workers' ids matter."""
    base_seeds: Sequence[int]
    """There is one for each epoch."""
    seconds: float
    """A worker stops this long after its first step."""
    limit: float
    """A worker that has not finished an epoch after this long is ended."""
    most_records: int = 100_000
    only_counts: bool = False
    alone: bool = False
    """If this is true, the worker is told that it is the only one."""
    same_seed: bool = False
    """If this is true, every worker gets the seed of worker 0."""
    states: Mapping[str, bytes] | None = None
    redrawn: str | None = None
    """After the first step the generators get `states`, and the one of this name is moved to other draws."""
    other_seeds: bool = False
    shares_files: bool = False
    """If this is true, workers share their positions in inherited files as torch's do."""
    pause: float = 0.0
    """Workers wait for up to this long after each seek."""
    impatient: bool = False


def simulate(pipeline: Pipeline, runs: Sequence[Run]) -> list[list[list[Trace]]]:
    """Do these runs at once, and return the traces by run, epoch and worker."""
    jobs = [functools.partial(_train, pipeline, run) for run in runs]
    outcomes = children.run_all(jobs, max(run.limit * len(run.base_seeds) for run in runs) + 1)
    for run, outcome in zip(runs, outcomes, strict=True):
        while len(outcome.values) < len(run.base_seeds):
            outcome.values.append([Trace(worker, failure=outcome.ending) for worker in run.tasks])
    return [outcome.values for outcome in outcomes]


def _train(pipeline: Pipeline, run: Run) -> Iterator[list[Trace]]:
    children.silence()
    children.stop_sharing(pipeline.file_positions)
    epochs = range(len(run.base_seeds))
    for group in [epochs] if pipeline.keeps_workers else [[epoch] for epoch in epochs]:
        pipeline.tell_dataset(group[0])
        jobs = [functools.partial(_work, pipeline, run, worker, group) for worker in run.tasks]
        outcomes = children.run_all(jobs, run.limit * len(group), run.impatient)
        for epoch in group:
            yield [_joined(worker, epoch, outcome) for worker, outcome in zip(run.tasks, outcomes, strict=True)]


def _joined(worker: int, epoch: int, outcome: children.Outcome[tuple[int, Trace]]) -> Trace:
    whole = Trace(worker, failure=outcome.ending)
    for part in (part for number, part in outcome.values if number == epoch):
        for name, value in vars(part).items():
            if isinstance(value, list):
                getattr(whole, name).extend(value)
            elif value:
                setattr(whole, name, value)
    return whole


def _work(pipeline: Pipeline, run: Run, worker: int, epochs: Sequence[int]) -> Iterator[tuple[int, Trace]]:
    """Yield parts of the traces as they come, so that a crash or a hang loses little."""
    began, positions = time.monotonic(), pipeline.file_positions
    if not run.shares_files:
        inherited_files.make_private(positions)
    seed = run.base_seeds[epochs[0]] - worker * run.same_seed
    own = pipeline.become_worker(worker, seed, workers=1 if run.alone else None)
    if run.other_seeds:
        seeding.change_every_seed(**own.roots)
    if run.pause:
        _pause_after_seeks(run.pause)
    for epoch in epochs:
        if epoch != epochs[0]:  # Whether a persistent worker hears of this is another experiment's question.
            own.tell_dataset(epoch)
        # Ranks agree on the seed of a DataPipe, and it changes with the epoch.
        _torch.seed_datapipe(own.dataset, epoch)
        for part in _Tracer(own, run, worker, positions).parts(began):
            yield epoch, part


def _pause_after_seeks(longest: float) -> None:
    """Give other workers time to come between a seek and its read. A lock that the dataset holds still protects it."""
    chance = random.Random()

    def profile(frame: object, event: str, function: Any) -> None:
        if event == "c_return" and getattr(function, "__name__", "") in ("seek", "lseek"):
            time.sleep(chance.random() * longest)

    sys.setprofile(profile)


class _Tracer:
    """Loads one epoch's steps in a worker."""

    def __init__(self, pipeline: Pipeline, run: Run, worker: int, positions: dict[int, int]) -> None:
        self._pipeline, self._run, self._positions = pipeline, run, positions
        self._part, self._packer = Trace(worker), Packer()
        self._iterator = iter(pipeline.dataset) if pipeline.iterable else None
        self._read = None if pipeline.iterable else sample_reader(pipeline.dataset)
        self._collates = pipeline.loader.collate_fn not in (default_collate, default_convert) and not run.only_counts
        self._errors = 0

    def parts(self, began: float) -> Iterator[Trace]:
        run, part, pipeline = self._run, self._part, self._pipeline
        tasks = itertools.repeat(None) if pipeline.iterable else run.tasks[part.worker]
        found, states, end, due = {}, {}, 0.0, 0.0
        for number, task in enumerate(tasks, 1):
            self._step(task)
            now = time.monotonic()
            if number == 1:
                found = seeding.generators(pipeline.roots, self._iterator, pipeline.forks)
                seeding.impose(found, run.states or {}, run.redrawn)
                part.states = states = seeding.states_of(found)
                part.first_seconds, end = now - began, now + run.seconds
            is_enough = (now > end and number >= _FEWEST_STEPS) or part.count >= run.most_records
            if part.ended or is_enough or (pipeline.iterable and self._errors):
                break
            if now >= due:
                yield self._report(found, states)
                part, due = self._part, now + _REPORT_SECONDS
        yield self._report(found, states)

    def _report(self, found: Mapping[str, Any], states: Mapping[str, bytes]) -> Trace:
        part = self._part
        part.drawn = {name for name, state in seeding.states_of(found).items() if state != states[name]}
        self._part = Trace(part.worker, count=part.count, moved=part.moved)
        return part

    def _step(self, task: Any) -> None:
        part, pipeline = self._part, self._pipeline
        try:
            samples = self._take() if pipeline.iterable else self._fetch(task)
        except Exception as error:
            self._errors += 1
            part.errors += [children.described(error)] * (self._errors <= _MOST_ERRORS)
            part.records += [FAILED] * (1 if task is None else len(task))
            samples = []
        else:
            part.tasks += [] if task is None else [task]
        part.count += len(samples)
        if self._run.only_counts:
            return
        # A `__getitems__` may return a whole batch, which is then recorded once for each key.
        part.records += [traces.record_of(sample, self._packer) for sample in samples]
        if samples and self._collates:
            batch = FAILED
            with contextlib.suppress(Exception):  # It may need a batch of the full size.
                batch = traces.record_of(
                    pipeline.loader.collate_fn(samples if pipeline.batched else samples[0]), self._packer
                )
            part.batches.append(batch)
        for descriptor, position in self._positions.items():
            with contextlib.suppress(OSError):
                part.moved |= {descriptor} if os.lseek(descriptor, 0, os.SEEK_CUR) != position else set()

    def _take(self) -> list[Any]:
        assert self._iterator is not None
        wanted = STEP if self._pipeline.batched else 1
        samples = list(itertools.islice(self._iterator, wanted))
        self._part.ended = len(samples) < wanted
        return samples

    def _fetch(self, keys: list[Any]) -> list[Any]:
        if not self._pipeline.batched:
            return [self._pipeline.dataset[keys[0]]]
        samples = fetch_samples(self._pipeline.dataset, self._read, keys, True, [0])
        return samples if type(samples) is list and len(samples) == len(keys) else [samples] * len(keys)
