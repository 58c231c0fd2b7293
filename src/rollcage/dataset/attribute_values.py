"""Remembers the attributes of a dataset and its transforms, in order to say later which of them have changed.

Only an attribute that the loading code reads, and does not write itself, is reported. Any other is a counter, a cache
or a handle, which the training process changes just by looking at a sample. What lies in shared memory is left out,
since a worker sees it change. A long list or array is represented by a few items, so the cost does not grow with the
number of samples.
"""

from __future__ import annotations

import enum
import itertools
import os
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollcage.dataset import random_state, reachable
from rollcage.dataset.loading_code import LoadingCode

_MOST_ITEMS = 16
_DEEPEST = 3
_ATOMS = (type(None), bool, int, str, bytes, range)
_SHARED = ("multiprocessing", "ctypes", "mmap")


class AttributeValues:
    """Holds the values that the attributes of these `reachable.objects` have now."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        self._code = LoadingCode(found)
        self._values = self._read()

    def _read(self) -> dict[tuple[str, str], object]:
        return {
            (path, name): _value(value, _DEEPEST)
            for path, holder in self._code.parts.items()
            for name, value in list(reachable.attributes_of(holder).items())
            if name in self._code.names and _package(holder) not in _SHARED
        }

    def changed(self) -> list[str]:
        """Return the paths, such as "dataset.epoch", of the attributes that loading reads and that now differ."""
        now = self._read()
        return [
            changed
            for (path, name), value in self._values.items()
            if (path, name) in now
            for changed in self._differences(f"{path}.{name}", value, now[path, name])
            if name not in self._code.assigned
        ]

    def _differences(self, path: str, before: object, now: object) -> list[str]:
        if not (isinstance(before, dict) and isinstance(now, dict)):
            return [path] if before != now else []
        # A new key may be an entry of a cache.
        found = {key: self._differences(f"{path}[{key!r}]", before[key], now[key]) for key in before if key in now}
        if not any(found.values()):
            return []
        # Code that names some keys, as of a job's settings, is taken to read only those.
        keys = [key for key in found if key in self._code.strings] or found
        return [changed for key in keys for changed in found[key]]


def _package(thing: object) -> str:
    return str(type(thing).__module__).partition(".")[0]


def _value(thing: Any, depth: int) -> object:
    """Return plain values that stand for the thing, without running any of the user's code."""
    kind = type(thing)
    if kind in _ATOMS:
        return thing
    if kind is float or (issubclass(kind, np.generic | os.PathLike) and _package(thing) in ("numpy", "pathlib")):
        return repr(thing)
    if kind is np.ndarray and thing.flags.owndata and thing.dtype.kind != "O":
        return thing.shape, thing.flat[:: max(1, thing.size // _MOST_ITEMS)].tobytes()
    if kind is torch.Tensor and _is_own_row(thing):
        return thing.shape, repr(thing.detach().reshape(-1)[:: max(1, thing.numel() // _MOST_ITEMS)].tolist())
    if depth and kind in (list, tuple):
        return len(thing), [_value(one, depth - 1) for one in thing[:: max(1, len(thing) // _MOST_ITEMS)]]
    if depth and kind is dict:
        items = itertools.islice(thing.items(), _MOST_ITEMS * 2)
        return {key: _value(value, depth - 1) for key, value in items if type(key) in _ATOMS}
    if kind is types.FunctionType:
        return thing.__code__
    if random_state.is_private(thing):
        return _Replaceable(thing, random_state.reader_of(thing)())
    if depth >= _DEEPEST - 1 and callable(thing) and not issubclass(kind, type):  # It is a transform.
        settings = {name: one for name, one in reachable.attributes_of(thing).items() if _is_setting(name, one)}
        return _Replaceable(thing, (kind.__name__, _value(settings, depth)))
    return thing if issubclass(kind, type | enum.Enum) else kind.__name__


def _is_own_row(tensor: torch.Tensor) -> bool:
    is_row = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_quantized and tensor.ndim < 2
    # A storage that cannot be resized is borrowed, as from a mapped file or a block of shared memory.
    return is_row and tensor.untyped_storage().resizable() and not tensor.is_shared()


def _is_setting(name: str, value: object) -> bool:
    return not name.startswith("_") and type(value) in (bool, int, float, str, tuple, list)


class _Replaceable:
    """Stands for an object that changes with use, and so differs only from another object with another value."""

    def __init__(self, thing: object, value: object) -> None:
        self._thing, self._value = thing, value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Replaceable) and (self._thing is other._thing or self._value == other._value)
