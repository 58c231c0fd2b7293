"""Gives a process its own position in each file that the dataset opened before the fork.

Forks share a file's position, so workers that seek and read in one file get each other's bytes. Each worker of a
map-style dataset therefore gets descriptors of its own. So does a trial, which must not move a worker's position,
and a replacement, which must find the position where the template's buffered readers believe it to be.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Container

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_DIRECT | os.O_NOATIME | os.O_NONBLOCK | os.O_SYNC


def _position(descriptor: int, may_be_writable: bool) -> int | None:
    with contextlib.suppress(OSError):
        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        status = os.fstat(descriptor)
        is_read = mode == os.O_RDONLY or (mode == os.O_RDWR and may_be_writable and status.st_size > 0)
        if is_read and stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR)
    return None


def read_positions(datasets_own: Container[int] = ()) -> dict[int, int]:
    """Return the position in each regular file that is open for reading, by descriptor.

    One that can be written too counts only if it is the dataset's own and is not empty. Any other may be a log, in
    which writers with positions of their own would overwrite each other.
    """
    descriptors = map(int, os.listdir("/proc/self/fd"))
    positions = {one: _position(one, one > 2 and one in datasets_own) for one in descriptors}
    return {descriptor: position for descriptor, position in positions.items() if position is not None}


def make_private(positions: dict[int, int]) -> None:
    """Open each file anew under the same descriptor and at the given position, which other forks then do not share."""
    for descriptor in positions:
        if _position(descriptor, may_be_writable=True) is None:  # The user's fork handlers may have closed it.
            continue
        with contextlib.suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL) & _KEPT_FLAGS)
            os.lseek(own, positions[descriptor], os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def put_back(positions: dict[int, int]) -> list[str]:
    """Restore these positions after forks have moved them, and return the paths of the files concerned."""
    moved = []
    for descriptor, now in read_positions().items():
        if positions.get(descriptor, now) != now:
            with contextlib.suppress(OSError):
                os.lseek(descriptor, positions[descriptor], os.SEEK_SET)
                moved.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return moved
