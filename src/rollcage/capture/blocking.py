"""Finds the file that a hung process is waiting for, from the system call that it is in."""

from __future__ import annotations

import contextlib
import os
import platform
from pathlib import Path

# These are the numbers of the system calls that wait for storage. They are grouped by their first arguments, which are
# a descriptor, a path, or a folder's descriptor and a path.
_ON_DESCRIPTOR = {"x86_64": {0, 5, 17, 19, 217, 295, 327}, "aarch64": {61, 63, 65, 67, 69, 80, 286}}
_ON_PATH = {"x86_64": {2, 4, 6}, "aarch64": set[int]()}
_ON_BOTH = {"x86_64": {257, 262, 332}, "aarch64": {56, 79, 291}}
_AT_FDCWD = -100 & 0xFFFFFFFF


def file_awaited(pid: int) -> str | None:
    """Return the path of the file that the process is waiting for.

    Return None if it waits for a pipe, a socket or a lock, or if the process may not be read.
    """
    machine, proc_folder = platform.machine(), Path(f"/proc/{pid}")
    with contextlib.suppress(OSError, ValueError, KeyError, OverflowError):
        number, first, second, *_ = (int(word, 0) for word in (proc_folder / "syscall").read_text().split())
        if number in _ON_DESCRIPTOR[machine]:
            path = _named_by(proc_folder, first)
        elif number in _ON_PATH[machine]:
            path = _path_at(proc_folder, _AT_FDCWD, first)
        elif number in _ON_BOTH[machine]:
            path = _path_at(proc_folder, first, second)
        else:
            return None
        return path if path.startswith("/") and not path.startswith(("/dev/pts", "/dev/tty")) else None
    return None


def _named_by(proc_folder: Path, descriptor: int) -> str:
    descriptor &= 0xFFFFFFFF
    return os.readlink(proc_folder / "cwd" if descriptor == _AT_FDCWD else proc_folder / "fd" / str(descriptor))


def _path_at(proc_folder: Path, descriptor: int, address: int) -> str:
    """Return the path at `address` in the process's memory, resolved against the folder that `descriptor` names."""
    with open(proc_folder / "mem", "rb", buffering=0) as memory:
        name = os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
    base = _named_by(proc_folder, descriptor)
    return os.path.join(base, name) if name else base  # glibc's fstat() passes an empty path.
