"""Finds out which keys and which seed the loader would give its workers in each of two epochs."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import resource
from collections import deque
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from rollcage import _torch
from rollcage.capture import resources
from rollcage.checker import children, seeding
from rollcage.checker.pipeline import Pipeline
from rollcage.dataset import code_names, samplers

_MOST_KEYS = 4096
_LARGEST_SHUFFLED = 2_000_000
"""torch's samplers list every index in order to shuffle, which takes too long and too much memory beyond this."""
_MOST_MEMORY = 2 << 30
_SECONDS = 6.0


class Epoch(NamedTuple):
    """Holds the seed of an epoch's workers, and the keys of its first batches."""

    base_seed: int
    batches: list[list[Any]] | None
    """This is None for a stream, and for a sampler that was not run to any result."""

    @property
    def keys(self) -> list[Any]:
        return [key for batch in self.batches or () for key in batch]


class Schedule(NamedTuple):
    """Holds the beginnings of two epochs."""

    epochs: list[Epoch]
    reseeded: Epoch | None
    """This is the first epoch as it is when every seed that the sampler uses is changed."""
    problem: str | None
    """This says why the sampler gave no keys, if it did not."""


def of(pipeline: Pipeline) -> Schedule:
    runs = not pipeline.iterable and not is_too_large_to_shuffle(pipeline)
    jobs = [lambda: _epochs(pipeline, runs), *[lambda: _reseeded(pipeline)] * runs]
    usual, *others = children.run_all(jobs, _SECONDS)
    if len(usual.values) == 2:
        return Schedule(usual.values, next((one for other in others for one in other.values), None), None)
    seeds = children.run_all([lambda: _epochs(pipeline, False)], _SECONDS)[0]
    if len(seeds.values) < 2:
        raise RuntimeError(f"beginning an epoch {seeds.ending}")
    first, second = seeds.values
    batches = usual.values[0].batches if usual.values else None
    return Schedule([first._replace(batches=batches), second], None, f"the sampler {usual.ending}")


def is_too_large_to_shuffle(pipeline: Pipeline) -> bool:
    """Return whether the sampler is one of torch's own, whose ways are known, and would list millions of indices."""
    *_, innermost = samplers.layers_of(pipeline.index_sampler)
    lists_all = samplers.shuffles(innermost) or type(innermost) is DistributedSampler
    return lists_all and isinstance(pipeline.dataset, Sized) and len(pipeline.dataset) > _LARGEST_SHUFFLED


def prepare_for_sampling(pipeline: Pipeline) -> None:
    """Keep this process from affecting others, and a sampler in it from using up the machine's memory."""
    children.silence()
    children.stop_sharing(pipeline.file_positions)
    limit = resources.mapped_bytes()["data_bytes"] + min(_MOST_MEMORY, resources.available_bytes() // 4)
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _epochs(pipeline: Pipeline, runs_sampler: bool) -> Iterator[Epoch]:
    prepare_for_sampling(pipeline)
    for number in range(2):
        pipeline.tell_dataset(number)
        pipeline.tell_sampler(number)
        tasks = iter(pipeline.index_sampler) if runs_sampler else None
        # torch's iterator draws the seed in this way, after `iter(sampler)` and before the first key.
        seed = _torch.draw_seed(pipeline.loader.generator)
        yield Epoch(seed, None if tasks is None else _first_batches(tasks, pipeline.batched))
        if tasks is not None and not number and _may_count_epochs(pipeline):
            deque(tasks, 0)  # It may count them as each one ends.


def _may_count_epochs(pipeline: Pipeline) -> bool:
    kinds = map(type, samplers.layers_of(pipeline.index_sampler))
    return any(code_names.assigned_attributes(code_names.loading_code(kind)) for kind in kinds)


def _reseeded(pipeline: Pipeline) -> Iterator[Epoch]:
    seeding.change_every_seed(sampler=pipeline.index_sampler)
    yield next(_epochs(pipeline, True))


def _first_batches(tasks: Iterator[Any], batched: bool) -> list[list[Any]]:
    batches, count = [], 0
    for task in tasks:
        batches.append(list(task) if batched else [task])
        if (count := count + max(1, len(batches[-1]))) >= _MOST_KEYS:
            break
    return batches


def keys_from_all_over(pipeline: Pipeline, schedule: Schedule) -> Iterator[Any]:
    """Yield keys for ever, far apart, and none twice before all have come. It takes no memory for each."""
    keys, first = samplers.known_keys(pipeline.index_sampler, pipeline.dataset), schedule.epochs[0].keys
    are_indices = all(type(key) is int for key in first)
    if keys is None and are_indices and isinstance(pipeline.dataset, Sized) and not 0 < len(first) < _MOST_KEYS:
        keys = range(len(pipeline.dataset))
    if keys is None or (isinstance(keys, range) and not are_indices):
        keys = first
    if not (size := len(keys)):
        return
    stride = next(step for step in itertools.count(int(size * 0.618034)) if math.gcd(step, size) == 1)
    for step in itertools.count(random.Random(0).randrange(size)):
        yield keys[step * stride % size]
