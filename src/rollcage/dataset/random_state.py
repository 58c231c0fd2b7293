"""Reads and sets the states of Python's, NumPy's and torch's generators, cheaply enough to do so after every batch.

`np.random.get_state()` costs more than a small batch does, so the Mersenne Twisters are read straight
from memory. Their layouts are not documented: each is first checked on a scratch generator against the
public functions, which are used instead if it differs. Restoring goes only through the public functions.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pickle
import random
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rollcage import _torch
from rollcage.records.protocol import REPLACES_ALL, UNCHANGED, PrivateStates, RandomState

GENERATORS = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    torch.Generator,
    np.random.SeedSequence,
)

_RAW, PICKLED = b"r", b"p"
_Reader = Callable[[], bytes]
_PYTHON = struct.Struct("=i624I")  # It holds the index and then the words.
_NUMPY = struct.Struct("=624Ii")  # It holds the words and then the index.
_GAUSS = struct.Struct("=i4xd")  # It holds whether a normal deviate is waiting, and its value.
_TORCH_ENGINE = 2544  # These bytes hold the seed, counters, words, and a waiting normal deviate of each precision.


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
        if not address or generator._bit_generator is not bits:  # np.random.set_bit_generator() may have replaced it.
            return PICKLED + pickle.dumps(generator.get_state(legacy=False))
        return b"".join(parts)

    return read


def _numpy_state(data: bytes) -> Any:
    if data[:1] == PICKLED:
        return pickle.loads(data[1:])
    words = np.frombuffer(data, np.uint32, 624, 1)
    return "MT19937", words, _NUMPY.unpack_from(data, 1)[-1], *_GAUSS.unpack_from(data, 1 + _NUMPY.size)


def _choose_python_reader() -> Callable[[Any], _Reader]:
    scratch = random.Random(1)
    scratch.gauss(0, 1)
    fits = type(scratch).__basicsize__ >= object.__basicsize__ + _PYTHON.size
    if fits and _python_state(_python_reader(scratch)()) == scratch.getstate():
        return _python_reader
    return lambda generator: lambda: PICKLED + pickle.dumps(random.Random.getstate(generator))


def _choose_numpy_reader() -> Callable[[Any], _Reader]:
    scratch = np.random.RandomState(1)
    scratch.standard_normal()
    expected: Any = scratch.get_state()
    offset = ctypes.string_at(id(scratch), type(scratch).__basicsize__).find(struct.pack("d", expected[4])) - 8
    if offset > 0 and hasattr(scratch, "_bit_generator"):
        found = _numpy_state(_numpy_reader(scratch, offset)())
        if np.array_equal(found[1], expected[1]) and found[2:] == expected[2:]:
            return functools.partial(_numpy_reader, gauss_offset=offset)
    return _public_numpy_reader


def _public_numpy_reader(generator: Any) -> _Reader:
    return lambda: PICKLED + pickle.dumps(generator.get_state(legacy=False))


def _bits_reader(bits: Any) -> _Reader:
    """Return a reader whose state includes the number of children spawned, on which the next child's seed depends."""
    return lambda: PICKLED + pickle.dumps((bits.state, getattr(bits._seed_seq, "n_children_spawned", 0)))


