"""Tracks, in the training process, which slots of a worker's arena the user can still see.

A slot that has arrived is held by a lease. It goes back to its worker only when every buffer made on it has died *and*
every storage made on those has expired. Watching the tensor is not enough, because `.detach()`, `.numpy()` and
`nn.Parameter` outlive it. Watching the buffer is not enough either, because `share_memory_()` frees it under a live
`.numpy()` alias.

A slot that the user holds while this process forks is never written or emptied again, since the child may read it. Its
pages are freed only with the file, so the worker is told to move to a new file once such slots add up.

torch's tensors are shared with a forked child, but its arrays are ordinary memory. So the slot of an array is mapped
copy-on-write before a fork. That needs the file, so it is also done before the file is closed.

The GPU can read a pinned slot for longer than the user can see it, so its lease then passes to `GpuHolds`.

A dying buffer only appends to a queue, from C. Python code there would run at any point of any thread, and would
swallow a Ctrl-C that landed in it.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from rollcage import _torch
from rollcage.transport import forks, sharing
from rollcage.transport.channel import Garbled
from rollcage.transport.memory import PAGE, Mapping, Window
from rollcage.transport.pinning.gpu_holds import LONGEST_WAIT, SHORT_WAIT, Slot

MOST_BUFFERS = 16_384
"""Once the user keeps this many buffers, batches are copied, to stay clear of `vm.max_map_count`."""


class Lease:
    """Holds one slot of a batch that has arrived. It lives while the message or any buffer refers to it."""

    __slots__ = ("__weakref__", "is_divided", "owner", "ref")
    ref: _LeaseRef

    def __init__(self, owner: Leases) -> None:
        self.owner = owner
        self.is_divided = False
        """This is true if the slot holds several buffers. They are copied out, or keeping one would keep them all."""

    @property
    def address(self) -> int:
        return self.ref.mapping.address

    @property
    def size(self) -> int:
        return self.ref.mapping.size

    def array(self, start: int, size: int) -> NDArray[np.uint8] | None:
        """Return an array over part of the slot, or None if the slot could not be made private before a fork.

        That is so once the file is closed, and for a pinned slot, whose old pages the GPU would go on reading.
        """
        with _remapping:
            if self.owner.closed or self.ref.mapping.holds is not None:
                return None
            self.ref.has_array = True
            self._lend(window := Window(self.address + start, size))
        return np.asarray(window)

    def tensor(self, start: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor over part of the slot."""
        buffer = self._lend(window := self.ref.mapping.bytes[start : start + size])
        tensor = torch.frombuffer(window, dtype=dtype)
        buffer.storage = _torch.watch_storage(storage := tensor.untyped_storage())
        sharing.mark(storage, None)  # The storage needs no owner, because the lease keeps the memory.
        return tensor

    def _lend(self, window: object) -> _BufferRef:
        """Keep this lease alive until `window`, a buffer over the slot, has died."""
        if self.ref.lent_in is None:
            self.ref.lent_in = forks.generation
        buffer = _BufferRef(window, _ended.append)
        buffer.lease, buffer.storage = self, None
        _buffers[id(buffer)] = buffer
        if self.owner.closed:
            _release_on_death(buffer)
        return buffer


class _LeaseRef(weakref.ref[Lease]):
    """Refers weakly to a lease, and keeps what must be known about it after it has died."""

    __slots__ = ("has_array", "lent_in", "mapping")
    mapping: Slot
    has_array: bool
    lent_in: int | None
    """This is the value of `forks.generation` when the first buffer was made on the slot."""

    def seen_by_a_fork(self) -> bool:
        return self.lent_in not in (None, forks.generation)

    def end(self, pid: int) -> None:
        """Unmap the slot, and free its pages unless another process may be reading them."""
        if self.seen_by_a_fork() or os.getpid() != pid:
            self.mapping.close()
        else:
            self.mapping.discard()

    def end_late(self, pid: int) -> None:
        """End a lease that has outlived its worker."""
        self.end(pid)
        _drain_holds(self.mapping)


class _BufferRef(weakref.ref[object]):
    """Refers weakly to a buffer that the user can see, and keeps the buffer's lease alive."""

    __slots__ = ("lease", "storage")
    lease: Lease
    storage: int | None


_buffers: dict[int, _BufferRef] = {}
_ended: deque[_BufferRef] = deque()
_interrupted: list[_BufferRef] = []
"""These are kept for good, because dropping a half-released buffer would free a slot that may still be read."""
_open: weakref.WeakSet[Leases] = weakref.WeakSet()
_remapping = threading.RLock()
"""This lock keeps a slot from being made private twice, which would undo writes, or through a closed descriptor."""


def _before_fork() -> None:
    for leases in list(_open):
        leases.make_arrays_private()


def _renew_lock() -> None:
    global _remapping
    _remapping = threading.RLock()  # The thread that held it does not exist in a child.


os.register_at_fork(before=_before_fork, after_in_child=_renew_lock)


def can_lend() -> bool:
    return len(_buffers) < MOST_BUFFERS


def _release(buffer: _BufferRef) -> None:
    """Release the lease of a buffer that has died, or queue the buffer again if its storage lives on."""
    try:
        if _buffers.pop(id(buffer), None) is None:  # The pop decides which of two threads does it.
            return
        if buffer.storage is None or _torch.release_if_expired(buffer.storage):
            if (slot := buffer.lease.ref.mapping).holds is not None:
                slot.holds.hold(buffer.lease, slot.size)
            del buffer.lease
        else:
            _buffers[id(buffer)] = buffer
            _ended.append(buffer)
    except BaseException:
        _interrupted.append(buffer)
        raise


