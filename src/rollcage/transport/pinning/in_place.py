"""`pin_memory=True` on CUDA: a large tensor is pinned where its worker wrote it, by registering the slot once.

torch's own function still walks the batch, so containers and a user's `pin_memory` methods are treated as that
version of torch treats them. Only the calls to `Tensor.pin_memory` that it leads to are answered here.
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
"""The processors, as `platform.machine()` names them, on which tests/transport/test_gpu.py has passed on a GPU."""
_IS_ON = bool(torch.version.cuda) and platform.machine() in _SHOWN_SAFE_ON
_PIN_MEMORY = torch.Tensor.pin_memory

if _IS_ON:
    cuda_graphs.watch_torch()


@functools.cache
def _custodian() -> GpuHolds:
    return GpuHolds(Driver())


class InPlacePinner:
    def __init__(self, custodian: GpuHolds, device: int, device_type: str | None) -> None:
        self._custodian = custodian
        self._device = device
        self._device_type = device_type
        self._has_room = True
        self._refused = False

    @classmethod
    def if_possible(cls, device_type: str | None) -> InPlacePinner | None:
        """None where batches have to be copied. This creates no context."""
        if not _IS_ON or device_type not in (None, "cuda") or not torch.cuda.is_available():
            return None
        device = torch.cuda.current_device()
        with contextlib.suppress(Refused):
            custodian = _custodian()
            driver = custodian.driver
            if not custodian.inherited and not driver.in_private_context() and len(driver.active_devices()) <= 1:
                return cls(custodian, device, device_type)
        return None

    def catch_up(self) -> None:
        """Call before each batch is taken. Waits a little if the GPU is far behind."""
        if not self._custodian.inherited:
            leases.sweep()
            self._has_room = self._custodian.catch_up()

    def unpack(self, delivery: ReceivedBatch) -> Any:
        """The pinned batch, or an ExceptionWrapper."""
        driver = self._custodian.driver
        mode = driver.relax()  # For torch's allocator too, as another thread may be capturing.
        try:
            in_use = driver.active_devices()
            self._device = chosen_device(self._device, in_use)
            self._refused |= len(in_use) > 1  # Fences cover each device, but no hardware has tested that.
            slots = _slots_by_address(delivery)
            # Leaving this block does not create a context on the device that the thread goes back to.
            with torch.cuda.device(self._device):
                if not slots or not self._has_room or driver.in_private_context():
                    return _torch.pin(unpack(delivery, lend=False), self._device_type)
                return _Interception(slots, self._pin).apply(delivery, self._device_type)
        except Exception:
            return _torch.ExceptionWrapper(where=f"in pin memory thread for device {self._device}")  # torch's words.
        finally:
            driver.restore(mode)

    def _pin(self, slot: Slot) -> bool:
        try:
            return not self._refused and self._custodian.pin(slot, self._device)
        except Refused:
            self._refused = True
            return False


def _slots_by_address(delivery: ReceivedBatch) -> dict[int, Slot | None]:
    """The slot of each leased buffer, or None if it is an array's or several tensors share it."""
    _, layouts, blocks = delivery
    slots: dict[int, Slot | None] = {}
    for layout in layouts:
        if not isinstance(block := blocks[layout[0]], bytes):
            address = block[0].address + block[1]
            slots[address] = None if address in slots or layout[1] == "array" else block[0].terms.mapping
    return slots


class _Interception(TorchFunctionMode):
    """torch's pinning gives every tensor memory of its own, so a buffer is given out in place at most once.

    Otherwise `{"inputs": x, "labels": x}` would stay one tensor, and masking the labels would mask the inputs.
    """

    def __init__(self, slots: dict[int, Slot | None], pin: Callable[[Slot], bool]) -> None:
        self._slots = slots
        self._pin = pin
        self._originals: list[weakref.ref[torch.Tensor]] = []

    def apply(self, delivery: ReceivedBatch, device_type: str | None) -> Any:
        batch = unpack(delivery)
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
                return _torch.pinned_copy(tensor)  # `pin_memory` makes none if the slot is pinned already.
        return func(*args, **(kwargs or {}))
