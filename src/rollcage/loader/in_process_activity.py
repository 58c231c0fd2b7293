"""Follows a loader without workers from another thread, by the notes that it leaves for the crash handler.

Those notes are written anyway, so this adds nothing to a batch's cost. Only one loader at a time leaves them, so a
loader inside another's dataset is not seen at work.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
import weakref
from typing import Any

from rollcage.capture import handler, resources
from rollcage.loader.pace import Pace
from rollcage.loader.sightings import Sighting, name_of
from rollcage.records.waiting import Setup

_all: list[weakref.ref[InProcessWatch]] = []


@functools.lru_cache(8)
def _facts(context: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        return dict(json.loads(context))
    return {}


def _step() -> tuple[bytes, int, int]:
    return handler.settings.context, handler.settings.batch, handler.settings.position


class InProcessWatch:
    """Looks at one epoch of a loader that loads its batches in the training process."""

    def __init__(self, description: str, epoch: int, dataset: Any, pace: Pace) -> None:
        self._identifier, self._pace = (description, epoch), pace
        self._iterable = False
        self._dataset: weakref.ref[Any] | None = None
        with contextlib.suppress(TypeError):  # A list has no weak references, and no file names to look up either.
            self._dataset = weakref.ref(dataset)
        self._seen: tuple[object, float] = None, 0.0
        _all[:] = [*(watch for watch in _all if watch()), weakref.ref(self)]

    def setup(self) -> Setup:
        return Setup(iterable=self._iterable)

    def streams_ended(self) -> int:
        return 0

    def is_awaited(self) -> bool:
        if not handler.settings.loading_thread:
            return False
        facts = _facts(handler.settings.context)
        if (facts.get("loader"), facts.get("epoch")) != self._identifier:
            return False
        self._iterable = bool(facts.get("iterable"))
        # The notes do not tell two loaders apart that were built alike and are in use together.
        others = (watch for reference in _all if (watch := reference()) and watch is not self)
        return not any(other._identifier == self._identifier and other._pace.in_epoch for other in others)

    def sightings(self) -> list[Sighting]:
        thread, step, now = handler.settings.loading_thread, _step(), time.monotonic()
        is_loading = bool(thread) and self.is_awaited()
        if self._seen[0] != (is_loading, is_loading and step):
            self._seen = (is_loading, is_loading and step), now
        sighting = Sighting(
            worker=None,
            pid=os.getpid(),
            thread=thread,
            state="loading" if is_loading else "idle",
            batch=step[:2],
            step=step,
            seconds=now - self._seen[1],
            is_on_sample=is_loading and (self._iterable or step[2] >= 0),
            name=functools.partial(self._name, step),
            memory_bytes=resources.anonymous_bytes,
        )
        return [sighting]

    def _name(self, step: tuple[bytes, int, int]) -> str | None:
        _, batch, position = step
        if self._iterable or position < 0:
            return f"batch {batch}"
        with contextlib.suppress(ValueError, IndexError):  # The keys of a very large batch are cut short.
            key = json.loads(handler.settings.keys.rpartition(b"\n")[2])[position]
            if _step() == step:
                is_repr = isinstance(key, list)
                return f"sample {key[0]}" if is_repr else name_of(self._dataset and self._dataset(), [key])
        return None
