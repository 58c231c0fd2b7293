"""Finds the files that several bad samples come from, such as an HDF5 file with a damaged chunk."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rollcage.records import words
from rollcage.records.incident import Incident

_PATH = re.compile(r"""(?:^|, )(path=(['"]).*\2)$""")
_MOST_FILES = 5


def file_of(incident: Incident) -> str | None:
    """Return the file of a sample that was left out for an exception, in the form "path='a.h5'"."""
    is_left_out = incident.kind == "exception" and incident.action != "raised" and len(incident.bad_samples) == 1
    found = _PATH.search(incident.sample_name or "") if is_left_out else None
    return found[1] if found else None


def in_words(file: str, keys: Sequence[Any]) -> str:
    """Say which samples come from one file, as in "3 samples from path='a.h5': 4, 5, 6"."""
    ordered = sorted(keys) if all(type(key) is int for key in keys) else keys
    return words.printable(f"{words.counted(len(keys), 'sample')} from {file}: {words.key_list(ordered)}")


def summary_lines(samples: Iterable[tuple[str, Any]]) -> list[str]:
    """Return a line for each of the files that have the most bad samples, given the file and the key of each sample."""
    by_file: dict[str, dict[Any, None]] = {}
    for file, key in samples:
        by_file.setdefault(file, {})[key] = None
    shared = sorted((item for item in by_file.items() if len(item[1]) > 1), key=lambda item: -len(item[1]))
    lines = [f"Left out {in_words(file, list(keys))}" for file, keys in shared[:_MOST_FILES]]
    if len(shared) > _MOST_FILES:
        lines.append(f"and several samples each from {words.counted(len(shared) - _MOST_FILES, 'more file')}")
    return lines
