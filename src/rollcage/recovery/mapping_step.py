"""Applies a function to each record of a stream, and leaves out a record that is to blame for a listed exception.

A generator that has raised is finished, so nothing in it can be tried again. A mapping step can, because its function
and its input are at hand. A record that has been passed over cannot be brought back, so all the evidence comes first.

The generators are left as after one attempt for a record that is delivered, and as after none for one that is left out.
So a replay gives the same records, whether or not it meets the same passing errors.

Some functions cannot be called twice on a record: a filter that drops what it has seen, or one that changes the values
inside. If a repeat shows that, the exception is let through, and trials in new processes decide instead.
"""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from rollcage.recovery.blame import LONG_EPOCH, repeats_needed
from rollcage.recovery.outages import Counts
from rollcage.recovery.sample_loop import Generators

_NEIGHBOURS = 8
"""So many records before a suspect are tried, and so many after it. It is also the least number of repeats."""
_UNUSUAL = 0.01

Apply = Callable[[Any], list[Any]]
"""A function that returns what a step makes of one record, which is one result or none."""
LeaveOut = Callable[[Any, int, Exception], None]
"""A function that is told of each record that is left out, with its number and its exception."""


class Host(Generators, Protocol):
    """Does for a mapping step whatever needs the policy, a clock or the training process."""

    pauses: tuple[float, ...]
    """The seconds to wait before each retry."""

    def is_listed(self, error: Exception) -> bool: ...

    def may_pass(self, error: Exception) -> bool:
        """Return whether the policy wants every retry to be made before a record is blamed for this exception."""

    def note_unexplained(self, error: Exception) -> None:
        """Note that this listed exception is let through, as no record could be blamed for it."""

    def wait(self, seconds: float) -> None:
        """Wait, and show that the process is not hung. This may raise in order to stop the step."""


class _NotRepeatable(BaseException):
    """The function does something else when it is called on a record for the second time."""


