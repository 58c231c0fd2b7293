"""Tests whether several workers, or ranks, make the same random draws, and whether those change the samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollcage.checker import influence
from rollcage.checker.experiments import Experiments, Untested, why_stopped
from rollcage.checker.influence import Influence
from rollcage.checker.rank_record import Rank
from rollcage.checker.traces import Trace
from rollcage.dataset import generator_names, random_sequences, reachable
from rollcage.records import remedies
from rollcage.records.check import Finding, Kind

KIND: Kind = "cloned-generator"

_MOST_DRAWS = 1 << 20


def shared_by(first: Trace, second: Trace) -> list[str]:
    """Return the generators that both workers have drawn from, and that give both the same numbers."""
    drawn = [name for name in first.states if name in first.drawn & second.drawn]
    return [
        name for name in drawn if random_sequences.on_one_sequence(first.states[name], second.states[name], _MOST_DRAWS)
    ]


def harmful(found: Mapping[str, Influence], own: Trace, other: Trace) -> dict[str, Influence]:
    """Leave out the generators with which a stream only orders its records, or divides them among its readers."""
    return {
        name: effect
        for name, effect in found.items()
        if not effect.only_reorders and not influence.divides_the_data(effect, own, other)
    }


def by_description(found: Mapping[str, Influence], objects: Mapping[str, Any]) -> dict[tuple[str, str], Influence]:
    """Return one influence for each wording and fix, since a library's pipeline may have several generators."""
    return {generator_names.named(name, objects)[:2]: effect for name, effect in reversed([*found.items()])}


def examine(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline = experiments.pipeline
    if pipeline.workers < 2 or pipeline.seeds_batches:
        return
    working = [trace for trace in experiments.usual[0] if trace.states and trace.count > 2]
    if len(working) < 2 and (why := why_stopped(experiments.usual[0])):
        raise Untested(why)
    if not pipeline.forks and working and reachable.find(**pipeline.roots).generators.keys() - working[0].states.keys():
        yield "generators that belong to a module or a class were left out, because the workers are not forked"
    for first, second in itertools.combinations(working, 2):
        if not (names := shared_by(first, second)):
            continue
        found = harmful(influence.of(experiments, first, names), first, second)
        for (text, fix), effect in by_description(found, pipeline.objects).items():
            yield Finding(
                kind=KIND,
                message=f"The workers of {pipeline.name} make the same random draws, from {text}.",
                evidence=[
                    f"Workers {first.worker} and {second.worker} drew the same sequence of numbers from it.",
                    str(effect),
                ],
                fix=fix,
            )
        return


def among_ranks(ranks: Sequence[Rank]) -> Iterator[Finding | str]:
    first, second = ranks[:2]
    if first.epochs is None or second.epochs is None:
        raise Untested("the time ran out before the ranks could be compared")
    own, other = second.epochs[0][0], first.epochs[0][0]
    if not (names := shared_by(other, own)):
        return
    if second.influences is None:
        raise Untested(f"the ranks draw the same numbers from {names[0]}, but it is not known what those change")
    found = harmful({name: one for name, one in second.influences.items() if name in names}, own, other)
    for text, effect in {second.descriptions[name]: effect for name, effect in found.items()}.items():
        if text in remedies.GLOBAL_GENERATORS:
            fix = (
                "Give each rank its own seed once the model is built: `torch.manual_seed(seed + rank)`, or pass the "
                "loader `generator=torch.Generator().manual_seed(seed + rank)`. A worker_init_fn that seeds should "
                "use `get_worker_info().seed`."
            )
        else:
            fix = "Make the rank a part of its seed, as well as the worker's id and the epoch."
        yield Finding(
            kind=KIND,
            message=f"Every rank of {first.dataset} makes the same random draws, from {text}.",
            evidence=[f"In a job with {len(ranks)} ranks, ranks 0 and 1 drew the same sequence from it.", str(effect)],
            fix=fix,
        )
