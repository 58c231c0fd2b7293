"""The iterator for `num_workers=0`. It adds statistics, notes for the crash handler and bad samples to torch's own.

No crash can be survived here, as there is no other process to carry on. A quarantined sample, or one that raises a
listed exception, is left out by the same rules as with workers, but their trials run in this process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
import types
from collections import deque
from collections.abc import Sequence, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from rollcage import _torch
from rollcage.capture import context, handler, stacks
from rollcage.dataset import random_state, sample_names
from rollcage.dataset.parts import sample_reader
from rollcage.loader import epoch
from rollcage.loader.raised import ExceptionReporter
from rollcage.loader.record import LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.records.failure import Failure
from rollcage.records.incident import WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import UNCHANGED, RandomState
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame
from rollcage.recovery.decide import decide
from rollcage.recovery.decisions import Action, Attempts, Decision, Publish, Refuse
from rollcage.recovery.events import Event, Raised, Sending
from rollcage.recovery.facts import Facts, TaskFacts
from rollcage.recovery.map_rules import LISTED_EXCEPTION
from rollcage.recovery.questions import Blame, SampleName
from rollcage.transport.tasks import keys_in, with_keys
from rollcage.worker import exceptions
from rollcage.worker.fetch import fetch_samples

_TASKS_AHEAD = 3


class InProcessIterator(_torch.InProcessIterator):
    """Loads each batch in the training process, inside `next()`."""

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
        self._exceptions = ExceptionReporter(
            self._reporter, policy, self._dataset, self._collate_fn, self._auto_collation
        )
        self._uncollated: Sequence[Any] | None = None
        """The samples that collate_fn is working on, or has raised an exception on."""
        self._random: RandomState = UNCHANGED
        """The states of the global generators when the latest load began."""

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
                task = self._next_index()
                number = self._epoch.count_task()
                try:
                    batch = self._dataset_fetcher.fetch(self._noted(task)) if self._iterable else self._load(task)
                except Exception as error:
                    self._exceptions.in_process(
                        error, self._describe(error, task), task, self._epoch, number, self._random
                    )
                    raise
            if self._pin_memory:
                batch = _torch.pin(batch, self._pin_memory_device)
            batches = 1
            return batch
        finally:
            status.loading_thread = 0
            self._record.count_call(time.perf_counter() - began, batches)

    def _noted(self, task: Any) -> Any:
        """Tell the crash handler which keys are about to be loaded, and with which random draws."""
        if self._position is context.POSITION:
            keys = [task] if not self._auto_collation else task if isinstance(task, Sized) else []
            self._random = UNCHANGED if self._iterable else random_state.capture()
            self._notes.add(keys, self._random[:3])
        return task

    def _load(self, task: Any) -> Any:
        position = self._position
        position[0], self._uncollated = -1, None
        samples = fetch_samples(self._dataset, self._read, self._noted(task), self._auto_collation, position)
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
        """Return whether samples may be left out. If so, `_next_filtered` notes the keys of each good batch."""
        return bool(self._policy.skip_exceptions or self._record.bad_samples.quarantined)

    def _next_filtered(self) -> Any:
        while True:
            task = self._ahead.popleft() if self._ahead else self._next_index()
            self._epoch.count_task()
            loaded, edit = self._load_without_bad_samples(task)
            if edit.bad:
                self._record.count_left_out(len(edit.bad))
            if loaded:
                self._last_good = edit.loaded_keys
                return loaded[0]

    def _load_without_bad_samples(self, task: Any) -> tuple[list[Any], BatchEdit]:
        """Return a list with the batch, which is empty if every sample was skipped, and how the batch was edited."""
        bad_samples, edit = self._record.bad_samples, BatchEdit.of(keys_in(task, self._auto_collation))
        self._epoch.bad_samples.give_another_chance(edit.keys)  # An exception is cheap to meet again.
        decision = None
        if bad_samples.any_in_quarantine(edit.keys):
            decision = self._decide(
                Sending(), task, TaskFacts(serial=0, edit=edit), self._last_good or bad_samples.spare_keys
            )
            edit = decision.edit or edit
        while edit.rows or not edit.bad:
            edited = with_keys(task, edit.loaded_keys, self._auto_collation) if edit.bad else task
            try:
                return [self._load(edited)], edit
            except Exception as error:
                failure, random = self._describe(error, edited), self._random
                if isinstance(error, self._policy.skip_exceptions):
                    facts = TaskFacts(serial=0, edit=edit, attempts=decision.attempts if decision else Attempts())
                    decision = self._after_exception(error, failure, task, facts, edit)
                    if decision.action is not Action.PROPAGATE:
                        edit = decision.edit or edit
                        continue
                self._exceptions.in_process(error, failure, edited, self._epoch, self._epoch.tasks - 1, random)
                raise
        return [], edit

    def _after_exception(
        self, error: Exception, failure: Failure, task: Any, facts: TaskFacts, edit: BatchEdit
    ) -> Decision:
        row, failure = failure.position, dataclasses.replace(failure, stage="main")
        # Taking tasks from the sampler early may change its random draws, so that is done only where it is needed.
        needs_control = row is None and bool(edit.suspects(row))
        needs_stand_in = self._epoch.mode == "replace" and (
            len(edit.bad) + 1 >= len(edit.keys) or not edit.suspects(row)
        )
        spares = self._last_good or (self._keys_ahead() if needs_control or needs_stand_in else [])
        try:
            return self._decide(Raised(failure), task, facts, spares, error)
        except WorkerError as stop:
            raise stop from error

    def _decide(
        self, event: Event, task: Any, of_task: TaskFacts, spares: Keys, error: Exception | None = None
    ) -> Decision:
        """Have the rules decide, and publish what they report. Raises WorkerError if they say to stop."""
        of_loader = self._epoch.facts(loaded_batches=[spares])
        facts = Facts(event=event, policy=self._policy, task=of_task, loader=of_loader)
        while not isinstance(step := decide(facts), Decision):
            assert isinstance(step, Blame) and error is not None  # Every other question is about a process.
            result = self._blame(step.request, task)
            name = self._name(result.blamed[-1], error) if result.blamed else SampleName()
            facts = facts.with_answers(blame=(result, name))
        failure, stop = event.failure if isinstance(event, Raised) else None, None
        for notice in step.notices:
            if isinstance(notice, Refuse):
                stop = WorkerError(notice.text)
            elif isinstance(notice, Publish) and failure is not None:
                suspects = [facts.edit.keys[position] for position in facts.edit.suspects(failure.position)]
                stop = self._reporter.publish(
                    self._reporter.draft(failure, None, self._epoch.tasks - 1, suspects), notice
                )
        self._epoch.bad_samples.apply(step.bad_samples, failure, stop.incident if stop else None)
        if stop is not None and step.action in (Action.STOP, Action.FAIL_TASK):
            raise stop
        return step

    def _blame(self, request: BlameRequest, task: Any) -> BlameResult:
        def attempt(keys: Keys) -> Failure | None:
            try:
                self._load(with_keys(task, keys, self._auto_collation))
            except Exception as error:
                return stacks.failure_of(error, "main", None)
            return None

        # These trials have no fresh process, and cost the training loop their time, so one repeat has to do.
        result = blame(dataclasses.replace(request, repeats=1), lambda batches: list(map(attempt, batches)))
        return dataclasses.replace(result, text=LISTED_EXCEPTION, control=None)

    def _name(self, key: Any, error: Exception) -> SampleName:
        return SampleName(sample_names.look_up(self._dataset, key).text(sample_names.files_in(error)))

    def _keys_ahead(self) -> Keys:
        """Return the keys of the sampler's next few tasks, which are then kept until their turn."""
        with contextlib.suppress(StopIteration):
            while len(self._ahead) < _TASKS_AHEAD:
                self._ahead.append(self._next_index())
        keys = [key for task in self._ahead for key in keys_in(task, self._auto_collation)]
        return [key for key in keys if not self._record.bad_samples.in_quarantine(key)]
