"""Converts batches to bytes and back.

A batch is pickled with the reducers that torch's workers use, except that the memory of its tensors and large arrays is
left out of the pickle. `pack` finds that memory, `place_buffers` puts it where the training process can reach it, and
`unpack` builds the batch there. The commonest batches need no pickle. They get an outline, which only names their
container and its keys.
"""

from __future__ import annotations

import ctypes
import functools
import io
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollcage import _torch
from rollcage.transport import digests, sharing
from rollcage.transport.arena import SMALL, Arena
from rollcage.transport.channel import Garbled
from rollcage.transport.digests import ATOMS, NAMES
from rollcage.transport.leases import Lease, Leases, can_lend
from rollcage.transport.memory import Mapping, bytes_at
from rollcage.transport.subclasses import CompactView, compact_view_of, storage_within
from rollcage.transport.views import Layout, Span, lay_out

Placed = tuple[int, int, int, int]
"""This locates a buffer in the arena: the offset and size of its slot, then its own start and size within the slot."""
Leased = tuple[Lease, int, int]
SentBatch = tuple[bytes, Sequence[Layout], Sequence[bytes | Placed]]
ReceivedBatch = tuple[bytes, Sequence[Layout], Sequence[bytes | Leased]]

_FEWEST_SLOTS, _MOST_SLOTS = 16, 256
"""One batch gets a number of slots in this range, depending on how many its arena can spare. Any further buffers
share one slot, and are copied out of it on arrival."""
_CPU = torch.device("cpu")
_BARE, _LIST, _TUPLE, _DICT = b"b", b"l", b"t", b"d"
"""An outline begins with one of these bytes, and no pickle of protocol 4 does."""


@dataclass(slots=True)
class Packed:
    """Holds a batch's pickle or outline, and the memory that was left out of it."""

    stream: bytes
    layouts: list[Layout]
    spans: list[Span]
    batch: Any = None
    parts: Collection[object] = ()
    """These are the tensors and arrays that `layouts` describe."""
    kinds: Collection[type] = ()
    """These are the types in the pickle, other than those of built-in values."""
    without_compact_views: Callable[[], Packed] | None = None
    """This packs the batch again in the form that an old digest covers. It is None if that form is the same."""

    def digest(self, previous: int, whole: bool) -> int:
        """Return a checksum of the batch that continues `previous`. Saved states hold it, so it must never change.

        Unless `whole` is true, large buffers are first summed page by page. That is several times faster, but does not
        notice a reordering within a page.
        """
        if digests.is_old(previous):
            packed = self.without_compact_views() if self.without_compact_views else self
            return digests.old_digest(packed.stream, packed.spans, previous, whole)
        if type(self.batch) in ATOMS:
            return digests.of_bytes(self.stream, previous)
        if (stream := self.stream) in (_BARE, _LIST, _TUPLE):
            return digests.of_tensors(stream, self.layouts, self.spans, previous, whole)
        sums = digests.of_parts(self.layouts, self.spans, whole) if self.layouts else []
        if stream.startswith(_DICT):
            return digests.of_plain(sorted(zip(self.batch, sums, strict=True)), previous)
        if digests.is_sortable(stream, self.kinds):
            by_id = dict(zip(map(id, self.parts), sums, strict=True))
            if (digest := digests.of_sorted(self.batch, by_id, previous)) is not None:
                return digest
        return digests.of_pickle(stream, sums, previous)


def size_of(received: ReceivedBatch) -> int:
    """Return how many bytes of memory the batch takes until it is unpacked."""
    return len(received[0]) + sum(block[2] if isinstance(block, tuple) else len(block) for block in received[2])


def needs_its_worker(received: ReceivedBatch) -> bool:
    """Return whether the batch holds CUDA tensors, for which torch sends only a handle to the worker's memory."""
    return _torch.CUDA_TENSOR_IN_PICKLE in received[0]


def _part(index: int) -> Any:
    """Stand in the pickle for a tensor or an array. `_Unpickler` replaces this function with a look-up.

    Saved digests cover the names of this module, this function and `_storage_of`, so none of them may change.
    """
    raise NotImplementedError


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return not special and tensor.is_cpu and tensor.layout is torch.strided


