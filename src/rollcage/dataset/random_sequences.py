"""Tells whether two states of a random generator lie on one sequence, so that one repeats the other's draws.

Comparing the states is not enough, because two copies of a generator drift apart as soon as their samples take
different numbers of draws. So a scratch generator goes on from one state, and its output is searched for what the other
state gives next. With 128 bits to match, that does not happen by chance.
"""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollcage.dataset import random_state

_MATCHED = 4
_WORDS = 624
_TWISTER_BYTES = 4 * (_WORDS + 1) + 16
"""A raw state of Python's or NumPy's Mersenne Twister has its words, an index, and a waiting normal deviate."""


def leads_to(earlier: bytes, later: bytes, most_draws: int) -> bool:
    """Return whether at most so many draws lead from one state to the other. Both are from `random_state`."""
    if earlier == later:
        return True
    wanted, drawn = _output(later, _MATCHED), _output(earlier, most_draws + _MATCHED)
    if wanted is None or drawn is None:
        return False
    return any(np.array_equal(drawn[at : at + _MATCHED], wanted) for at in np.flatnonzero(drawn == wanted[0]))


def on_one_sequence(first: bytes, second: bytes, most_draws: int) -> bool:
    return leads_to(first, second, most_draws) or leads_to(second, first, most_draws)


def _output(state: bytes, count: int) -> NDArray[Any] | None:
    """Return the next raw numbers of a generator in this state, or None if its kind is not known."""
    if len(state) > 2 * _TWISTER_BYTES and (generator := _torch_generator(state)) is not None:
        return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator).numpy()
    if (description := _numpy_description(state)) is None:
        return None
    if (kind := getattr(np.random, description["bit_generator"], None)) is None:
        return None
    bits = kind(0)
    bits.state = description
    output: NDArray[Any] = bits.random_raw(count)
    return output


def _torch_generator(state: bytes) -> torch.Generator | None:
    size = (generator := torch.Generator()).get_state().numel()
    # A private generator's state has one more byte in front than the global one's.
    if len(state) not in (size, size + 1):
        return None
    return generator.set_state(torch.frombuffer(bytearray(state[-size:]), dtype=torch.uint8))


def _numpy_description(state: bytes) -> dict[str, Any] | None:
    """Return the state in the form that NumPy's bit generators take. Python's generator is their MT19937."""
    if state[:1] == random_state.PICKLED:
        loaded = pickle.loads(state[1:])
        loaded = loaded[0] if isinstance(loaded, tuple) and loaded else loaded
        return loaded if isinstance(loaded, dict) and "bit_generator" in loaded else None
    if len(state) != 1 + _TWISTER_BYTES:
        return None
    words = np.frombuffer(state, np.uint32, _WORDS + 1, 1)
    # NumPy keeps the index after the words, and Python before them.
    key, position = (words[:-1], words[-1]) if words[-1] <= _WORDS else (words[1:], words[0])
    return {"bit_generator": "MT19937", "state": {"key": key, "pos": min(int(position), _WORDS)}}
