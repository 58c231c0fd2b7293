"""Finds the samples of a dataset that the entries of a quarantine are about.

A "cell" here is the text of one field of the quarantine file, usually the key.

A ConcatDataset may have thousands of parts and the quarantine an entry for each, so trying every entry on every
part would take minutes. Entries are therefore looked up by label, key and file name, and only those are tried.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from rollcage.dataset import labels, sample_names
from rollcage.records.quarantine import LOST_CHARACTER, Entry, key_cell

_NEARBY = 2
_FEW = 4
"""Up to this many entries with one label and key are all tried, which is cheaper than listing them by file."""
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_QUOTE = re.compile("[\"']")


@dataclass
class Match:
    """Holds the result of matching a quarantine with a dataset."""

    keys: dict[str, Any]
    """These are the keys of the quarantined samples, by their text in the quarantine file."""
    doubts: list[str]
    """Each says why an entry for a dataset of this class was applied to no part of this dataset."""


@dataclass
class _Part:
    """Stands for a dataset that holds samples itself, beneath any Subset or ConcatDataset."""

    dataset: Any
    labels: list[str]
    """These are the labels that an entry may have for it. Its own comes first, and its class name comes last."""
    keys: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Any) -> _Part:
        own = labels.accepted_labels(dataset)
        return cls(dataset, list(dict.fromkeys([*own, own[0].partition(" #")[0], own[0].split()[0]])))


class _Index:
    """Looks entries up by a group that the caller chooses, then by key, and then by the file that they name."""

    def __init__(self, entries: Iterable[Entry], group_of: Callable[[Entry], str]) -> None:
        self._groups: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        self._by_file: dict[tuple[str, str], dict[str, list[Entry]]] = {}
        for entry in entries:
            self._groups[group_of(entry)][entry.key].append(entry)

    def cells(self, group: str) -> Collection[str]:
        return self._groups.get(group, {})

    def candidates(self, group: str, cell: str, paths: Sequence[str]) -> list[Entry]:
        """Return at least those entries that name one of the paths, or name no file."""
        entries = self._groups[group][cell]
        if len(entries) <= _FEW or not paths:
            return entries
        if (by_file := self._by_file.get((group, cell))) is None:
            by_file = self._by_file[group, cell] = defaultdict(list)
            for entry in entries:
                for ending in set(_path_endings(entry.name)):
                    by_file[ending].append(entry)
        endings = {"", *(form for path in paths for form in _forms(_QUOTE.split(repr(path))[-2]))}
        return [entry for ending in endings for entry in by_file.get(ending, ())]


def match(dataset: Any, entries: Sequence[Entry]) -> Match:
    """Return the keys of the dataset that the entries are about."""
    parts = {id(holder): _Part.of(holder) for holder in _holders(dataset, set())}
    first_with: dict[str, _Part] = {}
    for part in parts.values():
        for label in part.labels:
            for form in _forms(label):
                first_with.setdefault(form, part)
    unique = dict.fromkeys(entry._replace(reason="") for entry in entries)
    waiting = {entry: None for entry in unique if _class_in(entry) in first_with}
    key_in = functools.cache(_key_in)

    def apply(index: _Index, part: _Part, group: str, cells: Iterable[str]) -> None:
        for cell in cells:
            paths = sample_names.look_up(part.dataset, key := key_in(cell)).paths
            for entry in index.candidates(group, cell, paths):
                if not _doubt(entry, part, key, paths):
                    part.keys[cell] = key
                    waiting.pop(entry, None)

    by_label = _Index(waiting, lambda entry: _as_compared(entry.dataset))
    for part in parts.values():
        for label in dict.fromkeys(form for own in part.labels for form in _forms(own)):
            apply(by_label, part, label, by_label.cells(label))
    # The remaining entries can apply only by their absolute paths.
    by_class = _Index([entry for entry in waiting if "/" in entry.name], _class_in)
    for part in parts.values():
        for name in _forms(part.labels[-1]):
            if cells := by_class.cells(name):
                apply(by_class, part, name, _that_may_have_files(cells, part.dataset))
    doubts = []
    for entry in waiting:
        part, key = first_with.get(_as_compared(entry.dataset)) or first_with[_class_in(entry)], key_in(entry.key)
        doubts.append(_doubt(entry, part, key, sample_names.look_up(part.dataset, key).paths))
    return Match(_keys_of(dataset, {number: part.keys for number, part in parts.items()}), list(filter(None, doubts)))


def _that_may_have_files(cells: Collection[str], dataset: Any) -> Iterable[str]:
    """Leave out indices past the end of a small part, so that the work is bounded by the size of the dataset."""
    with contextlib.suppress(Exception):  # The dataset need not have a length.
        if len(dataset) < len(cells) and dict not in map(type, vars(dataset).values()):
            return [cell for index in range(len(dataset)) if (cell := str(index)) in cells]
    return cells


def _wrapped(dataset: Any) -> Sequence[Any] | None:
    """Return what a Subset or a ConcatDataset is made of, or None for any other dataset."""
    method = getattr(type(dataset), "__getitem__", None)
    if method is Subset.__getitem__:
        return [dataset.dataset]
    return dataset.datasets if method is ConcatDataset.__getitem__ else None


def _holders(dataset: Any, seen: set[int]) -> Iterator[Any]:
    """Yield each dataset beneath any Subset or ConcatDataset, once."""
    if id(dataset) not in seen:
        seen.add(id(dataset))
        if (wrapped := _wrapped(dataset)) is None:
            yield dataset
        for inner in wrapped or ():
            yield from _holders(inner, seen)


def _keys_of(dataset: Any, known: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Return the dataset's matched keys. `known` has those of its parts by their ids, and is added to."""
    if id(dataset) not in known:
        positions: list[int] = []
        if type(dataset).__getitem__ is ConcatDataset.__getitem__:
            start = 0
            for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
                keys = _keys_of(part, known).values()
                positions += [start + key for key in keys if type(key) is int and 0 <= key < end - start]
                start = end
        elif inner := _keys_of(dataset.dataset, known):
            positions = [at for at, key in enumerate(dataset.indices) if key_cell(key) in inner]
        known[id(dataset)] = {str(at): at for at in positions}
    return known[id(dataset)]


