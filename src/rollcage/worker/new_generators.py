"""Notices each random generator that is made or seeded in a worker, wherever it is then kept.

Searching the dataset again after each batch would cost every loader time, and would miss a generator in a cache or
in a running generator function. So the worker wraps the four constructors and the methods that seed, which
costs nothing until one is called. Most of the classes are written in C and marked immutable, so that mark is lifted
while a wrapper is put in.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from rollcage.dataset import random_state

_IMMUTABLE = 1 << 8
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
"""This is the offset of `tp_flags` in a type object."""
_VECTORCALL_OFFSET = object.__basicsize__ + 48 * ctypes.sizeof(ctypes.c_void_p)
"""This is the offset of `tp_vectorcall`, a shortcut past `__init__` that the classes of NumPy 2.5 have."""
_COPYING = ("random", "copy", "copyreg", "pickle", "numpy.random._pickle")
"""These modules make a generator on behalf of their caller."""
_INLINED = ("<listcomp>", "<dictcomp>", "<setcomp>")
"""From Python 3.12 on, comprehensions have no frames.

They are always skipped, so that a saved state fits every version.
"""
_NOT_THE_DATASETS = ("tempfile", "rollcage")
"""Generators made by these packages have nothing to do with the data. `tempfile` uses one to make up names."""
_MOST_UNCHECKED = 1024
_FROM_THE_SYSTEM = 1 << 96
"""NumPy takes 128 bits of entropy when it is given no seed."""


class Made(NamedTuple):
    """Describes a generator that has been made or seeded."""

    generator: Any
    place: str
    """This says where, such as "__getitem__ of data.py".

    It has no line, as the file may be edited before a job resumes.
    """
    arguments: tuple[Any, ...]
    """These are the arguments with which the generator was last seeded."""

    @property
    def seed(self) -> str:
        """Return the seed as text, which is the same for all generators that the operating system has seeded."""
        return repr(list(map(_plain_seed, self.arguments)))

    @property
    def has_seed(self) -> bool:
        return any(_plain_seed(argument) is not None for argument in self.arguments)


def _plain_seed(seed: Any) -> object:
    seed = getattr(seed, "_seed_seq", seed)
    if isinstance(seed, np.random.SeedSequence):
        is_unseeded = isinstance(seed.entropy, int) and seed.entropy >= _FROM_THE_SYSTEM
        return None if is_unseeded else (_plain_seed(seed.entropy), seed.spawn_key)
    if isinstance(seed, list | tuple | np.ndarray):
        return np.asarray(seed, object).tolist()
    return seed if isinstance(seed, int | float | str | bytes | np.integer) else None


made: dict[int, Made] = {}
"""This has the generators that were noticed and not yet collected, by id.

