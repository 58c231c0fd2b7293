"""Defines the steps of a stress process. Each step checks its answer against one that is known in another way."""

from __future__ import annotations

import hashlib
import mmap
import os
import random
import zlib
from collections.abc import Callable

_CHUNK = 1 << 20
_CHUNKS_PER_STEP = 32
_SIDE = 256
_MILLION_A = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"
"""This is the SHA-256 of the letter "a" repeated a million times."""

Step = Callable[[], None]


class Wrong(Exception):
    """A step got a wrong answer."""


def hashing() -> Step:
    def step() -> None:
        if hashlib.sha256(b"a" * 1_000_000).hexdigest() != _MILLION_A:
            raise Wrong("a SHA-256 came out wrong")
        data = random.randbytes(1 << 15).hex().encode()
        try:
            same = zlib.decompress(zlib.compress(data)) == data
        except zlib.error:
            same = False
        if not same:
            raise Wrong("data changed on being compressed and expanded")

    return step


def matrices() -> Step:
    """Return a step that checks matrix products. Small whole numbers keep every sum exact, so it needs no tolerance."""
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"
    import numpy as np

    draws = np.random.default_rng()

    def step() -> None:
        left, right = draws.integers(-100, 100, (2, _SIDE, _SIDE))
        weights = draws.integers(1, 1000, _SIDE)
        expected = left @ (right @ weights)  # Products of integers do not go through BLAS.
        for kind in (np.float32, np.float64) * 4:
            if not np.array_equal((left.astype(kind) @ right.astype(kind)).astype(np.int64) @ weights, expected):
                raise Wrong("a matrix product came out wrong")

    return step


class Memory:
    """Writes patterns to memory and checks them.

    Each chunk is read back just before it gets its next pattern, so it has held the last one for a whole pass over the
    memory.
    """

    def __init__(self, size: int) -> None:
        self._chunks = max(1, size // _CHUNK)
        # The mapping is shared, so that a fork does not have to copy its page tables.
        self._memory = mmap.mmap(-1, self._chunks * _CHUNK)
        self._noise = random.randbytes(2 * _CHUNK)
        self._written = 0

    def _pattern(self, turn: int) -> bytes:
        passes = turn // self._chunks
        if passes % 2:
            return b"\x55\xaa\xff\x00"[passes // 2 % 4 :][:1] * _CHUNK
        # Each chunk gets different bytes, which reveals a write that lands at another address.
        start = turn * 4099 % _CHUNK
        return self._noise[start : start + _CHUNK]

    def _read_back(self, turn: int) -> None:
        start = turn % self._chunks * _CHUNK
        if self._memory[start : start + _CHUNK] != self._pattern(turn):
            raise Wrong("memory did not hold what was written to it")

    def __call__(self) -> None:
        for turn in range(self._written, self._written + min(_CHUNKS_PER_STEP, self._chunks)):
            if turn >= self._chunks:
                self._read_back(turn - self._chunks)
            start = turn % self._chunks * _CHUNK
            self._memory[start : start + _CHUNK] = self._pattern(turn)
            self._written = turn + 1

    def finish(self) -> None:
        for turn in range(max(0, self._written - self._chunks), self._written):
            self._read_back(turn)


def forking() -> Step:
    """Return a step that checks that a forked child sees its parent's memory and cannot change it."""
    data = bytearray(random.randbytes(_CHUNK))
    known = hashlib.sha256(data).digest()

    def step() -> None:
        if not (child := os.fork()):
            status = 2
            try:
                status = int(hashlib.sha256(data).digest() != known)
                data.reverse()  # This makes the kernel copy every page.
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status < 0:
            os.kill(os.getpid(), -status)  # Die of the child's signal, so that the crash is reported for this CPU.
        if status == 1 or hashlib.sha256(data).digest() != known:
            raise Wrong("a forked process and its parent saw different memory")

    return step
