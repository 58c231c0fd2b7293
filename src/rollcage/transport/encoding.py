"""Batches to bytes and back.

A batch is pickled with the reducers that torch's workers use, except that the memory of its tensors and
large arrays is left out of the pickle. `pack` finds that memory, `place_buffers` puts it where the training
process can reach it, and `unpack` builds the batch there. The commonest batches need no pickle, only an outline.
"""

from __future__ import annotations

import ctypes
import functools
import io
import pickle
from collections.abc import Callable, Collection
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
from rollcage.transport.subclasses import StandIn, stand_in_for, storage_within
from rollcage.transport.views import Layout, Span, lay_out

Placed = tuple[int, int, int, int]
"""A buffer in the arena: the offset and size of its slot, then its own start and size within that."""
Leased = tuple[Lease, int, int]
SentBatch = tuple[bytes, list[Layout], list[bytes | Placed]]
ReceivedBatch = tuple[bytes, list[Layout], list[bytes | Leased]]

_FEWEST_SLOTS, _MOST_SLOTS = 16, 256
"""For one batch, by how many its arena can spare. Further buffers share one, and are copied out of it on arrival."""
_CPU = torch.device("cpu")
_BARE, _LIST, _TUPLE, _DICT = b"b", b"l", b"t", b"d"
"""How an outline begins, which no pickle of protocol 4 does."""


@dataclass(slots=True)
class Packed:
    stream: bytes
    layouts: list[Layout]
    spans: list[Span]
    batch: Any = None
    parts: Collection[object] = ()
    """The tensors and arrays that `layouts` describe."""
    kinds: Collection[type] = ()
    """The types in the pickle, other than those of built-in values."""
    without_stand_ins: Callable[[], Packed] | None = None
    """Packs the batch again as an old digest covers it, if that differs."""

    def digest(self, previous: int, whole: bool) -> int:
        """A checksum of the batch, which continues `previous`. Saved states hold it, so it must never change.

        Unless `whole`, large buffers are first summed page by page, which is several times faster but
        blind to a reordering within a page.
        """
        if digests.is_old(previous):
            packed = self.without_stand_ins() if self.without_stand_ins else self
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


def needs_its_worker(delivery: ReceivedBatch) -> bool:
    """Whether the batch holds CUDA tensors. torch's reducer sends only a handle to the worker's memory."""
    return _torch.CUDA_TENSOR_IN_PICKLE in delivery[0]


def _part(index: int) -> Any:
    """Stands in the pickle for a tensor or an array. `_Unpickler` swaps it for a look-up."""
    raise NotImplementedError


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return not special and tensor.is_cpu and tensor.layout is torch.strided


def _outline(batch: Any) -> tuple[bytes, list[Any]] | None:
    """For a tensor, or a list, tuple or dict of different tensors: what stands in for its pickle, and the tensors."""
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
    stand_ins: dict[int, StandIn]
    """By the id of the storage."""
    kinds: set[type]

    def reducer_override(self, thing: Any) -> Any:
        self.kinds.add(kind := type(thing))
        if not issubclass(kind, torch.Tensor) or (kind is torch.Tensor and not thing.requires_grad):
            return NotImplemented
        if (stand_in := stand_in_for(thing)) is None:
            return NotImplemented
        self.stand_ins[id(stand_in.storage)] = stand_in
        reducer: Any = self.dispatch_table.get(kind)
        return reducer(stand_in.tensor) if reducer else stand_in.tensor.__reduce_ex__(4)


class Packer:
    def __init__(self) -> None:
        self._parts: list[torch.Tensor | NDArray[Any]] = []
        self._stand_ins: dict[int, StandIn] = {}
        self._table = _torch.reducers()
        self._takes_tensors = self._table.get(torch.Tensor) is _torch.reduce_tensor
        if self._takes_tensors:
            self._table[torch.Tensor] = self._reduce_tensor
        self._table[torch.UntypedStorage] = self._reduce_storage
        self._table.setdefault(np.ndarray, self._reduce_array)

    def pack(self, batch: object, stand_ins: bool = True) -> Packed:
        if type(batch) in ATOMS:
            return Packed(pickle.dumps(batch, 4), [], [], batch)
        try:
            if self._takes_tensors and (outline := _outline(batch)) is not None:
                return Packed(outline[0], *lay_out(outline[1]), batch)
            stream = io.BytesIO()
            kinds: set[type] = set()
            # Under every Python, since saved states hold digests of it.
            pickler = _Pickler(stream, 4) if stand_ins else pickle.Pickler(stream, 4)
            if isinstance(pickler, _Pickler):
                pickler.stand_ins, pickler.kinds = self._stand_ins, kinds
            pickler.dispatch_table = self._table
            pickler.dump(batch)
            again = functools.partial(self.pack, batch, False) if self._stand_ins else None
            return Packed(stream.getvalue(), *lay_out(self._parts), batch, self._parts, kinds, again)
        finally:
            self._parts = []
            self._stand_ins.clear()

    def _set_aside(self, part: torch.Tensor | NDArray[Any]) -> Any:
        self._parts.append(part)
        return _part, (len(self._parts) - 1,)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not _is_ordinary(tensor):
            return _torch.reduce_tensor(tensor)  # Its storages come back to `_reduce_storage`.
        if tensor.is_conj() or tensor.is_neg():  # A flag on the tensor, which its memory knows nothing of.
            tensor = tensor.resolve_conj().resolve_neg()
        return self._set_aside(tensor)

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device != _CPU:
            return _torch.reduce_storage(storage)
        if (stand_in := self._stand_ins.get(id(storage))) is not None and stand_in.original is not None:
            return storage_within, (stand_in.original,)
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
        return packed.stream, packed.layouts, []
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


def claim(blocks: list[bytes | Placed], leases: Leases | None) -> list[bytes | Leased]:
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
    """The bytes of a block, valid while the block is."""
    return block if isinstance(block, bytes) else bytes_at(block[0].address + block[1], block[2]).data


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_part" and module == __name__:
            return self.parts.__getitem__
        return super().find_class(module, name)


def unpack(delivery: ReceivedBatch, lend: bool = True) -> Any:
    """The batch. Unless `lend`, it is copied out of its slots."""
    stream, layouts, blocks = delivery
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
    index, form, type_name, shape, strides, offset = layout
    if isinstance(block, bytes):
        if form == "whole" and (tensor := sharing.small_tensor_from(block, type_name, shape, strides)) is not None:
            return tensor
        loan = None
    else:
        loan = block if lend and not block[0].is_divided and can_lend() else None
    if form == "array":
        memory = loan[0].array(*loan[1:]) if loan else None
        return np.ndarray(shape, type_name, bytearray(read(block)) if memory is None else memory, 0, strides)
    dtype = getattr(torch, type_name)
    if form == "whole" and loan:
        return loan[0].tensor(loan[1], loan[2], dtype).as_strided_(shape, strides)
    if index not in storages:
        if loan:
            storages[index] = loan[0].tensor(loan[1], loan[2], torch.uint8).untyped_storage()
        else:
            storages[index] = sharing.storage_from(read(block))
    tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(storages[index], offset, shape, strides)
    if form == "whole" and tensor.nbytes != storages[index].nbytes():
        raise Garbled
    return tensor