def sweep() -> None:
    """Release the leases of all the buffers that have died."""
    for _ in range(len(_ended)):
        try:
            buffer = _ended.popleft()
        except IndexError:  # Another thread is sweeping too.
            return
        _release(buffer)


def _drain_holds(slot: Slot) -> None:
    """Free the pinned slots that the GPU has finished with. The worker is gone, so no later batch may do that."""
    if slot.holds is not None:
        slot.holds.drain(SHORT_WAIT)


def _release_late(buffer: _BufferRef, slot: Slot) -> None:
    _release(buffer)
    _drain_holds(slot)


def _release_on_death(buffer: _BufferRef) -> None:
    """Release a buffer as soon as it dies.

    This is for one that outlives its worker, after which nothing calls `sweep`.
    """
    if (window := buffer()) is not None:
        weakref.finalize(window, _release_late, buffer, buffer.lease.ref.mapping).atexit = False


class Leases:
    """Tracks the leases on the slots of one arena file."""

    def __init__(self, file: io.FileIO) -> None:
        self.closed = False
        self._file = file
        self._pid = os.getpid()
        self._idle: dict[int, Slot] = {}
        self._out: dict[int, _LeaseRef] = {}
        self._returned: deque[_LeaseRef] = deque()
        self._end = 0
        self._in_use = 0
        self._unusable = 0
        forks.not_inherited(self)
        _open.add(self)

    def lease(self, offset: int, size: int) -> Lease:
        """Lease the slot that a worker's message names. Raises Garbled if there can be no such slot."""
        mapping = self._idle.pop(offset, None)
        if mapping is None:
            # Touching a page beyond the end of the file would be a bus error in the training process.
            if offset in self._out or offset % PAGE or not 0 < size <= self._file_size() - offset:
                raise Garbled
            mapping = Slot(self._file.fileno(), offset, size)
            self._end = max(self._end, offset + size)
            self._in_use += size
        lease = Lease(self)
        lease.ref = self._out[offset] = _LeaseRef(lease, self._returned.append)
        lease.ref.mapping, lease.ref.lent_in, lease.ref.has_array = mapping, None, False
        return lease

    def _file_size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def collect(self) -> list[int]:
        """Return the offsets of the slots that have become free since the last call."""
        if _ended:
            sweep()
        offsets = []
        while self._returned:
            ref = self._returned.popleft()
            mapping = self._out.pop(ref.mapping.offset).mapping
            if ref.seen_by_a_fork() or mapping.is_private:
                self._in_use -= mapping.size
                self._unusable += mapping.size
                mapping.close()
            else:
                self._idle[mapping.offset] = mapping
                offsets.append(mapping.offset)
        return offsets

    def drop(self, offsets: list[int]) -> None:
        """Forget slots that the worker has given up."""
        for offset in offsets:
            if mapping := self._idle.pop(offset, None):
                self._in_use -= mapping.size
                mapping.close()

    def needs_renewal(self) -> bool:
        """Return whether to ask the worker for a new file, because most of this one can never be reused."""
        if self._unusable <= self._in_use:
            return False
        self._unusable = 0
        return True

    def make_arrays_private(self) -> None:
        """Map the slots of live arrays copy-on-write, so that a forked child gets its own copy of each."""
        with _remapping:
            for ref in [] if self.closed else list(self._out.values()):
                lease = ref()  # While this lives, no other thread unmaps the slot.
                if lease is not None and getattr(ref, "has_array", False) and not ref.mapping.is_private:
                    with contextlib.suppress(OSError):  # If no mapping can be made, the slot stays shared and valid.
                        ref.mapping.make_private(self._file.fileno())

    def close(self) -> None:
        """Close the file, which the worker will not write to again. The batches that the user holds stay valid."""
        if os.getpid() != self._pid:
            self._close_in_child()
        elif not self.closed:
            sweep()
            with _remapping:
                self.make_arrays_private()
                self.closed = True
            slots = [*self._idle.values(), *(ref.mapping for ref in self._out.values())]
            self._empty()
            self._file.close()
            for holds in {slot.holds for slot in slots if slot.holds is not None}:
                holds.drain(LONGEST_WAIT)

    def _empty(self) -> None:
        # One kept batch keeps the whole file, so every other page has to be freed explicitly.
        for mapping in self._idle.values():
            mapping.discard()
        if (unreported := self._file_size() - self._end) > 0:
            with contextlib.suppress(OSError):
                Mapping(self._file.fileno(), self._end, unreported).discard()
        for ref in self._out.values():
            if (lease := ref()) is None:
                ref.end(self._pid)
            else:
                weakref.finalize(lease, ref.end_late, self._pid).atexit = False
        for buffer in list(_buffers.values()):
            if getattr(buffer, "lease", None) is not None and buffer.lease.owner is self:
                _release_on_death(buffer)

    def _close_in_child(self) -> None:
        self.closed = True
        self._file.close()
        sweep()
        for mapping in self._idle.values():
            mapping.close()
        for ref in self._out.values():
            if ref.lent_in is None or (lease := ref()) is None:
                ref.mapping.close()
            # `GpuHolds` may be all that keeps the lease alive, and it is about to drop the lease in this child.
            elif ref.mapping.holds is not None:
                weakref.finalize(lease, ref.mapping.close).atexit = False
