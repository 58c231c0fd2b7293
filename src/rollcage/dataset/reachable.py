"""Finds the random generators and open files that a dataset, its `collate_fn` and its `worker_init_fn` can reach.

The search follows attributes, containers, closures and class attributes. In the user's own code it also follows
each global that a function names. Following a library's code would lead through all of it, so there it looks only
at the modules' globals. It runs none of the user's code, and it leaves a long container early unless that keeps
turning up generators or files, so its cost does not grow with the number of samples.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import io
import itertools
import pathlib
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch

from rollcage.dataset import random_state
from rollcage.records.incident import Frame
from rollcage.records.messages import is_users
from rollcage.records.protocol import Reachable

MOST_GENERATORS = 1000
_MOST_OBJECTS = 50_000
_DEEPEST = 48
_MOST_ITEMS_IN_VAIN = 256
"""The search leaves a container after this many items in a row that have no generator or file."""
_FEWEST_ITEMS, _MOST_OBJECTS_IN_VAIN = 16, 500
"""The search leaves a container sooner if its items are large records, and not datasets or transforms."""

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
_LEAVES = _ATOMS | {torch.Tensor}
_SEQUENCES = (list, tuple, deque, set, frozenset)
_DATA = (torch.Tensor, np.ndarray, np.generic, str, bytes, types.FrameType, types.TracebackType, types.CodeType)
_NOT_ENTERED = frozenset({"rollcage", "logging", "threading", "multiprocessing", "weakref", "pathlib", "typing"})
"""The objects of these packages lead either to the whole process or to nothing."""
_WITHOUT_GENERATORS = sys.stdlib_module_names | {"torch", "numpy", "rollcage"}
_OPAQUE = frozenset({"builtins", "itertools", "functools", "_thread"})
"""The objects of these modules, such as caches and iterators, show their contents only to the garbage collector."""


class _LimitReached(Exception):
    """The search has reached one of its limits."""


def find(**roots: Any) -> Reachable:
    """Search from these named objects. If the search is incomplete, the result's `incomplete_because` says why."""
    return _find(_Search(), roots)


def find_for_seeding(roots: Mapping[str, Any]) -> Reachable:
    """Do as `find` does, but put keys such as tuples into the names, so that those do not depend on a dict's order."""
    search = _Search()
    search.names_keys = True
    return _find(search, dict(roots))


def _key_text(key: Any) -> str:
    """Return text for a key that is the same in every process, or "..." if there is none."""
    kind = type(key)
    if issubclass(kind, tuple | frozenset):
        texts = [_key_text(part) for part in (tuple if issubclass(kind, tuple) else frozenset).__iter__(key)]
        return f"({', '.join(texts if issubclass(kind, tuple) else sorted(texts))})"
    if issubclass(kind, enum.Enum):
        return str(key._name_)
    if issubclass(kind, np.generic):
        return repr(key.item())
    return repr(key) if kind in _ATOMS or issubclass(kind, pathlib.PurePath | torch.dtype) else "..."


def _find(search: _Search, roots: dict[str, Any]) -> Reachable:
    try:
        search.run(roots)
    except _LimitReached as limit:
        search.found.incomplete_because = str(limit)
    except Exception as error:  # Another thread may be changing what is searched.
        search.found.incomplete_because = f"the search for them failed with {error!r}"
    return search.found


def objects(**roots: Any) -> dict[str, Any]:
    """Return all that the same search passes, other than numbers, text and arrays, by paths such as "dataset.cache"."""
    search = _Search()
    search.by_path = {}
    with contextlib.suppress(Exception):  # What was found before a limit or an error is still of use.
        search.run(roots)
    return search.by_path


def file_holders(found: Mapping[str, Any]) -> dict[int, str]:
    """Return the attribute that holds each open file among these `objects`, such as "dataset.zip", by descriptor."""
    holders = {}
    for path, thing in found.items():
        if type(thing) is io.FileIO and not thing.closed:
            # The path is cut where it enters the standard library, whose insides mean nothing to the user.
            outer = (one for one in found if path.startswith((f"{one}.", f"{one}[")) and _wraps_a_file(found[one]))
            holders[thing.fileno()] = min(outer, key=len, default=path)
    return holders


def _wraps_a_file(thing: object) -> bool:
    package = str(type(thing).__module__).partition(".")[0]
    return package in sys.stdlib_module_names and hasattr(type(thing), "close")


def has_lock_for_processes(found: Mapping[str, Any]) -> bool:
    """Return whether any of these `objects` is a lock that can keep other processes out, and not only other threads."""
    return any("Lock" in type(thing).__name__ and type(thing).__module__ != "_thread" for thing in found.values())


