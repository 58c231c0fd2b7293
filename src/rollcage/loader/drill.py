"""Carries out `rollcage run --drill`: kills a worker on purpose, and compares the batches that are made again."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollcage.loader.record import LoaderRecord
from rollcage.records import events, log, protocol, words
from rollcage.records.protocol import Reply
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport import encoding

_WHY_DIFFERENT = (
    "A replacement gets the state of every random generator that was found, so this may come from a counter, a "
    "cache, the clock, the process id, or a generator that is unseeded and new for each sample or in native code."
)


class Drill:
    """Kills one worker's process, holds back the batches that it had made, and compares them with the redone ones."""

    def __init__(self, record: LoaderRecord, dataset: Any, head_start: int) -> None:
        record.set_drilled(True)
        self._record = record
        self.killed: WorkerProcess | None = None
        self._loader = record.describe(dataset)
        self._head_start = head_start
        """How many batches to let through first, so that the replacement has some state to take over."""
        self._made: dict[int, Reply] = {}
        self._compared = 0
        self._over = False

    def withholds(self, process: WorkerProcess, reply: Reply) -> bool:
        """Return whether to act as if this reply had never come. Call it with each reply of the first worker."""
        if self._over:
            return False
        if self.killed is None and reply.kind == protocol.BATCH:
            if self._head_start:
                self._head_start -= 1
                return False
            self.killed = process
            process.kill()
        if process is self.killed:
            if reply.kind == protocol.BATCH:
                self._made[reply.serial] = reply
            return True
        if reply.serial in self._made:
            with log.guarded("compare the drill's batches"):
                self._compare(self._made.pop(reply.serial), reply)
        return False

    def _compare(self, first: Reply, again: Reply) -> None:
        where: str | None = "the whole batch"
        if again.kind == protocol.BATCH:
            alike = _flat(first.body) == _flat(again.body)
            where = None if alike else difference(encoding.unpack(first.body), encoding.unpack(again.body), "batch")
        self._compared += 1
        if where is not None:
            self.conclude(f"FAILED: a redone batch differs from the first, at {where}. {_WHY_DIFFERENT}")
        elif not self._made:
            self._pass()

    def _pass(self) -> None:
        batches = words.counted(self._compared, "batch", "batches")
        self.conclude(f"passed: a worker was killed, and its replacement redid {batches} bit for bit.")

    def finish(self, error: str | None) -> None:
        """Give the result as the iterator closes. `error` says why the worker was given up, if it was."""
        if error is not None and self.killed is not None:
            self.conclude(f"FAILED: the killed worker could not be replaced. {error}")
        elif self._compared:
            self._pass()
        elif not self._over:
            announce(self._loader, "not completed: the loop ended too soon.")
            self._record.set_drilled(False)  # The next epoch may be longer.

    def conclude(self, text: str) -> None:
        if not self._over:
            self._over = True
            self._made.clear()
            announce(self._loader, text)


def announce(loader: str, text: str) -> None:
    log.say(line := f"drill on {loader}: {text}")
    events.tell("drill", loader=loader, text=line)


def _flat(delivery: encoding.ReceivedBatch) -> object:
    return delivery[0], delivery[1], [bytes(encoding.read(block)) for block in delivery[2]]


def difference(one: Any, other: Any, path: str) -> str | None:
    """Return where two batches first differ, such as "batch[0]['image']"."""
    if type(one).__name__ != type(other).__name__:
        return path
    if isinstance(one, torch.Tensor | np.ndarray):
        return None if one.shape == other.shape and _bits(one) == _bits(other) else path
    if isinstance(one, Mapping) and one.keys() == other.keys():
        parts = [(one[key], other[key], f"{path}[{key!r}]") for key in one]
    elif isinstance(one, list | tuple) and len(one) == len(other):
        parts = [(*pair, f"{path}[{at}]") for at, pair in enumerate(zip(one, other, strict=True))]
    elif not callable(one) and getattr(one, "__dict__", None) and vars(one).keys() == vars(other).keys():
        names = [name for name in vars(one) if name != "_parent"]  # PyG's stores point back at their graph.
        parts = [(vars(one)[name], vars(other)[name], f"{path}.{name}") for name in names]
    else:
        return None if pickle.dumps(one) == pickle.dumps(other) or (one == other) is True else path
    return next(filter(None, (difference(*part) for part in parts)), None)


def _bits(values: torch.Tensor | np.ndarray[Any, Any]) -> object:
    if isinstance(values, np.ndarray):
        return values.tolist() if values.dtype.hasobject else values.tobytes()
    return values.detach().to_dense().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
