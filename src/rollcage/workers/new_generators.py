"""Notices each random generator that is made in a worker, wherever it is then kept.

Searching the dataset again after each batch would cost every loader time, and would miss a generator in a cache or
in a running generator function. So the worker wraps the four constructors, which costs nothing until one is called.
Three of the classes are written in C and marked immutable, so that mark is lifted while the wrapper is put in.
"""

from __future__ import annotations

import ctypes
import functools
import os
import random
import sys
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

_IMMUTABLE = 1 << 8
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
"""Of `tp_flags` in a type object."""
_COPYING = ("random", "copy", "copyreg", "pickle", "numpy.random._pickle")
"""Modules that make a generator on behalf of their caller."""
_MOST_UNCHECKED = 1024


class Made(NamedTuple):
    generator: Any
    place: str
    """Such as "__getitem__ of data.py". It has no line number, as the file may be edited before a job resumes."""


made: list[Made] = []
"""Those that nobody has taken yet. Many are temporary, and are kept alive by this list alone."""


def references(holder: Any) -> int:
    """How many there are to `holder.generator`, besides the holder's own. NumPy's allow no weak references."""
    return sys.getrefcount(holder.generator) - 2


def in_use() -> list[Made]:
    """Forget those that only the list refers to, and return the others."""
    made[:] = filter(references, made)
    return made


@functools.cache
def watch() -> bool:
    """Wrap the constructors for the rest of this process's life. Returns whether all four wrappers work."""
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
    for kind in kinds:
        _wrap_constructor(kind)
    bits = np.random.PCG64(0)
    examples = [random.Random(0), np.random.Generator(bits), np.random.RandomState(bits), torch.Generator()]
    noticed = [one.generator for one in made] == examples
    made.clear()
    return noticed


def _wrap_constructor(kind: Any) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def __init__(self: Any, /, *arguments: Any, **options: Any) -> None:
        if original is not object.__init__:
            original(self, *arguments, **options)
        if (place := _place(sys._getframe().f_back)) is not None:
            made.append(Made(self, place))
            if not len(made) % _MOST_UNCHECKED:
                in_use()

    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_OFFSET)
    if flags.value == kind.__flags__:
        immutable = flags.value & _IMMUTABLE
        flags.value &= ~_IMMUTABLE
        kind.__init__ = __init__
        flags.value |= immutable


def _place(frame: FrameType | None) -> str | None:
    """Where the call came from. It is None for the generator with which `tempfile` makes up names."""
    while frame is not None and frame.f_globals.get("__name__") in _COPYING:
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") == "tempfile":
        return None
    return f"{frame.f_code.co_name} of {os.path.basename(frame.f_code.co_filename)}"
