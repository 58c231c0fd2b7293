"""Tests whether several workers, or ranks, of an iterable dataset yield the same records.

Equal records prove little by themselves: the data may be constant, or have few values, or be drawn with replacement.
So each test asks for records that are mostly unlike each other, and that come again in another epoch with other seeds.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollcage.checker import traces
from rollcage.checker.experiments import Experiments, Untested, why_stopped
from rollcage.checker.rank_record import Rank
from rollcage.checker.traces import Record, Trace
from rollcage.records import remedies
from rollcage.records.check import Finding, Kind

KIND: Kind = "duplicated-stream"

_ENOUGH = 16
"""This many records that are all unlike each other do not match by chance."""
_FEWEST = 6
"""A slow stream is judged by this many, if they come in the same order in two epochs."""
_MORE_EPOCHS = 4
"""Workers that shuffle only a few files often get shares that do not overlap, so this many more epochs are tried."""
_DRAWN_RECORDS = "workers have records in common, but those may be drawn with replacement and not be read twice"
_RANDOM_RECORDS = "the records are random in every field, so records that were read twice cannot be recognised"


class Reader(NamedTuple):
    """Holds the records of a worker or a rank in two epochs."""

    first: list[Record]
    second: list[Record]
    ended: bool

    @classmethod
    def of(cls, first: Sequence[Trace], second: Sequence[Trace]) -> Reader:
        one, two = ([record for trace in epoch for record in traces.loaded(trace)] for epoch in (first, second))
        return cls(one, two, all(trace.ended for trace in first))


def same_records(one: Reader, other: Reader) -> str | None:
    """Say which records both have yielded, if they are too many for chance. It continues "Workers 0 and 1 ..."."""
    size = min(len(one.first), len(other.first))
    opening = one.first[: min(size, _ENOUGH)]
    is_telling = len(set(opening)) == len(opening) and (size >= _FEWEST or (size >= 3 and one.ended and other.ended))
    # Values that only go round in a short cycle may be equal in shares that are not.
    is_telling = is_telling and (traces.is_varied(one.first) or not one.ended)
    if (
        is_telling
        and not traces.differences(one.first, other.first)
        and not traces.differences(one.second, other.second)
    ):
        return f"yielded the same {size:,} records in the same order"
    lists = [one.first, one.second, other.first, other.second]
    if min(map(len, lists)) < (3 if one.ended and other.ended else _ENOUGH) or not all(map(traces.is_varied, lists)):
        return None
    share = 0.9 if one.ended and other.ended else 0.5
    sets = list(map(set, lists))
    if all(len(a & b) >= share * min(len(a), len(b)) for a, b in itertools.combinations(sets, 2)):
        return f"had {len(sets[0] & sets[2]):,} of {size:,} records in common, and much the same in the next epoch"
    return None


def examine(experiments: Experiments) -> Iterator[Finding | str]:
    pipeline = experiments.pipeline
    if not pipeline.iterable or pipeline.workers < 2 or pipeline.is_resampled:
        return
    first, second = experiments.usual
    if any(trace.moved for trace in first):
        raise Untested("the workers read through a file that they share, which decides what each of them gets")
    readers = [Reader.of([one], [two]) for one, two in zip(first, second, strict=True)]
    pairs = itertools.combinations(range(len(readers)), 2)
    seen = (f"Workers {a} and {b} {how}." for a, b in pairs if (how := same_records(readers[a], readers[b])))
    evidence = next(seen, None) or _more_than_alone(experiments, readers)
    if not evidence and (overlap := _shares_by_chance(experiments, readers)):
        yield Finding(
            kind=KIND,
            message=f"The workers of {pipeline.name} choose their shares by different random draws, so an epoch has "
            "some records more than once and lacks others.",
            evidence=overlap,
            fix="Divide the records or files among the workers first, and then shuffle each share. Or shuffle them "
            "first with a seed that all workers have, as in `random.Random(info.seed - info.id).shuffle(files)`, "
            "where `info = torch.utils.data.get_worker_info()`.",
        )
    elif evidence := evidence or _same_but_for_draws(experiments):
        assumed = [f"No loader was given, so it was tried with {pipeline.workers} workers."] * pipeline.is_assumed
        yield Finding(
            kind=KIND,
            message=f"Several workers of {pipeline.name} yield the same records, so an epoch has them more than once.",
            evidence=[evidence, *assumed],
            fix=remedies.for_unsplit_stream(pipeline.dataset),
        )
    elif not all(reader.ended for reader in readers) and min(len(reader.first) for reader in readers) < _ENOUGH:
        raise Untested(why_stopped(first) or "too few records came in the time")
    elif not readers[0].ended and all(traces.is_varied(reader.first) for reader in readers[:2]):
        common, repeats = (
            set(readers[0].first) & set(readers[1].first),
            len(readers[0].first) - len(set(readers[0].first)),
        )
        # Drawing with replacement, or data with equal records, would give one worker about as many repeats.
        if len(common) > 4 * repeats:
            yield f"workers 0 and 1 had {len(common):,} records in common, but the stream is too long to tell why"
        elif not traces.steady_fields(readers[0].first, readers[0].second):
            yield "the stream is in random order, and too long to tell whether the workers' shares overlap"


def _more_than_alone(experiments: Experiments, readers: Sequence[Reader]) -> str | None:
    """Compare the workers with one that has the whole stream. That shows shares which overlap only in part."""
    together = Counter(record for reader in readers for record in reader.first)
    is_steady = all(Counter(reader.first) == Counter(reader.second) for reader in readers)
    if not (is_steady and all(reader.ended for reader in readers)) or not _ENOUGH <= len(together) < together.total():
        return None
    alone = experiments.run(experiments.plan([0], alone=True, most_records=together.total() + 1))[0][0][0]
    whole = Counter(traces.loaded(alone))
    excess = (together - whole).total()
    # A few records too many may be padding, which gives the workers shares of one length.
    if alone.ended and together.keys() <= whole.keys() and excess > max(0.1 * whole.total(), len(readers)):
        is_copy = all(Counter(reader.first) == whole for reader in readers)
        if is_copy or all(traces.is_varied(reader.first) for reader in readers):
            return (
                f"One worker alone yielded {whole.total():,} records. {len(readers)} yielded {excess:,} of them again."
            )
    return None


def _shares_by_chance(experiments: Experiments, readers: Sequence[Reader]) -> list[str] | None:
    """Test whether each worker takes its share of its own shuffle, so that the shares overlap and leave gaps."""
    if not all(trace.ended for epoch in experiments.usual for trace in epoch):
        return None
    width = max((len(record) for reader in readers for record in reader.first), default=0)
    # If a record has random parts, one of its fields may still tell it from the others.
    choices = [list(range(width)), *([field] for field in range(width) if width > 1)]
    if not (choices := [fields for fields in choices if _shares_move(fields, readers)]):
        return None
    seeds = [experiments.base_seeds[0] + 1000 * number for number in range(1, _MORE_EPOCHS + 1)]
    alone, more = experiments.run(
        experiments.plan([0], epochs=2, alone=True, seconds=3.0), experiments.plan(base_seeds=seeds)
    )
    if not all(trace.ended for (trace,) in alone):
        raise Untested("the workers' shares change with the epoch, and the stream is too long to see if they overlap")
    workers = experiments.pipeline.workers
    for fields in choices:
        whole, again = (traces.only(fields, traces.loaded(trace)) for (trace,) in alone)
        if len(whole) < _ENOUGH or not traces.is_varied(whole) or Counter(whole) != Counter(again):
            continue
        for epoch in (*experiments.usual, *more):
            shares = [traces.only(fields, traces.loaded(trace)) for trace in epoch]
            together = Counter(itertools.chain(*shares))
            excess, missing = (together - Counter(whole)).total(), (Counter(whole) - together).total()
            # A field that counts a worker's records has all its values in the longest share.
            is_count = len(fields) < width and len(together) == max(map(len, shares))
            is_many = excess > max(0.1 * together.total() * len(epoch) / workers, len(epoch))
            if is_many and missing and together.keys() <= set(whole) and not is_count:
                gaps = f", and left out {missing:,}" * (len(epoch) == workers)
                return [
                    f"One worker alone yielded the same {len(whole):,} records in each of two epochs.",
                    f"In one epoch, {len(epoch)} workers yielded {excess:,} of them again{gaps}.",
                ]
    return None


def _shares_move(fields: Sequence[int], readers: Sequence[Reader]) -> bool:
    """Return whether these fields tell records apart, and show that a record's worker changes with the epoch."""
    firsts = [traces.only(fields, reader.first) for reader in readers]
    seconds = [set(traces.only(fields, reader.second)) for reader in readers]
    if not all(traces.is_varied(share) for share in firsts if len(share) > 2):
        return False
    shares = list(map(set, firsts))
    pairs = itertools.permutations(range(len(readers)), 2)
    return shares != seconds and any(shares[a] & (shares[b] | seconds[b]) for a, b in pairs)


