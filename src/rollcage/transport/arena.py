"""Manages a worker's arena, the shared memory in which it hands batches to the training process.

The arena is one sparse file, divided into slots that are mapped once and reused. A slot holds one large buffer, so a
user who keeps a batch's labels does not keep its images too. A slot is known by its offset, and no offset is used for
two slots. A file for each slot was rejected, because descriptors in flight count against `ulimit -n`.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterable

from rollcage.transport.memory import PAGE, Mapping, memory_file

SMALL = 64 << 10
"""Buffers below this size are cheaper to copy through the socket than to put in a slot."""

_IDLE_BATCHES = 24
_MOST_SLOTS = 16_384
"""All the workers of a loader share this limit. The training process maps each slot, and `vm.max_map_count` is
65,530 by default."""


def _capacity(size: int) -> int:
    """Round up to one of four sizes per doubling, so that batches of varying size share slots."""
    step = max(PAGE, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step


class Arena:
    """Tracks each of a worker's slots as free, taken for the batch being made, or lent to the training process."""

    def __init__(self, workers: int) -> None:
        self._most_slots = _MOST_SLOTS // workers
        self._file: io.FileIO | None = None
        self._announced = False
        self._end = 0
        self._batches = self._batch_bytes = self._bytes_lent = 0
        self._free: dict[Mapping, int] = {}
        self._taken: dict[int, Mapping] = {}
        self._lent: dict[int, Mapping] = {}
        self._dropped: list[int] = []

    def take(self, size: int) -> Mapping | None:
        """Return a slot for the batch being made, or None if the system cannot provide one."""
        # The most recently freed slot that fits is the likeliest to be in the cache.
        for slot in reversed(self._free):
            if size <= slot.size < 2 * size + PAGE:
                del self._free[slot]
                break
        else:
            try:
                slot = self._grow(size)
            except OSError:  # `ulimit -f`, `-n` or `-v` was reached, so the bytes go through the socket instead.
                return None
        self._taken[slot.address] = slot
        return slot

    def _grow(self, size: int) -> Mapping:
        if self._file is None:
            self._file = memory_file("arena")
        capacity = _capacity(size)
        os.ftruncate(self._file.fileno(), self._end + capacity)
        slot = Mapping(self._file.fileno(), self._end, capacity)
        self._end += capacity
        slot.populate(size)
        return slot

    @property
    def spare_slots(self) -> int:
        """Return how many more slots may be lent before buffers should begin to share them."""
        return self._most_slots - len(self._lent)

    def taken_at(self, address: int) -> Mapping | None:
        return self._taken.get(address)

    def lend(self, slot: Mapping) -> None:
        """Hand a slot to the training process. It is not written again until it comes back."""
        self._lent[slot.offset] = self._taken.pop(slot.address)
        self._bytes_lent += slot.size

    def finish_batch(self) -> bool:
        """Free the slots that were taken and not lent, and give up those that have long been idle.

        Return whether `pending_updates` has anything for the training process.
        """
        if self._file is None:
            return bool(self._dropped)
        self._batches += 1
        self._batch_bytes, self._bytes_lent = self._bytes_lent or self._batch_bytes, 0
        while self._taken:
            self._free[self._taken.popitem()[1]] = self._batches
        while self._free:
            oldest = next(iter(self._free))
            if self._batches - self._free[oldest] < _IDLE_BATCHES:
                break
            self._give_up(oldest)
        return bool(self._dropped) or not self._announced

    def _give_up(self, slot: Mapping) -> None:
        """Release a free slot's memory, and note that the training process has to be told."""
        del self._free[slot]
        self._dropped.append(slot.offset)
        slot.discard()

    def pending_updates(self) -> tuple[tuple[int, ...], list[int]]:
        """Return what the training process has yet to learn: the descriptor of a new file, and the slots given up."""
        dropped, self._dropped = self._dropped, []
        if self._file is None or self._announced:
            return (), dropped
        self._announced = True
        return (self._file.fileno(),), dropped

    def give_back(self, offsets: Iterable[int]) -> None:
        """Free the slots that the training process has finished with."""
        for offset in offsets:
            if slot := self._lent.pop(offset, None):
                self._free[slot] = self._batches

    def give_up_spare_slots(self, batches: int) -> None:
        """Keep only as many free slots as that many batches like the last one take.

        A worker that has been far ahead would otherwise hold on to all the memory that this took.
        """
        spare = sum(slot.size for slot in self._free) - batches * self._batch_bytes
        while self._free and spare >= (oldest := next(iter(self._free))).size:
            spare -= oldest.size
            self._give_up(oldest)

    def forget(self) -> None:
        """Begin anew in a fork of the worker, and leave the file and its contents to that worker."""
        for slot in (*self._free, *self._taken.values(), *self._lent.values()):
            slot.close()
        if self._file is not None:
            self._file.close()
        self._free, self._taken, self._lent, self._dropped = {}, {}, {}, []
        self._file, self._announced = None, False

    def renew(self) -> None:
        """Stop using the current file, so that it can be freed along with the slots in it that can never be reused."""
        for slot in self._lent.values():
            slot.close()
        for slot in list(self._free):
            self._give_up(slot)
        self._lent.clear()
        if self._file is not None:
            self._file.close()
        self._file, self._announced = None, False
