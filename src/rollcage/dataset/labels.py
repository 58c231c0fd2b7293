"""Labels datasets, so that a quarantine entry for one dataset never removes the sample with that key from another.

An entry is made for the dataset that holds the sample, beneath any Subset or ConcatDataset, as those are often drawn
anew for each run. The label has the class, the length, and a checksum of the attributes that say which data it is,
because a training set and a validation set may agree in the first two. Quarantine files store the checksum, so the way
that it is computed must not change.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import weakref
import zlib
from collections import UserDict
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from rollcage.dataset import sample_names
from rollcage.records import words
from rollcage.records.quarantine import Entry, key_cell

_MOST_MARKED = 1000
_MOST_COLUMNS = 32

_at_first_sight: dict[int, set[str]] = {}
"""This maps a dataset's id to the attributes that its checksum covered when entries were first matched with it."""


def described(dataset: Any) -> str:
    """Return the dataset's class and length, such as "Clips of 32 samples"."""
    size = ""
    if not isinstance(dataset, IterableDataset):  # The length of a stream may take a pass over the data.
        with contextlib.suppress(Exception):
            size = f" of {words.counted(len(dataset), 'sample')}"
    return type(dataset).__name__ + size


def _traits(value: Any, depth: int) -> Any:
    """Return what the checksum covers of an attribute's value, or None if it covers nothing.

    A number on its own is left out, as it may be an epoch or a count. A table is represented by a few of its rows.
    """
    if isinstance(value, str | bytes | bool | os.PathLike):
        return str(value)[:_MOST_MARKED]
    if isinstance(value, np.memmap):  # Reading it might be the very crash that is being looked for.
        return value.filename and str(value.filename)
    if isinstance(value, np.ndarray | torch.Tensor):
        # Floats may be drawn at random for each run, and memory that an array does not own may be a mapped file.
        if isinstance(value, np.ndarray):
            identifying = value.dtype.kind in "iuUSO" and _in_memory(value)
        else:
            identifying = value.is_cpu and not value.is_floating_point() and value.layout is torch.strided
        step = max(1, len(value) // 16) if value.ndim == 1 and identifying else 0
        return tuple(value.shape), step and [
            one if type(one) is int else _traits(one, 0) for one in value[::step].tolist()
        ]
    if isinstance(value, list | tuple | range) and len(value) and depth:
        rows = [value[0], value[len(value) // 2], value[-1]]
        return None if all(row is None for row in rows) else [_row(row, depth - 1) for row in rows]
    if type(value).__name__ in ("DataFrame", "Series") and len(value):
        return str(value.iloc[[0, -1]].to_numpy().tolist())[:_MOST_MARKED]
    # This is the array of a column's values.
    if type(value).__module__.startswith("pandas.") and hasattr(value, "tolist") and len(value):
        return str(value[[0, -1]].tolist())[:_MOST_MARKED]
    if isinstance(value, torch.utils.data.Dataset) and depth:
        return list(_attributes(value, depth - 1).items())
    return None


def _in_memory(array: Any) -> bool:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return bool(array.flags.owndata)


def _row(row: Any, depth: int) -> Any:
    if is_dataclass(row) and not isinstance(row, type | torch.utils.data.Dataset):
        row = {column.name: getattr(row, column.name, None) for column in fields(row)}
    if isinstance(row, dict) and depth:
        cells = itertools.islice(row.values(), _MOST_COLUMNS)
        return sorted(ascii(_row(cell, depth - 1)) for cell in cells)
    return row if type(row) is int else _traits(row, depth)


def _columns(value: Any, dataset: Any) -> list[Any]:
    """Return the columns of a table that is kept by columns, as a tokenizer's output is.

    Any other mapping may be a cache, and gives no columns.
    """
    table = getattr(value, "data", None) if isinstance(value, UserDict) else value
    if not isinstance(table, dict) or isinstance(dataset, IterableDataset) or len(table) > _MOST_COLUMNS:
        return []
    columns = [table[name] for name in sorted(name for name in table if isinstance(name, str))]
    return [one for one in columns if isinstance(one, list | np.ndarray | torch.Tensor) and len(one) == len(dataset)]


def _attributes(dataset: Any, depth: int = 3) -> dict[str, Any]:
    """Return the traits of the dataset's attributes, by name."""
    traits = {}
    for name, value in sorted(getattr(dataset, "__dict__", {}).items()):
        with contextlib.suppress(Exception):
            trait = _traits(value, depth) or [_traits(column, depth) for column in _columns(value, dataset)]
            if trait and not name.startswith("__"):
                traits[name] = trait
    return traits


def label(dataset: Any) -> str:
    """Return the dataset's label, such as "Clips of 32 samples #1a2b3c4d"."""
    return _label(dataset, _attributes(dataset))


def _label(dataset: Any, traits: dict[str, Any], without: Collection[str] = ()) -> str:
    marked = [(name, trait) for name, trait in traits.items() if name not in without]
    return f"{described(dataset)} #{zlib.crc32(ascii(marked).encode()):08x}"


def accepted_labels(dataset: Any) -> list[str]:
    """Return the dataset's label, and those that it had before loading samples mapped files and filled caches."""
    attributes, traits = getattr(dataset, "__dict__", {}), _attributes(dataset)
    if id(dataset) not in _at_first_sight:
        with contextlib.suppress(TypeError):
            weakref.finalize(dataset, _at_first_sight.pop, id(dataset), None)
            _at_first_sight[id(dataset)] = set(traits)
    known = _at_first_sight.get(id(dataset), attributes)
    filled = {name for name, value in attributes.items() if name not in known and not isinstance(value, str)}
    mapped = {name for name, value in attributes.items() if isinstance(value, np.memmap)}
    return [_label(dataset, traits, without) for without in ((), filled, filled | mapped)]


def entry_for(dataset: Any, key: Any, name: str | None, reason: str) -> Entry:
    """Return the quarantine entry for one sample."""
    if isinstance(dataset, IterableDataset):
        return Entry(label(dataset), key_cell(key), "" if name == key else name or "", reason)
    with contextlib.suppress(Exception):
        dataset, key = sample_names.beneath(dataset, key)
    files = re.search(r"paths?=.*", sample_names.look_up(dataset, key).text() or name or "")
    return Entry(label(dataset), key_cell(key), files[0] if files else "", reason)
