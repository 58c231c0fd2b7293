"""Implements `rollcage.samples`. It imports nothing heavy, because it has to work in any process."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, TypeVar

_T = TypeVar("_T")

guard: Callable[[CodeType, int, Iterator[Any], Callable[[Any], Any] | None], Iterator[Any]] | None = None
"""A worker of a stream sets this. It takes the calling function and line, the records and the key."""


def samples(iterable: Iterable[_T], key: Callable[[_T], Any] | None = None) -> Iterator[_T]:
    """Yield the same records, each as a sample that rollcage can name and step over.

    Use it in the `__iter__` of an iterable dataset, around the source of the loop that decodes. Outside a worker of
    rollcage's it does nothing. A record that is stepped over never reaches the loop, so put whatever goes by position
    inside the call, as in `samples(zip(paths, labels))` or `samples(enumerate(rows))`.

    Args:
        iterable: The records, such as paths or rows.
        key: A function from a record to a path, a string or a number that no other record of the dataset has. A
            record that is a path needs none.
    """
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function of a record, such as lambda row: row['path']; got {key!r}")
    if guard is None:
        return iter(iterable)
    caller = sys._getframe(1)
    return guard(caller.f_code, caller.f_lineno, iter(iterable), key)
