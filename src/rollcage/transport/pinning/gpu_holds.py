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

PATIENCE = 0.25
"""The longest wait for one fence, in seconds."""
MOMENT = 0.002
"""Enough for a fence on an idle GPU."""
MOST_PINNED = 4096
"""Past this many slots the user is keeping the batches, and a slot that is used once is cheaper to copy."""

_POLL_SECONDS = 0.0001
_FEW_FENCES, _MOST_FENCES, _MOST_FENCED_BYTES = 4, 32, 256 << 20
_MOST_RETIRED, _MOST_RETIRED_BYTES = 256, 128 << 20


class Slot(Mapping):
    """The training process's mapping of a slot. A pinned one goes only after it has been unregistered.

    Otherwise the driver would take the next mapping at that address for this one, and copy the old pages.
    """

    custodian: GpuHolds | None = None
    """Set while it is pinned."""

    def discard(self) -> None:
        if self.custodian is None:
            super().discard()
        else:
            self.custodian.retire(self, self.discard)

    def close(self) -> None:
        if self.custodian is None:
            super().close()
        else:
            self.custodian.retire(self, self.close)


@dataclass(slots=True)
class _Fence:
    events: Events
    held: list[tuple[object, int]]
    size: int
    waited: float = 0.0


class GpuHolds:
    """One serves the whole process, as slots outlive their loaders."""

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
        return os.getpid() != self._pid

    def pin(self, slot: Slot, device: int) -> bool:
        """Whether the slot is now pinned. Raises Refused."""
        if slot.custodian is None and len(self._devices) < MOST_PINNED:
            with cuda_graphs.lock:
                if cuda_graphs.in_progress():
                    return False
                # First, so that an interruption cannot leave it registered without our knowing.
                self._devices[slot], slot.custodian = device, self
                try:
                    self.driver.register(device, slot.address, slot.size)
                except Refused:
                    slot.custodian = None
                    del self._devices[slot]
                    raise
        return slot.custodian is not None

    def hold(self, lease: object, size: int) -> None:
        """Keep `lease` alive until the GPU has done all that it has been given by now."""
        if not self.inherited:
            self._unfenced.append((lease, size))

    def retire(self, slot: Slot, finish: Callable[[], None]) -> None:
        """Have a slot that nothing reads any more unregistered, and then `finish` called."""
        if self.inherited:
            slot.custodian = None
            slot.close()
        else:
            self._retired[slot] = finish

    def catch_up(self) -> bool:
        """Let go of what the GPU has finished with. Returns whether there is room to hold another batch."""
        if self._unfenced or self._fences:
            self._exclusively(self._advance)
            if self._is_crowded() and not self._wait(self._is_crowded, PATIENCE):
                return False
        # Unregistering waits for the GPU to fall idle, so in the middle of an epoch it is done in bulk.
        if self._retired and self._is_cluttered():
            self.drain(PATIENCE)
            return not self._is_cluttered()
        return True

    def drain(self, patience: float) -> None:
        """Give back all that can be, if the GPU falls idle soon enough. The rest is left for a later call."""
        if self.inherited or not (self._unfenced or self._fences or self._retired):
            return

        def fence() -> None:  # Even with nothing to hold, or unregistering could block without a limit.
            self.hold(None, 0)
            self._advance()

        if self._exclusively(fence) and self._wait(lambda: bool(self._fences), patience):
            self._exclusively(self._unregister)

    def _is_crowded(self) -> bool:
        count = len(self._fences) + len(self._unfenced)
        if not _FEW_FENCES < count <= _MOST_FENCES:
            return count > _MOST_FENCES
        fenced = sum(fence.size for fence in self._fences.copy())
        return fenced + sum(size for _, size in self._unfenced.copy()) > _MOST_FENCED_BYTES

    def _is_cluttered(self) -> bool:
        retired = list(self._retired)
        return len(retired) > _MOST_RETIRED or sum(slot.size for slot in retired) > _MOST_RETIRED_BYTES

    def _wait(self, must: Callable[[], bool], patience: float) -> bool:
        """Whether the need to wait has ended. A fence that has used up its patience is not waited for again."""
        while must():
            oldest = next(iter(self._fences.copy()), None)
            if oldest is None or oldest.waited >= patience:
                return not must()
            began = time.monotonic()
            time.sleep(_POLL_SECONDS)
            oldest.waited += time.monotonic() - began
            if not self._exclusively(self._advance):
                return False
        return True

    def _exclusively(self, step: Callable[[], None]) -> bool:
        """Take the step if that is safe now, and return whether it was taken."""
        if cuda_graphs.lock.locked():  # Perhaps by this very thread, if a finaliser has brought us here.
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
        # Listed before recording: a lease that comes later may have work that this fence misses.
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
            slot.custodian = None
            finish()

    def close(self) -> None:
        """In a forked child, which has nothing on the GPU and must never call CUDA."""
        self._unfenced.clear()
        self._fences.clear()
        while self._retired:
            self._retired.popitem()[0].close()
