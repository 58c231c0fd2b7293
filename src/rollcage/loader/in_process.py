"""The iterator for `num_workers=0`: torch's own, plus breadcrumbs, statistics and `Policy.skip_exceptions`.

No crash can be survived here, as there is no other process to carry on.
"""

from __future__ import annotations

import contextlib
import threading
import time
import types
from collections import deque
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from rollcage import _torch
from rollcage.capture import context, handler, stacks
from rollcage.dataset import random_state, sample_names
from rollcage.dataset.parts import sample_reader
from rollcage.loader import epoch_start
from rollcage.loader.amendment import Amendment
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.map_recovery import LISTED_EXCEPTION
from rollcage.loader.record import KnownBadSample, LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.records import log
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame
from rollcage.transport.tasks import keys_in


class InProcessIterator(_torch.InProcessIterator):
    def __init__(self, loader: DataLoader[Any], policy: Policy, ledger: LoaderRecord) -> None:
        super().__init__(loader)
        self._policy = policy
        self._ledger = ledger
        self._iterable = isinstance(self._dataset, IterableDataset)
        self._read = sample_reader(self._dataset)
        self._status: Any = None
        self._reporter = Reporter(ledger, policy, self._dataset, iterable=False, batched=self._auto_collation)
        self._bad_samples = BadSamples(policy, self._index_sampler, self._auto_collation, self._dataset)
        self._reporter.epoch = epoch_start.begin_epoch(
            ledger, self._dataset, self._bad_samples, self._iterable, workers=0
        )
        plain = self._collate_fn in (default_collate, default_convert)
        context.watch_this_process(iterable=self._iterable, batched=self._auto_collation, default_collate=plain)
        self._context: bytes = handler.settings.context
        self._notes = context.BatchNotes()
        self._ahead: deque[Any] = deque()
        self._last_good: Keys = []
        self._position: int | None = None

    @_torch.uncompiled
    def __next__(self) -> Any:
        if self._IterableDataset_len_called is not None or _torch.profiler_is_on():
            return super().__next__()
        batch = self._next_data()  # The base class's profiler span would cost more than our notes do.
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        began = time.perf_counter()
        thread = threading.current_thread().native_id
        # One loader at a time leaves breadcrumbs: not one inside another's dataset, nor on a second thread.
        self._status = status = types.SimpleNamespace() if handler.settings.loading_thread else handler.settings
        status.loading_thread = thread
        status.batch, status.position, status.context = self._num_yielded, -1, self._context
        try:
            if self._iterable:
                batch = self._pinned(self._dataset_fetcher.fetch(self._noted(self._next_index())))
            elif self._is_filtering():
                batch = self._next_filtered()
            else:
                batch = self._pinned(self._load(self._next_index()))
        finally:
            status.loading_thread = 0
            self._ledger.seconds_waited += time.perf_counter() - began
        self._ledger.batches += 1
        return batch

    def _is_filtering(self) -> bool:
        """Whether samples may be left out, in which case `_next_filtered` notes the keys of each good batch."""
        return bool(self._policy.skip_exceptions or self._bad_samples.quarantined)

    def _next_filtered(self) -> Any:
        while True:
            task = self._ahead.popleft() if self._ahead else self._next_index()
            self._bad_samples.tasks_seen += 1
            batch = Amendment(task, self._auto_collation)
            for key in batch.keys if self._ledger.convictions else ():
                self._ledger.convictions.pop(identity(key), None)  # Until it fails again.
            if any(map(self._bad_samples.in_quarantine, batch.keys)):
                if refusal := self._bad_samples.keep_out(batch, self._last_good or self._ledger.spare_keys):
                    raise refusal
                task = batch.task if batch.rows else None
            loaded = self._load_amended(batch, task) if batch.rows or not batch.bad else []
            if batch.bad:
                self._ledger.samples_left_out += len(batch.bad)
                log.add_losses(samples=len(batch.bad))
            if loaded:
                self._last_good = [row.key for row in batch.rows]
                return self._pinned(loaded[0])

    def _pinned(self, batch: Any) -> Any:
        return _torch.pin(batch, self._pin_memory_device) if self._pin_memory else batch

    def _load_amended(self, batch: Amendment, task: Any) -> list[Any]:
        """The batch, or nothing if every sample of it was skipped."""
        changes = 0
        while True:
            try:
                return [self._load(task)]
            except self._policy.skip_exceptions as error:
                if not self._blame(batch, error):
                    changes += 1
                    if not batch.has_stand_ins or changes > self._policy.max_retries:
                        raise
                    batch.distrust_stand_ins()
                    self._bad_samples.amend(batch, self._spares())
            if not batch.rows:
                return []
            task = batch.task

    def _noted(self, task: Any) -> Any:
        if self._status is handler.settings:
            keys = [task] if not self._auto_collation else task if isinstance(task, Sized) else []
            self._notes.add(keys, () if self._iterable else random_state.capture()[:3])
        return task

    def _load(self, task: Any) -> Any:
        status, read = self._status, self._read
        self._position, status.position = None, -1
        self._noted(task)
        if not self._auto_collation:
            self._position = 0
            samples = self._dataset[task]
        elif read is None:
            samples = self._dataset.__getitems__(task)  # type: ignore[attr-defined]
        else:
            samples = []
            for position, key in enumerate(task):
                self._position = status.position = position
                samples.append(read(key))
        self._position, status.position = None, -1
        return self._collate_fn(samples)

    def _spares(self) -> Keys:
        """The last good batch or, before there is one, the next few that the sampler has."""
        if self._last_good:
            return self._last_good
        with contextlib.suppress(StopIteration):
            while len(self._ahead) < 3:
                self._ahead.append(self._next_index())
        keys = [key for task in self._ahead for key in keys_in(task, self._auto_collation)]
        return [key for key in keys if not self._bad_samples.in_quarantine(key)]

    def _attempt(self, batch: Amendment, keys: Keys) -> Failure | None:
        try:
            self._load(batch.task_of(keys))
        except Exception as error:
            return stacks.failure_of(error, "main", None)
        return None

    def _blame(self, batch: Amendment, error: Exception) -> bool:
        """Leave out the sample behind the error, if one is."""
        failure = stacks.failure_of(error, "main", self._position)
        if failure.position is not None:
            if (position := batch.answerable_for(failure.position)) is None:
                return False
            finding, suspects = BlameResult(text=LISTED_EXCEPTION, alone=True), [batch.keys[position]]
        else:
            if not (rows := [row for row in batch.rows if not row.stand_in]):
                return False
            suspects = [row.key for row in rows]
            case = BlameRequest(failure=failure, suspects=suspects, controls=[self._spares()], repeats=1)
            finding = blame(case, lambda probes: [self._attempt(batch, keys) for keys in probes])
            if finding.culprit is None:
                return False
            position = rows[finding.culprit].position
            batch.distrust([suspects[index] for index in finding.companions])
        key = batch.keys[position]
        needs_spares = self._bad_samples.mode == "replace" and len(batch.bad) + 1 >= len(batch.keys)
        ruling = self._bad_samples.leave_out(batch, position, finding.alone, self._spares() if needs_spares else [])
        conviction = self._ledger.reported.get(identity(key))
        if conviction is None or ruling.action == "raised":
            draft = self._reporter.draft(failure, None, self._bad_samples.tasks_seen - 1, suspects)
            name = sample_names.look_up(self._dataset, key).text(sample_names.files_in(error))
            stop = self._reporter.publish(
                draft,
                ruling.action,
                [LISTED_EXCEPTION, *ruling.explanation],
                bad_samples=[key],
                stand_ins=[row.key for row in batch.rows if row.stand_in and row.position == position],
                sample_name=name,
                quarantine=self._reporter.entries(draft, [key] * finding.alone, name),
            )
            assert stop.incident is not None
            conviction = KnownBadSample(key, failure, stop.incident)
        if finding.alone:
            self._ledger.convictions[identity(key)] = self._ledger.reported[identity(key)] = conviction
        if ruling.action == "raised":
            raise stop from error
        return True
