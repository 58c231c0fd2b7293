"""Tests whether ranks would get different numbers of batches, so that one waits for ever for the others' gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rollcage.checker.rank_record import Rank
from rollcage.records.check import Finding, Kind

KIND: Kind = "uneven-ranks"


def among_ranks(ranks: Sequence[Rank]) -> Iterator[Finding | str]:
    counts = {rank.number: rank.batches for rank in ranks if rank.batches is not None}
    if len(set(counts.values())) < 2:
        yield from [rank.why_not_counted for rank in ranks if rank.batches is None][:1]
        return
    name, unit = ranks[0].dataset, ranks[0].unit
    if ranks[0].iterable:
        cure = f"Give every rank the same share of {name}, or end each epoch after a fixed number of batches"
    else:
        cure = "Have the sampler pad or cut each rank's share to one length, as DistributedSampler does"
    yield Finding(
        kind=KIND,
        message=f"The ranks get different numbers of {unit} from {name}, which hangs DistributedDataParallel at the "
        "end of an epoch.",
        evidence=[
            f"In an epoch of a job with {len(ranks)} ranks, "
            + ", ".join(f"rank {number} got {count:,}" for number, count in counts.items())
            + "."
        ],
        fix=f"{cure}. Or run the loop within `with model.join():`, which lets ranks end at different times. "
        "If this loader is for evaluation, and the ranks do not communicate for each batch, leave it as it is.",
    )
