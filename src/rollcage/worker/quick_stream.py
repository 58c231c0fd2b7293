"""Notices when a stream's batches are so quick and so small that waking a process for each is most of their cost.

The training process then orders hundreds at a time, which reads the stream further ahead than torch would. That must
make no difference. So it is not done for a stream that takes its records from a queue, a pipe or a socket, or that can
see what the training loop does.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any, cast

import torch

from rollcage.dataset import reachable
from rollcage.records.protocol import WorkerConfig
from rollcage.transport.encoding import SentBatch
from rollcage.worker.standby import StandbyMaker

_BATCHES_JUDGED = 1000
_MOST_SECONDS_EACH = 100e-6
_MOST_BYTES = 4096
_COMMUNICATING = frozenset({"multiprocessing", "_socket", "subprocess", "_ctypes", "zmq"})


def is_small(batch: SentBatch) -> bool:
    stream, _, blocks = batch
    size = len(stream)
    for block in blocks:
        size += len(block) if isinstance(block, bytes) else block[3]
    return size <= _MOST_BYTES


class QuickStreamTest:
    """Judges a worker's batches, a thousand at a time."""

    def __init__(self, config: WorkerConfig, standbys: StandbyMaker) -> None:
        self._config, self._standbys = config, standbys
        self._batches, self._seconds = 0, 0.0

    def after_batch(self, batch: SentBatch, seconds: float) -> bool | None:
        """Return whether the stream can be read far ahead, or None if that is not known yet."""
        if not is_small(batch):
            return False
        self._batches += 1
        self._seconds += seconds
        if self._batches < _BATCHES_JUDGED:
            return None
        is_quick, self._batches, self._seconds = self._seconds < _BATCHES_JUDGED * _MOST_SECONDS_EACH, 0, 0.0
        return self._is_self_contained() if is_quick else None

    def _is_self_contained(self) -> bool:
        with contextlib.suppress(OSError):
            return self._standbys.is_self_contained() and not any(map(_communicates, self._users_objects()))
        return False

    def _users_objects(self) -> Iterator[object]:
        for thing in reachable.objects(**self._config.users_parts).values():
            yield thing
            yield from list(reachable.attributes_of(thing).values())  # The search passes over tensors.


def _communicates(thing: object) -> bool:
    """Return whether another process can pass data to this one through the object."""
    kind: Any = type(thing)
    if kind is torch.Tensor:
        return bool(cast(Any, thing).is_shared())
    if kind is io.FileIO:
        return not cast(io.FileIO, thing).closed and not cast(io.FileIO, thing).seekable()
    return any(str(base.__module__).partition(".")[0] in _COMMUNICATING for base in kind.__mro__)
