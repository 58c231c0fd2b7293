"""Loads and reports a dataset's state in a worker, for a library's loader that keeps checkpoints in its own format.

The states that recovery saves cannot serve for that. They are taken only now and then, never before the first batch
or at the end of a stream, and they leave out some datasets that have a `state_dict`.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from rollcage.records.protocol import WorkerConfig


class StateRequest(NamedTuple):
    """Says which states the workers start from, and when they report theirs."""

    loaded: Mapping[int, bytes]
    """For each worker that resumes, this has the pickled states of its dataset and its iterator. Either may be None."""
    after_batches: bool
    """If this is false, the states are reported only at the start and the end of an epoch."""


class StateReport(NamedTuple):
    """Gives a worker's state at the start of an epoch, or after the task whose answer comes next."""

    is_start: bool
    states: bytes | None
    """These are pickled as in a StateRequest. None means that they cannot be told, or not at this point."""
    has_ended: bool = False
    """This is true if the stream has ended within a batch."""
    error: str | None = None


def is_stateful(thing: object) -> bool:
    return all(getattr(thing, name, None) is not None for name in ("state_dict", "load_state_dict"))


def state_of(thing: Any) -> Any:
    return thing.state_dict() if is_stateful(thing) else None


def _load(thing: Any, state: Any) -> None:
    if state is not None and is_stateful(thing):
        thing.load_state_dict(state)


class StateReporter:
    """Carries out the StateRequest of one worker or trial, if there is one."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._for_stream: bytes | None = None

    def set_up(self, worker_id: int) -> None:
        """Load the state of a map-style dataset, or keep that of a stream for its first `iter()`."""
        if (request := self._config.state_request) is not None and worker_id in request.loaded:
            if self._config.iterable:
                self._for_stream = request.loaded[worker_id]
            else:
                _load(self._config.dataset, pickle.loads(request.loaded[worker_id])[0])

    def drop_loaded(self) -> None:
        """Leave the stream's state unloaded, because this process starts from a later checkpoint."""
        self._for_stream = None

    def open(self, open_stream: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """Return the stream's iterator, which the first time is at the loaded position."""
        states, self._for_stream = self._for_stream, None
        of_dataset, of_iterator = pickle.loads(states) if states else (None, None)
        _load(self._config.dataset, of_dataset)
        iterator = open_stream(self._config.dataset)
        _load(iterator, of_iterator)
        return iterator

    def report(self, is_start: bool, iterator: Iterator[Any] | None, is_exhausted: bool) -> StateReport:
        dataset = self._config.dataset
        try:
            of_iterator = state_of(iterator)
            states = pickle.dumps((None if iterator is dataset else state_of(dataset), of_iterator))
        except Exception as error:
            return StateReport(is_start, None, error=f"{type(error).__name__}: {error}")
        return StateReport(is_start, states, is_exhausted and self._config.batched)
