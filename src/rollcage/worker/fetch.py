"""Sets up and reads the dataset inside a worker as torch does, and records each step on the status page."""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from rollcage import _torch
from rollcage.capture import stacks, stream_hints
from rollcage.dataset import random_state, reachable
from rollcage.dataset.loaded_position import LoadedPosition
from rollcage.dataset.parts import has_position, move_to, parts_of, pickled, position_of, sample_reader, state_holders
from rollcage.records.failure import Failure
from rollcage.records.protocol import Checkpoint, RandomState, Reachable, WorkerConfig
from rollcage.transport import digests
from rollcage.transport.arena import Arena
from rollcage.transport.collation import direct_collation
from rollcage.transport.encoding import Packed, Packer
from rollcage.transport.tasks import seed_in
from rollcage.worker import exceptions
from rollcage.worker.batch_seeds import BatchSeeder, derive
from rollcage.worker.private_generators import PrivateGenerators
from rollcage.worker.state_reports import StateReport, StateReporter
from rollcage.worker.status_page import COLLATE, FETCH, INIT, POSITION, REPLAYED, SEND, STAGE, STOP, Stopped, stage_name
from rollcage.worker.stream_opening import OpeningRecorder
from rollcage.worker.stream_steps import StreamSteps

_T = TypeVar("_T")
_LARGEST_UNASKED_STATE = 64 << 20
"""A stream with more bytes of tensors and arrays in its `state_dict` is replayed, unless the user wants states."""


class Exhausted(BaseException):
    """The iterable dataset has no more batches."""


class PositionRepeated(BaseException):
    """A stream seems to have begun a new epoch from the position that was loaded in the one before."""


def reachable_from(config: WorkerConfig) -> Reachable:
    """Return the generators and open files that the user's code can reach, searching only if that is not known yet."""
    parts = config.users_parts
    return config.reachable or (reachable.find_for_seeding(parts) if config.seeds_batches else reachable.find(**parts))


def fetch_samples(
    dataset: Any,
    read: Callable[[Any], Any] | None,
    task: Any,
    batched: bool,
    position: memoryview | list[int],
    stop: memoryview | tuple[int] = (0,),
) -> Any:
    """Fetch the samples of one task from a map-style dataset, as torch's fetcher does.

    `read` is the dataset's `sample_reader`. Before each sample, its place in the batch is written to `position[0]`,
    which lies in memory that outlasts a crash. Raises Stopped between two samples once `stop[0]` is set.
    """
    if not batched:
        position[0] = 0
        return dataset[task]
    if read is None:
        return dataset.__getitems__(task)
    samples = []
    for number, key in enumerate(task):
        if stop[0]:
            raise Stopped
        position[0] = number
        samples.append(read(key))
    return samples