def _key_in(cell: str) -> Any:
    """Return the key that a cell stands for. One that is no literal is known only by its text."""
    return literal_in(cell, otherwise=cell.removeprefix("key "))


def literal_in(cell: str, otherwise: Any) -> Any:
    """Return the value that a key's cell spells out, or `otherwise` if it is no literal."""
    # Python's parser raises the last two for an expression that is nested too deeply.
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(cell.removeprefix("key "))
    return otherwise


def _class_in(entry: Entry) -> str:
    return _as_compared(entry.dataset.partition(" ")[0])


def _without_letters(text: str) -> str:
    """Return the text with one U+FFFD for each run of characters that an editor could have lost."""
    return _NOT_ASCII.sub(LOST_CHARACTER, _composed(text))


def _composed(text: str) -> str:
    """Return the text with each accent joined to its letter. macOS may store them as separate characters."""
    return unicodedata.normalize("NFC", text)


def _as_compared(cell: str) -> str:
    """Return a cell in the form in which it equals one of the `_forms` of the text that it was written from."""
    return _without_letters(cell) if LOST_CHARACTER in cell else _composed(cell)


def _forms(text: str) -> list[str]:
    return [text] if text.isascii() else [_composed(text), _without_letters(text)]


def _path_endings(name: str) -> Iterator[str]:
    """Yield each path in an entry's name, whole and after each of its slashes. An empty name gives ""."""
    if not name:
        yield ""
    for path in _QUOTE.split(_as_compared(name)):
        while path:
            yield path
            path = path.partition("/")[2]


def _doubt(entry: Entry, part: _Part, key: Any, paths: Sequence[str]) -> str | None:
    """Return why the entry is not about the sample of this part that has the key and the paths, or None if it is."""
    name, label = _as_compared(entry.name), _as_compared(entry.dataset)
    if name and paths and not any(_names(name, form) for path in paths for form in _forms(repr(path))):
        return f"key {entry.key.removeprefix('key ')} is now {paths[0]!r}, not {entry.name}"
    if any(label in _forms(own) for own in part.labels):
        return None
    # A bare file name may be the same in another folder. But an absolute path identifies the sample, even if the
    # dataset's label has changed.
    named = [path for path in paths if os.path.isabs(path) and _composed(repr(path)) in name]
    if any(not _is_shared(path, part.dataset, key) for path in named):
        return None
    return f"they are for {entry.dataset}, and this is {part.labels[0]}"


def _names(name: str, quoted_path: str) -> bool:
    """Return whether an entry's name has this path. The entry may add a folder, but 11.jpg is not 1.jpg."""
    return quoted_path in name or (quoted_path[1] != "/" and "/" + quoted_path[1:] in name)


def _is_shared(path: str, dataset: Any, key: Any) -> bool:
    """Return whether nearby samples come from the same file, as with a shard or a video's clips."""
    nearby = range(max(0, key - _NEARBY), key + _NEARBY + 1) if type(key) is int else ()
    return any(path in sample_names.look_up(dataset, other).paths for other in nearby if other != key)
