"""Makes a checksum of a task or a batch that is the same in every process, which that of a pickle need not be."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_MOST_VALUES = 16_384
"""Only this many values of a larger tensor or array count, spread evenly."""
_DEEPEST = 8
_LITERALS = {type(None), bool, int, float, str, bytes, range, slice}


def fingerprint(value: Any, digest: int, depth: int = 0) -> int:
    """Return the checksum of the value, continued from `digest`."""
    kind = type(value)
    if kind in _LITERALS or (kind is list and _LITERALS.issuperset(map(type, value))):
        return zlib.crc32(repr(value).encode(), digest)
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return digest
        some = value.detach().reshape(-1)[:: value.numel() // _MOST_VALUES | 1].cpu()
        data = torch.empty(len(some), dtype=some.dtype, device="cpu").copy_(some).view(torch.uint8).numpy()
        return zlib.crc32(data.tobytes(), fingerprint(list(value.shape), digest))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        data = np.ravel(value)[:: value.size // _MOST_VALUES | 1]
        return zlib.crc32(data.tobytes(), fingerprint(list(value.shape), digest))
    for part in _parts(value) if depth < _DEEPEST else ():
        digest = fingerprint(part, digest, depth + 1)
    return digest


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]  # It may have been filled from a set.
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, set | frozenset):
        return sorted(fingerprint(part, 0) for part in value)
    if isinstance(value, str | int | float) or hasattr(value, "__fspath__"):
        return [str(value)]
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    held = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return [*held, *getattr(value, "__dict__", {}).values()]
