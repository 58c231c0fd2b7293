"""Finds the mapping steps of a worker's stream, and has them leave out bad records if the policy says so."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollcage.dataset import webdataset_stages
from rollcage.records.protocol import RandomState, WorkerConfig
from rollcage.recovery.events import RecordBlamed
from rollcage.recovery.mapping_step import Apply, MappingStep
from rollcage.worker import exceptions
from rollcage.worker.private_generators import PrivateGenerators

_SECONDS_BETWEEN_SIGNS = 0.05


class StreamSteps:
    """Opens the stream of one worker or trial, and is the `Host` of its mapping steps."""

    def __init__(self, config: WorkerConfig, generators: PrivateGenerators, show_progress: Callable[[], None]) -> None:
        self.pauses = config.record_pauses or ()
        self.has_steps = False
        """This is true if the stream has a step that could leave records out, whatever the policy says."""
        self.on_blame: Callable[[RecordBlamed], None] | None = None
        """This is not set during a replay or a trial, whose records have been reported before."""
        self._config, self._generators, self._show_progress = config, generators, show_progress
        self._skips = config.record_pauses is not None and not config.in_process_group
        self._steps: weakref.WeakSet[MappingStep] = weakref.WeakSet()

    def open(self, dataset: Any) -> Iterator[Any]:
        """Return an iterator over this process's own copy of the dataset."""
        for index in list(webdataset_stages.mapping_stages(dataset)):
            self.has_steps = True
            if self._skips:
                dataset.pipeline[index] = functools.partial(self._run_stage, dataset.pipeline[index])
        return self._in_place_of_map(iter(dataset))

    @property
    def has_read_ahead(self) -> bool:
        return any(step.has_read_ahead for step in self._steps)

    def _run_stage(self, stage: Callable[[Any], Iterable[Any]], records: Iterable[Any]) -> MappingStep:
        return self._step(lambda record: list(stage([record])), iter(records))

    def _in_place_of_map(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if type(iterator) is not map or len(parts := iterator.__reduce__()[1]) != 2:
            return iterator
        self.has_steps = True
        function: Any = parts[0]
        records: Any = parts[1]
        if not self._skips:
            return iterator
        return self._step(lambda record: [function(record)], self._in_place_of_map(records))

    def _step(self, apply: Apply, records: Iterator[Any]) -> MappingStep:
        self._steps.add(step := MappingStep(apply, records, self))
        return step

    def capture(self) -> RandomState:
        return self._generators.capture_with_global()

    def restore(self, state: RandomState) -> None:
        if state != self.capture():
            self._generators.rewind_with_global(state)

    def is_listed(self, error: Exception) -> bool:
        if isinstance(error, (StopIteration, *self._config.retry_exceptions)):
            return False
        return any(isinstance(one, self._config.skip_exceptions) for one in (error, webdataset_stages.original(error)))

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self._show_progress()
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _SECONDS_BETWEEN_SIGNS))
            self._show_progress()

    def leave_out(self, record: Any, number: int, error: Exception) -> None:
        if self.on_blame is not None:
            failure = exceptions.describe(webdataset_stages.original(error), None, [], "fetch", None)
            value = _short(record) if isinstance(record, str | int) else failure.sample_name
            name = webdataset_stages.name_of(record) or ", ".join(filter(None, [f"record {number} of its step", value]))
            failure = dataclasses.replace(failure, sample_name=name)
            self.on_blame(RecordBlamed(failure, records_read=(number + 1) * self._config.num_workers))


def _short(value: str | int) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = 200
    return shortener.repr(value)
