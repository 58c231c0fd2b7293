"""Computes the digest of a stream's batches, a checksum by which a replay is compared with the original.

A pickle lists a set in the order of its members' hashes, and so does a dict that was filled from a set. That order
changes with the hash seed, which every new interpreter draws afresh. So the checksum is taken of what the pickle
describes, whatever the order within sets and mappings. A batch of built-in values, tensors and arrays is sorted and
encoded as MessagePack, in C. For any other batch, the pickle is read back with placeholders for every class and
function, so that none of the user's code runs a second time. That is several times slower.

Older saved states hold checksums of the pickle's own bytes. Those are below 2**32 and the present ones are not, so an
epoch that began with the old kind is checked and continued with it.
"""

from __future__ import annotations

import ctypes
import functools
import io
import marshal
import pickle
import re
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any
from zlib import crc32

import msgspec
import numpy as np
import torch

from rollcage.transport.memory import bytes_at
from rollcage.transport.views import Layout, Span

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
NAMES = frozenset({str})

_PRESENT = 1 << 32
_OLD_START = -1
_FROZENSET = re.compile(pickle.FROZENSET + pickle.MEMOIZE)


def to_compare_with(expected: int | None, digest: int) -> int:
    """Return the digest that a replay should continue from, so that it ends with one of the same kind as `expected`."""
    return _OLD_START if not digest and expected is not None and expected < _PRESENT else digest


def reported(digest: int) -> int:
    """Return the digest as the training process knows it.

    A digest of the old kind is 0 until there has been a batch.
    """
    return digest if digest > 0 else 0


def matches(expected: int | None, digest: int) -> bool:
    return expected in (None, reported(digest))


def without_batch(is_end: bool, previous: int) -> int:
    """Continue `previous` with an exception or the end of the epoch, so that a replay cannot confuse the two."""
    return previous if is_old(previous) else of_plain(("no batch", is_end), previous)


def is_old(digest: int) -> bool:
    return digest < _PRESENT and digest != 0


def old_digest(stream: bytes, spans: list[Span], previous: int, whole: bool) -> int:
    """Continue `previous` with the old kind of digest, which covers the pickle's own bytes."""
    value = crc32(stream, max(previous, 0))
    for span in spans:
        value = _of_span(span, value, whole)
    return value


def of_bytes(data: bytes, previous: int) -> int:
    return _PRESENT | crc32(data, previous % _PRESENT)


def of_tensors(outline: bytes, layouts: list[Layout], spans: list[Span], previous: int, whole: bool) -> int:
    """Continue `previous` with tensors whose order counts."""
    value = crc32(marshal.dumps((outline, layouts), 2), previous % _PRESENT)
    for span in spans:
        value = _of_span(span, value, whole)
    return _PRESENT | value


def of_parts(layouts: list[Layout], spans: list[Span], whole: bool) -> list[int]:
    """Return a checksum for each tensor or array, which does not depend on its place among the others."""
    sums = [_of_span(span, 0, whole) for span in spans]
    return [crc32(marshal.dumps(layout[2:], 2), sums[layout[0]]) for layout in layouts]


def _of_span(span: Span, value: int, whole: bool) -> int:
    address, size, _ = span
    if size <= 16_384:
        return crc32(ctypes.string_at(address, size), value)
    data, summed = bytes_at(address, size), 0 if whole else size - size % 4096
    value = crc32(data[:summed].view(np.uint64).reshape(-1, 512).sum(axis=1).data, value)
    return crc32(data[summed:].data, value)


def of_plain(value: Any, previous: int) -> int:
    """Continue `previous` with a value made only of atoms, lists and tuples."""
    return of_bytes(marshal.dumps(value, 2), previous)


def is_sortable(stream: bytes, kinds: Iterable[type]) -> bool:
    """Return whether to try `of_sorted` on a batch whose pickle has these `kinds` beside built-in values."""
    # Sorting leaves a set of frozensets in any order.
    return all(map(_is_left_to_us, kinds)) and not _FROZENSET.search(stream)