def _outline(batch: Any) -> tuple[bytes, list[Any]] | None:
    """Return the outline and the tensors of a simple batch, or None for any other.

    A simple batch is a tensor, or a list, tuple or dict of different tensors.
    """
    kind = type(batch)
    if kind is torch.Tensor:
        outline, tensors = _BARE, [batch]
    elif kind is list or kind is tuple:
        outline, tensors = _LIST if kind is list else _TUPLE, list(batch)
    elif kind is dict and NAMES.issuperset(map(type, batch)):
        outline, tensors = _DICT + pickle.dumps(list(batch), 4), list(batch.values())
    else:
        return None
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not _is_ordinary(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
    return (outline, tensors) if len(set(map(id, tensors))) == len(tensors) > 0 else None


class _Pickler(pickle.Pickler):
    """Pickles a batch, replacing small views that are not plain tensors with compact versions of them."""

    compact_views: dict[int, CompactView]
    """These are the compact versions that were made, by the id of their storage."""
    kinds: set[type]

    def reducer_override(self, thing: Any) -> Any:
        self.kinds.add(kind := type(thing))
        if not issubclass(kind, torch.Tensor) or (kind is torch.Tensor and not thing.requires_grad):
            return NotImplemented
        if (compact := compact_view_of(thing)) is None:
            return NotImplemented
        self.compact_views[id(compact.storage)] = compact
        reducer: Any = self.dispatch_table.get(kind)
        return reducer(compact.tensor) if reducer else compact.tensor.__reduce_ex__(4)


class Packer:
    """Pickles batches in a worker, leaving out the memory of their tensors and large arrays."""

    def __init__(self) -> None:
        self._parts: list[torch.Tensor | NDArray[Any]] = []
        self._compact_views: dict[int, CompactView] = {}
        self._table = _torch.reducers()
        self._takes_tensors = self._table.get(torch.Tensor) is _torch.reduce_tensor
        if self._takes_tensors:
            self._table[torch.Tensor] = self._reduce_tensor
        self._table[torch.UntypedStorage] = self._reduce_storage
        self._table.setdefault(np.ndarray, self._reduce_array)

    def pack(self, batch: object, compact_views: bool = True) -> Packed:
        if type(batch) in ATOMS:
            return Packed(pickle.dumps(batch, 4), [], [], batch)
        try:
            if self._takes_tensors and (outline := _outline(batch)) is not None:
                return Packed(outline[0], *lay_out(outline[1]), batch)
            stream = io.BytesIO()
            kinds: set[type] = set()
            # The protocol is 4 under every Python, because saved states hold digests of the pickle.
            pickler = _Pickler(stream, 4) if compact_views else pickle.Pickler(stream, 4)
            if isinstance(pickler, _Pickler):
                pickler.compact_views, pickler.kinds = self._compact_views, kinds
            pickler.dispatch_table = self._table
            pickler.dump(batch)
            again = functools.partial(self.pack, batch, False) if self._compact_views else None
            return Packed(stream.getvalue(), *lay_out(self._parts), batch, self._parts, kinds, again)
        finally:
            self._parts = []
            self._compact_views.clear()

    def _set_aside(self, part: torch.Tensor | NDArray[Any]) -> Any:
        self._parts.append(part)
        return _part, (len(self._parts) - 1,)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not _is_ordinary(tensor):
            return _torch.reduce_tensor(tensor)  # Its storages come back to `_reduce_storage`.
        if tensor.is_conj() or tensor.is_neg():  # These are flags on the tensor, which its memory does not reflect.
            tensor = tensor.resolve_conj().resolve_neg()
        return self._set_aside(tensor)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device != _CPU:
            return _torch.reduce_storage(storage)
        if (compact := self._compact_views.get(id(storage))) is not None and compact.original is not None:
            return storage_within, (compact.original,)
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage),)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        dtype = array.dtype
        if pickle.DEFAULT_PROTOCOL > 4 and not (array.flags.writeable and array.flags.forc and dtype.isnative):
            return pickle.loads, (pickle.dumps(array),)  # From Python 3.14 on, torch delivers these as they are.
        if array.nbytes < SMALL or dtype.kind not in "biufc" or not dtype.isnative or dtype.metadata:
            return array.__reduce__()
        return self._set_aside(array if array.flags.forc else np.ascontiguousarray(array))


