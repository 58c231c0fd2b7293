"""Remembers the attributes of a dataset and its transforms, in order to say later which of them have changed.

Only an attribute that the loading code reads, and does not write itself, is reported. Any other is a counter, a cache
or a handle, which the training process changes just by looking at a sample. What lies in shared memory is left out,
since a worker sees it change. A long list or array is represented by a few items, so the cost does not grow with the
number of samples.
"""

from __future__ import annotations

import itertools
import os
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollcage.dataset import code_names, random_state, reachable

_MOST_HOLDERS = 256
_MOST_ITEMS = 16
_DEEPEST = 3
_ATOMS = (type(None), bool, int, str, bytes, range)
_SHARED = ("multiprocessing", "ctypes", "mmap")
_CHANGES_ITEMS = frozenset({"append", "extend", "add", "update", "setdefault", "pop", "popleft", "popitem", "clear"})


class AttributeValues:
    """Holds the values that the attributes of these `reachable.objects` have now."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        holders = ((path, one) for path, one in found.items() if path.startswith(("dataset", "collate_fn")))
        self._holders = dict(itertools.islice((pair for pair in holders if _is_holder(pair[1])), _MOST_HOLDERS))
        self._functions = [one.__code__ for one in found.values() if type(one) is types.FunctionType and _is_free(one)]
        self._values = self._read()

    def _read(self) -> dict[tuple[str, str], object]:
        return {
            (path, name): _value(value, _DEEPEST)
            for path, holder in self._holders.items()
            for name, value in list(reachable.attributes_of(holder).items())
        }

    def changed(self) -> list[str]:
        """Return the paths, such as "dataset.epoch", of the attributes that loading reads and that now differ."""
        now = self._read()
        differing = [key for key, value in self._values.items() if key in now and _differs(value, now[key])]
        if not differing:
            return []
        codes = [*code_names.loading_code(map(type, self._holders.values())), *self._functions]
        read = {name for code in codes for name in reachable.names_in(code)} - code_names.assigned_attributes(codes)
        filled = {name for code in codes for name in _subscripted(code)}
        return [f"{path}.{name}" for path, name in differing if name in read - filled]


def _is_holder(thing: object) -> bool:
    is_code = isinstance(thing, type | types.FunctionType | types.ModuleType)
    return not is_code and _package(thing) not in _SHARED and bool(reachable.attributes_of(thing))


def _is_free(function: types.FunctionType) -> bool:
    """Return whether this is a function outside any class, which loading may call with the dataset."""
    return "." not in function.__qualname__.rpartition("<locals>.")[2]


def _package(thing: object) -> str:
    return str(type(thing).__module__).partition(".")[0]


def _subscripted(code: types.CodeType) -> set[str]:
    """Return the attributes that this code may put items into, as in `self.cache[key] = x` or `self.seen.add(x)`."""
    names, line = set(), list[str]()
    for one in code_names.instructions(code):
        if one.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            names.update(line[-2:])
        elif one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.update(line[-1:] if one.argval in _CHANGES_ITEMS else ())
            line.append(one.argval)
        if one.opname.startswith(("STORE_", "POP_", "RETURN_")):
            line.clear()
    return names


def _differs(before: object, now: object) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):  # A new key may be an entry of a cache.
        return any(_differs(value, now[key]) for key, value in before.items() if key in now)
    return before != now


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
    if depth >= _DEEPEST - 1 and callable(thing) and _is_holder(thing):  # It is a transform.
        settings = {name: one for name, one in reachable.attributes_of(thing).items() if _is_setting(name, one)}
        return _Replaceable(thing, (kind.__name__, _value(settings, depth)))
    return kind.__name__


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
