"""Finds the name by which a user knows a sample: its file, and its index beneath any Subset or ConcatDataset.

There are two sources. `look_up` reads the dataset's tables, and so has to guess how `__getitem__` uses them.
`observing` sees, in a trial, which files the dataset's code really handles, and takes precedence.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import numbers
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from rollcage.dataset.plain_data import has_plain_length, is_plain
from rollcage.records.messages import PACKAGE

_FILE_NAME = re.compile(r"[^\n\0]{1,1000}\.[A-Za-z0-9]*[A-Za-z][A-Za-z0-9]{0,5}")
_NOT_DATA = re.compile(r"^/(proc|sys|dev(?!/shm))/|/(site|dist)-packages/|\.(py|pyc|so)(\.[\d.]+|c\.\d+)?$")
_NEVER_FILES = frozenset({int, float, bool, type(None), list, tuple, dict, type, types.FunctionType})
_MOST_EVENTS = 20_000
_MOST_PATHS = 3


@dataclass(frozen=True)
class Name:
    """Holds a sample's name as found in the dataset's attributes, such as `ImageFolder.samples`, without loading it.

    The repr of this class is part of the checksum that names a scan's progress file, so it must not change.
    """

    origin: str | None = None
    """This is the sample's place beneath a wrapper, such as "ImageFolder[1207]". It is None if there is no wrapper."""
    paths: tuple[str, ...] = ()

    def text(self, seen: Sequence[str] = ()) -> str | None:
        """Return the name in words.

        `seen` has the files that loading this sample handled and loading another did not.
        """
        names = {os.path.basename(path) for path in self.paths}
        suffixes = {os.path.splitext(path)[1] for path in seen}
        confirmed = [path for path in seen if os.path.basename(path) in names]
        uncontradicted = [path for path in self.paths if os.path.splitext(path)[1] not in suffixes]
        paths = _distinct(confirmed or uncontradicted or seen)[-_MOST_PATHS:]
        files = f"path={paths[0]!r}" if len(paths) == 1 else f"paths={paths!r}" if paths else None
        return ", ".join(filter(None, [self.origin, files])) or None


def _distinct(paths: Sequence[str]) -> list[str]:
    """Return the paths without repeats, and without those that are only the end of another."""
    return [path for path in dict.fromkeys(paths) if not any(other.endswith("/" + path) for other in paths)]


def look_up(dataset: Any, key: Any, plain_only: bool = False) -> Name:
    """Return the sample's name from the dataset's attributes, without loading the sample.

    With `plain_only`, which another thread than the loader's needs, the name lacks what would take the user's code.
    """
    origin = None
    with contextlib.suppress(Exception):  # A dataset can raise anything, and the job can do without a name.
        inner, key = beneath(dataset, key, plain_only)
        if inner is not dataset:
            origin = f"{type(inner).__name__}[{key!r}]"
        return Name(origin, tuple(_listed_paths(inner, key, plain_only)))
    return Name(origin)


def beneath(dataset: Any, key: Any, plain_only: bool = False) -> tuple[Any, Any]:
    """Return the dataset that holds the sample, beneath any Subset or ConcatDataset, and the sample's key there."""
    while True:
        key = key.item() if isinstance(key, np.generic | torch.Tensor) else key
        method = getattr(type(dataset), "__getitem__", None)
        if method is Subset.__getitem__ and not isinstance(key, list):
            if plain_only and not is_plain(vars(dataset).get("indices")):
                raise LookupError
            dataset, key = dataset.dataset, dataset.indices[key]
        elif method is ConcatDataset.__getitem__:
            key %= dataset.cumulative_sizes[-1]
            part = bisect.bisect_right(dataset.cumulative_sizes, key)
            dataset, key = dataset.datasets[part], key - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            return dataset, key


