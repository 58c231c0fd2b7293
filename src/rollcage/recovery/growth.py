"""The rules for replacing workers that grow, before a limit on memory is reached.

A new worker costs time and loses what the old one had cached, so none is replaced while there is memory to spare, nor
when its growth is too small to be the reason for a shortage.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TypeVar

_T = TypeVar("_T")

LEAST_GROWTH = 16 << 20
"""Any worker grows by some MiB as it warms up."""
_LEAST_RESERVE, _MOST_RESERVE, _RESERVED_SHARE = 128 << 20, 2 << 30, 1 / 16
_SECONDS_TO_REACT = 2.0
_STEPS_OF_A_LEAK = 3


def reserve(limit: int, bytes_per_second: float, batch_seconds: float) -> int:
    """Return how much memory has to stay spare, for a worker to finish its batch and be replaced in time."""
    fixed = min(_MOST_RESERVE, max(_LEAST_RESERVE, limit * _RESERVED_SHARE))
    return int(min(limit / 2, fixed + bytes_per_second * (_SECONDS_TO_REACT + batch_seconds)))


def to_replace(spare: int, wanted: int, growths: Mapping[_T, int], leaving: Container[_T]) -> list[_T]:
    """Return the workers to replace so that `wanted` bytes are spare again, those that have grown most first.

    `growths` has the bytes that each has gained since its first batch. Those in `leaving` have been chosen before.
    """
    if sum(growths.values()) < spare / 2:
        return []
    chosen, freed = [], sum(growth for worker, growth in growths.items() if worker in leaving)
    for worker in sorted(growths, key=growths.__getitem__, reverse=True):
        if spare + freed < wanted and worker not in leaving and growths[worker] >= LEAST_GROWTH:
            chosen.append(worker)
            freed += growths[worker]
    return chosen


class SizeUnderLimit:
    """Follows one size of a process, such as its address space, under a limit that applies to that process alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.growth = 0
        self._first: int | None = None
        self._largest_step = self._steps = 0

    def is_too_near(self, size: int, passing: int) -> bool:
        """Note the size after a batch, and return whether the next batch may fail where a new process's would not.

        `passing` is how much more the process has had in the middle of a batch.
        """
        self._first = size if self._first is None else self._first
        before, self.growth = self.growth, size - self._first
        self._largest_step = max(self._largest_step, self.growth - before)
        self._steps += self.growth - before > self._largest_step / 8
        # A file or two that are mapped on first use are no sign that more will follow.
        coming = 2 * self._largest_step + passing if self._steps >= _STEPS_OF_A_LEAK else 0
        needed = max((self.limit - self._first) // 4, coming)
        return self.growth >= LEAST_GROWTH and self.limit - size < needed
