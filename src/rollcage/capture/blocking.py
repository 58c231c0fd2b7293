"""Finds the file or the lock that a hung process is waiting for, from the system call that it is in."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

# These are the numbers of the system calls that wait for storage. They are grouped by their first arguments, which are
# a descriptor, a path, or a folder's descriptor and a path.
_ON_DESCRIPTOR = {"x86_64": {0, 5, 17, 19, 217, 295, 327}, "aarch64": {61, 63, 65, 67, 69, 80, 286}}
_ON_PATH = {"x86_64": {2, 4, 6}, "aarch64": set[int]()}
_ON_BOTH = {"x86_64": {257, 262, 332}, "aarch64": {56, 79, 291}}
_AT_FDCWD = -100 & 0xFFFFFFFF
_FUTEX = {"x86_64": 202, "aarch64": 98}
_SLEEPS = {"x86_64": {35, 230, 232, 281, 441}, "aarch64": {22, 101, 115, 441}}
"""These are the numbers of nanosleep, epoll_wait and their variants."""
_FUTEX_WAITS, _FUTEX_COMMAND, _FUTEX_PRIVATE = {0, 6, 9, 13}, 0x7F, 0x80
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) rw.s (\w+) (\S+) (\d+) *(.*)$", re.MULTILINE)
_ANY_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) ...s ", re.MULTILINE)


class SharedLock(NamedTuple):
    """Identifies a lock by its place in a shared file, which is the same in every process."""

    device: str
    inode: int
    offset: int


def shared_lock_awaited(pid: int) -> SharedLock | None:
    """Return the lock, shared between processes, for which the process waits with no time limit.

    The wait may be that of its first thread, or of another while the first waits for a thread. Return None if there is
    none, or if the process may not be read.
    """
    with contextlib.suppress(OSError, ValueError, KeyError):
        waits = {thread: call for thread, call in _calls(pid).items() if _waits_without_limit(call)}
        for thread in sorted(waits, key=lambda thread: thread != pid) if pid in waits else ():
            _, address, operation, *_ = waits[thread]
            # The flag alone is not enough, as `pthread_join` also waits without it.
            for start, end, lock, _ in () if operation & _FUTEX_PRIVATE else _shared_mappings(pid):
                if start <= address < end:
                    return lock._replace(offset=lock.offset + address - start)
    return None


def private_futex_of(pid: int, thread: int) -> int | None:
    """Return the address of the futex on which the thread waits with no time limit, if no other process can wake it.

    Raises OSError, ValueError or KeyError if that cannot be read.
    """
    if not _waits_without_limit(call := _call_in(Path(f"/proc/{pid}/task/{thread}"))):
        return None
    _, address, operation, *_ = call
    # `pthread_join` waits without the flag, but in private memory.
    if not operation & _FUTEX_PRIVATE:
        mappings = _ANY_SHARED_MAPPING.findall(Path(f"/proc/{pid}/maps").read_text(errors="replace"))
        return None if any(int(start, 16) <= address < int(end, 16) for start, end in mappings) else address
    return address


def has_working_threads(pid: int) -> bool:
    """Return whether any thread but the first one runs or waits for I/O. If that cannot be read, return True."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        resting = {_FUTEX[platform.machine()], *_SLEEPS[platform.machine()]}
        return any(thread != pid and (not call or call[0] not in resting) for thread, call in _calls(pid).items())
    return True


def own_semaphores() -> dict[SharedLock, int]:
    """Return the address of each named semaphore in this process. The locks of `multiprocessing` are such."""
    with contextlib.suppress(OSError):
        return {lock: start for start, _, lock, path in _shared_mappings(os.getpid()) if "/sem." in path}
    return {}


def _calls(pid: int) -> dict[int, list[int]]:
    """Return the number and the arguments of the system call that each thread is in, or nothing for one that runs."""
    calls = {}
    for folder in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            calls[int(folder.name)] = _call_in(folder)
    return calls


def _call_in(folder: Path) -> list[int]:
    words = (folder / "syscall").read_text().split()
    return [] if words == ["running"] else [int(word, 0) for word in words]


def _waits_without_limit(call: list[int]) -> bool:
    is_futex = len(call) > 4 and call[0] == _FUTEX[platform.machine()]
    return is_futex and call[2] & _FUTEX_COMMAND in _FUTEX_WAITS and not call[4]


def _shared_mappings(pid: int) -> list[tuple[int, int, SharedLock, str]]:
    """Return the start, the end, the place in its file and the path of each mapping that is shared for writing."""
    found = _SHARED_MAPPING.findall(Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    return [
        (int(start, 16), int(end, 16), SharedLock(device, int(inode), int(offset, 16)), path)
        for start, end, offset, device, inode, path in found
    ]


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
