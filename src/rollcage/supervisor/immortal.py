"""Keeps forked workers from copying a dataset's Python objects as they read them.

Reading an object writes its reference count, so each worker ends up with its own copy of every page of the dataset's
tables. From Python 3.12 on, an object can be marked as immortal, and its count is then never written again. The
template marks the tables' objects before it forks, which costs one copy instead of one for each worker.

An immortal object is never freed. So this is never done in the training process, nor to an object that has a finalizer
or leads to one. CPython has no function for it before 3.15, so the counts are written directly, after a test.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollcage.dataset import tables
from rollcage.dataset.tables import Level, Objects, Tables
from rollcage.records import log
from rollcage.records.protocol import WorkerConfig

_IMMORTAL = 0xFFFFFFFF if sys.version_info < (3, 14) else 3 << 30
"""This is the value of the count's lower 32 bits that stands for an immortal object."""
_FEWEST_OBJECTS = 200_000
"""So many objects take about 12 MiB."""
_OBJECTS_PER_PAGE = 64
_ITEMS_AT_ONCE = 8192
_MOST_SECONDS = 30.0
"""The training process gives up on a template that has not answered for twice as long."""


def is_possible() -> bool:
    is_known_build = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return sys.version_info >= (3, 12) and is_known_build and sys.byteorder == "little" and sys.maxsize > 1 << 32


def pays(objects: int, items: int, workers: int, samples_read: Callable[[], int | None]) -> bool:
    """Return whether the workers together would copy the tables' pages at least twice.

    `samples_read` gives the number of samples that they read before they end, if that is known.
    """
    if workers < 2 or objects < _FEWEST_OBJECTS:
        return False
    samples = samples_read()
    return samples is None or samples * max(1, objects / items / _OBJECTS_PER_PAGE) >= 2 * objects / _OBJECTS_PER_PAGE


@dataclass(frozen=True)
class Marking:
    """Says which tables a template is to make immortal."""

    tables: Tables
    only_immutable: bool
    """A stream may take a record out of its table, add the decoded data to it, and count on that being freed."""

    @classmethod
    def if_it_pays(cls, config: WorkerConfig, samples_read: Callable[[], int | None]) -> Marking | None:
        if config.num_workers > 1 and is_possible():
            with log.guarded("measure the dataset's Python objects"):
                found = tables.tables_of(config.dataset)
                if pays(found.estimate_objects(), found.items, config.num_workers, samples_read):
                    return cls(found, config.iterable)
        return None

    def apply(self) -> None:
        """Mark the objects in this process, which has to be a template. Whatever goes wrong only costs memory."""
        deadline = time.monotonic() + _MOST_SECONDS
        with contextlib.suppress(Exception):
            for table in self.tables.tables if _marking_works() else ():
                for items in tables.parts_of(table, _ITEMS_AT_ONCE):
                    if time.monotonic() > deadline:
                        return
                    self._mark_all_below(items)

    def _mark_all_below(self, items: list[object]) -> None:
        levels: list[Level] = []
        for level in self.tables.walk(items):
            # What many records share has been marked with the first of them, and is not walked through again.
            level.containers = _only_mortal(level.containers)
            levels.append(level)
        for objects in safe_to_mark(levels, self.only_immutable):
            _mark(objects)
        # A long container that has stayed mortal is not walked through again either.
        for level in levels:
            mortal = _only_mortal(level.containers)
            self.tables.owners += mortal[tables.are_long(mortal)].tolist()


def safe_to_mark(levels: list[Level], only_immutable: bool) -> list[Objects]:
    """Return the objects that would keep nothing alive that has to be freed."""
    unsafe = [
        depth + (only_immutable and level.has_mutable_containers)
        for depth, level in enumerate(levels)
        if level.has_others or (only_immutable and level.has_mutable_containers)
    ]
    below = levels[max(unsafe, default=0) :]
    may_lead_up = bool(unsafe) and any(level.refers_back for level in levels)
    return [level.values for level in levels] + [level.containers for level in below if not may_lead_up]


@functools.cache
def _counts() -> NDArray[np.uint32]:
    """Return the whole address space as 32-bit words, from the second word on. A count begins each object."""
    return np.frombuffer(memoryview((ctypes.c_char * (1 << 57)).from_address(4)), np.uint32)


def _places(objects: Objects) -> NDArray[np.intp]:
    return (tables.addresses(objects) // 4).astype(np.intp) - 1


def _only_mortal(objects: Objects) -> Objects:
    return objects[_counts()[_places(objects)] < 1 << 31]


def _mark(objects: Objects) -> None:
    _counts()[_places(objects)] = _IMMORTAL


def _marking_works() -> bool:
    """Return whether this interpreter keeps its counts where expected, and leaves a marked one alone."""
    objects = np.fromiter([probe := object()], object)
    before, references = int(_counts()[_places(objects)][0]), [probe] * 100
    if _counts()[_places(objects)][0] != before + len(references):
        return False
    _mark(objects)
    references.clear()
    return bool(_counts()[_places(objects)][0] == _IMMORTAL)
