"""Keeps a position that was loaded into a stream from being applied again in the following epoch.

Many streams, Hugging Face's among them, keep what `load_state_dict` gave them and start from it at every `iter()`.
So before the next `iter()`, an attribute that only holds such a leftover gets its earlier value back. That cannot
cover every dataset, so the following epoch is also checked, after its first batch and at its end.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rollcage.dataset.parts import has_position, move_to, position_of

_ABSENT = object()
_DEEPEST = 3
_LONGEST = 64
"""A longer container is taken for a buffer or a table, and not for a position or the parts of a dataset."""
_LARGEST_COUNT = 1 << 48
"""A larger number is taken for a seed or a generator's state, and not for a position."""

_Count = int | float | str | bytes
_Counts = dict[tuple[Any, ...], _Count]


class _Change(NamedTuple):
    """Records what loading a state did to one attribute."""

    attributes: dict[str, Any]
    name: str
    before: Any
    after: Any

    def set(self, value: Any) -> None:
        if value is _ABSENT:
            self.attributes.pop(self.name, None)
        else:
            self.attributes[self.name] = value


def _within(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the value and all that is nested in it, each with the keys that lead there."""
    yield path, value
    if isinstance(value, dict | list | tuple) and len(value) <= _LONGEST and len(path) < 32:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(part, (*path, key))


def _as_count(value: Any) -> _Count | None:
    """Return the value as a plain number or cursor if it could be a position, and otherwise None."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if math.prod(value.shape) == 1 else None
    if isinstance(value, int):
        return value if abs(value) < _LARGEST_COUNT else None
    return value if isinstance(value, float | str | bytes) else None


def _counts_in(states: list[Any]) -> _Counts:
    return {path: count for path, value in _within(states) if (count := _as_count(value)) is not None}


def _has_gone_back(now: _Count | None, then: _Count) -> bool:
    return isinstance(now, int) and isinstance(then, int) and now < then


def _with_inner_streams(thing: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    """Yield the object, and the streams among its attributes to which it may pass a state on."""
    yield thing
    for value in list(getattr(thing, "__dict__", {}).values()) if depth else ():
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        for part in filter(has_position, itertools.islice(parts, _LONGEST)):
            yield from _with_inner_streams(part, depth - 1)


def _pickle(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None


class LoadedPosition:
    """Loads a saved position into a stream, and then watches for the stream to start from it a second time."""

    def __init__(self, holders: list[Any], states: list[Any], mid_epoch: bool) -> None:
        """Load the states into the parts of a stream, and note what that changes."""
        self._holders = holders
        self._mid_epoch = mid_epoch
        self._loaded = _counts_in(states)
        self._dicts = {_pickle(part) for _, part in _within(states) if isinstance(part, dict) and part} - {None}
        self._after_first_batch: _Counts = {}
        self._batches = [0]
        """This counts the batches made since the load, for each epoch."""
        self._errors = [0]
        """This counts the batches that have raised since the load, for each epoch."""
        self._errors_before_first_batch = 0
        self._rest_of_epoch: int | None = None
        owners = [part for holder in filter(has_position, holders) for part in _with_inner_streams(holder)]
        before = [(vars(part), dict(vars(part))) for part in owners if hasattr(part, "__dict__")]
        for holder, state in zip(holders, states, strict=False):
            move_to(holder, state)
        self._changes = [
            _Change(attributes, name, earlier.get(name, _ABSENT), value)
            for attributes, earlier in before
            for name, value in attributes.items()
            if earlier.get(name, _ABSENT) is not value
        ]
        self._kept_states = [one for one in self._changes if type(one.after) is dict and self._is_state(one.after)]

    def undo(self) -> None:
        """Give the attributes that loading changed their earlier values, as the states have proved to be wrong."""
        for change in self._changes:
            change.set(change.before)

    def _is_state(self, value: dict[Any, Any]) -> bool:
        return _pickle(value) in self._dicts

    def _states(self) -> list[Any] | None:
        with contextlib.suppress(Exception):
            return list(map(position_of, self._holders))
        return None

    def _moving(self) -> list[tuple[Any, ...]]:
        """Return the paths of the counts that the first batch has changed."""
        return [path for path, count in self._after_first_batch.items() if self._loaded.get(path, count) != count]

    def begin_epoch(self) -> bool:
        """Undo the load's leftovers before each later `iter(dataset)`, and return whether checks are still needed."""
        self._batches.append(0)
        self._errors.append(0)
        moving = self._moving()
        # A number that also stands elsewhere in the state may be the epoch or a seed.
        offsets = {self._loaded[path] for path in moving} - {n for at, n in self._loaded.items() if at not in moving}
        kept_offsets = [one for one in self._changes if type(one.after) is not bool and _as_count(one.after) in offsets]
        for change in (*self._kept_states, *kept_offsets):
            if change.attributes.get(change.name, _ABSENT) is change.after:
                reported = _pickle(self._states())
                change.set(change.before)
                if _pickle(self._states()) != reported:  # It is part of the stream's present state, not a leftover.
                    change.set(change.after)
        self._changes = self._kept_states = []
        return self._mid_epoch and len(self._batches) == 2

    def note_error(self) -> None:
        """Count a batch that has raised, which moves the stream on as a good one does."""
        self._errors[-1] += 1

    def is_repeated_by_batch(self) -> bool:
        """Count a batch, and return whether it shows that a new epoch has begun from the loaded position."""
        self._batches[-1] += 1
        if self._batches == [1]:
            self._after_first_batch = _counts_in(self._states() or [])
            self._errors_before_first_batch = self._errors[0]
        elif self._batches[1:] == [1] and self._errors[1] == self._errors_before_first_batch:
            moving = self._moving()
            now, then = _counts_in(self._states() or []), self._after_first_batch
            # The other counts, such as that of the epochs, may have gone up.
            same = bool(moving) and all(now.get(path) == then[path] for path in moving)
            return same and not any(_has_gone_back(now.get(path), count) for path, count in then.items())
        return False

    def may_be_repeated_by_epoch(self) -> bool:
        """Note the end of an epoch, and return whether it was just as short as the rest of the loaded one."""
        steps = self._batches[-1] + self._errors[-1]
        if len(self._batches) == 1:
            self._rest_of_epoch = steps
        return len(self._batches) == 2 and steps == self._rest_of_epoch
