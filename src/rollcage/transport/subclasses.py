"""Keeps a small view from being sent with all of a large storage, when the view is not a plain tensor.

A subclass, a `Parameter` and a tensor that requires a gradient are each pickled by code that is not ours, and that code
asks for the whole storage. So it is given a compact version of the view. That has the same class, attributes and
values, over a storage that covers only the bytes in view.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rollcage import _torch
from rollcage.transport import sharing
from rollcage.transport.arena import SMALL
from rollcage.transport.views import extent, is_dense

_CPU = torch.device("cpu")


class CompactView(NamedTuple):
    """Holds the compact version of a view, and its storage."""

    tensor: torch.Tensor
    storage: torch.UntypedStorage
    original: torch.Tensor | None
    """This has the same bytes as a view of the real storage, so that overlaps can be found. It is None for a copy."""


def compact_view_of(tensor: torch.Tensor) -> CompactView | None:
    """Return a compact version of a view, or None if the tensor is better sent as it is."""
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
        else:  # The values lie far apart, as in a column, so they are copied.
            original, values = None, tensor.detach().clone(memory_format=torch.contiguous_format)
        compact = _torch.make_subclass(kind, values, tensor.requires_grad)
    vars(compact).update(vars(tensor))
    return CompactView(compact, values.untyped_storage(), original)


def storage_within(view: torch.Tensor) -> torch.UntypedStorage:
    """Rebuild the storage of a compact view in the training process, from the bytes that were sent for it."""
    whole, start = view.untyped_storage(), int(view.storage_offset())
    if view.nbytes == whole.nbytes():
        return whole
    part: torch.UntypedStorage = whole[start : start + view.nbytes]
    sharing.mark(part, whole)
    return part
