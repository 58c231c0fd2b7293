"""Finds a dataset's tables, which are its long lists, dicts and arrays of Python objects, and walks through them.

Nothing here changes an object or runs the user's code. Tables have millions of objects, so each step handles a whole
array of them in C.
"""

from __future__ import annotations

import collections
import datetime
import decimal
import gc
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

Objects = NDArray[np.object_]

_SHORTEST_TABLE = 32
_MOST_VISITS, _VISITS_PER_DATASET = 500, 100
_SAMPLED_TABLES, _SAMPLED_ITEMS, _MOST_SAMPLED = 4, 16, 50_000
_LONG = 1000
_DEEPEST = 12
_VALUES = frozenset(
    {str, bytes, int, float, complex, bool, type(None), range, decimal.Decimal}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_IMMUTABLE = (tuple, frozenset)
_CONTAINERS = (*_IMMUTABLE, list, set, dict, collections.deque)
_PLAIN_BASES = _VALUES | {*_CONTAINERS, object, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace}
_MADE_AT_RUN_TIME = 1 << 9
"""This is `Py_TPFLAGS_HEAPTYPE`."""


@dataclass
class Tables:
    """Lists the tables that a dataset holds."""

    tables: list[Any] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    """These are the objects through which the tables were found. A walk does not go back into them."""

    @property
    def items(self) -> int:
        return sum(map(_length, self.tables))

    def estimate_objects(self) -> int:
        """Estimate the number of objects in the tables, from the first items of the longest ones."""
        ordered = sorted(self.tables, key=_length, reverse=True)
        sampled = sum(_length(table) * self._objects_per_item(table) for table in ordered[:_SAMPLED_TABLES])
        return int(sampled) + sum(map(_length, ordered[_SAMPLED_TABLES:]))

    def _objects_per_item(self, table: Any) -> float:
        # What all items share, such as the keys of records, is in both counts.
        some, more = (self._count(next(parts_of(table, size))) for size in (_SAMPLED_ITEMS, 2 * _SAMPLED_ITEMS))
        return max(1, (more - some) / _SAMPLED_ITEMS)

    def _count(self, items: list[Any]) -> int:
        """Count the objects beneath these items. A long container counts by its length, and is not entered."""
        count = visited = 0
        for level in self.walk(items):
            is_long = are_long(level.containers)
            count += sum(map(_length, level.containers[is_long]))
            level.containers = level.containers[~is_long]
            visited += len(objects := np.concatenate([level.values, level.containers]))
            count += len(np.unique(addresses(objects)))
            if visited >= _MOST_SAMPLED:
                break
        return count

    def walk(self, items: list[Any]) -> Iterator[Level]:
        """Yield these items, then what they refer to, and so on."""
        owners, seen = addresses(_array_of([*self.owners, *self.tables])), np.empty(0, np.uintp)
        for _ in range(_DEEPEST):
            level = _sorted_by_kind(items)
            where, first = np.unique(addresses(level.containers), return_index=True)
            is_owner, is_known = (np.isin(where, known, assume_unique=True) for known in (owners, seen))
            level.has_others |= bool(is_owner.any())
            level.refers_back = bool(is_known.any())
            is_new = ~(is_owner | is_known)
            level.containers, seen = level.containers[first[is_new]], np.concatenate([seen, where[is_new]])
            yield level
            containers = level.containers.tolist()
            items = gc.get_referents(*containers)
            if level.has_dicts:  # The collector is not shown keys that are all strings.
                items += itertools.chain.from_iterable(map(dict.keys, filter(dict.__instancecheck__, containers)))
            if not items:
                return
        yield Level(has_others=True)


@dataclass
class Level:
    """Holds the objects that lie equally deep in a table. Freeing any of those listed would run no code."""

    values: Objects = field(default_factory=lambda: _array_of([]))
    """These refer to nothing else, as strings and numbers do."""
    containers: Objects = field(default_factory=lambda: _array_of([]))
    has_others: bool = False
    """This says whether the level has further objects, such as open files, which may have finalizers."""
    has_dicts: bool = False
    has_mutable_containers: bool = False
    refers_back: bool = False
    """This says whether it also has containers of an earlier level."""


def tables_of(dataset: Any) -> Tables:
    """Search the dataset's attributes, and the globals that its `__getitem__` or `__iter__` names."""
    found, waiting, visits = Tables(), collections.deque([dataset]), _MOST_VISITS
    seen: set[int] = set()
    while waiting and visits:
        kind = type(thing := waiting.popleft())
        is_dataset = thing is dataset or Dataset in kind.__mro__
        is_code = not is_dataset and (callable(thing) or kind is types.ModuleType)
        if kind in _VALUES or is_code or id(thing) in seen:
            continue
        seen.add(id(thing))
        visits += _VISITS_PER_DATASET if is_dataset else -1
        if _length(thing) >= _SHORTEST_TABLE and Dataset not in type(next(parts_of(thing, 1))[-1]).__mro__:
            found.tables.append(thing)
        else:
            found.owners.append(thing)
            waiting += [*gc.get_referents(thing), *(_named_by(kind) if is_dataset else ())]
    return found


def _named_by(kind: type) -> Iterator[Any]:
    for name in ("__getitem__", "__iter__"):
        if isinstance(function := getattr(kind, name, None), types.FunctionType):
            for scope in (function.__globals__, vars(kind)):
                yield from map(scope.get, function.__code__.co_names)


def _base_of(thing: Any) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(thing), base)), None)


