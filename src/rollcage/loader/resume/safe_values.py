"""Converts values to and from the few types that `torch.load(weights_only=True)` accepts.

A pickle kept as bytes would pass that check too, but only by defeating it. So nothing here unpickles what it
is given: pickles made in this job are opened on the way out, and made afresh on the way in.
"""

from __future__ import annotations

import base64
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch

_TAG = "rollcage type"
_ATOMS = (type(None), bool, int, float, str)
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


class Pickled(bytes):
    """A pickle that this process or one of its workers has made."""


def _array(dtype: str, shape: list[int], data: bytes) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _bits(state: dict[str, Any]) -> Any:
    bits = _BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)
    return generator


_BUILDERS: dict[str, Callable[..., Any]] = {
    "pickled": lambda value: Pickled(pickle.dumps(value)),
    "bytes": base64.b64decode,
    "array": _array,
    "scalar": lambda array: array[()],
    "dict": dict,
    "OrderedDict": OrderedDict,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
    "Random": _python_generator,
    "RandomState": _random_state,
    "numpy Generator": lambda state: np.random.Generator(_bits(state)),
    "torch Generator": lambda state: torch.Generator().set_state(state),
}


def encode(value: Any, strict: bool = False) -> Any:
    """Return the value in safe types. One of an unknown type stays as it is or, if `strict`, raises TypeError."""

    def tagged(name: str, *parts: Any) -> dict[str, Any]:
        return {_TAG: name, "parts": [encode(part, strict) for part in parts]}

    kind = type(value)
    if kind in _ATOMS or kind is torch.Tensor:
        return value
    if kind in (list, tuple):
        return kind(encode(part, strict) for part in value)
    if kind is dict and _TAG not in value and all(type(key) in _ATOMS for key in value):
        return {key: encode(part, strict) for key, part in value.items()}
    if kind in (dict, OrderedDict):
        return tagged(kind.__name__, list(value.items()))
    if kind in (set, frozenset):
        return tagged(kind.__name__, list(value))
    if kind is deque:
        return tagged("deque", list(value), value.maxlen)
    if kind is bytes:
        return tagged("bytes", base64.b64encode(value).decode())
    if kind is Pickled:
        return tagged("pickled", pickle.loads(value))
    if kind is np.ndarray and value.dtype.kind in "biufcSUMm":
        return tagged("array", value.dtype.str, list(value.shape), value.tobytes())
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSUMm":
        return tagged("scalar", np.asarray(value))
    if kind is random.Random:
        return tagged("Random", value.getstate())
    if kind is np.random.RandomState and type(value._bit_generator) in _BIT_GENERATORS.values():
        return tagged("RandomState", value.get_state(legacy=False))
    if kind is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values():
        return tagged("numpy Generator", value.bit_generator.state)
    if kind is torch.Generator and value.device.type == "cpu":
        return tagged("torch Generator", value.get_state())
    if _is_our_record(value):
        return encode(_fields_of(value), strict)
    if strict:
        raise TypeError(kind.__name__)
    return value


def as_dicts(value: Any) -> Any:
    """Turn our own records into dicts, for a pickle. The user's values in them are not looked into."""
    if _is_our_record(value):
        return {name: as_dicts(part) for name, part in _fields_of(value).items()}
    return type(value)(map(as_dicts, value)) if _holds_our_records(value, depth=2) else value


def _is_our_record(value: Any) -> bool:
    return isinstance(value, msgspec.Struct) and type(value).__module__.startswith("rollcage.")


def _holds_our_records(value: Any, depth: int) -> bool:
    if not depth or type(value) not in (list, tuple) or not value:
        return False
    return _is_our_record(value[0]) or _holds_our_records(value[0], depth - 1)


def _fields_of(record: Any) -> dict[str, Any]:
    """Return a record's fields by the names that they are stored under."""
    return dict(zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True))


def is_plain(value: Any) -> bool:
    """Return whether the value can be stored without a pickle."""
    try:
        encode(value, strict=True)
    except TypeError:
        return False
    return True


def decode(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(decode, value))
    if kind is not dict:
        return value
    if _TAG in value:
        return _BUILDERS[value[_TAG]](*map(decode, value["parts"]))
    return {key: decode(part) for key, part in value.items()}
