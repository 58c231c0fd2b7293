"""The dataset inside a worker: set up and read as torch does, leaving breadcrumbs on the way."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Subset

from rollcage import _torch
from rollcage.transport import digests
from rollcage.transport.arena import Arena
from rollcage.transport.collation import direct_collation
from rollcage.transport.encoding import Packed, Packer
from rollcage.workers import holdings, randomness
from rollcage.workers.breadcrumbs import COLLATE, FETCH, INIT, POSITION, REPLAYED, SEND, STAGE, STOP
from rollcage.workers.dataset_state import has_position, move_to, parts_of, pickled, position_of, state_holders
from rollcage.workers.loaded_position import LoadedPosition
from rollcage.workers.private_generators import PrivateGenerators
from rollcage.workers.protocol import Checkpoint, RandomState, Recipe

_LARGEST_UNASKED_STATE = 64 << 20
"""Bytes of tensors and arrays. A stream with more in its `state_dict` is replayed, unless the user wants states."""


class Stopped(BaseException):
    """The training process wants no more batches."""


class Exhausted(BaseException):
    """The iterable dataset has no more batches."""


class PositionRepeated(BaseException):
    """A stream seems to have begun a new epoch from the position that was loaded in the one before."""


def holdings_of(recipe: Recipe) -> holdings.Holdings:
    roots = {"dataset": recipe.dataset, "collate_fn": recipe.collate_fn, "worker_init_fn": recipe.worker_init_fn}
    return recipe.holdings or holdings.find(**roots)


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
        # A map-style dataset has no position, so only a StatefulDataLoader has a reason to call its `state_dict`.
        self._holders = state_holders(self.dataset) if recipe.iterable or recipe.always_save else []
        self.stateful = any(map(has_position, self._holders))
        self._loaded: LoadedPosition | None = None
        self.generators = PrivateGenerators(holdings_of(recipe))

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
            self.generators.note_set_up()

    def open(self, shared_seed: int | None = None) -> None:
        """Start an epoch."""
        self._crumbs[STAGE] = INIT
        if self._loaded is not None and not self._loaded.begin_epoch():
            self._loaded = None
        self.position = self.digest = 0
        self._exhausted = False
        _torch.seed_datapipe(self.dataset, shared_seed)
        if self._recipe.iterable:
            self._iterator = iter(self.dataset)
            self.stateful = any(map(has_position, [*self._holders, self._iterator]))

    def close(self) -> None:
        """Drop the iterator, so that a generator's `finally` runs."""
        self._iterator = None

    def save(self, with_iterator: bool = True) -> bytes:
        """The positions that the dataset and its iterator offer, by torchdata's protocol."""
        if not self.stateful:
            return b""
        iterator: Any = self._iterator if with_iterator and self._iterator is not self.dataset else None
        states = [list(map(position_of, things)) for things in (self._holders, state_holders(iterator))]
        most_bytes = math.inf if self._recipe.always_save else _LARGEST_UNASKED_STATE
        return pickled((*states, self._exhausted), most_bytes) if any(states) else b""

    def restore(self, checkpoint: Checkpoint, remake_generators: bool = True) -> bool:
        """In place of `open`. Returns False if a generator that had to be made again has got another seed."""
        saved: Any = pickle.loads(checkpoint.saved) if checkpoint.saved else ([], [], False)
        if self._recipe.iterable:
            self._restore_stream(checkpoint, *saved[:3])
            return True
        self.open(checkpoint.shared_seed)
        # First, as loading a batch may change the dataset's state.
        same_seeds = not remake_generators or self.generators.make_again(checkpoint.random[3], self._load_again)
        # States of format 1 may hold the generators that were attributes of a worker replaced for its size.
        for part, generators in zip(parts_of(self.dataset), saved[3] if len(saved) > 3 else (), strict=False):
            vars(part).update(generators)
        for holder, state in zip(self._holders, saved[0], strict=False):
            move_to(holder, state)
        self.generators.note_set_up()
        self.generators.take_over(checkpoint.random[3])
        randomness.restore(checkpoint.random)
        return same_seeds

    def _restore_stream(
        self, checkpoint: Checkpoint, of_dataset: list[Any], of_iterator: list[Any], exhausted: bool
    ) -> None:
        # Before the dataset's own state, which knows better for any generator that it covers.
        self.generators.restore_set_up(checkpoint.random[3])
        ours = self.generators.capture() or {}
        loaded = LoadedPosition(self._holders, of_dataset, bool(checkpoint.position)) if of_dataset else None
        if not checkpoint.position:
            randomness.restore(checkpoint.random)
        uncovered = {name: state for name, state in (self.generators.capture() or {}).items() if ours[name] == state}
        self.open(checkpoint.shared_seed)
        self._loaded = loaded
        if checkpoint.position:
            self.generators.rewind(uncovered)
            for state in of_iterator:
                move_to(self._iterator, state)
            randomness.restore(checkpoint.random)
            self.position, self.digest, self._exhausted = checkpoint.position, checkpoint.digest, exhausted

    def set_random(self, state: RandomState) -> None:
        """Give every generator of a map-style dataset's worker the state that a predecessor had."""
        self.generators.make_again(state[3], self._load_again)
        self.generators.take_over(state[3])
        randomness.restore(state)

    def redraw(self, number: int) -> None:
        """Unless `number` is 0, move every generator to another state."""
        randomness.redraw(number)
        self.generators.redraw(number)

    def _load_again(self, task: bytes) -> None:
        self._crumbs[REPLAYED] += 1  # A death in here is not evidence against the task in hand.
        with contextlib.suppress(Exception):
            self.load(pickle.loads(task))
        self._arena.finish_batch()
        self._crumbs[STAGE], self._crumbs[REPLAYED] = INIT, 0

    def what_is_not_carried(self) -> list[str]:
        """Sentences that say why this worker may not go on exactly as its predecessor would have."""
        reasons = []
        if self.generators.gap is not None:
            reasons.append(
                f"Random draws may repeat from here on. Not every private generator's state could be carried over: "
                f"{self.generators.gap}. Draw from the global generators, or from a few made in worker_init_fn."
            )
        if not self._holders and (unasked := next(filter(has_position, state_holders(self.dataset)), None)) is not None:
            reasons.append(
                f"What {type(unasked).__name__}.state_dict() holds starts afresh, apart from random generators: "
                "DataLoader does not call it on a map-style dataset. StatefulDataLoader carries it over."
            )
        return reasons

    def load(self, task: Any) -> Packed:
        """Make one batch. Raises Exhausted at the end of an iterable dataset, and PositionRepeated."""
        self.position += 1
        if not self._recipe.iterable:
            return self._make(task)
        try:
            packed = self._make(task)
        except (Exception, Exhausted) as error:
            self.digest = digests.without_batch(isinstance(error, Exhausted), self.digest)
            raise
        self.digest = packed.digest(self.digest, whole=self.position.bit_count() == 1)
        return packed

    def _make(self, task: Any) -> Packed:
        try:
            samples = self.fetch(task)
            self._crumbs[STAGE], self._crumbs[POSITION] = COLLATE, -1
            batch = self._collate(samples)
        except StopIteration:
            if not self._recipe.iterable:
                raise
            if self._loaded is not None and self._loaded.may_be_repeated_by_epoch():
                raise PositionRepeated from None
            raise Exhausted from None
        except Exception:
            if self._loaded is not None:
                self._loaded.note_error()
            raise
        if self._loaded is not None and self._loaded.is_repeated_by_batch():
            raise PositionRepeated
        self._crumbs[STAGE] = SEND
        try:
            return self._packer.pack(batch)
        except Exception as error:
            raise pickle.PicklingError(
                f"This batch cannot be sent to the training process: {error}. Have the dataset and collate_fn "
                "return only tensors, arrays and objects that pickle, or use num_workers=0."
            ) from error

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
