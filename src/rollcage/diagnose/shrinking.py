"""Finds the samples of a sequence that a failure needs.

Samples are not taken out but exchanged for harmless ones. A shorter sequence may pass only because it ends before the
damage has an effect, and its harmless samples would then seem to be needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

Fails = Callable[[set[int]], bool]
"""Such a function keeps the samples at these positions, exchanges all others, and returns whether the sequence fails.
"""


def needed(positions: Sequence[int], fails: Fails, most: int) -> list[int] | None:
    """Return a minimal set of positions that fails, in order, or None if it takes more than `most`.

    The caller must know that the sequence fails with all the positions kept, and passes with none.
    """
    found: list[int] = []
    end = len(positions)
    while len(found) < most and end:
        passes = 0
        while end - passes > 1:
            middle = (passes + end) // 2
            if fails({*positions[:middle], *found}):
                end = middle
            else:
                passes = middle
        end -= 1
        found.insert(0, positions[end])
        if fails(set(found)):
            return found
    return None
