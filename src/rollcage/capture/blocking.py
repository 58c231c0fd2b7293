"""The file that a hung process is waiting for, from the system call that it is in."""

from __future__ import annotations

import contextlib
import os
import platform
from pathlib import Path

# The system calls that wait for storage, by their first arguments: a descriptor, a path, or a folder's and a path.
_ON_DESCRIPTOR = {"x86_64": {0, 5, 17, 19, 217, 295, 327}, "aarch64": {61, 63, 65, 67, 69, 80, 286}}
_ON_PATH = {"x86_64": {2, 4, 6}, "aarch64": set[int]()}
_ON_BOTH = {"x86_64": {257, 262, 332}, "aarch64": {56, 79, 291}}
_AT_FDCWD = -100 & 0xFFFFFFFF


def file_awaited(pid: int) -> str | None:
    """None for a pipe, a socket or a lock, and where the process may not be read."""
    machine, folder = platform.machine(), Path(f"/proc/{pid}")
    with contextlib.suppress(OSError, ValueError, KeyError, OverflowError):
        number, first, second, *_ = (int(word, 0) for word in (folder / "syscall").read_text().split())
        if number in _ON_DESCRIPTOR[machine]:
            path = _named_by(folder, first)
        elif number in _ON_PATH[machine]:
            path = _path_at(folder, _AT_FDCWD, first)
        elif number in _ON_BOTH[machine]:
            path = _path_at(folder, first, second)
        else:
            return None
        return path if path.startswith("/") and not path.startswith(("/dev/pts", "/dev/tty")) else None
    return None


def _named_by(folder: Path, descriptor: int) -> str:
    descriptor &= 0xFFFFFFFF
    return os.readlink(folder / "cwd" if descriptor == _AT_FDCWD else folder / "fd" / str(descriptor))


def _path_at(folder: Path, descriptor: int, address: int) -> str:
    with open(folder / "mem", "rb", buffering=0) as memory:
        name = os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
    base = _named_by(folder, descriptor)
    return os.path.join(base, name) if name else base  # glibc's fstat() gives an empty one.
