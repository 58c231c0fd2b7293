"""Checks whether this process holds anything that its forks would lose, or would share with each other."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import threading
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from rollcage.machine.kernel import number, text

_HARMLESS_THREADS = ("jemalloc_bg_thd",)
"""Arrow's allocator starts this thread on import, and works without it."""
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_OWN_MEMORY = "/memfd:rollcage-"
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) rw.s \S+ (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
_IN_MEMORY = re.compile(r"/dev/shm/|/dev/zero|/memfd:|.*/pym-")
_LARGEST_COUNTERS, _MOST_COUNTERS = 1 << 16, 256


def obstacle(parent: int, own: Container[int]) -> str | None:
    """Return what makes a fork of this process unsafe, or None.

    `parent` is the training process. What that has open or mapped too was passed on purpose, and spawned workers share
    it as well. `own` has descriptors to overlook.
    """
    if torch.cuda.is_initialized():
        return "CUDA is initialised"
    if threading.active_count() > 1:
        return "a Python thread is running"
    passed = {_file_of(status) for _, status in _open_files(parent)} | {one.file for one in _shared_mappings(parent)}
    for descriptor, status in _open_files(os.getpid()):
        if descriptor > 2 and descriptor not in own and not _can_be_shared(descriptor, status, passed):
            return f"{os.readlink(f'/proc/self/fd/{descriptor}')} is open"
    for mapping in _shared_mappings(os.getpid()):
        if mapping.file not in passed:
            return f"{mapping.path} is mapped for writing"
    return next((f"the thread {name} is running" for name in _threads_after_a_fork()), None)


class Holdings(NamedTuple):
    """Lists the threads and the open files that a worker had before the dataset's code ran."""

    threads: set[int]
    files: set[tuple[int, int]]

    @classmethod
    def now(cls) -> Holdings:
        return cls(set(other_threads()), {_file_of(status) for _, status in _open_files(os.getpid())})

    def has_gained_any(self) -> bool:
        """Return whether the process now has a further thread, or a further file that a fork could not use."""
        if threading.active_count() > 1 or torch.cuda.is_initialized() or other_threads().keys() - self.threads:
            return True
        for descriptor, status in _open_files(os.getpid()):
            if _file_of(status) in self.files or os.readlink(f"/proc/self/fd/{descriptor}").startswith(_OWN_MEMORY):
                continue
            # A folder that is being listed has a position, which cannot be made private.
            if stat.S_ISDIR(status.st_mode) or not _can_be_shared(descriptor, status, ()):
                return True
        return False


def small_shared_memory() -> list[tuple[int, int]]:
    """Return the addresses and sizes of the mappings that could hold a counter, a lock or a queue's semaphore."""
    return [
        (one.address, one.size)
        for one in _shared_mappings(os.getpid())
        if one.size <= _LARGEST_COUNTERS and _IN_MEMORY.match(one.path) and not one.path.startswith(_OWN_MEMORY)
    ][:_MOST_COUNTERS]


def has_used_shared_memory() -> bool:
    """Return whether this process has touched memory that another can write to, besides rollcage's own.

    A fork begins with none of a shared mapping's pages in its tables, so those that it has are those that it has used.
    """
    for mapping in re.split(r"\n(?=\w+-\w+ )", text("/proc/self/smaps")):
        found = _SHARED_MAPPING.match(mapping)
        if found and not found[6].startswith(_OWN_MEMORY) and number(mapping, "Rss"):
            return True
    return False


def content_of(mappings: list[tuple[int, int]]) -> bytes | None:
    """Return what this memory holds now, or None if some of it has gone."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return b"".join(os.pread(memory.fileno(), size, address) for address, size in mappings)
    except OSError:
        return None


def other_threads() -> dict[int, str]:
    """Return the names of the threads that a fork of this one would miss, by their ids."""
    others = set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}
    names = {thread: text(f"/proc/self/task/{thread}/comm") for thread in others}
    return {thread: name for thread, name in names.items() if name and name not in _HARMLESS_THREADS}


def _file_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _open_files(pid: int) -> Iterator[tuple[int, os.stat_result]]:
    for link in list(Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            yield int(link.name), link.stat()


class _Mapping(NamedTuple):
    address: int
    size: int
    file: tuple[int, int]
    path: str


def _shared_mappings(pid: int) -> Iterator[_Mapping]:
    for start, end, major, minor, inode, path in _SHARED_MAPPING.findall(text(f"/proc/{pid}/maps")):
        file = os.makedev(int(major, 16), int(minor, 16)), int(inode)
        yield _Mapping(int(start, 16), int(end, 16) - int(start, 16), file, path)


def _can_be_shared(descriptor: int, status: os.stat_result, passed: Container[tuple[int, int]]) -> bool:
    path, flags = os.readlink(f"/proc/self/fd/{descriptor}"), fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or path.endswith(" (deleted)"):
        return _file_of(status) in passed
    if stat.S_ISREG(status.st_mode):  # A fork gets a position of its own for reading, and a log needs none.
        return flags & os.O_ACCMODE == os.O_RDONLY or flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND
    return stat.S_ISDIR(status.st_mode) or path in _HARMLESS_DEVICES


def _threads_after_a_fork() -> list[str]:
    """Fork once, and name the other threads that remain. A library that expects forks, like OpenBLAS, ends its own."""
    if not (child := os.fork()):
        os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)
    return list(other_threads().values())