def _length(thing: Any) -> int:
    if type(thing) is np.ndarray:
        return thing.size if thing.dtype.kind == "O" else 0
    return base.__len__(thing) if (base := _base_of(thing)) else 0


def are_long(containers: Objects) -> NDArray[np.bool_]:
    return np.fromiter(map(_length, containers), int, len(containers)) >= _LONG


def parts_of(table: Any, size: int) -> Iterator[list[Any]]:
    """Yield a table's items in lists of this size. For a dict, each list has the keys and then their values."""
    if (base := _base_of(table)) is dict:
        iterators = [iter(dict.keys(table)), iter(dict.values(table))]
    else:
        iterators = [table.flat if base is None else base.__iter__(table)]
    while part := list(itertools.chain(*(itertools.islice(iterator, size) for iterator in iterators))):
        yield part


def addresses(objects: Objects) -> NDArray[np.uintp]:
    return np.frombuffer(objects.tobytes(), np.uintp)


def _array_of(items: Iterable[Any], count: int = -1) -> Objects:
    return np.fromiter(items, object, count)


def _sorted_by_kind(items: list[Any]) -> Level:
    objects, kinds = _array_of(items, len(items)), _array_of(map(type, items), len(items))
    of_kinds, level = addresses(kinds), Level()
    values, containers = [level.values], [level.containers]
    is_left = np.ones(len(items), bool)
    while is_left.any():
        is_of_kind = of_kinds == of_kinds[first := is_left.argmax()]
        is_left &= ~is_of_kind
        kind, some = kinds[first], objects[is_of_kind]
        if (role := _role_of(kind, some)) == "value":
            values.append(some)
        elif role == "container":
            containers.append(some)
            level.has_dicts |= issubclass(kind, dict)
            level.has_mutable_containers |= not issubclass(kind, _IMMUTABLE)
        level.has_others |= role == "other"
    level.values, level.containers = np.concatenate(values), np.concatenate(containers)
    return level


def _role_of(kind: type, objects: Objects) -> Literal["value", "container", "class", "other"]:
    """Say what these objects of one class are."""
    if issubclass(kind, type):  # Every instance refers to its class, which a worker never frees.
        return "class"
    if kind.__weakrefoffset__ and any(map(weakref.getweakrefcount, objects)):
        return "other"
    if kind in _VALUES or (kind.__module__ == "numpy" and issubclass(kind, np.number | np.bool_ | np.character)):
        return "value"
    if kind is np.ndarray:
        return "value" if all(map(_owns_only_numbers, objects)) else "other"
    is_plain = all(base in _PLAIN_BASES or _is_written_in_python(base) for base in kind.__mro__)
    return "container" if is_plain and not hasattr(kind, "__del__") else "other"


def _is_written_in_python(kind: type) -> bool:
    """Return whether a `class` statement made this class. Unlike an extension, that adds no code to free an object."""
    scope = vars(kind)
    return bool(kind.__flags__ & _MADE_AT_RUN_TIME) and not any(
        type(member) in (types.WrapperDescriptorType, types.BuiltinFunctionType) and name in ("__new__", "__init__")
        for name, member in scope.items()
    )


def _owns_only_numbers(array: Any) -> bool:
    while type(array) is np.ndarray and not array.dtype.hasobject:
        array = array.base
    return array is None or type(array) is bytes
