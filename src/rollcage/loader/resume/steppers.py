"""Gives one interface to what the training process itself steps through: a sampler, or a stream without workers."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from rollcage import _torch
from rollcage.dataset.loaded_position import LoadedPosition
from rollcage.dataset.parts import has_state_methods, move_to, position_of, state_holders
from rollcage.loader.resume.state_format import refusal
from rollcage.records import log
from rollcage.recovery.history import batches_to_check

_ONE_ITER_ONLY = "Let a position given to load_state_dict apply to one iter() only, or remove the two methods."
_REPEATED = f"the dataset has begun a new epoch at the position that was loaded in the one before. {_ONE_ITER_ONLY}"
_MAYBE_REPEATED = (
    "this epoch had only as many batches as the rest of the resumed one, so the dataset may have skipped to the "
    f"loaded position again. {_ONE_ITER_ONLY}"
)


def states_of(holders: list[Any]) -> list[Any]:
    return [copy.deepcopy(position_of(holder)) for holder in holders]


def states_or_error(holders: list[Any]) -> list[Any] | Exception:
    try:
        return states_of(holders)
    except Exception as error:
        return error.with_traceback(None)


def _require_one_each(holders: list[Any], states: list[Any]) -> None:
    if len(holders) != len(states):
        raise refusal(
            "a sampler or dataset has gained or lost state_dict since it was taken. Build the loader as it was."
        )


def load_states(holders: list[Any], states: list[Any]) -> None:
    _require_one_each(holders, states)
    for holder, state in zip(holders, states, strict=True):
        move_to(holder, copy.deepcopy(state))


class Stepper(abc.ABC):
    """A sampler or a stream, which can be opened, advanced by one step, and given a saved state."""

    name: str
    holders: list[Any]
    """These are its parts that have `state_dict`."""
    steps_to_check = 1
    """How many steps a resume has to redo from a saved state, to check that state."""

    @abc.abstractmethod
    def open(self) -> None: ...

    def load(self, states: list[Any] | None, mid_epoch: bool) -> None:
        """Give its parts these states, if any, ahead of `open`."""
        if states is not None:
            load_states(self.holders, states)

    @abc.abstractmethod
    def adopt(self, opened: Any, /) -> None:
        """Use what torch's iterator has just opened, in place of calling `open`."""

    @abc.abstractmethod
    def step(self) -> Any: ...

    @abc.abstractmethod
    def iterators(self) -> list[Any]:
        """Return its open iterators that have a `state_dict` of their own."""

    def _with_own_state(self, iterator: Any) -> list[Any]:
        return [iterator] if has_state_methods(iterator) and not any(iterator is one for one in self.holders) else []


class _KeptIterator:
    """Stands between torch's BatchSampler and its sampler, whose iterator would be out of reach."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._iterator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self._sampler)
        return self._iterator


class SamplerStepper(Stepper):
    """Each step gives the keys of one task."""

    name = "sampler"

    def __init__(self, samplers: list[Any]) -> None:
        self.holders = [sampler for sampler in reversed(samplers) if has_state_methods(sampler)]
        self._sampler = samplers[0]
        self._keys: _KeptIterator | None = None
        self._tasks: Iterator[Any] = iter(())

    def open(self) -> None:
        self.adopt(iter(self._sampler))

    def adopt(self, tasks: Iterator[Any]) -> None:
        sampler, self._tasks = self._sampler, tasks
        if type(sampler) is BatchSampler:  # Its `__iter__` is a generator, so calling that again has no effect.
            self._keys = _KeptIterator(sampler.sampler)
            self._tasks = iter(BatchSampler(self._keys, sampler.batch_size, sampler.drop_last))

    def step(self) -> Any:
        return next(self._tasks)

    def iterators(self) -> list[Any]:
        return self._with_own_state(self._tasks if self._keys is None else iter(self._keys))


class StreamStepper(Stepper):
    """Each step gives one batch of an iterable dataset that is read in the training process."""

    name = "dataset"

    def __init__(
        self, loader: DataLoader[Any], shared_seed: int | None = None, loaded: LoadedPosition | None = None
    ) -> None:
        self.loaded = loaded
        """The position that was last loaded into the dataset, while an epoch has to be checked for it."""
        self.holders = state_holders(loader.dataset)
        self._dataset, self._shared_seed = loader.dataset, shared_seed
        self._settings = loader.batch_size is not None, loader.collate_fn, loader.drop_last
        self._task = None if loader.batch_size is None else [None] * loader.batch_size
        self._fetcher: Any = None
        self._has_loaded = False
        self.steps_to_check = batches_to_check(loader.batch_size)

    def load(self, states: list[Any] | None, mid_epoch: bool) -> None:
        # What an earlier resume, or an earlier attempt at this one, has left in the dataset would spoil this one.
        if self.loaded is not None and self._has_loaded:
            self.loaded.undo()
        elif self.loaded is not None:
            self.loaded.begin_epoch()
        self.loaded, self._has_loaded = None, True
        if states is not None:
            _require_one_each(self.holders, states)
            self.loaded = LoadedPosition(self.holders, copy.deepcopy(states), mid_epoch)

    def open(self) -> None:
        _torch.seed_datapipe(self._dataset, self._shared_seed)
        _torch.shard_in_process(self._dataset)
        self.adopt(_torch.stream_fetcher(self._dataset, *self._settings))

    def adopt(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def step(self) -> Any:
        try:
            batch = self._fetcher.fetch(self._task)
        except StopIteration:
            if self.loaded is not None and self.loaded.may_be_repeated_by_epoch():
                log.say_once(_MAYBE_REPEATED, _MAYBE_REPEATED)
            raise
        except Exception:
            if self.loaded is not None:
                self.loaded.note_error()
            raise
        if self.loaded is not None and self.loaded.is_repeated_by_batch():
            raise refusal(_REPEATED)
        return batch

    def iterators(self) -> list[Any]:
        return self._with_own_state(self._fetcher.dataset_iter)
