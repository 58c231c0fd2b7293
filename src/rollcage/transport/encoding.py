"""Batches to bytes and back.

A batch is pickled with the reducers that torch's workers use, except that the memory of its tensors and
large arrays is left out of the pickle. `pack` finds that memory, `ship` puts it where the training
process can reach it, and `unpack` builds the batch there. The commonest batches need no pickle, only an outline.
"""

from __future__ import annotations

import ctypes
import io
import pickle
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollcage import _torch
from rollcage.transport.arena import SMALL, Arena
from rollcage.transport.channel import Garbled
from rollcage.transport.leases import Lease, Leases, can_lend
from rollcage.transport.memory import Mapping, Window
from rollcage.transport.views import Layout, Span, lay_out

Placed = tuple[int, int, int, int]
"""A buffer in the arena: the offset and size of its slot, then its own start and size within that."""
Leased = tuple[Lease, int, int]
Shipment = tuple[bytes, list[Layout], list[bytes | Placed]]
Delivery = tuple[bytes, list[Layout], list[bytes | Leased]]

_OWN_SLOTS = 16
"""Further buffers of one batch share a slot, or a list of images would take a mapping for each."""
_CPU = torch.device("cpu")
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_NAMES = frozenset({str})
_BARE, _LIST, _TUPLE, _DICT = b"b", b"l", b"t", b"d"
"""How an outline begins, which no pickle of protocol 4 does."""


def reducers() -> dict[type, Callable[[Any], Any]]:
    """A copy of the table that `multiprocessing` pickles with: torch's reducers and the user's."""
    return dict(ForkingPickler(io.BytesIO()).dispatch_table)


@dataclass(slots=True)
class Packed:
    stream: bytes
    layouts: list[Layout]
    spans: list[Span]

    def digest(self, previous: int, whole: bool) -> int:
        """A checksum of every byte, which continues `previous`. Saved states hold it, so `stream` is in their format.

        Unless `whole`, large buffers are first summed page by page, which is several times faster but
        blind to a reordering within a page.
        """
        value = zlib.crc32(self.stream, previous)
        for address, size, _ in self.spans:
            if size <= 16_384:
                value = zlib.crc32(ctypes.string_at(address, size), value)
                continue
            data, summed = _bytes_at(address, size), 0 if whole else size - size % 4096
            value = zlib.crc32(data[:summed].view(np.uint64).reshape(-1, 512).sum(axis=1).data, value)
            value = zlib.crc32(data[summed:].data, value)
        return value


def _bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    return np.asarray(Window(address, size))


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
    elif kind is dict and _NAMES.issuperset(map(type, batch)):
        outline, tensors = _DICT + pickle.dumps(list(batch), 4), list(batch.values())
    else:
        return None
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or not _is_ordinary(tensor) or tensor.is_conj() or tensor.is_neg():
            return None
    return (outline, tensors) if len(set(map(id, tensors))) == len(tensors) > 0 else None


class Packer:
    def __init__(self) -> None:
        self._parts: list[torch.Tensor | NDArray[Any]] = []
        self._table = reducers()
        self._takes_tensors = self._table.get(torch.Tensor) is _torch.reduce_tensor
        if self._takes_tensors:
            self._table[torch.Tensor] = self._reduce_tensor
        self._table[torch.UntypedStorage] = self._reduce_storage
        self._table.setdefault(np.ndarray, self._reduce_array)

    def pack(self, batch: object) -> Packed:
        if type(batch) in _ATOMS:
            return Packed(pickle.dumps(batch, 4), [], [])
        try:
            if self._takes_tensors and (outline := _outline(batch)) is not None:
                return Packed(outline[0], *lay_out(outline[1]))
            stream = io.BytesIO()
            # Under every Python, since saved states hold digests of it.
            pickler = pickle.Pickler(stream, 4)
            pickler.dispatch_table = self._table
            pickler.dump(batch)
            return Packed(stream.getvalue(), *lay_out(self._parts))
        finally:
            self._parts = []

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
        return _storage_of, (torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage),)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        dtype = array.dtype
        if pickle.DEFAULT_PROTOCOL > 4 and not (array.flags.writeable and array.flags.forc and dtype.isnative):
            return pickle.loads, (pickle.dumps(array),)  # From Python 3.14 on, torch delivers these as they are.
        if array.nbytes < SMALL or dtype.kind not in "biufc" or not dtype.isnative or dtype.metadata:
            return array.__reduce__()
        return self._set_aside(array if array.flags.forc else np.ascontiguousarray(array))


def ship(packed: Packed, arena: Arena) -> Shipment:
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
        elif len(groups) < _OWN_SLOTS:
            groups.append([index])
        else:
            groups[-1].append(index)
    for group in groups:
        slot = arena.take(sum(_aligned(packed.spans[index][1]) for index in group))
        start = 0
        for index in group:
            address, size, _ = packed.spans[index]
            blocks[index] = place(address, size, slot, start) if slot else _bytes_at(address, size).tobytes()
            start += _aligned(size)
        if slot:
            arena.lend(slot)
    return packed.stream, packed.layouts, blocks


def _aligned(size: int) -> int:
    # torch's own alignment: some of its kernels round differently on memory that lacks it.
    return -(-size // 64) * 64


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
        if offset not in taken:
            taken[offset] = leases.lease(offset, capacity)
        if not 0 <= start <= start + size <= taken[offset].size:
            raise Garbled
        claimed.append((taken[offset], start, size))
    return claimed


def read(block: bytes | Leased) -> memoryview | bytes:
    """The bytes of a block, valid while the block is."""
    return block if isinstance(block, bytes) else _bytes_at(block[0].address + block[1], block[2]).data


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "_part" and module == __name__:
            return self.parts.__getitem__
        return super().find_class(module, name)


def unpack(delivery: Delivery, lend: bool = True) -> Any:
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
    loan = block if not isinstance(block, bytes) and lend and can_lend() else None
    if form == "array":
        memory = loan[0].array(*loan[1:]) if loan else bytearray(read(block))
        return np.ndarray(shape, type_name, memory, 0, strides)
    dtype = getattr(torch, type_name)
    if form == "whole" and loan:
        return loan[0].tensor(loan[1], loan[2], dtype).as_strided_(shape, strides)
    if form == "whole":
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        _fill(tensor.data_ptr(), tensor.nbytes, block)
        return tensor
    if index not in storages:
        if loan:
            storages[index] = loan[0].tensor(loan[1], loan[2], torch.uint8).untyped_storage()
        else:
            storages[index] = storage = torch.UntypedStorage(len(read(block)), device=_CPU)
            _fill(storage.data_ptr(), storage.nbytes(), block)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storages[index], offset, shape, strides)


def _fill(address: int, size: int, block: bytes | Leased) -> None:
    source, given = (block, len(block)) if isinstance(block, bytes) else (block[0].address + block[1], block[2])
    if given != size:
        raise Garbled
    if size:
        ctypes.memmove(address, source, size)
