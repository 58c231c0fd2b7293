"""The dataset inside a worker: set up and read as torch does, leaving breadcrumbs on the way."""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from rollcage import _torch
from rollcage.transport.arena import Arena
from rollcage.transport.collation import direct_collation
from rollcage.transport.encoding import Packed, Packer
from rollcage.workers import randomness
from rollcage.workers.breadcrumbs import COLLATE, FETCH, INIT, POSITION, SEND, STAGE, STOP
from rollcage.workers.protocol import Checkpoint, Recipe


class Stopped(BaseException):
    """The training process wants no more batches."""


class Exhausted(BaseException):
    """The iterable dataset has no more batches."""


def sample_reader(dataset: Any) -> Callable[[Any], Any] | None:
    """A function from one key to its sample, or None if the dataset wants whole batches."""
    if not getattr(dataset, "__getitems__", None):
        return functools.partial(operator.getitem, dataset)
    # Subset has __getitems__ only to pass it on. Seeing through it saves a bisection for every crash.
    inner = dataset
    while getattr(type(inner), "__getitems__", None) is Subset.__getitems__:
        inner = inner.dataset
    if getattr(inner, "__getitems__", None):
        return None
    return lambda key: dataset.__getitems__([key])[0]


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def state_holders(dataset: Any) -> list[Any]:
    """The dataset or, beneath torch's own wrappers, those of its parts that have a state."""
    if is_stateful(dataset):
        return [dataset]
    return list({id(holder): holder for part in _wrapped_by(dataset) for holder in state_holders(part)}.values())


