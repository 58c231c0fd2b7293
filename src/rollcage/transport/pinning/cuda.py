"""Wraps the few calls to CUDA's driver that pinning in place needs.

The driver is called directly for two reasons. torch exposes no `cuCtxRecordEvent`. And a call to the runtime creates a
context on the calling thread's current device, and leaves its errors for torch's next check to find.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

_NOT_REGISTERED = 713
_PORTABLE = 1
_NO_TIMING = 2
_RELAXED = 2
_LEGACY_STREAM = 1

_SIGNATURES = {
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxRecordEvent": [c_void_p, c_void_p],  # This call exists from CUDA 12.5 on.
    "cuDeviceGet": [c_void_p, c_int],
    "cuDeviceGetCount": [c_void_p],
    "cuDevicePrimaryCtxGetState": [c_int, c_void_p, c_void_p],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventQuery": [c_void_p],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
}

Events = list[tuple[int, int]]
"""Each pair holds a context and an event that was recorded on it."""


class Refused(Exception):
    """The driver is missing or too old, or a call to it failed."""


def _check(status: int) -> None:
    if status:
        raise Refused(f"CUDA error {status}")


class Driver:
    """Calls CUDA's driver. Make it only after torch has initialised CUDA, and never use it in a forked child."""

    def __init__(self) -> None:
        try:
            self._cuda = ctypes.CDLL("libcuda.so.1")
            for name, arguments in _SIGNATURES.items():
                getattr(self._cuda, name).argtypes = arguments
        except (OSError, AttributeError) as error:
            raise Refused(str(error)) from error
        count, device = c_int(), c_int()
        _check(self._cuda.cuDeviceGetCount(byref(count)))
        self._devices = []
        for index in range(count.value):
            _check(self._cuda.cuDeviceGet(byref(device), index))
            self._devices.append(device.value)
        self._contexts: dict[int, int] = {}
        self._spare_events: defaultdict[int, list[int]] = defaultdict(list)

    def _context(self, index: int) -> int:
        """Return the device's primary context, creating it if need be. It is held for good, as torch holds it."""
        if index not in self._contexts:
            context = c_void_p()
            _check(self._cuda.cuDevicePrimaryCtxRetain(byref(context), self._devices[index]))
            self._contexts[index] = context.value or 0
        return self._contexts[index]

    def active_devices(self) -> list[int]:
        """Return the devices that have a primary context already."""
        return [index for index in range(len(self._devices)) if index in self._contexts or self._is_active(index)]

    def _is_active(self, index: int) -> bool:
        flags, active = c_uint(), c_int()
        _check(self._cuda.cuDevicePrimaryCtxGetState(self._devices[index], byref(flags), byref(active)))
        return bool(active.value)

    def in_private_context(self) -> bool:
        """Return whether this thread works in a context from `cuCtxCreate`. The driver has no list of those."""
        current = c_void_p()
        _check(self._cuda.cuCtxGetCurrent(byref(current)))
        if current.value is None or current.value in self._contexts.values():
            return False
        return current.value not in map(self._context, self.active_devices())

    def relax(self) -> c_int:
        """Keep this thread's calls from invalidating a graph capture that they have no part in, until `restore`."""
        self._cuda.cuThreadExchangeStreamCaptureMode(byref(mode := c_int(_RELAXED)))
        return mode

    def restore(self, mode: c_int) -> None:
        self._cuda.cuThreadExchangeStreamCaptureMode(byref(mode))

    def _call_in(self, context: int, name: str, *arguments: object) -> int:
        _check(self._cuda.cuCtxPushCurrent_v2(context))
        try:
            status: int = getattr(self._cuda, name)(*arguments)
            return status
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def register(self, device: int, address: int, size: int) -> None:
        _check(self._call_in(self._context(device), "cuMemHostRegister_v2", address, size, _PORTABLE))

    def unregister(self, device: int, address: int) -> None:
        if (status := self._call_in(self._context(device), "cuMemHostUnregister", address)) != _NOT_REGISTERED:
            _check(status)

    def record(self) -> Events:
        """Record events that complete with all the work queued so far, on every stream of every active device.

        This invalidates any graph capture in progress, in whichever mode. The driver can be asked only about a capture
        on a blocking stream, through the legacy stream. The caller has to rule out the others.
        """
        contexts = [self._context(index) for index in self.active_devices()]
        for context in contexts:
            _check(self._call_in(context, "cuStreamIsCapturing", _LEGACY_STREAM, byref(c_int())))
            if not self._spare_events[context]:
                _check(self._call_in(context, "cuEventCreate", byref(event := c_void_p()), _NO_TIMING))
                self._spare_events[context].append(event.value or 0)
            _check(self._cuda.cuCtxRecordEvent(context, self._spare_events[context][-1]))
        return [(context, self._spare_events[context].pop()) for context in contexts]

    def have_completed(self, events: Events) -> bool:
        """Return whether all the events have completed. An error counts as no, since the GPU may still be reading."""
        return not any(self._cuda.cuEventQuery(event) for _, event in events)

    def recycle(self, events: Events) -> None:
        for context, event in events:
            self._spare_events[context].append(event)
