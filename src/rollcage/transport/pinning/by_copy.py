"""Copies batches into torch's pinned memory on a separate thread, when they cannot be pinned in place."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from rollcage import _torch
from rollcage.transport.encoding import ReceivedBatch, unpack


def chosen_device(current: int, in_use: list[int]) -> int:
    """Choose the device whose context to pin with.

    Any device will do, and a program that uses `cuda:1` may never have made it the current one.
    """
    return current if current in in_use or not in_use else in_use[0]


class Pinner:
    """Unpacks batches and pins them on one background thread."""

    def __init__(self, device_type: str | None) -> None:
        bind = _torch.bind_thread_to_current_device()
        current = torch.cuda.current_device() if torch.cuda.is_available() else None

        def prepare() -> None:
            torch.set_num_threads(1)  # This affects only this thread, and torch's pinning thread does the same.
            if current is None:
                bind()
            else:
                torch.cuda.set_device(chosen_device(current, _torch.cuda_devices_in_use()))

        self._device_type = device_type
        self._thread = ThreadPoolExecutor(1, "rollcage-pin", initializer=prepare)

    def submit(self, received: ReceivedBatch) -> Future[Any]:
        """Start to pin a batch. The future gives the pinned batch, or an ExceptionWrapper."""
        return self._thread.submit(_pin, received, self._device_type)

    def close(self) -> None:
        # This must not wait, because the garbage collector may call it on the pinning thread itself.
        self._thread.shutdown(wait=False, cancel_futures=True)


def _pin(received: ReceivedBatch, device_type: str | None) -> Any:
    try:
        return _torch.pin(unpack(received), device_type)
    except Exception:
        return _torch.ExceptionWrapper(where="in pin memory thread")
