"""Keeps a small view from travelling with all of a large storage, where the view is not a plain tensor.

A subclass, a `Parameter` and a tensor that requires a gradient are each pickled by code that is not ours, and that
code asks for the whole storage. So it is given a stand-in: the same class, attributes and values, over a storage that
covers only the bytes in view.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rollcage import _torch
from rollcage.transport import sharing
from rollcage.transport.arena import SMALL
from rollcage.transport.views import extent, is_dense

_CPU = torch.device("cpu")


class StandIn(NamedTuple):
    tensor: torch.Tensor
    storage: torch.UntypedStorage
    original: torch.Tensor | None
    """The same bytes as a view of the real storage, by which overlapping views are found. None for a copy."""


def stand_in_for(tensor: torch.Tensor) -> StandIn | None:
    """None if the tensor is better sent as it is."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # Its values may not be in its storage at all.
        return None
    with _torch.without_overrides():
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        storage = tensor.untyped_storage()
        if storage.nbytes() < SMALL or is_dense(storage.nbytes(), tensor.nbytes):
            return None
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if has_slots or not tensor.is_leaf or tensor.is_conj() or tensor.is_neg():
            return None
        start, end = extent(tensor)
        if end and is_dense(end - start, tensor.nbytes):
            original = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage, start, (end - start,), (1,))
            offset = tensor.storage_offset() - start // tensor.element_size()
            values = torch.empty(0, dtype=tensor.dtype, device=_CPU)
            values.set_(storage[start:end], offset, tensor.shape, tensor.stride())
        else:  # A column, say.
            original, values = None, tensor.detach().clone(memory_format=torch.contiguous_format)
        stand_in = _torch.make_subclass(kind, values, tensor.requires_grad)
    vars(stand_in).update(vars(tensor))
    return StandIn(stand_in, values.untyped_storage(), original)


def storage_within(view: torch.Tensor) -> torch.UntypedStorage:
    """In the training process, the storage of a stand-in, from the view that travelled for it."""
    whole, start = view.untyped_storage(), int(view.storage_offset())
    if view.nbytes == whole.nbytes():
        return whole
    part: torch.UntypedStorage = whole[start : start + view.nbytes]
    sharing.mark(part, whole)
    return part