class Fetcher:
    """Makes the batches of one worker or trial, and saves and restores the dataset's position."""

    def __init__(self, config: WorkerConfig, status: memoryview, arena: Arena) -> None:
        self.dataset = config.dataset
        self.position = 0
        self.digest = 0
        self.on_first_sample: Callable[[int], None] | None = None
        """For a stream that has no state, this is called with the digest of the first sample of each epoch."""
        self.opening: OpeningRecorder | None = None
        """This is set while the first records of a stream are being recorded."""
        self._config = config
        self.status = status
        self._position, self._stop = status[POSITION:], status[STOP:]
        self.arena = arena
        self._collate = config.collate_fn
        self.read: Callable[[Any], Any] | None = None
        self._packer = Packer()
        self._iterator: Iterator[Any] | None = None
        self._exhausted = False
        self._uncollated: Sequence[Any] | None = None
        """These are the samples of the last batch, if collate_fn raised an exception on them."""
        # A map-style dataset has no position, so only a StatefulDataLoader has a reason to call its `state_dict`.
        self._holders = state_holders(self.dataset) if config.iterable or config.always_save else []
        self.stateful = any(map(has_position, self._holders))
        self._loaded: LoadedPosition | None = None
        self._reporter = StateReporter(config)
        self._reachable = reachable_from(config)
        self.generators = PrivateGenerators(self._reachable)
        self.steps = StreamSteps(config, self.generators, status)
        self.seeder: BatchSeeder | None = None
        """This is made for the first task that has a seed."""
        self.generators_at_start: int | None = None
        """This is the seeder's summary from before that task."""
        self.redrawn = 0
        """Any value but 0 gives such tasks other draws than their seeds would."""

    def initialise(self, worker_id: int, workers: int | None = None, records_opening: bool = False) -> None:
        """Seed this process and run `worker_init_fn`, as torch's workers do."""
        config = self._config
        self.status[STAGE] = INIT
        _torch.keep_collation_private()
        _torch.seed_worker(config.base_seed, worker_id)
        _torch.seed_datapipe(self.dataset, config.shared_seed)
        _torch.set_worker_info(worker_id, workers or config.num_workers, config.base_seed + worker_id, self.dataset)
        self.opening = OpeningRecorder() if records_opening else None
        try:
            if config.worker_init_fn is not None:
                config.worker_init_fn(worker_id)
            self._reporter.set_up(worker_id)
        finally:  # This comes after the user's code, which may register reducers and collation rules.
            self._packer = Packer()
            self._collate = direct_collation(config.collate_fn, self.arena)
            self.read = sample_reader(self.dataset) if config.batched and not config.iterable else None
            self.generators.note_set_up()

    def open(self, shared_seed: int | None = None) -> None:
        """Start an epoch."""
        self.status[STAGE] = INIT
        if self._loaded is not None and not self._loaded.begin_epoch():
            self._loaded = None
        self.position = self.digest = 0
        self._exhausted = False
        _torch.seed_datapipe(self.dataset, shared_seed)
        if self._config.iterable:
            self._iterator = self._reporter.open(self.steps.open)
            self.stateful = any(map(has_position, [*self._holders, self._iterator]))

    def close(self) -> None:
        """Drop the iterator, so that a generator's `finally` runs."""
        self._iterator = None

    def save(self, with_iterator: bool = True) -> bytes:
        """Return the pickled positions of the dataset and its iterator, by torchdata's protocol.

        Saved loader states hold this tuple, so its layout must not change.
        """
        # A position that lies past records which are yet to be delivered would lose them.
        if not self.stateful or (with_iterator and self.steps.has_read_ahead):
            return b""
        iterator: Any = self._iterator if with_iterator and self._iterator is not self.dataset else None
        states = [list(map(position_of, things)) for things in (self._holders, state_holders(iterator))]
        most_bytes = math.inf if self._config.always_save else _LARGEST_UNASKED_STATE
        return pickled((*states, self._exhausted), most_bytes) if any(states) else b""

    def report_state(self, is_start: bool) -> StateReport:
        if self.steps.has_read_ahead:
            return StateReport(is_start, None)
        return self._reporter.report(is_start, self._iterator, self._exhausted)

    def restore(self, checkpoint: Checkpoint, remake_generators: bool = True) -> bool:
        """Start an epoch from a checkpoint, in place of `open`.

        Return False if a generator that had to be made again has got another seed.
        """
        saved: Any = pickle.loads(checkpoint.saved) if checkpoint.saved else ([], [], False)
        if self._config.iterable:
            self._reporter.drop_loaded()
            self._restore_stream(checkpoint, *saved[:3])
            return True
        self.open(checkpoint.shared_seed)
        # This comes first, as loading a batch may change the dataset's state.
        same_seeds = not remake_generators or self.generators.make_again(checkpoint.random[3], self._load_again)
        # States of format 1 may hold the generators that were attributes of a worker replaced for its size.
        for part, generators in zip(parts_of(self.dataset), saved[3] if len(saved) > 3 else (), strict=False):
            vars(part).update(generators)
        for holder, state in zip(self._holders, saved[0], strict=False):
            move_to(holder, state)
        self.generators.note_set_up()
        self.generators.take_over(checkpoint.random[3])
        random_state.restore(checkpoint.random)
        return same_seeds

    def _restore_stream(
        self, checkpoint: Checkpoint, of_dataset: list[Any], of_iterator: list[Any], exhausted: bool
    ) -> None:
        # The dataset's own state is loaded afterwards, so that it wins for any generator that it covers.
        self.generators.restore_set_up(checkpoint.random[3])
        ours = self.generators.capture() or {}
        loaded = LoadedPosition(self._holders, of_dataset, bool(checkpoint.position)) if of_dataset else None
        if not checkpoint.position:
            random_state.restore(checkpoint.random)
        uncovered = {name: state for name, state in (self.generators.capture() or {}).items() if ours[name] == state}
        self.open(checkpoint.shared_seed)
        self._loaded = loaded
        if checkpoint.position:
            self.generators.rewind(uncovered)
            for state in of_iterator:
                move_to(self._iterator, state)
            random_state.restore(checkpoint.random)
            self.position, self.digest, self._exhausted = checkpoint.position, checkpoint.digest, exhausted

    def set_random(self, state: RandomState) -> None:
        """Give every generator of a map-style dataset's worker the state that a predecessor had."""
        self.generators.make_again(state[3], self._load_again)
        self.generators.take_over(state[3])
        random_state.restore(state)

    def redraw(self, number: int) -> None:
        """Unless `number` is 0, move every generator to another state."""
        random_state.redraw(number)
        self.generators.redraw(number)
        self.redrawn = number

    def seeded(self, task: bytes, load: Callable[[], _T], repeat: int = 0) -> _T:
        """Return what `load` makes of a task, with the generators seeded for that if it has a seed.

        A trial that uses one seed again and again gives the number of the `repeat`, and gets other draws each time.
        """
        if (seed := seed_in(task)) is None:
            return load()
        parts = self._config.users_parts
        if self.seeder is None:
            self.seeder = BatchSeeder()
            # `worker_init_fn` may have put new generators into the dataset.
            is_known = self._config.seeds_batches and not (self._config.worker_init_fn or self.generators.made_here())
            self.seeder.take_stock(self._reachable if is_known else reachable.find_for_seeding(parts))
            self.generators_at_start = self.seeder.summary()
        seed = derive(seed, self.redrawn) if self.redrawn else seed
        _torch.set_worker_seed(seed := derive(seed, "repeat", repeat) if repeat else seed)
        return self.seeder.load(seed, load, parts, self._position)

    def _load_again(self, task: bytes) -> None:
        self.status[REPLAYED] += 1  # A death in here is not evidence against the current task.
        with contextlib.suppress(Exception):
            self.load(pickle.loads(task))
        self.arena.finish_batch()
        self.status[STAGE], self.status[REPLAYED] = INIT, 0

    def what_is_not_carried(self) -> list[str]:
        """Return sentences that say why this worker may not go on exactly as its predecessor would have."""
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

    def load(self, task: Any, fetch: Callable[[Any], Any] | None = None) -> Packed:
        """Make one batch. Raises Exhausted at the end of an iterable dataset, and PositionRepeated.

        For a map-style dataset, `fetch` may take the place of the method of that name.
        """
        self.position += 1
        if not self._config.iterable:
            return self._make(task, fetch or self.fetch)
        self.steps.guards.begin_task(self.position)
        try:
            packed = self._make(task, self.fetch)
        except (Exception, Exhausted) as error:
            self.digest = digests.without_batch(isinstance(error, Exhausted), self.digest)
            raise
        self.digest = packed.digest(self.digest, whole=self.position.bit_count() == 1)
        return packed

    def _make(self, task: Any, fetch: Callable[[Any], Any]) -> Packed:
        try:
            samples = fetch(task)
            self.status[STAGE], self.status[POSITION] = COLLATE, -1
            self._uncollated = exceptions.before_collation(samples) if self._config.batched else None
            batch = self._collate(samples)
            self._uncollated = None
        except StopIteration:
            if not self._config.iterable:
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
        self.status[STAGE] = SEND
        try:
            return self._packer.pack(batch)
        except Exception as error:
            raise pickle.PicklingError(
                f"This batch cannot be sent to the training process: {error}. Have the dataset and collate_fn "
                "return only tensors, arrays and objects that pickle, or use num_workers=0."
            ) from error

    def fetch(self, task: Any) -> Any:
        """Return the samples of one task, without collating them."""
        status = self.status
        status[POSITION] = -1
        status[STAGE] = FETCH
        if self._config.iterable:
            return self._take(task)
        return fetch_samples(self.dataset, self.read, task, self._config.batched, self._position, self._stop)

    def failure_of(self, error: Exception) -> Failure:
        """Describe an exception, with the stage and the sample that the status page shows."""
        position = self.status[POSITION]
        return stacks.failure_of(error, stage_name(self.status[STAGE]), position if position >= 0 else None)

    def describe(self, error: Exception, keys: Sequence[Any]) -> Failure:
        """Describe the exception that `load` has just raised for these keys, and name its sample."""
        stage, position = stage_name(self.status[STAGE]), self.status[POSITION]
        samples, self._uncollated = self._uncollated if stage == "collate" else None, None
        failure = exceptions.describe(error, self.dataset, keys, stage, position if position >= 0 else None, samples)
        return stream_hints.with_hints(self.steps.with_record(failure)) if self._config.iterable else failure

    def can_step_over(self) -> bool:
        """Return whether some policy could have a record left out for the exception that has just been raised."""
        return type(self._iterator) is map or self.steps.guards.marks.in_hand() is not None

    def next_item(self) -> Any:
        """Return the next item of an iterable dataset, with no batching. It counts as a task."""
        assert self._iterator is not None
        self.position += 1
        self.steps.guards.begin_task(self.position)
        return next(self._iterator)

    def _take(self, task: Any) -> Any:
        status, iterator, batched = self.status, self._iterator, self._config.batched
        if self._exhausted or iterator is None:
            raise StopIteration
        if not batched and self.position > 1 and self.opening is None and not status[STOP]:
            status[POSITION] = 0
            try:
                return next(iterator)
            except StopIteration:
                self._exhausted = True
                raise
        wanted = len(task) if batched else 1
        samples = []
        for position in range(wanted):
            if status[STOP]:
                raise Stopped
            status[POSITION] = position
            try:
                samples.append(next(iterator))
            except StopIteration:
                self._exhausted = True
                break
            if self.position == 1 and not position:
                self._note_first_sample(samples[0])
        if self.opening is not None and not self.opening.is_done:
            self.opening.add(samples, self._exhausted)
        if not samples or (self._config.drop_last and len(samples) < wanted):
            raise StopIteration
        return samples if batched else samples[0]

    def _note_first_sample(self, sample: object) -> None:
        """Report the first sample's digest.

        Until a batch is delivered, nothing else shows that a replay lost samples.
        """
        if self.on_first_sample is not None and not self.stateful:
            with contextlib.suppress(Exception):  # A sample need not pickle; only a batch must.
                self.on_first_sample(self._packer.pack(sample).digest(0, whole=True))