def _torch_state(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _torch_reader(generator: torch.Generator, start: int) -> Callable[[], bytes]:
    """Return a reader that asks torch for the state only when the engine's memory has changed."""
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


_python_reader_of, _numpy_reader_of = _choose_python_reader(), _choose_numpy_reader()
_GLOBAL_PYTHON, _GLOBAL_NUMPY = (getattr(one, "__self__", None) for one in (random.getstate, np.random.get_state))
_read_python, _read_torch = _python_reader_of(_GLOBAL_PYTHON), _choose_torch_reader()
_read_numpy = _public_numpy_reader(np.random) if _GLOBAL_NUMPY is None else _numpy_reader_of(_GLOBAL_NUMPY)


def global_generators() -> tuple[Any, Any, Any]:
    """Return those of `random`, NumPy and torch. One is None if a library has replaced its functions."""
    return _GLOBAL_PYTHON, _GLOBAL_NUMPY, torch.default_generator


def is_global(generator: Any) -> bool:
    return generator is torch.default_generator or generator is _GLOBAL_PYTHON or generator is _GLOBAL_NUMPY


def is_private(generator: Any) -> bool:
    """Return whether the generator has a state that a worker can read, and is not one of the three global ones."""
    if is_global(generator) or isinstance(generator, random.SystemRandom):
        return False
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu"
    if isinstance(generator, random.Random):
        return hasattr(generator, "gauss_next") or _has_own_state(generator)
    return isinstance(generator, GENERATORS)


def _has_own_state(generator: random.Random) -> bool:
    return type(generator).getstate is not random.Random.getstate


def _bits_of(generator: Any) -> Any:
    return generator if isinstance(generator, np.random.BitGenerator) else generator._bit_generator


def reader_of(generator: Any) -> _Reader:
    """Return a function that gives the present state of the generator, which may be any of the `GENERATORS`."""
    if isinstance(generator, torch.Generator):
        return lambda: _RAW + _torch_state(generator)
    if isinstance(generator, random.Random) and _has_own_state(generator):
        return lambda: PICKLED + pickle.dumps(generator.getstate())
    if isinstance(generator, random.Random):
        return _python_reader_of(generator)
    if isinstance(generator, np.random.SeedSequence):
        return lambda: _RAW + b"%d" % generator.n_children_spawned
    if isinstance(generator, np.random.RandomState):
        return _numpy_reader_of(generator)
    return _bits_reader(_bits_of(generator))


def set_state(generator: Any, state: bytes) -> None:
    """Give the generator a state that `reader_of` read from a generator of the same kind."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state[1:]), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(_python_state(state))
    elif isinstance(generator, np.random.SeedSequence):
        _set_children(generator, int(state[1:]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_numpy_state(state))
    else:
        bits = _bits_of(generator)
        bits.state, children = pickle.loads(state[1:])
        if type(bits._seed_seq) is np.random.SeedSequence and children > bits._seed_seq.n_children_spawned:
            _set_children(bits._seed_seq, children)


def _set_children(seeds: Any, count: int) -> None:
    """Set how many children a SeedSequence has spawned. The count is read-only, and spawning them would be slow."""
    options: dict[str, Any] = {"spawn_key": seeds.spawn_key, "pool_size": seeds.pool_size, "n_children_spawned": count}
    np.random.SeedSequence.__init__(seeds, seeds.entropy, **options)


def capture(private: PrivateStates | None = None) -> RandomState:
    """Return the states of the three global generators, together with the given states of the private ones."""
    return _read_python(), _read_numpy(), _read_torch(), private


def restore(state: RandomState) -> None:
    """Set the three global generators."""
    python, numpy, generator, _ = state
    if python is not None:
        random.setstate(_python_state(python))
    if numpy is not None:
        np.random.set_state(_numpy_state(numpy))
    if generator is not None:
        torch.default_generator.set_state(torch.frombuffer(bytearray(generator), dtype=torch.uint8))


def without_pickles(state: Sequence[Any]) -> tuple[bytes | None, bytes | None, bytes | None]:
    """Return the states of the three global generators, with None for a pickled one, which is not safe to store."""
    python, numpy = (part if part and part[:1] == _RAW else None for part in state[:2])
    return python, numpy, state[2]


def redraw(number: int) -> None:
    """Unless `number` is 0, move the global generators to states that depend only on it and on the present ones."""
    if number:
        seed = zlib.crc32(repr((number, random.random(), np.random.rand(), torch.rand(1).item())).encode())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)


def redraw_one(generator: Any, number: int) -> None:
    """Do as `redraw` does, for one generator. Generators that were in step, as for an image and its mask, stay so."""
    seed = zlib.crc32(reader_of(generator)(), number)
    if isinstance(generator, np.random.SeedSequence):
        _set_children(generator, seed >> 1)
    elif isinstance(generator, np.random.RandomState):
        reseed(_bits_of(generator), seed)
    else:
        reseed(generator, seed)


def reseed(generator: Any, seed: int) -> None:
    """Give a generator the state that it has when it is made with this seed."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed)
    else:
        bits = _bits_of(generator)
        bits.state = type(bits)(seed).state


def seed_globals(python: int, numpy: int, of_torch: int) -> None:
    """Seed the three global generators, each with up to 64 bits. No accelerator's generator is touched."""
    random.seed(python)
    np.random.seed(divmod(numpy, 1 << 32))
    torch.default_generator.manual_seed(of_torch)


def start_anew(generator: Any, seed: int) -> None:
    """Make all that a generator gives from now on, its children too, depend only on a seed of up to 64 bits."""
    if (sequence := _sequence_of(generator)) is not None:
        np.random.SeedSequence.__init__(sequence, seed, pool_size=sequence.pool_size)
    if isinstance(generator, np.random.RandomState):
        if type(bits := _bits_of(generator)) is np.random.MT19937:
            generator.seed(divmod(seed, 1 << 32))
        else:
            generator.set_state(np.random.RandomState(type(bits)(seed)).get_state(legacy=False))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif generator is not sequence:
        reseed(generator, seed)


def _sequence_of(generator: Any) -> Any:
    """Return the SeedSequence from which the generator's children get their seeds, if it can have any."""
    if isinstance(generator, np.random.Generator | np.random.BitGenerator):
        generator = _bits_of(generator)._seed_seq
    return generator if isinstance(generator, np.random.SeedSequence) else None


def identity_of(generator: Any) -> bytes:
    """Return bytes that are equal for two generators of one kind only if they are about to give the same."""
    is_sequence = isinstance(generator, np.random.SeedSequence)
    return generator.pool.tobytes() + reader_of(generator)() if is_sequence else reader_of(generator)()


def restorer_of(generator: Any) -> Callable[[], None]:
    """Return a function that gives the generator its present state back, even after `start_anew`."""
    state, sequence = reader_of(generator)(), _sequence_of(generator)
    fields = None if sequence is None else sequence.state

    def restore() -> None:
        if fields is not None:
            np.random.SeedSequence.__init__(sequence, **fields)
        set_state(generator, state)

    return restore


def changes(before: RandomState, after: RandomState) -> RandomState:
    """Return the parts of `after` that differ from `before`."""
    if before == after:
        return UNCHANGED
    python, numpy, generator = (None if old == new else new for old, new in zip(before[:3], after[:3], strict=True))
    old, new = before[3], after[3]
    if new is None or old is None:
        return python, numpy, generator, None if new is None else {**new, REPLACES_ALL: None}
    changed = {name: state for name, state in new.items() if old.get(name) != state}
    return python, numpy, generator, changed | dict.fromkeys(old.keys() - new.keys()) or None


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Restore the three global generators at the end of the block, whatever is drawn within it."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
