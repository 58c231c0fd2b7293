"""Says how much further ahead a loader may get, and how many workers it may add, within its share of the host."""

from __future__ import annotations

import functools
import math
import os
import time

import torch
import torch.distributed as dist

from rollcage import _torch
from rollcage.capture import resources
from rollcage.loader.tally import Tally
from rollcage.machine import cgroups, share
from rollcage.recovery import growth

MOST_BYTES_AHEAD = 1 << 30
"""The batches beyond `prefetch_factor` for each worker take at most this much memory."""
_SHARE_FOR_BATCHES, _SHARE_FOR_WORKERS = 1 / 4, 1 / 2
"""These are shares of the memory that the rank would have free without those batches, or without the added workers."""
_DESCRIPTORS_PER_WORKER = 8
_DESCRIPTORS_KEPT = 256
_SECONDS_BETWEEN_READINGS = 1.0


def ranks_on_host() -> int:
    in_group = dist.get_world_size() if _torch.in_process_group() else 1
    # Counting the GPUs of a process that has not used one could keep its forks from using them.
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return share.ranks_on_host(os.environ, in_group, gpus)


class Headroom:
    """Reads the machine's limits for one iterator."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._read_at = -math.inf
        self._for_batches = 0.0

    @functools.cached_property
    def _ranks(self) -> int:
        return ranks_on_host()

    @functools.cached_property
    def cores(self) -> float:
        return share.cores(self._ranks)

    def further_batches(self, out_already: int) -> int:
        """Return how many batches may be out beyond the usual number, given how many such there are now."""
        size = self._tally.batch_bytes
        if not size or self._tally.has_cuda:
            return 0
        if time.monotonic() - self._read_at >= _SECONDS_BETWEEN_READINGS:
            self._read_at = time.monotonic()
            self._for_batches = (self._read_free_bytes() + max(0, out_already) * size) * _SHARE_FOR_BATCHES
        return max(0, int(min(MOST_BYTES_AHEAD, self._for_batches) / size))

    def added_workers(self, added_already: int, bytes_each: float) -> int:
        """Return how many added workers there is room for, given how many there are now."""
        by_memory = (self._read_free_bytes() + added_already * bytes_each) * _SHARE_FOR_WORKERS / max(1.0, bytes_each)
        descriptors = os.sysconf("SC_OPEN_MAX") - resources.open_files() - _DESCRIPTORS_KEPT
        return max(0, min(int(by_memory), added_already + descriptors // _DESCRIPTORS_PER_WORKER))

    def _read_free_bytes(self) -> float:
        """Return this rank's share of the memory beyond the reserve that `max_worker_memory` keeps, perhaps below 0."""
        room = cgroups.least_room()
        return 0.0 if room is None else (room.spare - growth.reserve(room.limit, 0.0, 0.0)) / self._ranks
