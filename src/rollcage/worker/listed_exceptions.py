"""Runs the sample loop in a worker whose policy lists exceptions, and tells the training process what it has found."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from rollcage.dataset import random_state, sample_names
from rollcage.records import protocol
from rollcage.records.protocol import RandomState, WorkerConfig
from rollcage.recovery.events import Finding, Raised
from rollcage.recovery.sample_loop import Routine, SampleLoop
from rollcage.transport.tasks import TaskPickler, is_batch, keys_in, with_keys
from rollcage.worker import exceptions
from rollcage.worker.fetch import Fetcher
from rollcage.worker.new_generators import first_states
from rollcage.worker.replies import ReplyWriter
from rollcage.worker.status_page import FETCH, POSITION, STAGE, STOP, Stopped, show_progress

_State = tuple[RandomState, dict[int, bytes]]
"""This has the tracked generators, and by their numbers those that the task in hand has made."""


def fetch_with(
    loop: SampleLoop,
    dataset: Any,
    read: Callable[[Any], Any] | None,
    task: Any,
    batched: bool,
    batch: object,
    may_edit: bool,
) -> Any:
    """Do as `fetch_samples` does, through the sample loop."""
    if not batched:
        return loop.fetch(lambda key: dataset[key], [task], batch, may_edit)[0]
    if read is not None:
        return loop.fetch(read, list(task), batch, may_edit)
    keys = keys_in(task, batched)

    def read_all(wanted: list[Any]) -> Any:
        return dataset.__getitems__(task if wanted is keys else with_keys(task, wanted, batched))

    return loop.fetch_in_bulk(read_all, keys, may_edit and is_batch(task, batched))


class ListedExceptions:
    """Fetches the samples of a worker's tasks, and is the `Generators` and the `Progress` of its loop."""

    def __init__(self, config: WorkerConfig, fetcher: Fetcher, status: memoryview, replies: ReplyWriter) -> None:
        self.edited: bytes | None = None
        """This is the latest task as it was loaded, if the loop has left samples out of it."""
        self._config, self._fetcher, self._status, self._replies = config, fetcher, status, replies
        self._serial = 0
        self._loop = SampleLoop(config.skip_exceptions, config.retry_exceptions, self, self)

    def capture(self) -> _State:
        young = (
            {number: random_state.reader_of(one)() for one, number, _ in self._young()} if first_states.by_id else {}
        )
        return self._fetcher.generators.capture_with_global(), young

    def restore(self, state: _State) -> None:
        """Put the generators back. One that has been made since gets the state in which it began."""
        if state != self.capture():
            self._fetcher.generators.rewind_with_global(state[0])
            for generator, number, first in self._young():
                random_state.set_state(generator, state[1].get(number, first))

    def _young(self) -> list[tuple[Any, int, bytes]]:
        """Return each generator that the task in hand has made, with its number and its first state."""
        made = self._fetcher.generators.made_here()
        return [(one, *first_states.by_id[id(one)]) for one in made if id(one) in first_states.by_id]

    def at(self, position: int) -> None:
        if self._status[STOP]:
            raise Stopped
        self._status[POSITION] = position

    def again(self) -> None:
        show_progress(self._status)

    def set_routine(self, routine: Routine | None) -> None:
        self._loop.set_routine(routine)

    def fetch(self, serial: int, may_edit: bool, task: Any) -> Any:
        """Return the samples of a task. What was left out is reported before they are collated."""
        self._status[STAGE], self._status[POSITION] = FETCH, -1
        if serial != self._serial:
            self._serial, first_states.is_on, first_states.by_id = serial, True, {}
        loop, fetcher = self._loop, self._fetcher
        try:
            return fetch_with(loop, fetcher.dataset, fetcher.read, task, self._config.batched, serial, may_edit)
        finally:
            if loop.found:
                self._report(serial, task)

    def _report(self, serial: int, task: Any) -> None:
        loop, dataset = self._loop, self._fetcher.dataset
        events = [
            Raised(exceptions.describe(one.error, dataset, one.keys, "fetch", one.row), finding=one.finding)
            for one in loop.found
        ]
        if any(one.finding.blames for one in loop.found):
            self.edited = TaskPickler().dumps(with_keys(task, loop.keys, self._config.batched))
        loop.found.clear()
        self._replies.send(protocol.FOUND, body=(serial, events, self.edited))

    def take_finding(self) -> Finding:
        return self._loop.take_finding()

    def recheck(self, tasks: list[bytes]) -> None:
        """Load these tasks of one blamed sample each, and reply with how each went and what it is called."""
        first_states.by_id = {}
        fetcher, state, outcomes = self._fetcher, self.capture(), []
        for task in map(pickle.loads, tasks):
            self.again()
            (key,) = keys_in(task, self._config.batched)
            failure = None
            try:
                fetcher.fetch(task)
            except Exception as error:
                failure = exceptions.in_brief(error, "fetch")
            outcomes.append((key, failure, sample_names.look_up(fetcher.dataset, key).text()))
        self.restore(state)
        self._replies.send(protocol.RECHECKED, body=outcomes)