def _in_place(one: Sequence[Record], other: Sequence[Record], steady: Sequence[int]) -> int | None:
    """Count the records whose random fields are equal in both lists, or return None if they have been moved.

    An augmentation with few outcomes, such as a flip, often gives two readers the same record in the same place. A
    record that is drawn with replacement comes in any place.
    """
    fields = [field for field in range(max(map(len, one), default=0)) if field not in steady]
    mine, theirs = traces.only(fields, one[: len(other)]), traces.only(fields, other)
    known = set(theirs)
    matches = [record for record, twin in zip(mine, theirs, strict=False) if record == twin]
    return len(set(matches)) if len(matches) >= 0.9 * sum(record in known for record in mine) else None


def _same_but_for_draws(experiments: Experiments) -> str | None:
    """Test a stream whose records have random parts, which would hide that they are the same."""
    (one, other, *_), (again, *_) = experiments.usual
    if not traces.differences(one.records, other.records) or min(one.count, other.count) < _ENOUGH:
        return None
    if not traces.differences(one.records, again.records) and not experiments.pipeline.keeps_workers:
        return None
    twins, reseeded = experiments.run(
        experiments.plan([0, 1], same_seed=True), experiments.plan([0], base_seeds=[experiments.base_seeds[0] + 99])
    )
    if traces.differences(twins[0][0].records, twins[0][1].records):  # The worker's id decides what it yields.
        return None
    fields = traces.steady_fields(one.records, reseeded[0][0].records)
    steady = [traces.only(fields, trace.records) for trace in (one, other)]
    has_steady_part = len(set(steady[0])) > 1 and not traces.differences(*steady)
    matches = _in_place(one.records, other.records, fields)
    if matches is not None and (has_steady_part or matches >= _ENOUGH):
        return (
            f"Workers 0 and 1 yielded {min(map(len, steady)):,} records that differ only in their random parts. "
            "With one seed for both, they did not differ at all."
        )
    if has_steady_part or traces.is_varied(one.records):
        raise Untested(_DRAWN_RECORDS if matches is None else _RANDOM_RECORDS)
    return None


