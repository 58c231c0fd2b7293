"""Makes `default_collate` in a worker stack its tensors straight into the arena, and never into /dev/shm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from rollcage import _torch
from rollcage.transport.arena import SMALL, Arena

_CPU = torch.device("cpu")
_UNCONVERTED = frozenset({int, float, str, bytes, torch.Tensor})


def direct_collation(collate_fn: Callable[[Any], Any], arena: Arena) -> Callable[[Any], Any]:
    """Return a function that does what `collate_fn` does, but writes into the arena where that is safe.

    It is safe only if none of the user's code sees the result, because that code might keep it after the slot is
    reused.
    """
    if collate_fn is default_convert:
        return lambda sample: sample if type(sample) in _UNCONVERTED else default_convert(sample)
    rules = _torch.collate_rules
    stock = _torch.collate_tensors.__module__
    if collate_fn is not default_collate or any(getattr(rule, "__module__", "") != stock for rule in rules.values()):
        return collate_fn

    def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        plain = type(first) is torch.Tensor and first.is_cpu and first.layout is torch.strided
        if not plain or first.is_nested or first.is_quantized:
            return _torch.collate_tensors(batch, collate_fn_map=collate_fn_map)
        # With `out`, as in torch's workers, the first sample decides the dtype.
        shape, size, dtype = (len(batch), *first.shape), len(batch) * first.nbytes, first.dtype
        if 0 < size < SMALL and len(shape) <= 3:  # With more dimensions, torch might choose the channels-last layout.
            stacked = torch.stack(batch)  # Without `out`, torch allocates faster than Python can.
            if type(stacked) is torch.Tensor and stacked.dtype is dtype and not stacked.requires_grad:
                return stacked
        if size < SMALL or not (slot := arena.take(size)):
            out = torch.empty(shape, dtype=dtype, device=_CPU)
        elif (out := slot.tensor) is None or out.shape != shape or out.dtype is not dtype or not out.is_contiguous():
            out = slot.tensor = torch.frombuffer(slot.bytes[:size], dtype=dtype).view(shape)
        return torch.stack(batch, 0, out=out)

    snapshot, direct = dict(rules), {**rules, torch.Tensor: stack}

    def collate(samples: Any) -> Any:
        # A library that the dataset imports lazily may add a rule of its own at any time.
        if rules != snapshot:
            return default_collate(samples)
        return _torch.collate_with(samples, collate_fn_map=direct)

    return collate
