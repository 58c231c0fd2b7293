"""Converts tasks to bytes that can be sent any number of times, to any worker, and reads the keys in a task."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rollcage._torch import reducers

_PLAIN = frozenset({int, str, type(None)})
_SEEDED = b"s"
"""With `seeding="batch"`, a task's pickle is followed by the batch's seed and by this byte, with which no pickle ends.
`pickle.loads` ignores both. So the seed goes wherever the task goes: to a replacement, a trial or a replay."""
_SEED_BYTES = 8


def _by_value(tensor: torch.Tensor) -> Any:
    # Only the values are sent, because a sampler's task is often one slice of a permutation of the whole dataset.
    try:
        return torch.from_numpy, (tensor.numpy().copy(),)
    except (TypeError, RuntimeError):
        return pickle.loads, (pickle.dumps(tensor.clone()),)


class TaskPickler:
    """Pickles tasks by value, including any tensors in them."""

    def __init__(self) -> None:
        # torch's reducers pass descriptors, which can be claimed only once.
        self._table = {kind: reducer for kind, reducer in reducers().items() if not kind.__module__.startswith("torch")}
        self._table[torch.Tensor] = _by_value

    def dumps(self, task: object) -> bytes:
        if task is None or type(task) is int or (type(task) is list and _PLAIN.issuperset(map(type, task))):
            return pickle.dumps(task, 4)  # Making a Pickler costs more than all the rest.
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, 4)
        pickler.dispatch_table = self._table
        pickler.dump(task)
        return stream.getvalue()

    def dumps_like(self, model: bytes, keys: list[Any], batched: bool) -> bytes:
        """Return a pickled task that loads these keys, with the kind of container and any seed that `model` has."""
        return with_seed(self.dumps(with_keys(pickle.loads(model), keys, batched)), seed_in(model))


def with_seed(pickled: bytes, seed: int | None) -> bytes:
    return pickled if seed is None else pickled + seed.to_bytes(_SEED_BYTES, "little") + _SEEDED


def seed_in(task: bytes) -> int | None:
    """Return the seed that `with_seed` has given a task, if any."""
    return int.from_bytes(task[-1 - _SEED_BYTES : -1], "little") if task.endswith(_SEEDED) else None


def is_batch(task: object, batched: bool) -> bool:
    """Return whether the task is a collection of keys. Any other task counts as one sample, even a slice."""
    return batched and isinstance(task, Iterable)


def keys_in(task: Any, batched: bool) -> list[Any]:
    return list(task) if is_batch(task, batched) else [task]


def _shaped_like(task: object, keys: list[Any]) -> object:
    """Return `keys` in the kind of container that the sampler used, which `__getitems__` may rely on."""
    if isinstance(task, torch.Tensor):
        return torch.stack([torch.as_tensor(key) for key in keys])
    if isinstance(task, np.ndarray):
        return np.array(keys, dtype=object if task.dtype == object else None)
    return tuple(keys) if isinstance(task, tuple) else keys


def with_keys(task: object, keys: list[Any], batched: bool) -> Any:
    """Return a task like this one that loads other keys. Without batching there must be exactly one."""
    return _shaped_like(task, keys) if is_batch(task, batched) else keys[0]
