"""Finds out the order and the size of an epoch from a loader's sampler, without running it."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, Sampler, SubsetRandomSampler, WeightedRandomSampler

from rollcage import _libraries

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_KNOWN_AUTHORS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def layers_of(sampler: Any) -> Iterator[Any]:
    """Yield the sampler and those that it wraps, outermost first."""
    for _ in range(16):
        yield sampler
        # Lightning's distributed wrapper holds the user's sampler as its dataset's `_sampler`.
        holders = [
            (sampler, "batch_sampler"),
            (sampler, "sampler"),
            (getattr(sampler, "dataset", None), "_sampler"),
        ]
        sampler = next((vars(holder)[name] for holder, name in holders if _holds(holder, name)), None)
        if sampler is None:
            return


def _holds(holder: object, name: str) -> bool:
    return getattr(holder, "__dict__", {}).get(name) is not None


def one_pass_of(index_sampler: Any) -> Any:
    """Return the sampler that gives one epoch, if this one only repeats it for ever. Otherwise return this one."""
    unwrap = _libraries.function_for(index_sampler, "repeated_sampler")
    return index_sampler if unwrap is None or (inner := unwrap(index_sampler)) is None else inner


def shuffles_by_name(sampler: Any, module: str, always: Container[str], optionally: Container[str]) -> bool | None:
    """Return whether the sampler shuffles, or None unless its `__iter__` is that of one of these classes of the module.

    Those that shuffle optionally have an attribute `shuffle`.
    """
    method: Any = getattr(type(sampler), "__iter__", None)
    if getattr(method, "__module__", None) != module:
        return None
    name = method.__qualname__.partition(".")[0]
    return True if name in always else bool(sampler.shuffle) if name in optionally else None


def _shuffles_in_library(sampler: Any) -> bool | None:
    """Return whether a library's sampler shuffles the indices of the dataset, or None if it is not a known one."""
    ask = _libraries.function_for(sampler, "shuffles")
    return None if ask is None else ask(sampler)


def shuffles(index_sampler: Any) -> bool:
    """Return whether the order is certainly random, so that the user cannot rely on a sample's position."""
    *_, innermost = layers_of(index_sampler)
    if (answer := _shuffles_in_library(innermost)) is not None:
        return answer
    random = isinstance(innermost, _RANDOM) or (isinstance(innermost, DistributedSampler) and innermost.shuffle)
    # A subclass that defines its own `__iter__` may not shuffle at all, as is common in samplers for evaluation.
    return bool(random) and type(innermost).__iter__.__module__.partition(".")[0] in _KNOWN_AUTHORS


def known_keys(index_sampler: Any, dataset: Any) -> Sequence[Any] | None:
    """Return all the keys that the sampler may give, or None if that cannot be told without running it."""
    *_, innermost = layers_of(index_sampler)
    if isinstance(innermost, list | tuple | range):
        tasks: Sequence[Any] = innermost
        batches = innermost is index_sampler and all(isinstance(task, list) for task in tasks[:1])
        return [key for task in tasks for key in task] if batches else tasks
    if isinstance(innermost, SubsetRandomSampler):
        return innermost.indices
    stock = isinstance(innermost, Sampler) and type(innermost).__iter__.__module__.partition(".")[0] in _KNOWN_AUTHORS
    stock = stock or _shuffles_in_library(innermost) is not None
    return range(len(dataset)) if stock and hasattr(dataset, "__len__") else None


def spread(keys: Sequence[Any] | None, count: int) -> list[Any]:
    """Return up to so many of the keys, from all over them. The first is far from the start."""
    if keys is None or not len(keys):
        return []
    # Steps of the golden ratio do not fall in with any period in the data.
    return [keys[at] for at in dict.fromkeys(int(len(keys) * (step * 0.618034 % 1)) for step in range(1, count + 1))]


def samples_per_epoch(index_sampler: Any, batched: bool, dataset: Any) -> int | None:
    layers = list(layers_of(index_sampler))[batched:]
    for sized in [*(layer for layer in layers if not hasattr(layer, "batch_size")), dataset]:
        with contextlib.suppress(Exception):
            return len(sized)
    return None
