"""Finds the parts of a dataset that have a position, by torchdata's protocol of `state_dict` and `load_state_dict`.

Modules and TensorDicts have methods of the same names, which save and overwrite their weights or their data. Those
are never called.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import operator
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

_OF_WEIGHTS = frozenset({"destination", "prefix", "keep_vars"})
"""These parameters identify `nn.Module.state_dict`, and each method that is modelled on it."""
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def has_state_methods(thing: object) -> bool:
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def has_position(thing: object) -> bool:
    """Return whether the object has a `state_dict` that says how far its iteration has got."""
    return has_state_methods(thing) and _means_position(type(thing))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _means_position(kind: type) -> bool:
    for base in kind.__mro__:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            _, *parameters = inspect.signature(vars(base)["state_dict"]).parameters.values()
            if any(one.name in _OF_WEIGHTS for one in parameters):
                return False
            # LitData's and Mosaic's datasets do not know their position, and have to be told it.
            if any(one.default is one.empty and one.kind not in _VARIADIC for one in parameters):
                return False
            # A method that takes anything may pass it on, so then the next base class decides.
            if not any(one.kind in _VARIADIC for one in parameters):
                return True
    return True


def state_holders(dataset: Any) -> list[Any]:
    """Return the dataset if it has both state methods, or else those parts beneath torch's own wrappers that do.

    Saved states have an entry for each of these, so the list includes those that have no position.
    """
    if has_state_methods(dataset):
        return [dataset]
    return list({id(holder): holder for part in _wrapped_by(dataset) for holder in state_holders(part)}.values())


def position_of(holder: Any) -> Any:
    return holder.state_dict() if has_position(holder) else None


def move_to(holder: Any, state: Any) -> None:
    if has_position(holder):
        holder.load_state_dict(state)


def _wrapped_by(dataset: Any) -> list[Any]:
    if isinstance(dataset, ConcatDataset | StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return [dataset.dataset] if isinstance(dataset, Subset) else []


def parts_of(dataset: Any) -> list[Any]:
    """Return the dataset and, if it is one of torch's own wrappers, all the datasets beneath it."""
    return [dataset, *(part for inner in _wrapped_by(dataset) for part in parts_of(inner))]


def sample_reader(dataset: Any) -> Callable[[Any], Any] | None:
    """Return a function from one key to its sample, or None if the dataset loads only whole batches."""
    if not getattr(dataset, "__getitems__", None):
        return functools.partial(operator.getitem, dataset)
    # Subset has __getitems__ only to pass it on. Loading its samples one at a time shows which one crashed, without a
    # bisection.
    inner = dataset
    while getattr(type(inner), "__getitems__", None) is Subset.__getitems__:
        inner = inner.dataset
    if getattr(inner, "__getitems__", None):
        return None
    return lambda key: dataset.__getitems__([key])[0]


class _LimitedPickler(pickle.Pickler):
    """Refuses to pickle more than `room` bytes of tensors and arrays."""

    room: float

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor | np.ndarray):
            self.room -= thing.untyped_storage().nbytes() if isinstance(thing, torch.Tensor) else thing.nbytes
            if self.room < 0:
                raise ValueError("The state holds data, not only a position.")
        return NotImplemented


def pickled(states: object, most_bytes: float) -> bytes:
    """Pickle the states. Raises ValueError, before copying them, if their tensors and arrays exceed `most_bytes`."""
    pickler = _LimitedPickler(file := io.BytesIO())
    pickler.room = most_bytes
    pickler.dump(states)
    return file.getvalue()
