"""Compares and prints the sampler's keys, which identify samples and may be any picklable object."""

from __future__ import annotations

import numbers
import pickle
from collections.abc import Hashable, Iterable
from typing import Any

_LONGEST_REPR = 1000


def identity(key: object) -> Hashable:
    """Return a hashable value that is equal for equal keys, including lists, arrays and tensors."""
    if isinstance(key, (int, str)):  # This runs for every key, and `int | str` would be built anew each time.
        return key
    if hasattr(key, "tolist"):
        return identity(key.tolist())
    if isinstance(key, list | tuple):
        return tuple(map(identity, key))
    if isinstance(key, dict):
        return dict, frozenset((name, identity(value)) for name, value in key.items())
    if type(key).__hash__ not in (None, object.__hash__):
        try:
            hash(key)
        except TypeError:
            pass
        else:
            return key
    # Keys reach us as copies, so the default hash, which is the address, would never match.
    return pickle.dumps(key)


def distinct(keys: Iterable[Any]) -> list[Any]:
    """Return the keys in their order, without repeats."""
    return list({identity(key): key for key in keys}.values())


def plain(key: object) -> int | str:
    """Convert a key for JSON. An integer or a string stays as it is, and any other key becomes its repr."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return int(key)
    try:
        return repr(key)[:_LONGEST_REPR]
    except Exception:
        return f"<{type(key).__name__}>"


def shown(key: object) -> str:
    """Format a key for a message."""
    text = repr(plain(key)) if isinstance(key, str) else " ".join(str(plain(key)).split())
    return text if len(text) <= 200 else text[:197] + "..."
