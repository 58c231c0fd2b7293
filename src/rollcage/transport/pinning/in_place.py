"""Pins a large tensor where its worker wrote it, by registering its slot with CUDA once.

torch's own function still walks the batch, so containers and a user's `pin_memory` methods are treated as that version
of torch treats them. Only the calls to `Tensor.pin_memory` that it leads to are answered here.
"""

from __future__ import annotations

import contextlib
import functools
import platform
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rollcage import _torch
from rollcage.transport import leases
from rollcage.transport.encoding import ReceivedBatch, unpack
from rollcage.transport.pinning import cuda_graphs
from rollcage.transport.pinning.by_copy import chosen_device
from rollcage.transport.pinning.cuda import Driver, Refused
from rollcage.transport.pinning.gpu_holds import GpuHolds, Slot

_SHOWN_SAFE_ON = ("x86_64",)
"""tests/transport/pinning/test_gpu.py has passed on a GPU with these processors, as `platform.machine()` names them."""
_IS_ON = bool(torch.version.cuda) and platform.machine() in _SHOWN_SAFE_ON
_PIN_MEMORY = torch.Tensor.pin_memory

if _IS_ON:
    cuda_graphs.watch_torch()


@functools.cache
def _process_holds() -> GpuHolds:
    return GpuHolds(Driver())


class InPlacePinner:
    """Unpacks and pins one loader's batches inside `next()`, without a copy where it can."""

    def __init__(self, holds: GpuHolds, device: int, device_type: str | None) -> None:
        self._holds = holds
        self._device = device
        self._device_type = device_type
        self._has_room = True
        self._refused = False

    @classmethod
    def if_possible(cls, device_type: str | None) -> InPlacePinner | None:
        """Return a pinner, or None if batches have to be copied. This creates no CUDA context."""
        if not _IS_ON or device_type not in (None, "cuda") or not torch.cuda.is_available():
            return None
        device = torch.cuda.current_device()
        with contextlib.suppress(Refused):
            holds = _process_holds()
            driver = holds.driver
            if not holds.inherited and not driver.in_private_context() and len(driver.active_devices()) <= 1:
                return cls(holds, device, device_type)
        return None

    def catch_up(self) -> None:
        """Release the slots that the GPU is done with, waiting a little if it is far behind.

        Call it before each batch.
        """
        if not self._holds.inherited:
            leases.sweep()
            self._has_room = self._holds.catch_up()

    def unpack(self, received: ReceivedBatch) -> Any:
        """Return the pinned batch, or an ExceptionWrapper."""
        driver = self._holds.driver
        mode = driver.relax()  # This covers torch's allocator too, as another thread may be capturing a graph.
        try:
            in_use = driver.active_devices()
            self._device = chosen_device(self._device, in_use)
            self._refused |= len(in_use) > 1  # Fences cover each device, but no hardware has tested that.
            slots = _slots_by_address(received)
            # Leaving this block does not create a context on the device that the thread goes back to.
            with torch.cuda.device(self._device):
                if not slots or not self._has_room or driver.in_private_context():
                    return _torch.pin(unpack(received, lend=False), self._device_type)
                return _Interception(slots, self._pin).apply(received, self._device_type)
        except Exception:
            # The wording is torch's own.
            return _torch.ExceptionWrapper(where=f"in pin memory thread for device {self._device}")
        finally:
            driver.restore(mode)

    def _pin(self, slot: Slot) -> bool:
        try:
            return not self._refused and self._holds.pin(slot, self._device)
        except Refused:
            self._refused = True
            return False


def _slots_by_address(received: ReceivedBatch) -> dict[int, Slot | None]:
    """Map each leased buffer's address to its slot, or to None if it holds an array or several tensors share it."""
    _, layouts, blocks = received
    slots: dict[int, Slot | None] = {}
    for layout in layouts:
        if not isinstance(block := blocks[layout[0]], bytes):
            address = block[0].address + block[1]
            slots[address] = None if address in slots or layout[1] == "array" else block[0].ref.mapping
    return slots


class _Interception(TorchFunctionMode):
    """Answers the calls to `Tensor.pin_memory` for one batch, by pinning their slots.

    torch's pinning gives every tensor memory of its own, so a buffer is given out in place at most once. Otherwise
    `{"inputs": x, "labels": x}` would stay one tensor, and masking the labels would mask the inputs.
    """

    def __init__(self, slots: dict[int, Slot | None], pin: Callable[[Slot], bool]) -> None:
        self._slots = slots
        self._pin = pin
        self._originals: list[weakref.ref[torch.Tensor]] = []

    def apply(self, received: ReceivedBatch, device_type: str | None) -> Any:
        batch = unpack(received)
        with self:
            batch = _torch.pin(batch, device_type)
        for reference in self._originals:
            if (tensor := reference()) is not None:  # The batch also holds it somewhere that is not pinned.
                tensor.data = tensor.clone()
        return batch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _PIN_MEMORY and (tensor := args[0]).layout is torch.strided and not tensor.is_nested:
            address = tensor.untyped_storage().data_ptr()
            if address in self._slots:
                slot, self._slots[address] = self._slots[address], None
                plain = type(tensor) is torch.Tensor and not tensor.requires_grad and not tensor.storage_offset()
                if slot is not None and plain and self._pin(slot):
                    self._originals.append(weakref.ref(tensor))
                    return tensor.data
                return _torch.pinned_copy(tensor)  # `pin_memory` would make no copy if the slot is pinned already.
        return func(*args, **(kwargs or {}))