def place_buffers(packed: Packed, arena: Arena) -> SentBatch:
    """Copy each buffer that is not in the arena already: large ones into it, small ones into the message."""
    if not packed.spans:
        return packed.stream, (), ()  # Empty lists would give the training process's garbage collector work.
    blocks: list[bytes | Placed] = [b""] * len(packed.spans)
    groups: list[list[int]] = []
    for index, (address, size, _) in enumerate(packed.spans):
        if size < SMALL:
            blocks[index] = ctypes.string_at(address, size)
        elif slot := arena.taken_at(address):
            arena.lend(slot)
            blocks[index] = slot.offset, slot.size, 0, size
        elif len(groups) < _FEWEST_SLOTS or len(groups) < min(_MOST_SLOTS, arena.spare_slots):
            groups.append([index])
        else:
            groups[-1].append(index)
    for group in groups:
        slot = arena.take(sum(_aligned(packed.spans[index][1]) for index in group))
        start = 0
        for index in group:
            address, size, _ = packed.spans[index]
            blocks[index] = place(address, size, slot, start) if slot else bytes_at(address, size).tobytes()
            start += _aligned(size)
        if slot:
            arena.lend(slot)
    return packed.stream, packed.layouts, blocks


def _aligned(size: int) -> int:
    return -(-size // sharing.ALIGNMENT) * sharing.ALIGNMENT


def place(source: int | bytes, size: int, slot: Mapping, start: int = 0) -> Placed:
    ctypes.memmove(slot.address + start, source, size)
    return slot.offset, slot.size, start, size


def lease_blocks(blocks: Sequence[bytes | Placed], leases: Leases | None) -> list[bytes | Leased]:
    """Lease the slots that a message refers to. They stay valid even if their worker now dies."""
    taken: dict[int, Lease] = {}
    claimed: list[bytes | Leased] = []
    for block in blocks:
        if isinstance(block, bytes):
            claimed.append(block)
            continue
        offset, capacity, start, size = block
        if leases is None:
            raise Garbled
        if offset in taken:
            taken[offset].is_divided = True
        else:
            taken[offset] = leases.lease(offset, capacity)
        if not 0 <= start <= start + size <= taken[offset].size:
            raise Garbled
        claimed.append((taken[offset], start, size))
    return claimed


def read(block: bytes | Leased) -> memoryview | bytes:
    """Return the bytes of a block. They are valid for as long as the block is."""
    return block if isinstance(block, bytes) else bytes_at(block[0].address + block[1], block[2]).data


class _Unpickler(pickle.Unpickler):
    """Unpickles a batch, putting back the tensors and arrays that were left out of its pickle."""

    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_part" and module == __name__:
            return self.parts.__getitem__
        return super().find_class(module, name)


def unpack(received: ReceivedBatch, lend: bool = True) -> Any:
    """Build the batch. Its large tensors use the slots' own memory if `lend` is true, and are copies otherwise."""
    stream, layouts, blocks = received
    if not layouts:
        return pickle.loads(stream)
    storages: dict[int, torch.UntypedStorage] = {}
    if stream == _BARE:
        return _build(layouts[0], blocks[0], storages, lend)
    parts = [_build(layout, blocks[layout[0]], storages, lend) for layout in layouts]
    if stream in (_LIST, _TUPLE):
        return parts if stream == _LIST else tuple(parts)
    if stream.startswith(_DICT):
        return dict(zip(pickle.loads(stream[1:]), parts, strict=True))
    unpickler = _Unpickler(io.BytesIO(stream))
    unpickler.parts = parts
    return unpickler.load()


def _build(layout: Layout, block: bytes | Leased, storages: dict[int, torch.UntypedStorage], lend: bool) -> Any:
    """Build one tensor or array over a block's memory, or over a copy of it."""
    index, form, type_name, shape, strides, offset = layout
    if isinstance(block, bytes):
        if form == "whole" and (tensor := sharing.small_tensor_from(block, type_name, shape, strides)) is not None:
            return tensor
        leased = None
    else:
        leased = block if lend and not block[0].is_divided and can_lend() else None
    if form == "array":
        memory = leased[0].array(*leased[1:]) if leased else None
        return np.ndarray(shape, type_name, bytearray(read(block)) if memory is None else memory, 0, strides)
    dtype = getattr(torch, type_name)
    if form == "whole" and leased:
        return leased[0].tensor(leased[1], leased[2], dtype).as_strided_(shape, strides)
    if index not in storages:
        if leased:
            storages[index] = leased[0].tensor(leased[1], leased[2], torch.uint8).untyped_storage()
        else:
            storages[index] = sharing.storage_from(read(block))
    tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(storages[index], offset, shape, strides)
    if form == "whole" and tensor.nbytes != storages[index].nbytes():
        raise Garbled
    return tensor
