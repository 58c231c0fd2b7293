"""Defines what can be seen of a loader's work from another thread, whether or not it has workers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from rollcage.dataset import sample_names
from rollcage.loader.pace import Pace
from rollcage.records import words
from rollcage.records.statistics import Statistics
from rollcage.records.waiting import Setup


class Sighting(NamedTuple):
    """Says what one worker is doing at a moment, or the training process if the loader has no workers."""

    worker: int | None
    pid: int
    thread: int
    state: str
    """This is "starting", "loading", "idle" or "recovering"."""
    batch: Hashable
    step: Hashable
    """This changes whenever the worker goes on to another sample."""
    seconds: float
    """This is the time on that step, to within a quarter of a second."""
    is_on_sample: bool
    name: Callable[[], str | None]
    """This names the sample or the step, which takes too long to do for every sighting."""
    memory_bytes: Callable[[], int]


class Watch(Protocol):
    """Looks at the work of one iterator."""

    def setup(self) -> Setup: ...

    def is_awaited(self) -> bool:
        """Return whether the training loop is waiting for a batch."""

    def sightings(self) -> list[Sighting]: ...

    def streams_ended(self) -> int:
        """Return how many workers have nothing more to give in this epoch."""


class Watched(Protocol):
    """Gives what is needed of a loader's record in order to report on it."""

    description: str | None
    epochs: int
    pace: Pace

    def watches(self) -> list[Watch]: ...

    def statistics(self, with_states: bool = True) -> Statistics: ...


def name_of(dataset: Any, keys: list[Any]) -> str:
    """Name the samples that are being loaded together, as in "sample 7, path='a.jpg'"."""
    name = sample_names.look_up(dataset, keys[0], plain_only=True).text() if len(keys) == 1 else None
    return ", ".join(filter(None, [words.samples(keys), name]))
