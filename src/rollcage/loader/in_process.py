"""The iterator for `num_workers=0`. It adds statistics, notes for the crash handler and bad samples to torch's own.

No crash can be survived here, as there is no other process to carry on. A quarantined sample, or one that raises a
listed exception, is left out by the same rules as with workers, but their trials run in this process.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Sequence, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from rollcage import _torch
from rollcage.capture import context, handler
from rollcage.dataset import random_state
from rollcage.dataset.parts import sample_reader
from rollcage.loader import epoch, read_ahead
from rollcage.loader.in_process_recovery import Generators, InProcessRecovery, LocalTrials, Position
from rollcage.loader.in_process_seeding import SeedingInProcess
from rollcage.loader.raised import ExceptionReporter
from rollcage.loader.read_ahead import ReadAhead
from rollcage.loader.record import LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.records.failure import Failure
from rollcage.records.incident import WorkerError
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.protocol import UNCHANGED, RandomState
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import Keys
from rollcage.recovery.decisions import Action, Decision, Rule
from rollcage.recovery.events import Event, Raised, Sending
from rollcage.recovery.facts import OtherSamples, TaskFacts
from rollcage.recovery.outages import SECONDS_BETWEEN_ROUNDS, SURVEYED
from rollcage.recovery.sample_loop import SampleLoop
from rollcage.transport.tasks import keys_in, with_keys
from rollcage.worker import exceptions
from rollcage.worker.fetch import fetch_samples
from rollcage.worker.listed_exceptions import fetch_with

_TASKS_AHEAD = 3


class _Overruled(BaseException):
    """The rules have not accepted what the sample loop has done, so the batch is loaded again."""


class InProcessIterator(_torch.InProcessIterator):
    """Loads each batch in the training process, inside `next()`."""

    _origin: Any = None
    """A subclass may note here which step of the sampler gave the latest keys."""
    _why_not_by_batch: str | None = None
    """A subclass that cannot seed each batch says here why."""

    def __init__(self, loader: DataLoader[Any], policy: Policy, record: LoaderRecord) -> None:
        super().__init__(loader)
        self._policy = policy
        self._record = record
        self._iterable = isinstance(self._dataset, IterableDataset)
        self._read = sample_reader(self._dataset)
        self._reporter = Reporter(record, policy, self._dataset, iterable=False, batched=self._auto_collation)
        self._epoch = epoch.begin(record, policy, self, self._iterable)
        self._reporter.epoch = self._epoch.number
        is_default = self._collate_fn in (default_collate, default_convert)
        context.watch_this_process(iterable=self._iterable, batched=self._auto_collation, default_collate=is_default)
        self._context: bytes = handler.settings.context
        self._notes = context.BatchNotes()
        self._position: memoryview | list[int] = [-1]
        """Its one element says which sample of the batch is being fetched, or is -1."""
        self._ahead: deque[Any] = deque()
        """Tasks that were taken from the sampler early, to find stand-ins in."""
        self._last_good: Keys = []
        self._loaded: deque[Any] = deque(maxlen=2 * SURVEYED)
        self._lists_exceptions = bool(policy.skip_exceptions or policy.retry_exceptions)
        self._in_hand, self._next_recheck = TaskFacts(), 0.0
        self._progress = Position()
        self._trial = LocalTrials(self._dataset, self._collate_fn, self._auto_collation, self._progress)
        self._exceptions = ExceptionReporter(
            self._reporter, policy, self._dataset, self._collate_fn, self._auto_collation
        )
        self._uncollated: Sequence[Any] | None = None
        """The samples that collate_fn is working on, or has raised an exception on."""
        self._random: RandomState = UNCHANGED
        """The states of the global generators when the latest load began."""
        self._number = 0
        """The number of the batch in hand."""
        self._seeding: SeedingInProcess | None = None
        if read_ahead.applies(policy, self._dataset, record, self._why_not_by_batch):
            self._seeding = SeedingInProcess(loader, policy, record)
            self._epoch.read_ahead = ReadAhead(int(self._base_seed))
            self._begin_reading_ahead()

    def _begin_reading_ahead(self) -> None:
        assert self._epoch.read_ahead is not None
        self._epoch.read_ahead.fill(self._next_with_origin)

    def _next_with_origin(self) -> tuple[Any, Any]:
        return self._next_index(), self._origin

    def _next_task(self) -> Any:
        """Return the keys of the next batch, and count it."""
        if (ahead := self._epoch.read_ahead) is None or self._seeding is None:
            task = self._ahead.popleft() if self._ahead else self._next_index()
            self._number = self._count_task()
            return task
        if not ahead.waiting:  # The sampler has ended, or has raised an exception in the last call.
            ahead.fill(self._next_with_origin)
        if not ahead.waiting:
            raise StopIteration
        sampled = ahead.waiting.popleft()
        self._count_task()
        self._number, self._seeding.seed = sampled.number, ahead.seed_of(sampled)
        ahead.count_taken()
        ahead.fill(self._next_with_origin)
        return sampled.keys

    @_torch.uncompiled
    def __next__(self) -> Any:
        if self._IterableDataset_len_called is not None or _torch.profiler_is_on():
            return super().__next__()
        batch = self._next_data()  # The base class would open a profiler span, which costs more than our notes do.
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        began, batches = time.perf_counter(), 0
        thread = threading.current_thread().native_id
        # One loader at a time leaves notes for the handler: not one inside another's dataset, nor on a second thread.
        is_first = not handler.settings.loading_thread
        status: Any = handler.settings if is_first else types.SimpleNamespace()
        status.loading_thread = thread
        status.batch, status.position, status.context = self._num_yielded, -1, self._context
        self._position = context.POSITION if is_first else [-1]
        try:
            if not self._iterable and self._is_filtering():
                batch = self._next_filtered()
            else:
                task = self._next_task()
                try:
                    if self._iterable:
                        batch = self._dataset_fetcher.fetch(self._noted(task))
                    elif self._seeding is not None:
                        batch = self._seeding.load(lambda: self._load(task), self._position)
                    else:
                        batch = self._load(task)
                except Exception as error:
                    self._exceptions.in_process(
                        error, self._describe(error, task), task, self._epoch, self._number, self._random
                    )
                    raise
            if self._pin_memory:
                batch = _torch.pin(batch, self._pin_memory_device)
            batches = 1
            return batch
        finally:
            status.loading_thread = 0
            self._record.count_call(time.perf_counter() - began, batches)

    def _count_task(self) -> int:
        return self._epoch.count_task()

    def _begin_next_epoch(self) -> None:
        """Begin another epoch within this iterator, for a sampler that never ends."""
        self._end_epoch()
        self._epoch = epoch.begin(self._record, self._policy, self, self._iterable)
        self._reporter.epoch, self._context = self._epoch.number, handler.settings.context
        vars(self).pop("_recovery", None)

    def _noted(self, task: Any) -> Any:
        """Tell the crash handler which keys are about to be loaded, and with which random draws."""
        if self._position is context.POSITION:
            keys = [task] if not self._auto_collation else task if isinstance(task, Sized) else []
            self._random = UNCHANGED if self._iterable else random_state.capture()
            self._notes.add(keys, self._random[:3])
        return task

    def _load(self, task: Any, fetch: Callable[[Any], Any] | None = None) -> Any:
        position = self._position
        position[0], self._uncollated = -1, None
        self._noted(task)
        samples = (
            fetch(task) if fetch else fetch_samples(self._dataset, self._read, task, self._auto_collation, position)
        )
        position[0] = -1
        self._uncollated = (self._auto_collation and exceptions.before_collation(samples)) or ()
        batch = self._collate_fn(samples)
        self._uncollated = None
        return batch

    def _describe(self, error: Exception, task: Any) -> Failure:
        """Describe the exception that loading this task has just raised, and name its sample."""
        samples, self._uncollated = self._uncollated, None
        return self._exceptions.describe(error, task, self._position[0], samples)

    def _is_filtering(self) -> bool:
        """Return whether samples may be retried or left out. If so, `_next_filtered` notes the keys of each batch."""
        return self._lists_exceptions or bool(self._record.bad_samples.quarantined)

    @functools.cached_property
    def _recovery(self) -> InProcessRecovery:
        policy = self._policy
        generators = Generators(
            **({"dataset": self._dataset, "collate_fn": self._collate_fn} if self._lists_exceptions else {})
        )
        loop = SampleLoop(policy.skip_exceptions, policy.retry_exceptions, generators, self._progress)
        recovery = InProcessRecovery(
            policy, self._epoch, self._reporter, self._dataset, generators, loop, self._trial.attempt
        )
        recovery.renew_routine()
        return recovery

    def _next_filtered(self) -> Any:
        while True:
            try:
                task = self._next_task()
            except StopIteration:
                self._end_epoch()
                raise
            self._trial.model, self._progress.position = task, self._position
            if self._record.bad_samples.due and time.monotonic() >= self._next_recheck:
                self._next_recheck = time.monotonic() + SECONDS_BETWEEN_ROUNDS
                self._recovery.recheck_due(is_epoch_over=False)
            loaded, edit = self._load_without_bad_samples(task)
            if edit.bad:
                self._record.count_left_out(len(edit.bad))
            if loaded:
                self._last_good = edit.loaded_keys
                self._loaded.extend(self._last_good)
                if self._record.bad_samples.due and self._epoch.tasks == self._epoch.length:
                    self._end_epoch()  # Frameworks that count the batches never ask for one after the last.
                return loaded[0]

    def _end_epoch(self) -> None:
        if self._trial.model is not None:
            self._recovery.recheck_due(is_epoch_over=True)
            self._trial.model = None

    def _load_without_bad_samples(self, task: Any) -> tuple[list[Any], BatchEdit]:
        """Return a list with the batch, which is empty if every sample was skipped, and how the batch was edited."""
        bad_samples, edit = self._record.bad_samples, BatchEdit.of(keys_in(task, self._auto_collation))
        self._epoch.bad_samples.give_another_chance(edit.keys, time.monotonic())  # An exception is cheap to meet again.
        self._in_hand = TaskFacts(serial=0, edit=edit)
        if bad_samples.any_in_quarantine(edit.keys):
            self._handle(Sending(), self._last_good or bad_samples.spare_keys)
        before = self._recovery.generators.capture() if self._lists_exceptions and not self._seeding else None

        def load() -> Any:
            return self._load(self._edited(task), self._fetch if self._lists_exceptions else None)

        while (edit := self._edit).rows or not edit.bad:
            try:
                return [
                    self._seeding.load(load, self._position, self._in_hand.attempts.redraw) if self._seeding else load()
                ], self._edit
            except _Overruled:
                pass
            except Exception as error:
                failure, random = self._describe(error, self._edited(task)), self._random
                if isinstance(error, WorkerError) or not self._goes_on_after(error, failure):
                    self._exceptions.in_process(error, failure, self._edited(task), self._epoch, self._number, random)
                    raise
            if before is not None:
                self._recovery.generators.restore(before)
                self._recovery.generators.redraw(self._in_hand.attempts.redraw)
        return [], edit

    @property
    def _edit(self) -> BatchEdit:
        assert self._in_hand.edit is not None
        return self._in_hand.edit

    def _edited(self, task: Any) -> Any:
        return with_keys(task, self._edit.loaded_keys, self._auto_collation) if self._edit.bad else task

    def _fetch(self, task: Any) -> Any:
        """Fetch a task's samples through the sample loop, and have the rules confirm what that has found."""
        loop, edit = self._recovery.loop, self._edit
        batch = self._epoch.tasks, self._in_hand.attempts.redraw  # With other draws, the batch begins anew.
        try:
            return fetch_with(loop, self._dataset, self._read, task, self._auto_collation, batch, not edit.bad)
        finally:
            found, loop.found = loop.found, []
            for one in found:
                failure = exceptions.describe(one.error, self._dataset, one.keys, "fetch", one.row)
                rule = self._handle(Raised(failure, finding=one.finding), self._last_good, one.error).rule
                if rule not in (Rule.BAD_SAMPLE, Rule.PASSED):
                    raise _Overruled
            if found and identity(self._edit.loaded_keys) != identity(loop.keys):
                raise _Overruled

    def _goes_on_after(self, error: Exception, failure: Failure) -> bool:
        """Have the rules decide about an exception. Returns False if it is to reach the training loop."""
        policy, edit, row = self._policy, self._edit, failure.position
        is_skipped, is_retried = isinstance(error, policy.skip_exceptions), isinstance(error, policy.retry_exceptions)
        if not (is_skipped or is_retried or (edit.bad and row is None)):
            return False
        # Taking tasks from the sampler early may change its random draws, so that is done only where it is needed.
        needs_control = is_skipped and bool(edit.suspects(row)) and (row is None or len(edit.rows) == 1)
        needs_stand_in = self._epoch.mode == "replace" and (
            len(edit.bad) + 1 >= len(edit.keys) or not edit.suspects(row)
        )
        spares = self._last_good or (self._keys_ahead() if needs_control or needs_stand_in else [])
        event = Raised(failure, is_skipped, is_retried, self._recovery.loop.take_finding())
        return self._handle(event, spares, error).action is not Action.PROPAGATE

    def _handle(self, event: Event, spares: Keys, error: Exception | None = None) -> Decision:
        def other_samples() -> OtherSamples:
            coming = [key for task in self._coming() for key in keys_in(task, self._auto_collation)]
            return OtherSamples(
                loaded=list(self._loaded)[::-1], coming=coming, elsewhere=self._epoch.keys_from_all_over
            )

        at_hand = {"loaded_batches": [spares], "neighbours": self._epoch.neighbours(self._number)}
        try:
            decision = self._recovery.handle(event, self._in_hand, other_samples=other_samples, **at_hand)
        except WorkerError as stop:
            raise stop from error
        self._in_hand = TaskFacts(serial=0, edit=decision.edit, attempts=decision.attempts)
        return decision

    def _keys_ahead(self) -> Keys:
        """Return the keys of the sampler's next few tasks, which are then kept until their turn."""
        with contextlib.suppress(StopIteration):
            while len(self._ahead) < _TASKS_AHEAD and not self._seeding:
                self._ahead.append(self._next_index())
        keys = [key for task in self._coming() for key in keys_in(task, self._auto_collation)]
        return [key for key in keys if not self._record.bad_samples.in_quarantine(key)]

    def _coming(self) -> list[Any]:
        """Return the next few tasks, as far as the sampler has given them."""
        ahead = self._epoch.read_ahead
        return [task.keys for task in itertools.islice(ahead.waiting, _TASKS_AHEAD)] if ahead else list(self._ahead)
