"""Finds the Python containers that grow in this process, and can take their new entries out again.

The search follows attributes and items, so that each container gets the name by which the user knows it. The garbage
collector's list of objects would not do: it lacks what was frozen before the fork, and dicts that hold only arrays.
Taking entries out breaks the dataset, so this is only for a trial.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from rollcage.records.incident import Frame
from rollcage.records.messages import PACKAGE, is_users

_Memoised: Any = type(functools.cache(len))
_SIZED = (list, collections.OrderedDict, dict, set, collections.deque)
_PLAIN = frozenset({str, bytes, int, float, bool, type(None), types.ModuleType, types.BuiltinFunctionType})
_MOST_OBJECTS = 150_000
_MOST_ITEMS = 200
_MOST_SLOTS = 5_000_000


class Container:
    """Watches one list, dict, set, deque or cached function."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing
        # The methods of the built-in class are used, so that none of the user's code runs.
        self._kind: Any = next((kind for kind in _SIZED if issubclass(type(thing), kind)), None)
        self._empty_slots: list[int] = []
        self.mark()

    def mark(self) -> None:
        """Count only the entries that come from now on."""
        self._length = self._present_length()
        # A cache is often a list of None that is filled in, and so keeps its length.
        thing = self._thing
        if (
            type(thing) is list
            and 8 < len(thing) <= _MOST_SLOTS
            and any(one is None for one in thing[:: len(thing) // 8])
        ):
            self._empty_slots = [at for at, one in enumerate(thing) if one is None]

    def _present_length(self) -> int:
        return int(self._kind.__len__(self._thing) if self._kind else self._thing.cache_info().currsize)

    def _filled_slots(self) -> list[int]:
        return [at for at in self._empty_slots if at < len(self._thing) and self._thing[at] is not None]

    def gained(self) -> int:
        """Return how many entries have been added since the mark."""
        return max(0, self._present_length() - self._length) + len(self._filled_slots())

    def drop_gained(self) -> None:
        """Take as many entries out as have been added, and the newest where the container has an order."""
        thing, kind = self._thing, self._kind
        for at in self._filled_slots():
            thing[at] = None
        if kind is None:
            # Only the whole cache can be emptied, and what it had before must not pass for growth.
            if self.gained():
                thing.cache_clear()
            return
        for _ in range(self._present_length() - self._length):
            kind.popitem(thing) if issubclass(kind, dict) else kind.pop(thing)

    def share_of_gained(self) -> float:
        """Return which part of the entries that `drop_gained` takes out are new."""
        return 1.0 if self._kind else self.gained() / max(1, self._present_length())


def find(roots: dict[str, Any], in_libraries: bool) -> dict[str, list[Container]]:
    """Return the containers that these objects, running generators and modules lead to, by their names.

    Those that are items of one other container share a name, such as "dataset.by_class[...]". Searching the
    modules of installed libraries too takes a second or two, and makes a fork copy about 100 MiB of its parent.
    """
    modules = [(name, module) for name, module in list(sys.modules.items()) if type(module) is types.ModuleType]
    files = {name: vars(module).get("__file__") for name, module in modules}
    users = {name for name, file in files.items() if isinstance(file, str) and is_users(Frame("", file))}
    others = {name for name, file in files.items() if isinstance(file, str) and not file.startswith(PACKAGE)} - users
    found: dict[str, list[Container]] = collections.defaultdict(list)
    seen: dict[int, object] = {id(sys.modules): None, id(sys.path_importer_cache): None}
    # Each object gets the first name that is found for it, so the most telling places are searched first.
    for starts in (
        roots.items(),
        _locals_of_generators(),
        (part for name, module in modules if name in users for part in _globals_of(vars(module))),
        (part for name, module in modules if in_libraries and name in others for part in _globals_of(vars(module))),
    ):
        waiting, most = collections.deque(starts), len(seen) + _MOST_OBJECTS
        while waiting and len(seen) < most:
            name, thing = waiting.popleft()
            if type(thing) in _PLAIN or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if issubclass(type(thing), (*_SIZED, _Memoised)):
                found[f"the cache of {thing.__qualname__}" if type(thing) is _Memoised else name].append(
                    Container(thing)
                )
            with contextlib.suppress(Exception):  # Another thread may be changing it.
                waiting.extend(_parts(name, thing))
    return found


def _is_users(code: types.CodeType) -> bool:
    return is_users(Frame("", code.co_filename))


def _globals_of(scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    module = os.path.basename(str(scope.get("__file__") or "")).removesuffix(".py")
    module = str(scope.get("__name__")) if not str(scope.get("__name__", "__")).startswith("__") else module
    for name, value in list(scope.items()):
        if not str(name).startswith("__"):
            yield f"{module}.{name}".lstrip("."), value


def _locals_of_generators() -> Iterator[tuple[str, Any]]:
    for thing in gc.get_objects():
        if type(thing) is types.GeneratorType and thing.gi_frame is not None and _is_users(thing.gi_code):
            yield from ((f"{thing.__qualname__}().{name}", value) for name, value in thing.gi_frame.f_locals.items())


def _parts(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that this one holds, each with its name."""
    kind = type(thing)
    if issubclass(kind, dict):
        is_record = dict.__len__(thing) <= 8
        for key, part in itertools.islice(dict.items(thing), _MOST_ITEMS):
            yield f"{name}[{key!r}]" if is_record and type(key) is str else f"{name}[...]", part
    elif issubclass(kind, list):
        yield from ((f"{name}[...]", part) for part in itertools.islice(list.__iter__(thing), _MOST_ITEMS))
    elif issubclass(kind, tuple):
        yield from (
            (f"{name}[{at}]", part) for at, part in zip(range(_MOST_ITEMS), tuple.__iter__(thing), strict=False)
        )
    elif kind is types.MethodType:
        yield from ((f"{name}.__self__", thing.__self__), (name, thing.__func__))
    elif kind is functools.partial:
        yield from ((f"{name}.{part}", getattr(thing, part)) for part in ("func", "args", "keywords"))
    elif kind is types.FunctionType:
        if _is_users(thing.__code__):
            yield from _held_by_function(thing)
        return
    elif issubclass(kind, type):
        parts = type.__getattribute__(thing, "__dict__").items()
        yield from (
            (f"{thing.__qualname__}.{key}", getattr(part, "__func__", part) if _wraps(part) else part)
            for key, part in parts
        )
        yield from ((name, base) for base in thing.__bases__)
        return
    with contextlib.suppress(AttributeError):
        yield from ((f"{name}.{key}", part) for key, part in object.__getattribute__(thing, "__dict__").items())
    for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
        if type(slot) is types.MemberDescriptorType:
            with contextlib.suppress(AttributeError):
                yield f"{name}.{key}", slot.__get__(thing)
    yield name, kind


def _wraps(part: object) -> bool:
    return type(part) in (staticmethod, classmethod)


def _held_by_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code, name = function.__code__, function.__qualname__
    arguments = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    for variable, value in (defaults | (function.__kwdefaults__ or {})).items():
        yield f"{name}().{variable}", value
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield f"{name}().{variable}", cell.cell_contents
    used = set(code.co_names)
    yield from (part for part in _globals_of(function.__globals__) if part[0].rpartition(".")[2] in used)