def is_users_class(kind: type) -> bool:
    return _author(kind.__module__) == "user"


def _author(module: object) -> Literal["user", "library"] | None:
    """Return who wrote the module of that name, or None for code that keeps no generator of its own."""
    if not isinstance(module, str):
        return None
    if module in ("__main__", "__mp_main__") or _is_users(attributes_of(sys.modules.get(module)).get("__file__")):
        return "user"
    return None if module.partition(".")[0] in _WITHOUT_GENERATORS else "library"


@functools.lru_cache(4096)
def _is_users(file: str | None) -> bool:
    return is_users(Frame("", file))


def attributes_of(thing: object) -> Mapping[str, Any]:
    """Return the object's `__dict__`, or nothing if reading that would run a proxy's code."""
    for kind in type(thing).__mro__:
        if (reader := vars(kind).get("__dict__")) is not None:
            is_plain = isinstance(reader, types.GetSetDescriptorType | types.MemberDescriptorType)
            return reader.__get__(thing) if is_plain else {}
    return {}


def names_in(code: types.CodeType) -> list[str]:
    """Return the globals and attributes that this code, or any function within it, names."""
    inner = [name for part in code.co_consts if type(part) is types.CodeType for name in names_in(part)]
    return [*code.co_names, *inner]


def _stable(module: str) -> str:
    """Return the name that a module has under every start method."""
    return "__main__" if module == "__mp_main__" else module


