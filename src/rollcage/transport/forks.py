"""Closes the resources that a fork of this process must not keep.

A child that kept our descriptors would hide the training process's death from the workers, and one that kept our
mappings could write into another worker's batches.
"""

from __future__ import annotations

import os
import weakref
from typing import Protocol, TypeVar


class _Closeable(Protocol):
    """Matches any resource that has a `close` method."""

    def close(self) -> None: ...


_T = TypeVar("_T", bound=_Closeable)
_parents_own: weakref.WeakSet[_Closeable] = weakref.WeakSet()

generation = 0
"""This changes on both sides of every fork. If it has not changed, no child can have seen what was made since."""


def not_inherited(resource: _T) -> _T:
    """Have `resource` closed in every forked child."""
    _parents_own.add(resource)
    return resource


def _advance() -> None:
    global generation
    generation += 1


def _in_child() -> None:
    for resource in list(_parents_own):
        resource.close()
    _parents_own.clear()


os.register_at_fork(before=_advance, after_in_parent=_advance, after_in_child=_in_child)