class MappingStep(Iterator[Any]):
    """Yields the results of `apply` for each record. Like `map`, it can go on after an exception."""

    def __init__(self, apply: Apply, records: Iterator[Any], host: Host, leave_out: LeaveOut, stands_in: bool) -> None:
        """With `stands_in`, the record before one that is left out is applied again, so that the count is the same."""
        self._apply, self._records, self._host, self._leave_out = apply, records, host, leave_out
        self._stands_in, self._owed = stands_in, 0
        self._loaded: deque[tuple[Any, Any]] = deque(maxlen=_NEIGHBOURS)
        """The latest records that have loaded, each with the state of the generators from which it did."""
        self._ahead: deque[Any] = deque()
        self._end: Exception | None = None
        """What the source has raised after the records in `_ahead`."""
        self._before: Any = None
        """The state of the generators from which the present record is to load."""
        self.is_examining = False
        self._tried = self._bad = self._by_chance = self._waited_through = 0

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._ahead or self._owed) or self._end is not None

    def __next__(self) -> Any:
        while True:
            record = self._take()
            self._tried += 1
            self._before = self._host.capture()
            try:
                results = self._apply(shallow_copy(record))
                self._loaded.append((record, self._before))
            except Exception as error:
                if not self._host.is_listed(error) or (settled := self._examined(record, error)) is None:
                    raise
                results = settled
            if results:
                return results[0]

    def _take(self) -> Any:
        if self._owed and self._loaded:
            self._owed -= 1
            return self._loaded[-1][0]
        if self._ahead:
            return self._ahead.popleft()
        if self._end is None:
            return next(self._records)
        end, self._end = self._end, None
        raise end

    def _examined(self, record: Any, error: Exception) -> list[Any] | None:
        self.is_examining = True
        try:
            if (settled := self._settle(record, error)) is None:
                self._host.note_unexplained(error)
            return settled
        except _NotRepeatable:
            self._attempt(record, self._before)  # This puts it in hand again, so that the trials know which it is.
            return None
        finally:
            self.is_examining = False

    def _settle(self, record: Any, error: Exception) -> list[Any] | None:
        """Return the record's results if it loads after all, none if it is left out, and None if the error stands."""
        for retry, pause in enumerate([0.0, *self._host.pauses]):
            self._host.wait(pause)
            outcome: list[Any] | Exception | bool = self._attempt(record, self._before)
            if not isinstance(outcome, list) and (retry == len(self._host.pauses) or not self._host.may_pass(error)):
                outcome = self._examine(record, error, has_waited=0 < retry == len(self._host.pauses))
            if isinstance(outcome, list):
                if not outcome:  # A filter may have remembered the attempt that failed.
                    raise _NotRepeatable
                self._by_chance += not pause
                return outcome
            self._host.restore(self._before)
            if outcome is True:
                self._bad += 1
                self._owed += self._stands_in
                self._leave_out(record, self._tried - 1, error)
                return []
        return None

    def _examine(self, record: Any, error: Exception, has_waited: bool) -> list[Any] | bool:
        """Return the record's results if it loads, and otherwise whether it is to blame."""
        if not (controls := list(self._loaded) or self._followers_that_load()):
            return False
        draws, repeats = self._before, max(_NEIGHBOURS, repeats_needed(self._by_chance, self._tried, LONG_EPOCH))
        for control in itertools.islice(itertools.cycle(controls), repeats):
            if isinstance(other := self._outcome_of(*control), Exception):
                if type(other) is not type(error):  # An outage would have failed it in the same way.
                    raise _NotRepeatable
                return False
            outcome, draws = self._attempt(record, draws), self._host.capture()
            if isinstance(outcome, list):
                # A replay that does not meet this error uses the first draws, so those are preferred.
                if isinstance(first := self._attempt(record, self._before), list):
                    return first
                self._host.restore(draws)
                return outcome
            if not _is_same(outcome, error):
                return False
        if not self._is_no_outage(has_waited):
            return False
        outcome = self._attempt(record, self._before)  # An outage may have ended just before the followers were tried.
        return outcome if isinstance(outcome, list) else _is_same(outcome, error)

    def _is_no_outage(self, has_waited: bool) -> bool:
        """Return whether the records that follow rule out an outage that a cache hides from the controls."""
        loading = len(self._followers_that_load())
        if not self._ahead:
            return has_waited and isinstance(self._end, StopIteration)
        if loading and has_waited:  # The failures among these have outlasted the pauses too.
            self._waited_through = self._tried + len(self._ahead)
        chance = Counts(self._tried, self._bad + 1).chance_of(len(self._ahead) - loading, len(self._ahead))
        return bool(loading) and (chance >= _UNUSUAL or self._tried <= self._waited_through)

    def _followers_that_load(self) -> list[tuple[Any, Any]]:
        self._host.restore(self._before)
        while len(self._ahead) < _NEIGHBOURS and self._end is None:
            self._host.wait(0.0)
            try:
                self._ahead.append(next(self._records))
            except Exception as end:
                self._end = end
        self._before = self._host.capture()  # What the source has drawn for these records stays drawn.
        outcomes = [(record, self._outcome_of(record, self._before)) for record in self._ahead]
        kept = [record for record, outcome in outcomes if isinstance(outcome, list) and outcome]
        if kept and self._outcome_of(kept[0], self._before) == []:  # It would be dropped when its turn came.
            raise _NotRepeatable
        return [(record, self._before) for record, outcome in outcomes if isinstance(outcome, list)]

    def _attempt(self, record: Any, state: Any) -> list[Any] | Exception:
        self._host.restore(state)
        return self._apply_to_copy(record, shallow_copy)

    def _outcome_of(self, record: Any, state: Any) -> list[Any] | Exception:
        """Return the results of another record, if need be from a second attempt, or else its exception."""
        self._host.restore(state)
        # The function may change the record's values in place, and they are part of some batch.
        if isinstance(outcome := self._apply_to_copy(record, copy.deepcopy), Exception):
            outcome = self._apply_to_copy(record, copy.deepcopy)
            self._by_chance += isinstance(outcome, list)
        return outcome

    def _apply_to_copy(self, record: Any, copy_of: Callable[[Any], Any]) -> list[Any] | Exception:
        self._host.wait(0.0)
        try:
            return self._apply(copy_of(record))
        except Exception as error:
            return error


def shallow_copy(record: Any) -> Any:
    """Return a copy of a dict or a list, whose fields a step may change, and any other record as it is."""
    return copy.copy(record) if isinstance(record, dict | list) else record


def _is_same(one: Exception, other: Exception) -> bool:
    return type(one) is type(other) and type(one.__cause__) is type(other.__cause__)
