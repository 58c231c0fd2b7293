"""Keeps a pinned slot as it is for as long as the GPU may be reading it.

`.to(device, non_blocking=True)` returns before it has read anything, and torch tracks such copies only for memory
from its own allocator. So when the last alias of a pinned slot dies, its lease is held behind a *fence*: an event
on each whole context. An event on the current stream would miss a copy on any other. While the lease lives, nothing
reuses, empties or unmaps the slot, whatever has become of its worker or its loader.

Fences are polled and never waited on without a limit, since the work in front of one may be a collective that
waits for this very process. Whatever goes wrong, an interruption included, keeps slots for longer, never shorter.

There is no thread: one would call CUDA at moments that the user cannot foresee, and during the interpreter's exit.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rollcage.transport import forks
from rollcage.transport.memory import Mapping
from rollcage.transport.pinning import cuda_graphs
from rollcage.transport.pinning.cuda import Driver, Events, Refused

LONGEST_WAIT = 0.25
"""This is the longest wait for one fence, in seconds."""
SHORT_WAIT = 0.002
"""This many seconds are enough for a fence on an idle GPU."""
MOST_PINNED = 4096
"""Past this many slots the user is keeping the batches, and a slot that is used once is cheaper to copy."""

_POLL_SECONDS = 0.0001
_FEW_FENCES, _MOST_FENCES, _MOST_FENCED_BYTES = 4, 32, 256 << 20
_MOST_RETIRED, _MOST_RETIRED_BYTES = 256, 128 << 20


class Slot(Mapping):
    """Maps a slot in the training process. A pinned slot is unmapped only after it has been unregistered.

    Otherwise the driver would mistake the next mapping at that address for this one, and copy the old pages.
    """

    holds: GpuHolds | None = None
    """This is set while the slot is pinned."""

    def discard(self) -> None:
        if self.holds is None:
            super().discard()
        else:
            self.holds.retire(self, self.discard)

    def close(self) -> None:
        if self.holds is None:
            super().close()
        else:
            self.holds.retire(self, self.close)


@dataclass(slots=True)
class _Fence:
    """Keeps some leases alive until its events have completed."""

    events: Events
    held: list[tuple[object, int]]
    size: int
    waited: float = 0.0


class GpuHolds:
    """Pins slots, and keeps their leases until the GPU has finished reading them.

    One instance serves the whole process, because slots outlive their loaders.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._pid = os.getpid()
        self._devices: dict[Slot, int] = {}
        self._unfenced: deque[tuple[object, int]] = deque()
        self._fences: deque[_Fence] = deque()
        self._retired: dict[Slot, Callable[[], None]] = {}
        forks.not_inherited(self)

    @property
    def inherited(self) -> bool:
        """Return whether this process is a fork of the one that pinned the slots."""
        return os.getpid() != self._pid

    def pin(self, slot: Slot, device: int) -> bool:
        """Pin the slot if that is possible now, and return whether it is pinned. Raises Refused."""
        if slot.holds is None and len(self._devices) < MOST_PINNED:
            with cuda_graphs.lock:
                if cuda_graphs.in_progress():
                    return False
                # The slot is noted first, so that an interruption cannot leave it registered without our knowing.
                self._devices[slot], slot.holds = device, self
                try:
                    self.driver.register(device, slot.address, slot.size)
                except Refused:
                    slot.holds = None
                    del self._devices[slot]
                    raise
        return slot.holds is not None

    def hold(self, lease: object, size: int) -> None:
        """Keep `lease` alive until the GPU has done all that it has been given by now."""
        if not self.inherited:
            self._unfenced.append((lease, size))

    def retire(self, slot: Slot, finish: Callable[[], None]) -> None:
        """Have a slot that nothing reads any more unregistered, and then `finish` called."""
        if self.inherited:
            slot.holds = None
            slot.close()
        else:
            self._retired[slot] = finish

    def catch_up(self) -> bool:
        """Release the slots that the GPU has finished with, and return whether there is room to hold another batch."""
        if self._unfenced or self._fences:
            self._exclusively(self._advance)
            if self._holds_too_much() and not self._wait(self._holds_too_much, LONGEST_WAIT):
                return False
        # Unregistering waits for the GPU to fall idle, so in the middle of an epoch it is done in bulk.
        if self._retired and self._too_many_retired():
            self.drain(LONGEST_WAIT)
            return not self._too_many_retired()
        return True

    def drain(self, seconds: float) -> None:
        """Release and unregister every slot that can be, if the GPU falls idle in time.

        Leave the rest for a later call.
        """
        if self.inherited or not (self._unfenced or self._fences or self._retired):
            return

        # A fence is needed even with nothing to hold, or unregistering could block without a limit.
        def fence() -> None:
            self.hold(None, 0)
            self._advance()

        if self._exclusively(fence) and self._wait(lambda: bool(self._fences), seconds):
            self._exclusively(self._unregister)

    def _holds_too_much(self) -> bool:
        count = len(self._fences) + len(self._unfenced)
        if not _FEW_FENCES < count <= _MOST_FENCES:
            return count > _MOST_FENCES
        fenced = sum(fence.size for fence in self._fences.copy())
        return fenced + sum(size for _, size in self._unfenced.copy()) > _MOST_FENCED_BYTES

    def _too_many_retired(self) -> bool:
        retired = list(self._retired)
        return len(retired) > _MOST_RETIRED or sum(slot.size for slot in retired) > _MOST_RETIRED_BYTES

    def _wait(self, must: Callable[[], bool], seconds: float) -> bool:
        """Wait while `must()` is true, and return whether it became false. No fence gets more than `seconds` in all."""
        while must():
            oldest = next(iter(self._fences.copy()), None)
            if oldest is None or oldest.waited >= seconds:
                return not must()
            began = time.monotonic()
            time.sleep(_POLL_SECONDS)
            oldest.waited += time.monotonic() - began
            if not self._exclusively(self._advance):
                return False
        return True

    def _exclusively(self, step: Callable[[], None]) -> bool:
        """Take the step if that is safe now, and return whether it was taken."""
        if cuda_graphs.lock.locked():  # This very thread may hold the lock, if a finaliser has brought us here.
            return False
        with cuda_graphs.lock:
            if cuda_graphs.in_progress():
                return False
            mode = self.driver.relax()
            try:
                step()
            except Refused:
                return False
            finally:
                self.driver.restore(mode)
        return True

    def _advance(self) -> None:
        """Put the newly held leases behind a fence, and release those whose fences have completed."""
        # The leases are listed before the events are recorded, because a later lease may have work that this fence
        # misses.
        if held := list(self._unfenced.copy()):
            self._fences.append(_Fence(self.driver.record(), held, sum(size for _, size in held)))
            for _ in range(len(held)):
                self._unfenced.popleft()
        while self._fences and self.driver.have_completed(self._fences[0].events):
            fence = self._fences.popleft()
            self.driver.recycle(fence.events)
            fence.held.clear()

    def _unregister(self) -> None:
        for slot, finish in list(self._retired.items()):
            self.driver.unregister(self._devices[slot], slot.address)
            del self._retired[slot], self._devices[slot]
            slot.holds = None
            finish()

    def close(self) -> None:
        """Drop everything in a forked child, which has nothing on the GPU and must never call CUDA."""
        self._unfenced.clear()
        self._fences.clear()
        while self._retired:
            self._retired.popitem()[0].close()
