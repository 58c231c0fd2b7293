"""Lets the user hand a batch to another process, as safely as one of torch's.

torch's batches are in its shared memory already. Any other storage is moved there when it is first sent, or by
`share_memory_()`, and its old memory is freed. That would harm a batch in two ways:

- A NumPy array made from it, or a kernel running on another thread, would go on using the freed memory. So a batch's
  storage never owns its memory: it holds the owner in an attribute, which a move leaves alone.
- `multiprocessing.Queue` pickles on a thread of its own, so what the loop wrote during the move would be lost. There a
  copy is sent, and the batch stays where it is.

Putting every batch into torch's shared memory was rejected, as that is most of what makes torch's loader slow.
"""

from __future__ import annotations

import array
import ctypes
import functools
import multiprocessing.context
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from rollcage import _torch
from rollcage.transport.channel import Garbled
from rollcage.transport.memory import same_bytes

ALIGNMENT = 64
"""This is torch's own alignment. Some of its kernels round differently on memory that lacks it."""

_IN_NUMPY = frozenset(
    "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
)
_address_of, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer
_BYTE = array.array("B", [0])
"""Of Python's buffers, an `array` is the quickest to tell its address."""


def mark(storage: Any, owner: object) -> None:
    """Note that the storage is part of a batch, and keep `owner` alive for as long as the storage is."""
    storage._rollcage_owner = owner


def storage_from(data: bytes | memoryview) -> torch.UntypedStorage:
    """Make a batch's storage with a copy of `data`."""
    if not (size := len(data)):
        return torch.UntypedStorage(0, device="cpu")
    owner = np.empty(size + ALIGNMENT, np.uint8)
    start = -_address_of(_first_byte(owner.data)) % ALIGNMENT
    memory = owner.data[start : start + size]
    memory[:] = data
    mark(storage := torch.frombuffer(memory, dtype=torch.uint8).untyped_storage(), owner)
    return storage


def small_tensor_from(
    data: bytes, type_name: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor | None:
    """Make a batch's tensor from a copy of `data` in the quickest way, or return None if NumPy cannot describe it."""
    if (form := _numpy_form(type_name, strides)) is None or not (size := len(data)):
        return None
    owner = _BYTE * (size + ALIGNMENT)
    start = -owner.buffer_info()[0] % ALIGNMENT
    memoryview(owner)[start : start + size] = data
    values = np.ndarray(shape, form[0], owner, start, form[1])
    if values.nbytes != size:
        raise Garbled
    tensor = torch.from_numpy(values)
    mark(tensor.untyped_storage(), owner)
    return tensor


@functools.lru_cache(1024)
def _numpy_form(type_name: str, strides: tuple[int, ...]) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
    if type_name not in _IN_NUMPY or len(strides) > 32:  # NumPy 1 allows no more dimensions.
        return None
    dtype = np.dtype(type_name)
    return dtype, tuple(stride * dtype.itemsize for stride in strides)


def _reduce_storage(storage: Any) -> Any:
    # Arguments of a new process, and whatever the main thread sends, are pickled before the sender can go on.
    waited_for = multiprocessing.context.get_spawning_popen() or threading.current_thread() is threading.main_thread()
    if waited_for or not hasattr(storage, "_rollcage_owner") or storage.is_shared():
        return _reduce_as_before(storage)
    # The copy is kept, or sending a batch row by row would copy all of it for each row.
    copy = getattr(storage, "_rollcage_sent", None)
    if copy is None or not same_bytes(copy.data_ptr(), storage.data_ptr(), storage.nbytes()):
        copy = storage._rollcage_sent = storage.clone()
    return _reduce_as_before(copy)


_reduce_as_before: Any = _torch.reducers().get(torch.UntypedStorage)
if _reduce_as_before is not None:
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
