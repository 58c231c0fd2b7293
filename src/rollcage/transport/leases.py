"""The training process's side of an arena: which slots the user can still see.

A slot goes back to its worker only when every buffer made on it has died *and* every storage made on
those has expired. The tensor says nothing, as `.detach()`, `.numpy()` and `nn.Parameter` outlive it; the
buffer alone is not enough, as `share_memory_()` frees it under a live `.numpy()` alias.

A slot on loan while this process forks is never written or emptied again, since the child may read it.
Its pages go when the file does, so the worker is told to move to a new file once such slots add up.

torch's tensors are shared with a forked child, but its arrays are ordinary memory. So the slot of an array is mapped
copy-on-write before a fork. That needs the file, so it is also done before the file is closed.

The GPU can see a pinned slot for longer than the user can, so its lease then passes to a custodian.

A dying buffer only appends to a queue, from C. Python code there would run at any point of any thread,
and would swallow a Ctrl-C that landed in it.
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
from rollcage.transport.pinning.gpu_holds import MOMENT, PATIENCE, Slot

MOST_LOANS = 16_384
"""Past this many kept buffers batches are copied, to stay clear of `vm.max_map_count`."""


class Lease:
    """One slot of a batch that has arrived. It lives while the message or any loan refers to it."""

    __slots__ = ("__weakref__", "is_divided", "owner", "terms")
    terms: _LeaseRef

    def __init__(self, owner: Leases) -> None:
        self.owner = owner
        self.is_divided = False
        """Whether it holds several buffers. They are copied out, or keeping one would keep them all."""

    @property
    def address(self) -> int:
        return self.terms.mapping.address

    @property
    def size(self) -> int:
        return self.terms.mapping.size

    def array(self, start: int, size: int) -> NDArray[np.uint8] | None:
        """None if the slot could not be made private later. The GPU would go on reading a pinned one's old pages."""
        with _remapping:
            if self.owner.closed or self.terms.mapping.custodian is not None:
                return None
            self.terms.has_array = True
            self._lend(window := Window(self.address + start, size))
        return np.asarray(window)

    def tensor(self, start: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat one."""
        loan = self._lend(window := self.terms.mapping.bytes[start : start + size])
        tensor = torch.frombuffer(window, dtype=dtype)
        loan.storage = _torch.watch_storage(storage := tensor.untyped_storage())
        sharing.mark(storage, None)  # The loan keeps the memory.
        return tensor

    def _lend(self, window: object) -> _BufferRef:
        if self.terms.lent_in is None:
            self.terms.lent_in = forks.generation
        loan = _BufferRef(window, _ended.append)
        loan.lease, loan.storage = self, None
        _loans[id(loan)] = loan
        if self.owner.closed:
            _settle_on_death(loan)
        return loan


class _LeaseRef(weakref.ref[Lease]):
    """What must be known about a lease after it has died."""

    __slots__ = ("has_array", "lent_in", "mapping")
    mapping: Slot
    has_array: bool
    lent_in: int | None

    def seen_by_a_fork(self) -> bool:
        return self.lent_in not in (None, forks.generation)

    def end(self, pid: int) -> None:
        if self.seen_by_a_fork() or os.getpid() != pid:
            self.mapping.close()
        else:
            self.mapping.discard()

    def end_late(self, pid: int) -> None:
        self.end(pid)
        _tidy(self.mapping)


class _BufferRef(weakref.ref[object]):
    __slots__ = ("lease", "storage")
    lease: Lease
    storage: int | None


_loans: dict[int, _BufferRef] = {}
_ended: deque[_BufferRef] = deque()
_interrupted: list[_BufferRef] = []
"""Kept for good: dropping a half-settled loan would free a slot that may still be read."""
_open: weakref.WeakSet[Leases] = weakref.WeakSet()
_remapping = threading.RLock()
"""Held so that no slot is made private twice, which would undo writes, nor from a descriptor that has been closed."""


def _before_fork() -> None:
    for leases in list(_open):
        leases.make_arrays_private()


def _renew_lock() -> None:
    global _remapping
    _remapping = threading.RLock()  # The thread that held it does not exist in a child.


os.register_at_fork(before=_before_fork, after_in_child=_renew_lock)


def can_lend() -> bool:
    return len(_loans) < MOST_LOANS


def _settle(loan: _BufferRef) -> None:
    """End a loan whose buffer has died, or queue it again if its storage lives on."""
    try:
        if _loans.pop(id(loan), None) is None:  # The pop decides which of two threads does it.
            return
        if loan.storage is None or _torch.release_if_expired(loan.storage):
            if (slot := loan.lease.terms.mapping).custodian is not None:
                slot.custodian.hold(loan.lease, slot.size)
            del loan.lease
        else:
            _loans[id(loan)] = loan
            _ended.append(loan)
    except BaseException:
        _interrupted.append(loan)
        raise


def sweep() -> None:
    for _ in range(len(_ended)):
        try:
            loan = _ended.popleft()
        except IndexError:  # Another thread is sweeping too.
            return
        _settle(loan)


def _tidy(slot: Slot) -> None:
    """With the slot's worker gone, there may be no further batch at which its custodian would catch up."""
    if slot.custodian is not None:
        slot.custodian.drain(MOMENT)


def _settle_late(loan: _BufferRef, slot: Slot) -> None:
    _settle(loan)
    _tidy(slot)


def _settle_on_death(loan: _BufferRef) -> None:
    """For a loan that has outlived its worker, after which nobody would come to sweep."""
    if (window := loan()) is not None:
        weakref.finalize(window, _settle_late, loan, loan.lease.terms.mapping).atexit = False


class Leases:
    """The slots of one arena file."""

    def __init__(self, file: io.FileIO) -> None:
        self.closed = False
        self._file = file
        self._pid = os.getpid()
        self._idle: dict[int, Slot] = {}
        self._out: dict[int, _LeaseRef] = {}
        self._returned: deque[_LeaseRef] = deque()
        self._end = 0
        self._in_use = 0
        self._stranded = 0
        forks.not_inherited(self)
        _open.add(self)

    def lease(self, offset: int, size: int) -> Lease:
        mapping = self._idle.pop(offset, None)
        if mapping is None:
            # Touching a page beyond the end of the file would be a bus error in the training process.
            if offset in self._out or offset % PAGE or not 0 < size <= self._file_size() - offset:
                raise Garbled
            mapping = Slot(self._file.fileno(), offset, size)
            self._end = max(self._end, offset + size)
            self._in_use += size
        lease = Lease(self)
        lease.terms = self._out[offset] = _LeaseRef(lease, self._returned.append)
        lease.terms.mapping, lease.terms.lent_in, lease.terms.has_array = mapping, None, False
        return lease

    def _file_size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def collect(self) -> list[int]:
        """The offsets of the slots that have become free since the last call."""
        if _ended:
            sweep()
        offsets = []
        while self._returned:
            terms = self._returned.popleft()
            mapping = self._out.pop(terms.mapping.offset).mapping
            if terms.seen_by_a_fork() or mapping.is_private:
                self._in_use -= mapping.size
                self._stranded += mapping.size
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
        """Whether to ask the worker for a new file now."""
        if self._stranded <= self._in_use:
            return False
        self._stranded = 0
        return True

    def make_arrays_private(self) -> None:
        with _remapping:
            for terms in [] if self.closed else list(self._out.values()):
                lease = terms()  # While this lives, no other thread unmaps the slot.
                if lease is not None and getattr(terms, "has_array", False) and not terms.mapping.is_private:
                    with contextlib.suppress(OSError):  # With no mapping to be had, it stays shared and valid.
                        terms.mapping.make_private(self._file.fileno())

    def close(self) -> None:
        """The worker will not write to this file again. What the user holds stays valid."""
        if os.getpid() != self._pid:
            self._close_in_child()
        elif not self.closed:
            sweep()
            with _remapping:
                self.make_arrays_private()
                self.closed = True
            slots = [*self._idle.values(), *(terms.mapping for terms in self._out.values())]
            self._empty()
            self._file.close()
            for custodian in {slot.custodian for slot in slots if slot.custodian is not None}:
                custodian.drain(PATIENCE)

    def _empty(self) -> None:
        # One kept batch keeps the whole file, so every other page has to be given back by hand.
        for mapping in self._idle.values():
            mapping.discard()
        if (unreported := self._file_size() - self._end) > 0:
            with contextlib.suppress(OSError):
                Mapping(self._file.fileno(), self._end, unreported).discard()
        for terms in self._out.values():
            if (lease := terms()) is None:
                terms.end(self._pid)
            else:
                weakref.finalize(lease, terms.end_late, self._pid).atexit = False
        for loan in list(_loans.values()):
            if getattr(loan, "lease", None) is not None and loan.lease.owner is self:
                _settle_on_death(loan)

    def _close_in_child(self) -> None:
        self.closed = True
        self._file.close()
        sweep()
        for mapping in self._idle.values():
            mapping.close()
        for terms in self._out.values():
            if terms.lent_in is None or (lease := terms()) is None:
                terms.mapping.close()
            elif terms.mapping.custodian is not None:  # It may be all that holds the lease, and is about to let go.
                weakref.finalize(lease, terms.mapping.close).atexit = False
