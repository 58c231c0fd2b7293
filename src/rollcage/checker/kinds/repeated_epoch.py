"""Tests whether a second epoch repeats the draws or the order of the first, or is never heard of by the workers.

The experiments call every `set_epoch` that they find, as a correct training loop does.
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from rollcage.checker import children, influence, seeding, traces
from rollcage.checker.experiments import Experiments, Untested, why_stopped
from rollcage.checker.kinds import cloned_generator
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.script import Script
from rollcage.dataset import reachable, samplers
from rollcage.dataset.attribute_values import AttributeValues
from rollcage.records import remedies
from rollcage.records.check import Finding, Kind

KIND: Kind = "repeated-epoch"

_FEWEST_KEYS = 12
"""With fewer, two shuffles may give the same order by chance."""
_PER_EPOCH = "add the number of the epoch to its seed, and have the loop pass that to a `set_epoch` method"
_UNLESS_WANTED = "If this loader is for validation, where every epoch should be the same, leave it as it is."


def examine(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline = experiments.pipeline
    if pipeline.has_own_iterator:
        raise Untested("the loader has an iterator of its own, which may change the dataset between epochs")
    parts: list[Callable[[Experiments], Iterator[Finding | str]]] = [same_order, _unseen_epoch, _same_draws]
    for part in parts:
        yield from part(experiments)


def same_order(experiments: Experiments) -> Iterator[Finding | str]:
    """Test whether a sampler that shuffles gives the same order twice."""
    pipeline, (epochs, reseeded, problem) = experiments.pipeline, experiments.schedule
    if problem is not None:
        yield f"the order is not known, because {problem}"
    first, second = (list(map(repr, epoch.keys)) for epoch in epochs)
    if first != second or len(set(first)) < _FEWEST_KEYS:
        return
    *_, sampler = samplers.layers_of(pipeline.index_sampler)
    is_random = reseeded is not None and list(map(repr, reseeded.keys)) != first
    # A fixed choice of samples in their own order, as for validation, is no shuffle.
    if is_random and epochs[0].keys != _sorted(epochs[0].keys):
        name = type(sampler).__name__
        yield Finding(
            kind=KIND,
            message=f"{name} shuffles {pipeline.name} into the same order in every epoch.",
            evidence=[
                f"Its first {len(first):,} keys were the same in two epochs, beginning {', '.join(first[:4])}.",
                "With another seed it gave another order.",
            ],
            fix=f"Have {name} seed its generator once, and not for each epoch, or {_PER_EPOCH}. {_UNLESS_WANTED}",
        )


def _sorted(keys: list[Any]) -> list[Any] | None:
    return sorted(keys) if all(type(key) is int for key in keys) else None


def forgotten_set_epoch(pipeline: Pipeline, script: Script) -> Iterator[Finding | str]:
    """Test whether the training loop leaves out the call that a DistributedSampler needs in order to shuffle anew."""
    *_, sampler = samplers.layers_of(pipeline.index_sampler)
    if type(sampler) is not DistributedSampler or not sampler.shuffle or pipeline.has_own_iterator:
        return
    if script.may_call_set_epoch:
        return
    if not script.has_training_loop:
        yield "DistributedSampler repeats its order unless the loop calls `sampler.set_epoch`, and no loop was seen"
        return
    yield Finding(
        kind=KIND,
        message=f"DistributedSampler shuffles {pipeline.name} into the same order in every epoch.",
        evidence=[
            "Its order depends only on its seed and on the number that `set_epoch` gives it.",
            f"{script.name} has the training loop, and neither it nor a module of yours that it imports names that.",
        ],
        fix="Call `loader.sampler.set_epoch(epoch)` at the start of each epoch, before the loader is iterated.",
    )


def _same_draws(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline = experiments.pipeline
    if pipeline.keeps_workers and not pipeline.iterable:  # Its generators go on from one epoch to the next.
        return
    if pipeline.seeds_batches:  # They get new seeds in each epoch.
        return
    pairs = list(zip(*experiments.usual, strict=True))
    first, second = next((pair for pair in pairs if pair[0].drawn), pairs[0])
    if not second.count:
        if why := why_stopped([second]):
            raise Untested(why)
        return
    is_repeated = not traces.differences(first.records, second.records)
    names = [name for name in first.drawn & second.drawn if first.states[name] == second.states[name]]
    if pipeline.keeps_workers and not first.ended:
        if names or is_repeated:
            yield "the stream did not end in the time, so a worker could not go on to a second epoch"
        return
    found = influence.of(experiments, first, names)
    for (text, fix), effect in cloned_generator.by_description(found, pipeline.objects).items():
        if pipeline.keeps_workers:
            fix = f"Seed it once, and not in each call of {pipeline.name}.__iter__."
        elif effect.only_reorders:
            fix = f"If all workers need the same order, {_PER_EPOCH}. Otherwise, {fix[0].lower()}{fix[1:]}"
        yield Finding(
            kind=KIND,
            message=f"Every epoch of {pipeline.name} makes the same random draws, from {text}.",
            evidence=[f"In worker {first.worker} it began two epochs in the same state.", str(effect)],
            fix=f"{fix} {_UNLESS_WANTED}",
        )
    if pipeline.iterable and is_repeated and not found:
        yield from _same_shuffle(experiments)


def _same_shuffle(experiments: Experiments) -> Iterator[Finding]:
    """Test whether a stream that is the same in two epochs has been shuffled, by giving it other seeds."""
    usual, again = experiments.usual
    if any(traces.differences(one.records, two.records) for one, two in zip(usual, again, strict=True)):
        return
    others = experiments.run(experiments.plan(other_seeds=True))[0][0]
    changed = sum(traces.differences(one.records, two.records) for one, two in zip(usual, others, strict=True))
    before, after = ([record for trace in run for record in traces.loaded(trace)] for run in (usual, others))
    if not changed or not all(traces.is_varied(trace.records) for trace in usual if trace.count > 2):
        return
    # Seeds that make the records, or that choose which of them belong to this dataset, give other records.
    if len(set(before) & set(after)) < 0.95 * min(len(set(before)), len(set(after))):
        if not all(trace.ended for trace in usual):
            raise Untested("the stream depends on a fixed seed, and is too long to tell whether that only shuffles it")
        return
    name = experiments.pipeline.name
    yield Finding(
        kind=KIND,
        message=f"{name} is shuffled into the same order in every epoch.",
        evidence=[
            f"Two epochs gave the same {len(before):,} records in the same order.",
            f"With other seeds the same records came, {changed:,} of them in other places.",
        ],
        fix=f"Where {name} shuffles, {_PER_EPOCH}. A count that the dataset keeps itself is lost with each epoch's "
        f"workers, unless persistent_workers=True. {_UNLESS_WANTED}",
    )


def _unseen_epoch(experiments: Experiments) -> Iterator[Finding]:
    pipeline = experiments.pipeline
    holders = [path for path, holder in pipeline.epoch_holders.items() if hasattr(type(holder), "set_epoch")]
    if not (pipeline.workers and pipeline.keeps_workers and holders):
        return
    experiments.require_time(0)
    job = functools.partial(_tell_a_persistent_worker, pipeline, experiments.base_seeds[0])
    outcome = children.run_all([job], min(experiments.seconds_left, 5 + experiments.pace))[0]
    if not outcome.values:
        raise Untested(f"a call of set_epoch {outcome.ending}")
    if stale := outcome.values[0]:
        attributes = ", ".join(itertools.islice(stale, 3))
        yield Finding(
            kind=KIND,
            message=f"The persistent workers of {pipeline.name} never see {holders[0]}.set_epoch.",
            evidence=[f"After set_epoch(1) in the training process, a running worker still had the old {attributes}."],
            fix=remedies.for_stale_attribute(stale[0]),
        )


def _tell_a_persistent_worker(pipeline: Pipeline, base_seed: int) -> Iterator[list[str]]:
    """Yield the attributes that `set_epoch` changes in this process, and not in a worker that was started before."""
    children.silence()
    children.stop_sharing(pipeline.file_positions)
    pipeline.tell_dataset(0)
    before = AttributeValues(pipeline.objects)
    held = {} if pipeline.seeds_batches else reachable.find(**pipeline.roots).generators
    states = seeding.states_of(held)

    def changed() -> list[str]:
        seeded = [name for name, state in seeding.states_of(held).items() if state != states[name]]
        return before.changed() + [name.partition(" at ")[2] for name in seeded]

    ours, theirs = multiprocessing.Pipe()

    def work() -> None:
        pipeline.become_worker(0, base_seed)
        theirs.recv()
        theirs.send(changed())

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    theirs.close()
    pipeline.tell_dataset(1)
    ours.send(None)
    seen = ours.recv()
    worker.join()
    yield [path for path in changed() if path not in seen]
