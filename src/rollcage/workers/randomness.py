"""The state of the `random`, NumPy and torch generators, cheap enough to take after every batch.

`np.random.get_state()` costs more than a small batch does, so the Mersenne Twisters are read straight
from memory. Their layouts are not documented: each is first checked on a scratch generator against the
public functions, which are used instead if it differs. Restoring goes only through the public functions.
"""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import random
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rollcage import _torch
from rollcage.workers.protocol import UNCHANGED, RandomState

_RAW, PICKLED = b"r", b"p"
_PYTHON = struct.Struct("=i624I")  # index, words
_NUMPY = struct.Struct("=624Ii")  # words, index
_GAUSS = struct.Struct("=i4xd")  # whether a normal deviate is waiting, and its value
_TORCH_ENGINE = 2544  # seed, counters, words, and a waiting normal deviate of each precision


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


def _python_reader(generator: Any) -> Callable[[], bytes]:
    words, no_gauss = _memory(id(generator) + object.__basicsize__, _PYTHON.size), _GAUSS.pack(False, 0)

    def read() -> bytes:
        gauss = generator.gauss_next
        return b"".join((_RAW, words, no_gauss if gauss is None else _GAUSS.pack(True, gauss)))

    return read


def _python_state(data: bytes) -> Any:
    if data[:1] == PICKLED:
        return pickle.loads(data[1:])
    index, *words = _PYTHON.unpack_from(data, 1)
    waiting, gauss = _GAUSS.unpack_from(data, 1 + _PYTHON.size)
    return 3, (*words, index), gauss if waiting else None


def _numpy_reader(generator: Any, gauss_offset: int) -> Callable[[], bytes]:
    bits = generator._bit_generator
    address = bits.ctypes.state_address if type(bits) is np.random.MT19937 else 0
    parts = _RAW, _memory(address or id(bits), _NUMPY.size), _memory(id(generator) + gauss_offset, _GAUSS.size)

    def read() -> bytes:
        if not address or generator._bit_generator is not bits:  # np.random.set_bit_generator()
            return PICKLED + pickle.dumps(generator.get_state(legacy=False))
        return b"".join(parts)

    return read


def _numpy_state(data: bytes) -> Any:
    if data[:1] == PICKLED:
        return pickle.loads(data[1:])
    words = np.frombuffer(data, np.uint32, 624, 1)
    return "MT19937", words, _NUMPY.unpack_from(data, 1)[-1], *_GAUSS.unpack_from(data, 1 + _NUMPY.size)


def _choose_python_reader() -> Callable[[], bytes]:
    scratch = random.Random(1)
    scratch.gauss(0, 1)
    fits = type(scratch).__basicsize__ >= object.__basicsize__ + _PYTHON.size
    if fits and _python_state(_python_reader(scratch)()) == scratch.getstate():
        return _python_reader(random.getstate.__self__)  # type: ignore[attr-defined]
    return lambda: PICKLED + pickle.dumps(random.getstate())


def _choose_numpy_reader() -> Callable[[], bytes]:
    scratch = np.random.RandomState(1)
    scratch.standard_normal()
    expected: Any = scratch.get_state()
    offset = ctypes.string_at(id(scratch), type(scratch).__basicsize__).find(struct.pack("d", expected[4])) - 8
    shared = getattr(np.random.get_state, "__self__", None)
    if offset > 0 and type(shared) is type(scratch) and hasattr(scratch, "_bit_generator"):
        found = _numpy_state(_numpy_reader(scratch, offset)())
        if np.array_equal(found[1], expected[1]) and found[2:] == expected[2:]:
            return _numpy_reader(shared, offset)
    return lambda: PICKLED + pickle.dumps(np.random.get_state(legacy=False))


def _torch_state(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _torch_reader(generator: torch.Generator, start: int) -> Callable[[], bytes]:
    """It asks torch only when the engine's memory has changed."""
    engine = _memory(_torch.address_of(generator) + start, _TORCH_ENGINE)
    known = bytes(engine), _torch_state(generator)

    def read() -> bytes:
        nonlocal known
        if not known[0].startswith(engine):
            known = bytes(engine), _torch_state(generator)
        return known[1]

    return read


def _choose_torch_reader() -> Callable[[], bytes]:
    scratch = torch.Generator().manual_seed(0x1122334455667788)
    memory = b"" if _torch.unrecognised() else ctypes.string_at(_torch.address_of(scratch), 256)
    if (start := memory.find(struct.pack("=Q", scratch.initial_seed()))) > 0:
        read, agrees = _torch_reader(scratch, start), True
        # Every second normal deviate is one kept in reserve, which changes nothing else.
        for dtype in (torch.float32, torch.float32, torch.float64, torch.float64):
            torch.randn(1, dtype=dtype, generator=scratch, device="cpu")
            agrees &= read() == _torch_state(scratch)
        if agrees:
            return _torch_reader(torch.default_generator, start)
    return lambda: _torch_state(torch.default_generator)


_read_python, _read_numpy, _read_torch = _choose_python_reader(), _choose_numpy_reader(), _choose_torch_reader()


def capture() -> RandomState:
    return _read_python(), _read_numpy(), _read_torch()


def restore(state: RandomState) -> None:
    python, numpy, generator = state
    if python is not None:
        random.setstate(_python_state(python))
    if numpy is not None:
        np.random.set_state(_numpy_state(numpy))
    if generator is not None:
        torch.default_generator.set_state(torch.frombuffer(bytearray(generator), dtype=torch.uint8))


def without_pickles(state: RandomState) -> RandomState:
    """What may be stored, and read back."""
    python, numpy = (part if part and part[:1] == _RAW else None for part in state[:2])
    return python, numpy, state[2]


def redraw(number: int) -> None:
    """Unless `number` is 0, move to another state, which depends only on it and on the present one."""
    if number:
        seed = zlib.crc32(repr((number, random.random(), np.random.rand(), torch.rand(1).item())).encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)


def changes(before: RandomState, after: RandomState) -> RandomState:
    if before == after:
        return UNCHANGED
    python, numpy, generator = (None if old == new else new for old, new in zip(before, after, strict=True))
    return python, numpy, generator


def updated(state: RandomState, change: RandomState) -> RandomState:
    return change[0] or state[0], change[1] or state[1], change[2] or state[2]


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Whatever is drawn meanwhile, the three generators end as they began."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
