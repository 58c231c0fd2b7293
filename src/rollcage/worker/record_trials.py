"""Does a child process's part in blaming a record of a stream, which has no key to be loaded by.

One process replays the stream up to the suspect, and sends copies of it and of its neighbours. Each trial then opens
the stream afresh, and hands such a copy to the same step in place of the step's own records.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rollcage.records.streams import READ_AHEAD, RecordCopy, RecordPlace
from rollcage.worker.guards import Guard, Guards, unnamed
from rollcage.worker.status_page import Stopped

_BEFORE, _AFTER = 8, 16


class RecordCollector:
    """Watches the guards during a replay, and ends that when the suspect comes."""

    def __init__(self, guards: Guards, place: RecordPlace, position: int, send: Callable[[Any], None]) -> None:
        self._guards, self._place, self._position, self._send = guards, place, position, send
        self._recent: weakref.WeakKeyDictionary[Guard, deque[tuple[Any, int]]] = weakref.WeakKeyDictionary()

    def __call__(self, guard: Guard, record: Any, name: str) -> None:
        if guard.step != self._place.step:
            return
        recent = self._recent.setdefault(guard, deque(maxlen=_BEFORE))
        if not self._is_suspect(self._guards.marks.place_of_next(guard.step, name, guard.number)):
            recent.appendleft((guard.kind.detached(record), guard.number))
            return
        self._guards.observer = None
        suspect = self._guards.describe(guard.step, guard.kind, record, guard.number)
        self._send((suspect, _copy(guard, record, guard.number), [_copy(guard, *one) for one in recent]))
        # Each is sent at once, since reading the next may fail too.
        with contextlib.suppress(Exception):
            for number, follower in enumerate(itertools.islice(guard.records, _AFTER), guard.number + 1):
                self._send(_copy(guard, follower, number))
        self._send(None)
        raise Stopped

    def _is_suspect(self, place: RecordPlace) -> bool:
        wanted = self._place
        if wanted.on_main_thread and wanted.number != READ_AHEAD:
            return place == wanted and self._guards.position == self._position
        # Another thread runs ahead of the tasks, and its numbers begin anew where a state is loaded.
        return place.name == wanted.name and (bool(place.name) or place.number == wanted.number)


def _copy(guard: Guard, record: Any, number: int) -> RecordCopy:
    data = None
    with contextlib.suppress(Exception):
        data = pickle.dumps(guard.kind.detached(record))
    name = (guard.kind.names(record) or ("", ""))[1]
    return RecordCopy(guard.step, name or unnamed(number), guard.visit, number, data)


class RecordFeeder:
    """Puts copies of records in the place of one step's own, and ends the trial once they have gone through."""

    def __init__(self, copies: Sequence[RecordCopy], redraw: Callable[[], None], on_passed: Callable[[], None]) -> None:
        self._copies, self._redraw, self._on_passed = copies, redraw, on_passed
        self._has_begun = False

    def records_for(self, step: int, visit: int, own: Iterator[Any], needs_its_visit: bool) -> Iterator[Any]:
        """Return what a step gets in this trial.

        The code after a step may depend on which iterator it is reading, as on a file that is open. Then the earlier
        iterators come to nothing, which brings the pipeline to the right one without reading them.
        """
        if step != self._copies[0].step:
            return own
        if self._has_begun or (needs_its_visit and visit < self._copies[0].visit):
            return iter(())
        self._has_begun = True
        return self._feed(own)

    def _feed(self, own: Iterator[Any]) -> Iterator[Any]:
        read = 0
        for copy in sorted(self._copies, key=lambda copy: copy.number):
            if copy.data is not None:
                record = pickle.loads(copy.data)
            else:
                record, read = next(itertools.islice(own, copy.number - read, None)), copy.number + 1
            self._redraw()
            yield record
        self._on_passed()
        raise Stopped