def among_ranks(ranks: Sequence[Rank]) -> Iterator[Finding | str]:
    if not ranks[0].iterable or ranks[0].is_resampled:
        return
    if ranks[0].epochs is None or ranks[1].epochs is None:
        raise Untested("the time ran out before the ranks could be compared")
    if how := _same_in_ranks(ranks[0].epochs, ranks[1].epochs):
        name = ranks[0].dataset
        yield Finding(
            kind=KIND,
            message=f"Every rank of {name} yields the same records, so more ranks see no more data.",
            evidence=[f"In a job with {len(ranks)} ranks, ranks 0 and 1 {how}."],
            fix=f"Divide {name} among the ranks as well as the workers: with `info = get_worker_info()`, take share "
            "`rank * info.num_workers + info.id` of `world_size * info.num_workers`. WebDataset does so with "
            "`nodesplitter=wds.split_by_node`, and Hugging Face with `split_dataset_by_node`.",
        )
    elif any(not trace.ended and trace.count < _ENOUGH for rank in ranks for trace in (rank.epochs or [[]])[0]):
        raise Untested("too few records came in the time for the ranks to be compared")
    elif common := _overlap(Reader.of(*ranks[0].epochs), Reader.of(*ranks[1].epochs)):
        yield (
            f"ranks 0 and 1 had {common:,} records in common, which is a fault if each shuffles with its own seed "
            "before it takes its share"
        )


def _overlap(one: Reader, other: Reader) -> int:
    """Return how many records both have in an epoch, or 0 if padding or drawing with replacement could explain it."""
    common, repeats = len(set(one.first) & set(other.first)), len(one.first) - len(set(one.first))
    return common if common > max(_ENOUGH, 4 * repeats, 0.1 * len(one.first)) else 0


def _same_in_ranks(one: list[list[Trace]], other: list[list[Trace]]) -> str | None:
    whole = Reader.of(*one), Reader.of(*other)
    firsts = [Reader.of(epochs[0][:1], epochs[1][:1]) for epochs in (one, other)]
    if how := (whole[0].ended and whole[1].ended and same_records(*whole)) or same_records(*firsts):
        return how
    # Only the fields that are the same in both epochs can tell a record, if the others are random.
    fields = traces.steady_fields(firsts[0].first, firsts[0].second)
    if any(len(record) == len(fields) for record in firsts[0].first[:1]):
        return None
    if (matches := _in_place(firsts[0].first, firsts[1].first, fields) or 0) >= _ENOUGH:
        return f"had {matches:,} records in common and in the same places, in spite of random parts"
    if not fields:
        return None
    steady = [Reader(traces.only(fields, r.first), traces.only(fields, r.second), r.ended) for r in firsts]
    return f"{how}, but for their random parts" if (how := same_records(*steady)) else None
