"""Works out which memory a batch's tensors and arrays occupy, and how each one lies in it.

As with torch, a view is sent with its whole storage, so strides, offsets and sharing survive. The exception is a few
rows of a large tensor, such as the dataset's own. torch moves that tensor to shared memory once, whereas we would copy
it for every batch. So in that case only the parts in view are sent.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from numpy.typing import NDArray

from rollcage.transport.arena import SMALL

Span = tuple[int, int, object]
"""A span is an address, a size in bytes, and the object that keeps that memory alive."""
Layout = tuple[int, str, str, tuple[int, ...], tuple[int, ...], int]
"""A layout is the index of a span, a form, and the dtype, shape, strides and offset within the span. The form is
"array", "view", or "whole" for a tensor that fills its span alone."""

_View = tuple[int, torch.Tensor]
_WIDEST_ELEMENT = 16


def lay_out(parts: list[torch.Tensor | NDArray[Any]]) -> tuple[list[Layout], list[Span]]:
    """Return a layout for each tensor or array, and the spans of memory that have to be sent for them."""
    if (simple := _each_whole(parts)) is not None:
        return simple
    layouts: dict[int, Layout] = {}
    spans: list[Span] = []
    sharing: dict[int, tuple[torch.UntypedStorage, list[_View]]] = {}
    for number, part in enumerate(parts):
        if isinstance(part, torch.Tensor):
            storage = part.untyped_storage()
            sharing.setdefault(id(storage), (storage, []))[1].append((number, part))
        else:
            layouts[number] = len(spans), "array", part.dtype.str, part.shape, part.strides, 0
            spans.append((part.ctypes.data, part.nbytes, part))
    for storage, views in sharing.values():
        for owner, start, end, members in _pieces(storage, views):
            for number, view in members:
                offset = int(view.storage_offset()) - start // view.element_size() if view.numel() or not start else 0
                whole = len(members) == 1 and view.nbytes == end - start and not offset and view.is_contiguous()
                form = "whole" if whole else "view"
                layouts[number] = (
                    len(spans),
                    form,
                    _name(view.dtype),
                    tuple(view.shape),
                    view.stride(),
                    offset,
                )
            spans.append((owner.data_ptr() + start, end - start, owner))
    return [layouts[number] for number in range(len(parts))], spans


def _each_whole(parts: list[Any]) -> tuple[list[Layout], list[Span]] | None:
    """Lay out the usual batch, in which each tensor fills its own storage. Return None for any other."""
    layouts: list[Layout] = []
    spans: list[Span] = []
    addresses = set()
    for part in parts:
        if type(part) is not torch.Tensor:
            return None
        storage, size = part.untyped_storage(), part.nbytes
        address = storage.data_ptr()
        if not size or size != storage.nbytes() or address in addresses or not part.is_contiguous():
            return None
        addresses.add(address)
        layouts.append((len(spans), "whole", _name(part.dtype), tuple(part.shape), part.stride(), 0))
        spans.append((address, size, storage))
    return layouts, spans


@functools.cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _pieces(
    storage: torch.UntypedStorage, views: list[_View]
) -> list[tuple[torch.UntypedStorage, int, int, list[_View]]]:
    """Return the byte ranges of a storage to send, each with the views that lie in it."""
    size = storage.nbytes()
    if size < SMALL or is_dense(size, _in_view(views)):
        return [(storage, 0, size, views)]
    clusters: list[tuple[int, int, list[_View]]] = []
    for (start, end), view in sorted(((extent(view[1]), view) for view in views), key=lambda pair: pair[0]):
        if clusters and start < clusters[-1][1]:
            first, last, members = clusters[-1]
            members.append(view)
            clusters[-1] = first, max(last, end), members
        else:
            clusters.append((start, end, [view]))
    pieces = []
    for start, end, members in clusters:
        if is_dense(end - start, _in_view(members)):
            pieces.append((storage, start, end, members))
        else:  # The values lie far apart, as in columns, so they are copied.
            copies = [(number, view.clone(memory_format=torch.contiguous_format)) for number, view in members]
            pieces += [(copy[1].untyped_storage(), 0, copy[1].nbytes, [copy]) for copy in copies]
    return pieces


def _in_view(views: list[_View]) -> int:
    return sum(view.nbytes for _, view in views)


def is_dense(size: int, in_view: int) -> bool:
    """Return whether it is worth sending `size` bytes when only `in_view` of them are needed."""
    return size <= 4 * in_view


def extent(view: torch.Tensor) -> tuple[int, int]:
    """Return the range of its storage's bytes that the view lies in."""
    if not view.numel():
        return 0, 0
    first = int(view.storage_offset())
    last = first + sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
    start = first * view.element_size()
    # The start is rounded down, so that views of any dtype are a whole number of elements from it.
    return start - start % _WIDEST_ELEMENT, (last + 1) * view.element_size()
