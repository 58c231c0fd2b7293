"""Creates and maps shared memory through `memfd`, which the size of /dev/shm does not limit.

We call libc ourselves for two reasons. Python's `mmap` holds a descriptor for each mapping, so kept batches would use
them all up. And some builds of Python lack `os.memfd_create`.
"""

from __future__ import annotations

import ctypes
import fcntl
import io
import mmap
import os
import platform
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE = mmap.PAGESIZE

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_MAP_FIXED = 0x10
_MADV_REMOVE, _MADV_POPULATE_WRITE = 9, 23
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def forget_use(address: int, size: int) -> None:
    """Take the pages of a shared mapping out of this process's tables. Their contents stay as they are."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


def memory_file(purpose: str) -> io.FileIO:
    """Return a new file in memory. It can only grow, so no process can cut it short under another's mapping."""
    arguments = f"rollcage-{purpose}".encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    if hasattr(_libc, "memfd_create"):
        descriptor = _libc.memfd_create(*arguments)
    else:  # glibc has the function only from 2.27 on.
        descriptor = _libc.syscall(_SYS_MEMFD_CREATE[platform.machine()], *arguments)
    file = io.FileIO(_checked(descriptor), "r+")
    fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK)
    return file


class Mapping:
    """Maps part of a file, shared and writable. The mapping lasts until `close`, and holds no descriptor."""

    is_private = False
    _shared_address = 0
    """A private mapping keeps a second, shared mapping of its pages here, because only a shared one can free them."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self.address = _checked(_libc.mmap(None, size, protection, mmap.MAP_SHARED, descriptor, offset))
        self.offset = offset
        self.size = size
        self.bytes = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")
        """This view must not be used after `close`."""
        self.tensor: Any = None
        """In a worker, this is the tensor that was last stacked into the mapping."""

    def populate(self, size: int) -> None:
        """Allocate the first pages in one call, where the kernel can, instead of one fault each."""
        _libc.madvise(self.address, size, _MADV_POPULATE_WRITE)

    def make_private(self, descriptor: int) -> None:
        """From now on, have writes stay in the process that makes them. No byte changes, and none is copied yet."""
        protection, self.is_private = mmap.PROT_READ | mmap.PROT_WRITE, True
        place = descriptor, self.offset
        self._shared_address = _checked(_libc.mmap(None, self.size, protection, mmap.MAP_SHARED, *place))
        # The kernel replaces the mapping in one step, so another thread may go on writing meanwhile.
        _checked(_libc.mmap(self.address, self.size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, *place))

    def discard(self) -> None:
        """Close, and give the pages back. Any other process that maps them will read zeros."""
        if self.address:
            _libc.madvise(self._shared_address or self.address, self.size, _MADV_REMOVE)
            self.close()

    def close(self) -> None:
        address, self.address = self.address, 0
        if address:
            _libc.munmap(address, self.size)
            if self._shared_address:
                _libc.munmap(self._shared_address, self.size)


def map_in_place_of(view: memoryview, descriptor: int) -> None:
    """Map the start of a file where `view` lies, so that every view of that memory now shows this file."""
    address, protection = ctypes.addressof(ctypes.c_char.from_buffer(view)), mmap.PROT_READ | mmap.PROT_WRITE
    _checked(_libc.mmap(address, view.nbytes, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0))


class Window:
    """Exposes raw memory to `np.asarray`, which keeps this object alive as the array's base."""

    __slots__ = ("__array_interface__", "__weakref__")

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


def bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    return np.asarray(Window(address, size))


def same_bytes(first: int, second: int, size: int) -> bool:
    """Return whether the memory at two addresses is equal."""
    return not _libc.memcmp(first, second, size)
