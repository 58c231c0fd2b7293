"""Opens a worker's stream, with a guard at each step where its records can be named and left out.

The modules in `libraries/` know where those steps are in their pipelines, and call `guard` or `mapped` there.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from rollcage import _libraries
from rollcage.capture import counting
from rollcage.records.failure import Failure
from rollcage.records.protocol import Checkpoint, RandomState, WorkerConfig
from rollcage.records.streams import StreamLog, WorkerWarning
from rollcage.recovery.events import RecordBlamed
from rollcage.recovery.mapping_step import Apply, MappingStep
from rollcage.worker import exceptions, samples
from rollcage.worker.guards import Guard, Guards
from rollcage.worker.logged_seeds import LoggedSeeds
from rollcage.worker.private_generators import PrivateGenerators
from rollcage.worker.record_kinds import PlainRecords, RecordKind
from rollcage.worker.record_trials import RecordFeeder
from rollcage.worker.status_page import show_progress

_SECONDS_BETWEEN_SIGNS = 0.05


class StreamSteps:
    """Opens the stream of one worker or trial, and is the `Host` of its mapping steps."""

    def __init__(self, config: WorkerConfig, generators: PrivateGenerators, status: memoryview) -> None:
        self.pauses = config.record_pauses or ()
        self.guards = Guards(config, status)
        self.seeds = LoggedSeeds(self.guards.place)
        self.feeder: RecordFeeder | None = None
        self.blamed: deque[RecordBlamed] = deque()
        """These records have been left out for an exception, on any thread, and not yet been reported."""
        self.warnings: list[WorkerWarning] = []
        """These are for the user, and have not been sent yet."""
        self._warned: set[str] = set()
        self._config, self._generators, self._status = config, generators, status
        self._steps: weakref.WeakSet[MappingStep] = weakref.WeakSet()
        self._examined: Exception | None = None
        self._log: StreamLog | None = None
        self._first_logged = 0
        """The log of seeds begins anew as this epoch opens, and as each later one does."""
        self._is_prepared = False

    def follow(self, log: StreamLog, checkpoint: Checkpoint | None, epochs_behind: int = 0) -> None:
        """Have the stream do as the log says. It starts from the checkpoint, so many epochs before the log's own."""
        self._log, self.guards.epoch = log, log.epoch - epochs_behind - 1
        self.guards.follow(log)
        # From a state within the epoch, the seeds would come in another order than the log's.
        self._first_logged = log.epoch + bool(checkpoint and checkpoint.position and not epochs_behind)
        if checkpoint is None and not log.epoch:  # The first epoch's log includes the seeds of `worker_init_fn`.
            self.seeds.begin(log.seeds)
            self._first_logged = 1

    def follow_as_copy(self, log: StreamLog) -> None:
        """Do as `follow` does, in a fork of a standby copy."""
        self.seeds.go_on(log.seeds)
        self.guards.follow(log)

    def open(self, dataset: Any) -> Iterator[Any]:
        """Return an iterator over this process's own copy of the dataset."""
        if not self._is_prepared:
            self._is_prepared, samples.guard = True, self._guard_for_user
            for prepare in _libraries.functions_for_streams("prepare_worker"):
                prepare(self)
        self.guards.begin_epoch()
        if self._log is not None and self.guards.epoch >= self._first_logged:
            self.seeds.begin(self._log.seeds if self.guards.epoch == self._log.epoch else {})
        return self._in_place_of_map(iter(dataset))

    @property
    def has_read_ahead(self) -> bool:
        return bool(self.guards.owed) or any(step.has_read_ahead for step in self._steps)

    @property
    def _leaves_any_out(self) -> bool:
        return self._config.record_pauses is not None or bool(self._config.quarantined_records)

    def maps_in_place(self, guard: Guard) -> bool:
        """Return whether `mapped` is to be used if it can, because the policy leaves out records that raise."""
        skips = self._config.record_pauses is not None and bool(self._config.skip_exceptions)
        return skips and self.feeder is None and guard.kind.why_none_is_left_out is None

    def guard(self, name: str, kind: RecordKind, records: Iterator[Any]) -> Guard:
        """Return the records, for a step of this name that the code after it may fail on."""
        step = zlib.crc32(name.encode(errors="backslashreplace")) + 1
        if (why := kind.why_none_is_left_out) is not None and why not in self._warned and self._leaves_any_out:
            self._warned.add(why)
            if self._config.checker is None:  # A scan only looks for failures, so it steps over records anyway.
                self.warnings.append(WorkerWarning(f"a bad record will stop the job, because {why}"))
        if self.feeder is not None:
            records = self.feeder.records_for(step, self.guards.visits[step], records, not kind.is_unique)
        return Guard(self.guards, step, kind, records)

    def mapped(self, guard: Guard, apply: Apply) -> Iterator[Any]:
        """Return the results of `apply` for a guard's records. One that raises is examined with no new process."""
        was_ahead = False

        def marked(record: Any) -> list[Any]:
            nonlocal was_ahead
            is_ahead = step.has_read_ahead
            if (was_ahead or is_ahead) and (names := guard.kind.names(record)) is not None:
                self.guards.marks.mark_again(guard.step, names[1])
            is_out_of_turn, was_ahead = was_ahead or is_ahead or step.is_examining, is_ahead
            if not is_out_of_turn:
                return apply(record)
            with self.seeds.as_given():  # The log has this place under another record.
                return apply(record)

        leave_out = functools.partial(self._leave_out, guard)
        self._steps.add(made := MappingStep(marked, guard, self, leave_out, self.guards.needs_stand_ins(guard.kind)))
        step = weakref.proxy(made)  # A cycle would keep the source open after the pipeline has been dropped.
        return made

    def _guard_for_user(
        self, code: CodeType, line: int, records: Iterator[Any], key: Callable[[Any], Any] | None
    ) -> Iterator[Any]:
        file = os.path.basename(code.co_filename)
        if why := counting.after_samples(code, line):
            why = (
                f"{why} of {file} goes by the records' positions, which leaving one out would shift. Put that inside "
                "the call, as in rollcage.samples(zip(paths, labels)) or rollcage.samples(enumerate(rows))."
            )
        # Saved states know the step by this name, so it has no absolute line, which any edit above would change.
        return self.guard(f"{file} {code.co_name} {line - code.co_firstlineno}", PlainRecords(key, why), records)

    def _in_place_of_map(self, iterator: Iterator[Any], depth: int = 0) -> Iterator[Any]:
        # The function may be so quick that a guard would show, so there is one only if the policy has a use for it.
        if type(iterator) is not map or len(parts := iterator.__reduce__()[1]) != 2 or not self._leaves_any_out:
            return iterator
        function: Any = parts[0]
        records: Any = parts[1]
        if not isinstance(records, Guard):
            records = self.guard(f"map {depth}", PlainRecords(), self._in_place_of_map(records, depth + 1))
        if self.maps_in_place(records):
            return self.mapped(records, lambda record: [function(record)])
        return map(function, records)

    def with_record(self, failure: Failure) -> Failure:
        """Return the failure with the record that its exception has left in hand, if there is one."""
        if failure.stage != "fetch" or (place := self.guards.marks.in_hand()) is None:
            return failure
        return dataclasses.replace(failure, record=place, sample_name=place.name or failure.sample_name)

    def needs_new_process(self, error: Exception, failure: Failure) -> tuple[bool, bool]:
        """Return whether an exception that has ended the stream calls for trials of its record, and for retries."""
        if error is self._examined:  # A mapping step has done both.
            return False, False
        return failure.record is not None and self.is_listed(error), self.may_pass(error)

    def capture(self) -> RandomState:
        return self._generators.capture_with_global()

    def restore(self, state: RandomState) -> None:
        if state != self.capture():
            self._generators.rewind_with_global(state)

    def is_listed(self, error: Exception) -> bool:
        listed = self._config.skip_exceptions if self._config.record_pauses is not None else ()
        return not isinstance(error, StopIteration) and any(isinstance(one, listed) for one in _with_original(error))

    def may_pass(self, error: Exception) -> bool:
        return any(isinstance(one, self._config.retry_exceptions) for one in _with_original(error))

    def note_unexplained(self, error: Exception) -> None:
        self._examined = error

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        show_progress(self._status)
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _SECONDS_BETWEEN_SIGNS))
            show_progress(self._status)

    def _leave_out(self, guard: Guard, record: Any, number: int, error: Exception) -> None:
        failure = exceptions.describe(_with_original(error)[-1], None, [], "fetch", None)
        bad = self.guards.describe(guard.step, guard.kind, record, number)
        name = bad.name if bad.id.key else ", ".join(filter(None, [bad.name, failure.sample_name]))
        failure = dataclasses.replace(failure, sample_name=name)
        self.blamed.append(RecordBlamed(failure, bad, records_read=(number + 1) * self._config.num_workers))


def _with_original(error: Exception) -> list[BaseException]:
    """Return the exception, and after it the decoder's own if a library has wrapped that."""
    return [error, *filter(None, (unwrap(error) for unwrap in _libraries.functions_for_streams("wrapped_error")))]
