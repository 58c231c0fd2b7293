"""Takes the tasks of a loader with `seeding="batch"` from its sampler, and gives each its number and its seed.

A sampler may share a generator, or other state, with the training loop. Its keys then depend on how far ahead of the
loop it is read, which under torch depends on the number of workers. Here it depends only on how many batches the loop
has had. That is also the furthest that the workers can get ahead.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from rollcage.loader.record import LoaderRecord
from rollcage.records import log, words
from rollcage.records.policy import NEEDS_MAP_STYLE, Policy
from rollcage.transport.tasks import TaskPickler
from rollcage.worker.batch_seeds import derive

MOST_AHEAD = 512
_AHEAD_AT_FIRST, _MORE_PER_BATCH = 64, 4
"""The distance grows gradually, so that a slow sampler does not hold up the first batch for long."""
_NEIGHBOURS = 3


class SampledTask(NamedTuple):
    """What the sampler has given for one batch."""

    keys: Any
    number: int
    origin: Any = None
    """Which step of the sampler that was. Only a loader whose state can be saved notes it."""


def applies(policy: Policy, dataset: Any, record: LoaderRecord, obstacle: str | None = None) -> bool:
    """Return whether a loader seeds each batch. If a policy for the whole job asks for that in vain, say so."""
    if policy.seeding != "batch":
        return False
    if why := NEEDS_MAP_STYLE if isinstance(dataset, IterableDataset) else obstacle:
        text = words.printable(f"{record.describe(dataset)} keeps torch's seeding and its num_workers: {why}.")
        log.say_once(text, text)
    return not why


def _plain_first_key(keys: Any) -> int | str | None:
    """Return the batch's first key, or the first part of that, if it is the same in every run of a program."""
    with contextlib.suppress(Exception):
        while isinstance(keys, list | tuple | range) or (isinstance(keys, np.ndarray | torch.Tensor) and keys.ndim):
            keys = keys[0]
        return str(keys) if isinstance(keys, str) else operator.index(keys)
    return None


class ReadAhead:
    """The tasks of one epoch that the sampler has given, and that have yet to be loaded or given to a worker."""

    def __init__(self, seed: int, sampled: int = 0, pending: Iterable[SampledTask] = ()) -> None:
        """`seed` is the loader's for this epoch. A resumed epoch has `sampled` tasks so far, some still `pending`."""
        self.waiting: deque[SampledTask] = deque(pending)
        self.sampled = sampled
        self._seed = seed
        self._taken = sampled - len(self.waiting)
        self._keys = {task.number: task.keys for task in self.waiting}
        self._is_over = False
        self._pickler = TaskPickler()

    @property
    def ready(self) -> int:
        """How many of the waiting tasks may be loaded now. The sampler has to have given their neighbours too."""
        return max(0, len(self.waiting) - (0 if self._is_over else _NEIGHBOURS))

    @property
    def left(self) -> float:
        """How many tasks have yet to be loaded or given to a worker. It is infinite until the sampler has ended."""
        return len(self.waiting) if self._is_over else math.inf

    def seed_of(self, task: SampledTask) -> int:
        # Ranks often have the same seed. The key gives them other draws, unless they are meant to load the same batch.
        return derive(self._seed, task.number, _plain_first_key(task.keys))

    def count_taken(self) -> None:
        """Note that the training loop has come to one more task."""
        self._taken += 1

    def fill(self, next_keys: Callable[[], tuple[Any, Any]]) -> None:
        """Take tasks from the sampler, up to the distance that is due. `next_keys` returns keys and their origin."""
        wanted = self._taken + min(MOST_AHEAD, _AHEAD_AT_FIRST + _MORE_PER_BATCH * self._taken)
        while self.sampled < wanted and not self._is_over:
            try:
                keys, origin = next_keys()
            except StopIteration:
                self._is_over = True
                return
            # A sampler may yield one object again and again, with other keys in it. A worker would get such a copy too.
            with contextlib.suppress(Exception):
                keys = pickle.loads(self._pickler.dumps(keys))
            self.waiting.append(SampledTask(keys, self.sampled, origin))
            self._keys[self.sampled] = keys
            self._keys.pop(self.sampled - MOST_AHEAD - 2 * _NEIGHBOURS, None)
            self.sampled += 1

    def neighbours(self, number: int) -> list[Any]:
        """Return the keys of the next few batches after this one, and then of those before it."""
        near = itertools.chain(
            range(number + 1, number + 1 + _NEIGHBOURS), range(number - 1, number - 1 - _NEIGHBOURS, -1)
        )
        return [self._keys[other] for other in near if other in self._keys]