def _listed_paths(dataset: Any, key: Any, plain_only: bool) -> Iterator[str]:
    def usable(values: Iterable[Any]) -> Iterable[Any]:
        return filter(is_plain, values) if plain_only else values

    attributes = list(vars(dataset).values())
    rows = [table[key] for table in attributes if type(table) is dict and isinstance(key, str) and key in table]
    tables = list(filter(_is_table, attributes))
    if isinstance(key, int) and (not plain_only or (has_plain_length(dataset) and all(map(is_plain, tables)))):
        tables = [table for table in tables if len(table) == len(dataset)]
        if not any(map(_may_reorder, tables)):
            rows += [getattr(table, "iloc", table)[key] for table in tables]
    for row in usable(rows):
        if isinstance(row, Mapping):
            row = list(row.values())
        cells = row if isinstance(row, list | tuple) or hasattr(row, "iloc") else [row]
        yield from filter(None, map(as_path, usable(itertools.islice(cells, 32))))


def _is_table(value: object) -> bool:
    """Return whether the value is a container that is safe to index. Indexing a dataset would load the sample."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.ndim == 1
    return isinstance(value, list | tuple) or type(value).__name__ in ("DataFrame", "Series")


def _may_reorder(table: Any) -> bool:
    """Return whether the table looks like indices and not labels, so that other tables may be read through it."""
    step = max(1, len(table) // 1000)
    some = table[::step]
    some = list(some.tolist() if hasattr(some, "tolist") else some)
    integers = all(isinstance(value, numbers.Integral) and 0 <= int(value) < len(table) for value in some)
    return integers and max(some) >= max(2, len(table) // 2) and some != list(range(0, len(table), step))


def as_path(value: object) -> str | None:
    """Return the value as a path if it looks like one."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | bytes) and len(value) < 1024:
        text = str(os.fsdecode(value))
        if _FILE_NAME.fullmatch(text) and (" " not in text or os.path.lexists(text)):
            return text
    return None


def files_in(error: BaseException) -> list[str]:
    """Return the file that an exception names, or else the files in the variables of its innermost frame with any."""
    if path := as_path(getattr(error, "filename", None)):
        return [path]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        with contextlib.suppress(Exception):
            values = (_file_behind(one) for one in frame.f_locals.values() if type(one) not in _NEVER_FILES)
            paths = [path for path in map(as_path, values) if path and not _NOT_DATA.search(path)]
            if paths := list(filter(os.path.isfile, paths)):
                return paths
    return []


def _file_behind(value: Any) -> object:
    """Return the name of an open file, or of the file that holds an HDF5 object. Return any other value as it is."""
    with contextlib.suppress(Exception):
        if isinstance(value, io.IOBase):
            return getattr(value, "name", "")
        if type(value).__module__.startswith("h5py._hl."):
            return value.file.filename
    return value


@contextlib.contextmanager
def observing(report: Callable[[str], None] | None, on_open: Callable[[tuple[str, bool]], None]) -> Iterator[None]:
    """Report each file that the code within opens for reading, or holds the name of in a variable.

    Variables matter because native libraries open files unseen. `on_open` gets each opened path, and whether it was
    opened for writing. Use this only once in a process, because an audit hook cannot be removed.
    """
    if report is None:
        yield
        return
    considered: set[str] = set()
    events, watching = _MOST_EVENTS, True

    def consider(values: Iterable[object], opened: bool = False) -> None:
        for value in values:
            with contextlib.suppress(Exception):
                path = os.fsdecode(value) if opened and isinstance(value, str | bytes | os.PathLike) else as_path(value)
                if path and path not in considered and not _NOT_DATA.search(path):
                    considered.add(path)
                    if opened or (os.path.lexists(path) and not os.path.isdir(path)):
                        report(path)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not watching:
            return
        path, _, flags = arguments
        if not flags & (os.O_WRONLY | os.O_CREAT):
            consider([path], opened=True)
        named = isinstance(path, str | bytes | os.PathLike) and not flags & os.O_APPEND
        if named and not _NOT_DATA.search(name := os.path.abspath(os.fsdecode(path))):
            on_open((name, bool(flags & os.O_ACCMODE)))

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal events
        if frame.f_code.co_filename.startswith(PACKAGE):
            return None
        caller = frame.f_back
        top = frame.f_code.co_name == "__getitem__"
        if not top and not (caller and caller.f_code.co_name == "__getitem__"):
            return None
        if (events := events - 1) <= 0:
            sys.settrace(None)
            return None
        consider(list(frame.f_locals.values()))
        return trace if top or "-packages/" not in frame.f_code.co_filename else None

    sys.addaudithook(audit)
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        watching = False