Many are temporary, and only this holds them.
"""


class FirstStates:
    """Keeps the state in which each new generator began, so that a sample can be loaded again with the same draws."""

    def __init__(self) -> None:
        self.is_on = False
        self.by_id: dict[int, tuple[int, bytes]] = {}
        """Each has a number too, because a later generator may get the id of one that has gone."""
        self._numbers = itertools.count()

    def note(self, generator: Any, is_new: bool) -> None:
        if (is_new or id(generator) in self.by_id) and random_state.is_private(generator):
            number = next(self._numbers) if is_new else self.by_id[id(generator)][0]
            self.by_id[id(generator)] = number, random_state.reader_of(generator)()


first_states = FirstStates()

on_seeded: Callable[[Any, str, str, tuple[Any, ...]], int | None] | None = None
"""This is called with each generator that is noticed, the method's name, the place and the arguments. It may seed the
generator again, and then returns that seed."""


def this_thread() -> tuple[int, int]:
    """Identify the calling thread, so that an `on_seeded` can leave other threads and forks alone."""
    return os.getpid(), threading.get_ident()


def references(holder: Any) -> int:
    """Count the references to `holder.generator` besides the holder's. NumPy's generators allow no weak ones."""
    return sys.getrefcount(holder.generator) - 2


def in_use() -> list[Made]:
    """Forget the noticed generators that nothing else refers to, and return the others."""
    for key, one in list(made.items()):
        if not references(one):
            made.pop(key, None)
    return list(made.values())


_METHODS: tuple[tuple[Any, str], ...] = (
    (torch.Generator, "seed"),
    *((kind, "__init__") for kind in (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)),
    # The functions of `random` are bound to their methods already, but they call that of the base class.
    (random.Random.__base__, "seed"),
    (np.random.RandomState, "seed"),
    (torch.Generator, "manual_seed"),
)
_watchers = 0


@functools.cache
def watch() -> bool:
    """Install the wrappers for the rest of this process, and return whether they work."""
    global _watchers
    _watchers += 1
    wrapped = [_put(kind, name, wrapper) for kind, name, wrapper, _ in _wrappers()]
    bits = np.random.PCG64(0)
    examples = [random.Random(0), np.random.Generator(bits), np.random.RandomState(bits), torch.Generator()]
    noticed = [made.pop(id(one), None) for one in examples]
    return all(wrapped) and None not in noticed


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Install the wrappers only for the time being, as the training process should have its classes unchanged."""
    global _watchers
    _watchers += 1
    try:
        for kind, name, wrapper, _ in _wrappers() if _watchers == 1 else ():
            _put(kind, name, wrapper)
        yield
    finally:
        _watchers -= 1
        if not _watchers:
            made.clear()
            for kind, name, _, own in _wrappers():
                _put(kind, name, own)


@functools.cache
def _wrappers() -> list[tuple[Any, str, Any, Any]]:
    """Return each class and method's name, with its wrapper and with what the class itself has under that name."""
    return [(kind, name, _wrapper(getattr(kind, name), name), vars(kind).get(name)) for kind, name in _METHODS]


def _wrapper(original: Any, name: str) -> Any:
    """Return a method that does as the original does, and records its generator in `made`."""

    @functools.wraps(original)
    def wrapper(self: Any, /, *arguments: Any, **options: Any) -> Any:
        result = None if original is object.__init__ else original(self, *arguments, **options)
        if (place := _place(sys._getframe().f_back)) is not None:
            if on_seeded is not None and (seed := on_seeded(self, name, place, (*arguments, *options.values()))):
                result = seed if type(result) is int else result  # torch's `seed` returns the one that it chose.
            earlier = made.get(id(self))
            made[id(self)] = Made(self, earlier.place if earlier else place, (*arguments, *options.values()))
            if first_states.is_on:
                with contextlib.suppress(Exception):  # A subclass may not be ready to give its state yet.
                    first_states.note(self, is_new=name == "__init__")
            if not len(made) % _MOST_UNCHECKED:
                in_use()
        return result

    return wrapper


def _put(kind: Any, name: str, method: Any) -> bool:
    """Set a method of a class, or with None remove it, and return whether that was possible."""
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    if flags.value != kind.__flags__:
        return False
    immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    if method is not None:
        setattr(kind, name, method)
    elif name in vars(kind):
        delattr(kind, name)
    flags.value |= immutable
    if name == "__init__":
        ctypes.c_void_p.from_address(id(kind) + _VECTORCALL_OFFSET).value = None
    return True


def _acts_for_its_caller(frame: FrameType) -> bool:
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    return module in _COPYING or name in _INLINED or (module, name) == (__name__, "wrapper")


def _caller(frame: FrameType | None) -> FrameType | None:
    while frame is not None and _acts_for_its_caller(frame):
        frame = frame.f_back
    return frame


def calling_line() -> int:
    """From within `on_seeded`, return the number of the line that has made or seeded the generator."""
    return frame.f_lineno if (frame := _caller(sys._getframe(2))) else 0


def _place(frame: FrameType | None) -> str | None:
    """Return where the call came from, or None if that has nothing to do with the data."""
    if (frame := _caller(frame)) is None:
        return None
    module = str(frame.f_globals.get("__name__"))
    if module != __name__ and module.partition(".")[0] in _NOT_THE_DATASETS:  # `watch` makes examples here.
        return None
    return f"{frame.f_code.co_name} of {os.path.basename(frame.f_code.co_filename)}"
