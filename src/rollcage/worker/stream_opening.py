"""Takes checksums of the first records of a stream, by which workers that repeat each other are noticed."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcage.dataset import random_state
from rollcage.records.streams import FEW_RECORDS, MANY_RECORDS, Opening
from rollcage.transport.digests import ATOMS
from rollcage.transport.encoding import Packer

_MOST_SECONDS = 0.02
_DEEPEST = 4


class OpeningRecorder:
    """Collects checksums until it has enough, or has used up its time. It is made once the worker has been seeded."""

    def __init__(self) -> None:
        self.reports: list[Opening] = []
        """These wait to be sent."""
        self.is_done = False
        self._checksums: list[int] = []
        self._seconds = 0.0
        self._packer, self._generators = Packer(), random_state.capture()

    def add(self, records: Sequence[Any], has_ended: bool) -> None:
        had = len(self._checksums)
        try:
            for record in records[: MANY_RECORDS - had]:
                began = time.thread_time()
                if not _is_plain(record, _DEEPEST):
                    raise TypeError
                self._checksums.append(self._packer.pack(record).digest(0, whole=False))
                self._seconds += time.thread_time() - began
                if self._seconds > _MOST_SECONDS:
                    break
        except Exception:  # Nothing that goes wrong here may reach the job.
            self.is_done = True
            self.reports.append(Opening((), False, True, False))
            return
        count = len(self._checksums)
        is_whole = has_ended and count == had + len(records)
        self.is_done = has_ended or count == MANY_RECORDS or self._seconds > _MOST_SECONDS
        if self.is_done or had < FEW_RECORDS <= count:
            has_drawn = random_state.capture() != self._generators
            self.reports.append(Opening(tuple(self._checksums), is_whole, self.is_done, has_drawn))


def _is_plain(value: Any, depth: int) -> bool:
    """Return whether the value can be read without running any of the user's code."""
    kind = type(value)
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return ATOMS.issuperset(map(type, items)) or (depth > 0 and all(_is_plain(one, depth - 1) for one in items))
    if kind is torch.Tensor:
        return bool(value.is_cpu and value.layout is torch.strided and not value.requires_grad)
    return kind in ATOMS or ((kind is np.ndarray or issubclass(kind, np.generic)) and not value.dtype.hasobject)