def _wrapped_by(dataset: Any) -> list[Any]:
    if isinstance(dataset, ConcatDataset | StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return [dataset.dataset] if isinstance(dataset, Subset) else []


def parts_of(dataset: Any) -> list[Any]:
    """The dataset, and those beneath it where it is one of torch's own wrappers."""
    return [dataset, *(part for inner in _wrapped_by(dataset) for part in parts_of(inner))]


def _generators_of(dataset: Any) -> dict[str, Any]:
    kinds = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
    held = getattr(dataset, "__dict__", {}).items()
    return {name: value for name, value in held if isinstance(value, kinds) and type(value) is not random.SystemRandom}


class Source:
    def __init__(self, recipe: Recipe, crumbs: memoryview, arena: Arena) -> None:
        self.dataset = recipe.dataset
        self.position = 0
        self.digest = 0
        self.on_first_sample: Callable[[int], None] | None = None
        """Given the digest of the first sample of each epoch, for a stream that has no state."""
        self._recipe = recipe
        self._crumbs = crumbs
        self._arena = arena
        self._collate = recipe.collate_fn
        self._read: Callable[[Any], Any] | None = None
        self._packer = Packer()
        self._iterator: Iterator[Any] | None = None
        self._exhausted = False
        self._holders = state_holders(self.dataset)
        self.stateful = bool(self._holders)

    def initialise(self, worker_id: int, workers: int | None = None) -> None:
        recipe = self._recipe
        self._crumbs[STAGE] = INIT
        _torch.keep_collation_private()
        _torch.seed_worker(recipe.base_seed, worker_id)
        _torch.seed_datapipe(self.dataset, recipe.shared_seed)
        _torch.set_worker_info(worker_id, workers or recipe.num_workers, recipe.base_seed + worker_id, self.dataset)
        try:
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(worker_id)
        finally:  # After the user's code, which may register reducers and collation rules.
            self._packer = Packer()
            self._collate = direct_collation(recipe.collate_fn, self._arena)
            self._read = sample_reader(self.dataset) if recipe.batched and not recipe.iterable else None

    def open(self, shared_seed: int | None = None) -> None:
        """Start an epoch."""
        self._crumbs[STAGE] = INIT
        self.position = self.digest = 0
        self._exhausted = False
        _torch.seed_datapipe(self.dataset, shared_seed)
        if self._recipe.iterable:
            self._iterator = iter(self.dataset)
            self.stateful = bool(self._holders) or is_stateful(self._iterator)

    def close(self) -> None:
        """Drop the iterator, so that a generator's `finally` runs."""
        self._iterator = None

    def save(self, with_iterator: bool = True, with_generators: bool = False) -> bytes:
        """The state that the dataset and its iterator offer, by torchdata's protocol."""
        iterator: Any = self._iterator if with_iterator and self._iterator is not self.dataset else None
        states = [[thing.state_dict() for thing in things] for things in (self._holders, state_holders(iterator))]
        if with_generators and any(generators := [_generators_of(part) for part in parts_of(self.dataset)]):
            return pickle.dumps((*states, self._exhausted, generators))
        return pickle.dumps((*states, self._exhausted)) if any(states) else b""

    def restore(self, checkpoint: Checkpoint) -> None:
        """In place of `open`."""
        saved: Any = pickle.loads(checkpoint.saved) if checkpoint.saved else ([], [], False)
        of_dataset, of_iterator, exhausted = saved[:3]
        for part, generators in zip(parts_of(self.dataset), saved[3] if len(saved) > 3 else (), strict=False):
            for name, generator in generators.items():
                setattr(part, name, generator)
        for holder, state in zip(self._holders, of_dataset, strict=False):
            holder.load_state_dict(state)
        if not checkpoint.position:
            randomness.restore(checkpoint.random)
            self.open(checkpoint.shared_seed)
            return
        self.open(checkpoint.shared_seed)
        for state in of_iterator:
            self._iterator.load_state_dict(state)  # type: ignore[union-attr]
        randomness.restore(checkpoint.random)
        self.position, self.digest, self._exhausted = checkpoint.position, checkpoint.digest, exhausted

    def load(self, task: Any) -> Packed:
        """Make one batch. Raises Exhausted at the end of an iterable dataset."""
        self.position += 1
        try:
            samples = self.fetch(task)
            self._crumbs[STAGE], self._crumbs[POSITION] = COLLATE, -1
            batch = self._collate(samples)
        except StopIteration:
            if self._recipe.iterable:
                raise Exhausted from None
            raise
        self._crumbs[STAGE] = SEND
        try:
            packed = self._packer.pack(batch)
        except Exception as error:
            raise pickle.PicklingError(
                f"This batch cannot be sent to the training process: {error}. Have the dataset and collate_fn "
                "return only tensors, arrays and objects that pickle, or use num_workers=0."
            ) from error
        if self._recipe.iterable:
            self.digest = packed.digest(self.digest, whole=self.position.bit_count() == 1)
        return packed

    def fetch(self, task: Any) -> Any:
        crumbs, read = self._crumbs, self._read
        crumbs[POSITION] = -1
        crumbs[STAGE] = FETCH
        if self._recipe.iterable:
            return self._take(task)
        if not self._recipe.batched:
            crumbs[POSITION] = 0
            return self.dataset[task]
        if read is None:
            return self.dataset.__getitems__(task)
        samples = []
        for position, key in enumerate(task):
            if crumbs[STOP]:
                raise Stopped
            crumbs[POSITION] = position
            samples.append(read(key))
        return samples

    def next_item(self) -> Any:
        """Of an iterable dataset, with no batching."""
        assert self._iterator is not None
        return next(self._iterator)

    def _take(self, task: Any) -> Any:
        crumbs, iterator, batched = self._crumbs, self._iterator, self._recipe.batched
        if self._exhausted or iterator is None:
            raise StopIteration
        wanted = len(task) if batched else 1
        samples = []
        for position in range(wanted):
            if crumbs[STOP]:
                raise Stopped
            crumbs[POSITION] = position
            try:
                samples.append(next(iterator))
            except StopIteration:
                self._exhausted = True
                break
            if self.position == 1 and not position:
                self._note_first_sample(samples[0])
        if not samples or (self._recipe.drop_last and len(samples) < wanted):
            raise StopIteration
        return samples if batched else samples[0]

    def _note_first_sample(self, sample: object) -> None:
        """Until a batch has been delivered, this is all that can show a replay to have lost samples."""
        if self.on_first_sample is not None and not self.stateful:
            with contextlib.suppress(Exception):  # A sample need not pickle; only a batch must.
                self.on_first_sample(self._packer.pack(sample).digest(0, whole=True))
