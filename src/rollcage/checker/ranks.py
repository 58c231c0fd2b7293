"""Builds the target in each rank of a simulated job, and reports what that rank would load."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollcage.checker import children, influence, process_group, schedule, script
from rollcage.checker.experiments import Experiments, Untested, why_stopped
from rollcage.checker.kinds import repeated_epoch
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.rank_record import Rank
from rollcage.dataset import generator_names, random_state, reachable, target

_MOST_COUNTED_WORKERS = 32
_COUNTING_SECONDS = 6.0


def observe(given: Any, number: int, size: int, store: Path, deadline: float) -> Iterator[Rank]:
    """Run in a new process. Yields the rank's record each time that it has grown."""
    children.silence()
    # Real ranks are new interpreters. Each has its own seeds, and its own copy of what is made on import.
    random.seed()
    np.random.seed()
    torch.seed()
    is_imported = not isinstance(given, str) or target.module_of(given) is not None
    made_before = (
        reachable.find(target=target.named(given) if isinstance(given, str) else given) if is_imported else None
    )
    process_group.join(store, number, size)
    pipeline = Pipeline.of(target.resolve(given))
    inherited = {id(one) for one in made_before.generators.values()} if made_before else set()
    if id(pipeline.loader.generator) in inherited:
        random_state.redraw_one(pipeline.loader.generator, number)
    experiments, unit = Experiments(pipeline, deadline), "samples" if pipeline.is_assumed else "batches"
    rank = Rank(number, pipeline.name, pipeline.iterable, pipeline.is_resampled, unit)
    if not number and not pipeline.has_own_iterator:
        rank.about_order += repeated_epoch.same_order(experiments)
        rank.about_order += repeated_epoch.forgotten_set_epoch(pipeline, script.of(given, pipeline))
    with contextlib.suppress(Untested):
        rank.epochs = experiments.usual
    yield rank
    try:
        rank.batches = _count_stream(experiments) if pipeline.iterable else _count_keys(experiments)
    except Untested as reason:
        rank.why_not_counted = str(reason)
    yield rank
    if number == 1 and rank.epochs is not None:
        held = reachable.find(**pipeline.roots).generators
        trace = rank.epochs[0][0]
        with contextlib.suppress(Untested):
            names = {name for name in trace.drawn if id(held.get(name)) not in inherited}
            rank.influences = influence.of(experiments, trace, names)
            rank.descriptions = {name: generator_names.named(name, pipeline.objects).text for name in names}
        yield rank


def _count_stream(experiments: Experiments) -> int:
    pipeline, loader = experiments.pipeline, experiments.pipeline.loader
    if pipeline.workers > _MOST_COUNTED_WORKERS:
        raise Untested(f"a stream is counted with at most {_MOST_COUNTED_WORKERS} workers")
    seconds = min(_COUNTING_SECONDS, experiments.seconds_left / 2)
    workers = range(max(1, pipeline.workers))
    found = experiments.run(experiments.plan(workers, seconds=seconds, only_counts=True, most_records=1 << 62))[0][0]
    if not all(trace.ended for trace in found):
        raise Untested(why_stopped(found) or "the stream did not end in the time, so its batches were not counted")
    # Each worker makes its own batches, and so has its own last one.
    size = loader.batch_size or 1
    return sum(trace.count // size if loader.drop_last else -(-trace.count // size) for trace in found)


def _count_keys(experiments: Experiments) -> int:
    pipeline = experiments.pipeline
    if schedule.is_too_large_to_shuffle(pipeline):
        return len(pipeline.index_sampler)

    def count() -> Iterator[int]:  # The `__len__` of a user's batch sampler is often only an estimate.
        schedule.prepare_for_sampling(pipeline)
        pipeline.tell_sampler(0)
        yield sum(1 for _ in pipeline.index_sampler)

    outcome = children.run_all([count], min(_COUNTING_SECONDS, experiments.seconds_left))[0]
    if not outcome.values:
        raise Untested(f"the sampler {outcome.ending}")
    return outcome.values[0]
