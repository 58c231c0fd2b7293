"""Gives the crash handler facts in advance, for a process that is not one of our workers.

No other process knows what such a process was doing, so its crash report must hold all that its incident needs.
"""

from __future__ import annotations

import ctypes
import io
import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from rollcage.capture import handler
from rollcage.capture.report import Report
from rollcage.records.job import job_id, rank_from_environment
from rollcage.records.keys import plain
from rollcage.records.store import default_directory

_MOST_KEY_BYTES = (1 << 20) - 1
_SIZES = struct.Struct("3H")
"""This header holds the sizes of the three global generators' states, which follow it."""

_facts: dict[str, Any] = {}


class Context(msgspec.Struct, kw_only=True):
    """Holds some fields of a future Incident and of its Replay, and the store to save them in."""

    store: str = msgspec.field(default_factory=lambda: str(default_directory()))
    job: str = msgspec.field(default_factory=job_id)
    rank: int | None = msgspec.field(default_factory=rank_from_environment)
    worker: int | None = None
    loader: str | None = None
    epoch: int | None = None
    iterable: bool = False
    batched: bool = True
    default_collate: bool = False


def watch_this_process(**facts: Any) -> None:
    """Install the crash handler, and give it these fields of the Context."""
    if handler.settings.worker:  # The training process makes the incidents of its workers.
        return
    handler.arm()
    handler.cover_new_threads()
    _facts.update(facts, store=str(default_directory()), job=job_id())
    # Otherwise this loader is inside the dataset of another, whose facts must stay.
    if not handler.settings.loading_thread:
        handler.settings.context = json.dumps(_facts).encode()[:8191]


class BatchNotes:
    """Tells the crash handler which batches a loader without workers has loaded lately, and which it loads next."""

    _writer = 0
    """This is the number of the instance whose lines are in the handler's buffer."""
    _numbers = itertools.count(1)

    def __init__(self) -> None:
        self._number, self._end = next(self._numbers), 0

    def add(self, keys: Any, random: Sequence[bytes | None]) -> None:
        """Record the keys of the batch that is about to be loaded, and the states of the global generators."""
        keys = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        if set(map(type, keys)) <= {int}:
            line = msgspec.json.encode(keys)
        else:
            line = json.dumps(list(map(_key_for_json, keys))).encode()
        line = b"\n" + line[: _MOST_KEY_BYTES // 2]
        if BatchNotes._writer != self._number:
            BatchNotes._writer, self._end = self._number, 0
        elif self._end + len(line) >= _MOST_KEY_BYTES:
            kept = handler.settings.keys[-_MOST_KEY_BYTES // 4 :].partition(b"\n")[2]
            handler.settings.keys, self._end = kept, len(kept)
        _KEYS[self._end : self._end + len(line) + 1] = line + b"\0"
        self._end += len(line)
        states = [state or b"" for state in random or (None,) * 3]
        if _SIZES.size + sum(sizes := list(map(len, states))) <= len(_RANDOM):
            noted = b"".join([_SIZES.pack(*sizes), *states])
            _RANDOM[: len(noted)] = noted


def _buffer(name: str) -> memoryview:
    """Return a writable view of one field of the handler's settings."""
    field = getattr(type(handler.settings), name)
    return memoryview((ctypes.c_char * field.size).from_buffer(handler.settings, field.offset)).cast("B")


_KEYS, _RANDOM = _buffer("keys"), _buffer("random")
POSITION = _buffer("position").cast("i")
"""Its one element is the position in the batch of the sample that a loader without workers is fetching, or -1."""


def batches_noted(report: Report) -> list[list[Any]]:
    """Return the keys of the recent batches, of which the last was being loaded. If that is unreadable, return []."""
    batches: list[list[Any]] = []
    for line in report.text("keys").split("\n"):
        try:
            batches.append(list(json.loads(line)))
        except (ValueError, TypeError, RecursionError):
            batches.clear()
    return batches


def random_noted(report: Report) -> Any:
    """Return the states that the three global generators had when the last batch began."""
    data = io.BytesIO(report.data("random").ljust(_SIZES.size, b"\0"))
    return tuple(data.read(size) or None for size in _SIZES.unpack(data.read(_SIZES.size)))


def _key_for_json(key: Any) -> int | str | list[int | str]:
    """Return a key in a form that JSON can hold. A repr is wrapped in a list, to tell it from a string key.

    A tensor or an array is shown only by its type, because its repr can cost more than loading the sample.
    """
    if getattr(key, "ndim", None) == 0:
        key = key.item()
    if isinstance(key, int | str):
        return plain(key)
    return [plain(key) if getattr(key, "ndim", None) is None else f"<{type(key).__name__}>"]
