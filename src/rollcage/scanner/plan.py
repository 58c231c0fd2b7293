"""Works out which samples a scan loads, and how, from a dataset or a loader."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from rollcage.dataset import labels, sample_names, samplers
from rollcage.dataset.target import TargetError
from rollcage.records.keys import identity, plain

_MOST_SAMPLED = 50_000_000
"""At most this many keys are taken from a sampler that has no length, which may well have no end."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Says which samples a scan loads, and how it batches them."""

    dataset: Any
    keys: Sequence[Any] | None
    """A scan refers to samples by their positions in this sequence.

    It is None for a stream, whose keys are positions.
    """
    total: int | None
    collate_fn: Callable[[Any], Any] | None = None
    worker_init_fn: Callable[[int], None] | None = None
    batch_size: int = 1
    batched: bool = True
    grouped: bool = False
    """This is true if the user's own batch sampler chooses which samples share a batch, as by their shape."""
    uniform: bool = False
    """This is true if any two samples may meet in `default_collate`, so that all must have one shape."""
    hang_timeout: float | str | None = "auto"
    start_method: str = "fork"
    guard: bool = False

    def key_at(self, position: int) -> Any:
        return position if self.keys is None else self.keys[position]

    def task_of(self, keys: list[Any]) -> Any:
        return keys if self.batched else keys[0]

    def identity(self) -> str:
        """Return a name that is the same for any scan that can continue this one.

        It names the progress file, so the way that it is computed must not change.
        """
        some = [] if self.keys is None else list(self.keys[:: max(1, len(self.keys) // 16)])
        marks = [
            (plain(key), labels.entry_for(self.dataset, key, None, "")[:3], sample_names.look_up(self.dataset, key))
            for key in some
        ]
        collation = getattr(self.collate_fn, "__qualname__", type(self.collate_fn).__name__)
        # Some samples are included, as a Subset that is drawn anew has other samples at the same positions.
        fields = labels.label(self.dataset), self.total, marks, collation, self.batch_size
        return f"{type(self.dataset).__name__}-{zlib.crc32(ascii(fields).encode()):08x}" + "-guard" * self.guard


def plan_for(
    data: Any, limit: int | None, hang_timeout: float | str | None, start_method: str | None, guard: bool = False
) -> Plan:
    loader = data if isinstance(data, DataLoader) else None
    dataset, options = data if loader is None else loader.dataset, dict[str, Any]()
    start_method = None if start_method == "auto" else start_method
    if loader is not None:
        context = loader.multiprocessing_context
        start_method = start_method or (context and context.get_start_method())
        options = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        if loader.batch_sampler is None:
            options["batched"] = False
        else:
            size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            options["batch_size"] = size or len(next(iter(loader.batch_sampler), [None]))
            options["grouped"] = not any(
                type(layer) is BatchSampler for layer in samplers.layers_of(loader.batch_sampler)
            )
            mixed = not options["grouped"] and options["batch_size"] > 1 and samplers.shuffles(loader.batch_sampler)
            options["uniform"] = mixed and loader.collate_fn is default_collate
    keys = None if isinstance(dataset, IterableDataset) else _keys(dataset, loader, limit)[:limit]
    if keys is not None and not len(keys):
        raise TargetError(f"{labels.described(dataset)} is empty. Check the path or the filter that it is built from.")
    total = limit if keys is None else len(keys)
    return Plan(
        dataset=dataset,
        keys=keys,
        total=total,
        hang_timeout=hang_timeout,
        start_method=start_method or "fork",
        guard=guard,
        **options,
    )


def _keys(dataset: Any, loader: DataLoader[Any] | None, limit: int | None) -> Sequence[Any]:
    """Return each key that the loader may ask for, once."""
    if loader is None:
        if isinstance(dataset, Mapping):
            return list(dataset)
        if isinstance(dataset, Sized):
            return range(len(dataset))
        raise TargetError(
            f"{type(dataset).__name__} has no length, so its keys are not known. Name its loader instead."
        )
    batched = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if batched else loader.sampler
    keys: Any = samplers.known_keys(sampler, dataset) if batched or not hasattr(sampler, "batch_size") else None
    if isinstance(keys, range):
        return keys
    if keys is None:
        drawn = itertools.chain.from_iterable(sampler) if batched else iter(sampler)
        first = list(itertools.islice(drawn, 1))
        if isinstance(dataset, Sized) and all(isinstance(identity(key), int) for key in first):
            return range(len(dataset))  # One epoch of the user's own sampler may leave some out.
        keys = list(
            itertools.islice(
                itertools.chain(first, drawn), None if isinstance(sampler, Sized) else limit or _MOST_SAMPLED
            )
        )
    distinct = list({identity(key): key for key in (keys.tolist() if hasattr(keys, "tolist") else keys)}.values())
    # Sorting gives a shuffled sampler the same positions each time, so that its scan can be continued.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        distinct.sort()
    return distinct
