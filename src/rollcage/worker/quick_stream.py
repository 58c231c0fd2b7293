"""Notices when a stream's batches are so quick and so small that waking a process for each is most of their cost.

The training process then orders hundreds at a time, which reads the stream further ahead than torch would. That must
make no difference. So it is not done for a stream that takes its records from a queue, a pipe or a socket, or that can
see what the training loop does.
"""

from __future__ import annotations

import contextlib
import io
from typing import Any

from rollcage.dataset import reachable
from rollcage.records.protocol import WorkerConfig
from rollcage.transport.encoding import SentBatch
from rollcage.worker import fork_safety
from rollcage.worker.standby import StandbyMaker

_BATCHES_JUDGED = 500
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
    """Judges a worker's batches, some hundreds at a time. Two such runs in a row have to be quick."""

    def __init__(self, config: WorkerConfig, standbys: StandbyMaker) -> None:
        self._config, self._standbys = config, standbys
        self._batches, self._seconds = 0, 0.0
        self._was_quick = False

    def after_batch(self, batch: SentBatch, seconds: float) -> bool | None:
        """Return whether the stream can be read far ahead, or None if that is not known yet."""
        if not is_small(batch):
            return False
        self._batches += 1
        self._seconds += seconds
        if self._batches < _BATCHES_JUDGED:
            return None
        is_quick, self._batches, self._seconds = self._seconds < _BATCHES_JUDGED * _MOST_SECONDS_EACH, 0, 0.0
        was_quick, self._was_quick = self._was_quick, is_quick
        if is_quick and not was_quick:  # The next batches show whether the dataset uses shared memory.
            self._standbys.leave_counters_unread()
        return self._is_self_contained() if is_quick and was_quick else None

    def _is_self_contained(self) -> bool:
        with contextlib.suppress(OSError):
            if not fork_safety.has_used_shared_memory() and self._standbys.is_self_contained():
                return not any(map(_communicates, reachable.objects(**self._config.users_parts).values()))
        return False


def _communicates(thing: Any) -> bool:
    """Return whether another process can pass data to this one through the object, which may not have been used yet."""
    if type(thing) is io.FileIO:
        return not thing.closed and not thing.seekable()
    return any(str(base.__module__).partition(".")[0] in _COMMUNICATING for base in type(thing).__mro__)