@functools.lru_cache(1024)
def _is_left_to_us(kind: type) -> bool:
    """Return whether msgspec leaves objects of this type to our hook.

    It encodes dataclasses and the like itself, in ways that may change with its version.
    """
    known = kind in (torch.Tensor, np.ndarray, FunctionType, BuiltinFunctionType, type, type(np.dtype))
    return known or issubclass(kind, np.dtype | np.number | np.bool_)


def of_sorted(batch: Any, parts: dict[int, int], previous: int) -> int | None:
    """Continue `previous` with the batch, unless it cannot be sorted. `parts` are checksums, by the id of a tensor."""

    def described(thing: Any) -> Any:
        if (checksum := parts.get(id(thing))) is not None:
            return checksum
        if not isinstance(thing, np.ndarray | np.generic) or thing.dtype.kind not in "biufcSU":
            raise TypeError
        return (thing.dtype.str, thing.shape, thing.tobytes()) if type(thing) is np.ndarray else thing.item()

    try:
        encoded = msgspec.msgpack.encode(batch, enc_hook=described, order="deterministic")
    # The batch may have keys that are not strings, a mixed set, a cycle, or a number of more than 64 bits.
    except Exception:
        return None
    return of_bytes(encoded, previous)


def of_pickle(stream: bytes, parts: list[int], previous: int) -> int:
    """Continue `previous` with what the pickle describes. `parts` are the checksums of what it leaves out."""
    reader = _Reader(io.BytesIO(stream))
    reader.parts = parts
    try:
        return of_plain(_checksum(reader.load(), {}), previous)
    # The batch may be nested too deeply. A checksum of its bytes may differ for equal batches, but it does not make
    # different batches look equal.
    except Exception:
        return of_plain((stream, parts), previous)


class _Object:
    """Stands for the result of any call in a pickle, and records what the pickle does to it."""

    name = ""
    is_set = False

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> _Object:
        self = object.__new__(cls)
        if cls.is_set and len(arguments) == 1 and type(arguments[0]) is list:
            arguments = (frozenset(arguments[0]),)
        self.record = [cls.name, arguments, keywords or None, None]
        return self

    record: list[Any]

    def __call__(self, /, *arguments: Any) -> _Object:
        return _Object(self, *arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        items = self.record[3] = self.record[3] or {}
        items[key] = value

    def __setstate__(self, state: Any) -> None:
        self.record.append(state)

    def extend(self, items: Any) -> None:
        self.record.append(items)


@functools.lru_cache(4096)
def _placeholder(module: str, name: str) -> type[_Object]:
    real = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_set = isinstance(real, type) and issubclass(real, set | frozenset)
    # A script is `__main__` in a forked worker and `__mp_main__` in a spawned one.
    return type("Placeholder", (_Object,), {"name": f"{module.replace('__mp_', '__')}.{name}", "is_set": is_set})


class _Reader(pickle.Unpickler):
    """Reads a pickle with placeholders in place of its classes and functions."""

    parts: list[int]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_part" and module == "rollcage.transport.encoding":
            return self.parts.__getitem__
        return _placeholder(module, name)


def _checksum(value: Any, known: dict[int, int]) -> int:
    kind = type(value)
    if kind in ATOMS or ((kind is list or kind is tuple) and ATOMS.issuperset(map(type, value))):
        return crc32(marshal.dumps(value, 2))
    if (found := known.get(id(value))) is not None:
        return found
    known[id(value)] = 0  # A cycle that comes back to this value finds 0.
    content: Any
    if kind is dict and NAMES.issuperset(map(type, value)):
        content = "names", (keys := sorted(value)), _summed(list(map(value.__getitem__, keys)), known)
    elif kind is dict:
        content = "dict", sorted((_checksum(key, known), _checksum(item, known)) for key, item in value.items())
    elif kind is set or kind is frozenset:
        content = kind.__name__, sorted(_checksum(member, known) for member in value)
    elif kind is list or kind is tuple:
        content = kind.__name__, _summed(value, known)
    else:
        content = "object", value.name if kind is type else _summed(value.record, known)
    found = known[id(value)] = crc32(marshal.dumps(content, 2))
    return found


def _summed(values: Any, known: dict[int, int]) -> list[Any]:
    return [value if type(value) in ATOMS else (_checksum(value, known),) for value in values]