class _Search:
    """Holds the state of one search."""

    def __init__(self) -> None:
        self.found = Reachable()
        self.by_path: dict[str, Any] | None = None
        """If this is set, every object that is visited is put into it."""
        self.names_keys = False
        self._seen: dict[int, object] = {}
        self._slots: dict[type, list[tuple[str, Any]]] = {}
        self._libraries: set[str] = set()
        self._code: deque[Callable[[], None]] = deque()
        """Classes and functions wait here, so that the objects in use are searched before any limit is reached."""

    def run(self, roots: dict[str, Any]) -> None:
        try:
            for name, root in roots.items():
                self._visit(root, name)
            while self._code:
                self._code.popleft()()
            modules = list(sys.modules) if self._libraries else []
            for name in sorted(name for name in modules if name.partition(".")[0] in self._libraries):
                self._visit_library_module(name)
        finally:
            # The queued calls refer to this object, and that cycle would keep the dataset until the next collection.
            self._code.clear()

    def _visit(self, thing: Any, path: str, depth: int = 0) -> None:
        kind = type(thing)
        is_data = issubclass(kind, _DATA) and not (kind is np.ndarray and thing.dtype.kind == "O")
        if kind in _ATOMS or id(thing) in self._seen or depth > _DEEPEST or is_data:
            return
        self._seen[id(thing)] = thing
        if self.by_path is not None:
            self.by_path.setdefault(path, thing)
        if len(self._seen) > _MOST_OBJECTS:
            raise _LimitReached(f"the search for them ended after {_MOST_OBJECTS:,} objects, at {path}")
        if issubclass(kind, random_state.GENERATORS):
            self._add(thing, path)
        elif issubclass(kind, type):
            self._code.append(functools.partial(self._visit_class, thing))
        elif issubclass(kind, types.ModuleType):
            self._code.append(functools.partial(self._visit_module, thing, None))
        elif kind is types.FunctionType:
            self._visit_function(thing, path, depth + 1)
        elif kind is np.ndarray:
            self._visit_items(enumerate(thing.flat), path, depth + 1)
        elif kind is io.TextIOWrapper and "w" in getattr(thing, "mode", ""):
            return  # It is a log, whose writers have to share their position.
        elif kind is io.FileIO:
            self.found.descriptors.update([] if thing.closed else [thing.fileno()])
        elif str(kind.__module__).partition(".")[0] not in _NOT_ENTERED:
            self._visit_contents(thing, path, depth + 1)

    def _add(self, generator: Any, path: str) -> None:
        if not random_state.is_private(generator):
            return
        generators, name = self.found.generators, f"{type(generator).__name__} at {path}"
        if len(generators) == MOST_GENERATORS:
            # Reading so many after each batch would be slow, and could not make a recovery exact.
            self.found.generators = {name: one for name, one in generators.items() if "[" not in name}
            raise _LimitReached(f"there are more than {MOST_GENERATORS:,} of them, such as {path}")
        generators[f"{name} ({len(generators)})" if name in generators else name] = generator

    def _visit_contents(self, thing: Any, path: str, depth: int) -> None:
        kind = type(thing)
        if issubclass(kind, dict):
            self._visit_items(iter(dict.items(thing)), path, depth)
        elif base := next((base for base in _SEQUENCES if issubclass(kind, base)), None):
            self._visit_items(enumerate(base.__iter__(thing)), path, depth)
        if kind is dict or kind in _SEQUENCES:
            return
        self._visit(kind, path)
        for name, value in list(attributes_of(thing).items()):
            self._visit(value, f"{path}.{name}", depth)
        for name, slot in self._slots_of(kind):
            with contextlib.suppress(AttributeError):
                self._visit(slot.__get__(thing), f"{path}.{name}", depth)
        if kind.__module__ in _OPAQUE or issubclass(kind, io.IOBase):
            self._visit_items(enumerate(gc.get_referents(thing)), path, depth)

    def _slots_of(self, kind: type) -> list[tuple[str, Any]]:
        if kind not in self._slots:
            members = [member for base in kind.__mro__ for member in vars(base).items()]
            self._slots[kind] = [(name, one) for name, one in members if type(one) is types.MemberDescriptorType]
        return self._slots[kind]

    def _visit_items(self, items: Iterator[tuple[Any, Any]], path: str, depth: int) -> None:
        found, in_vain, objects = self.found, 0, len(self._seen)
        while in_vain < _MOST_ITEMS_IN_VAIN and (some := list(itertools.islice(items, _MOST_ITEMS_IN_VAIN))):
            for key, value in some:
                in_vain += 1
                if type(value) in _LEAVES:
                    continue
                known = len(found.generators) + len(found.descriptors)
                text = repr(key) if type(key) in _ATOMS else _key_text(key) if self.names_keys else "..."
                self._visit(value, f"{path}[{text}]", depth)
                if len(found.generators) + len(found.descriptors) > known:
                    in_vain, objects = 0, len(self._seen)
                is_record = not (callable(value) or torch.utils.data.Dataset in type(value).__mro__)
                if is_record and in_vain >= _FEWEST_ITEMS and len(self._seen) - objects > _MOST_OBJECTS_IN_VAIN:
                    return

    def _visit_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
                self._visit(cell.cell_contents, f"{path}.{name}", depth)
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            self._visit(getattr(function, name) or None, f"{path}.{name}", depth)
        if self._is_users_module(function.__globals__.get("__name__")):
            self._code.append(functools.partial(self._visit_globals, function))

    def _is_users_module(self, module: Any) -> bool:
        """Return whether the user wrote the module. If it is a library's, note that library for a later visit."""
        if (author := _author(module)) == "library":
            self._libraries.add(module.partition(".")[0])
        return author == "user"

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _author(module := vars(base).get("__module__")) is not None:
                is_users = self._is_users_module(module)
                for name, value in list(vars(base).items()):
                    if is_users or issubclass(type(value), random_state.GENERATORS):
                        self._visit(value, f"{_stable(base.__module__)}.{base.__qualname__}.{name}")

    def _visit_globals(self, function: types.FunctionType) -> None:
        names = list(dict.fromkeys(names_in(function.__code__)))
        self._visit_scope(function.__globals__, names, set())
        for name in names:  # The function may import a module itself.
            if name in sys.modules:
                self._visit_module(sys.modules[name], names)

    def _visit_module(self, module: object, names: list[str] | None, entered: set[int] | None = None) -> None:
        """If the user wrote the module, visit its attributes with these `names`, or with None, all of them."""
        scope = attributes_of(module)
        if self._is_users_module(scope.get("__name__")):
            self._visit_scope(scope, names or [name for name in scope if name[:2] != "__"], entered or set())

    def _visit_scope(self, scope: Mapping[str, Any], names: list[str], entered: set[int]) -> None:
        if id(scope) in entered:
            return
        entered.add(id(scope))
        for name in names:
            if issubclass(type(value := scope.get(name)), types.ModuleType):
                self._visit_module(value, names, entered)
            elif value is not None:
                self._visit(value, f"{_stable(scope['__name__'])}.{name}")

    def _visit_library_module(self, module: str) -> None:
        """Visit the module's globals that are generators, or are the library's own objects and hold a generator."""
        scope, package = dict(attributes_of(sys.modules.get(module))), module.partition(".")[0]
        kinds = {kind for kind in set(map(type, scope.values())) if not issubclass(kind, type | types.ModuleType)}
        direct = {kind for kind in kinds if issubclass(kind, random_state.GENERATORS)}
        own = {kind for kind in kinds if str(kind.__module__).partition(".")[0] == package}
        for name, value in scope.items() if direct or own else ():
            if type(value) in direct:
                self._visit(value, f"{module}.{name}")
            elif type(value) in own:
                for attribute, part in list(attributes_of(value).items()):
                    if issubclass(type(part), random_state.GENERATORS):
                        self._visit(part, f"{module}.{name}.{attribute}")
