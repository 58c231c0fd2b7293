"""Narrows a batch that fails down to the samples that the failure needs."""

from __future__ import annotations

from collections.abc import Callable

Fail = Callable[[list[list[int]]], list[bool]]
"""A function that tries each group of positions in the batch, and returns whether it failed as the batch did."""

_MOST_COMPANIONS = 3


def needed(size: int, fail: Fail, at_once: int) -> list[int]:
    """Return a few positions that fail together, in order. `at_once` says how many groups may be tried side by side."""
    everything = list(range(size))
    members = [last := _last_needed(everything, [], fail, at_once)]
    while not fail([members])[0]:
        if len(members) > _MOST_COMPANIONS or not members[0]:
            return everything[: last + 1]
        members.insert(0, _last_needed(everything[: members[0]], members, fail, at_once))
    return members


def _last_needed(pool: list[int], given: list[int], fail: Fail, at_once: int) -> int:
    """Return the last member of the shortest start of `pool` that fails with `given`, as all of `pool` does."""
    passes, fails = 0, len(pool)
    while (gap := fails - passes) > 1:
        parts = min(gap, at_once + 1)
        lengths = [passes + gap * part // parts for part in range(1, parts)]
        for length, failed in zip(lengths, fail([pool[:n] + given for n in lengths]), strict=True):
            if failed:
                fails = length
                break
            passes = length
    return pool[fails - 1]
