"""Finds the lists, dicts and caches that a pipeline holds, and tells whether something limits their size."""

from __future__ import annotations

import gc
import itertools
import re
import time
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollcage.dataset import code_names, reachable
from rollcage.dataset.pickling import Memoised

_SIZED = (list, dict, set, deque, tuple)
_REMOVES = frozenset({"pop", "popleft", "popitem", "clear", "remove", "discard"})
_LIMIT = re.compile(
    r".*(max_?(size|items|entries|cache\w*|buf\w*)|capacity|(cache|buf|buffer|lru)_?(size|limit|max|len\w*))", re.I
)
_MOST_DEPTH = 3


class Container(NamedTuple):
    """Describes a container as it is at one moment."""

    length: int
    may_be_bounded: bool
    has_keys: bool = False


def length_of(thing: Any) -> int | None:
    """Return the number of Python objects in a container, without running the user's code."""
    if type(thing) is Memoised:
        return int(thing.cache_info().currsize)
    if type(thing) is np.ndarray:
        return thing.size
    base: Any = next((base for base in _SIZED if issubclass(type(thing), base)), None)
    return None if base is None else int(base.__len__(thing))


def held_by(roots: Mapping[str, Any]) -> dict[str, Container]:
    """Return the containers that these objects hold, and those in the variables of running generator functions."""
    found, containers = reachable.objects(**roots), {}
    codes = [one.__code__ for one in found.values() if type(one) is types.FunctionType]
    removed = {name for code in codes for name in _loses_items(code)}
    for path, thing in found.items():
        if (length := length_of(thing)) is not None:
            outer, _, name = path.rpartition(".")
            is_limited = _has_own_limit(thing) or _has_limit(reachable.attributes_of(found.get(outer)), length)
            containers[path] = Container(
                length, is_limited or name in removed, type(thing) is Memoised or isinstance(thing, dict)
            )
    for running in gc.get_objects():  # What this process has inherited is frozen, and is not among these.
        if type(running) is types.GeneratorType and (frame := running.gi_frame) is not None and not running.gi_running:
            for name, thing in (variables := dict(frame.f_locals)).items():
                if (length := length_of(thing)) is not None:
                    is_limited = _has_limit(variables, length) or name in _loses_items(frame.f_code)
                    place = f"`{name}` in {frame.f_code.co_name}"
                    containers[place] = Container(length, is_limited or _has_own_limit(thing))
    return containers


def _has_own_limit(thing: Any) -> bool:
    if type(thing) is Memoised:
        return thing.cache_info().maxsize is not None
    return isinstance(thing, deque) and thing.maxlen is not None


def _has_limit(variables: Mapping[str, Any], length: int) -> bool:
    return any(type(value) is int and value >= length and _LIMIT.fullmatch(name) for name, value in variables.items())


def _loses_items(code: types.CodeType) -> set[str]:
    """Return the names that this code uses, if it takes items out of any container."""
    deletes = any(one.opname == "DELETE_SUBSCR" for one in code_names.instructions(code))
    names = {*reachable.names_in(code), *code.co_varnames}
    if deletes:
        return names
    loaded = [one.argval for one in code_names.instructions(code) if one.opname.startswith("LOAD_")]
    pairs = itertools.pairwise(one[-1] if isinstance(one, tuple) and one else one for one in loaded)
    return {name for name, method in pairs if isinstance(name, str) and isinstance(method, str) and method in _REMOVES}


def read_items(container: Any, seconds: float) -> int:
    """Take and drop a reference to each item and to those within it, as loading would. Return how many were read."""
    items, count, end = iter(_items(container)), 0, time.monotonic() + seconds
    while time.monotonic() < end and (some := list(itertools.islice(items, 4096))):
        count += len(some)
        for _ in range(_MOST_DEPTH):
            inner = (part for item in some if type(item) in _SIZED for part in _items(item))
            some = list(itertools.islice(inner, 1 << 16))
    return count


def _items(container: Any) -> Iterable[Any]:
    if type(container) is np.ndarray:
        return container.flat
    return dict.values(container) if isinstance(container, dict) else container
