"""Fetches the samples of a batch where the policy lists exceptions, in the process that loads them.

The generators' states are noted before each sample. So after an exception the loop goes on from that sample, and gives
the same batch as a loop that had been given the final keys from the start.

Trials in fresh processes would halve the speed of data in which one sample in a hundred raises. Once trials have blamed
the first such sample, the loop gets a `Routine`, and blames further ones of that kind by itself: samples that have been
delivered must still load, the suspect must then raise again, and failures must not come much faster than they have. In
any doubt the exception is left to the trials. The controls are never samples that are yet to be delivered, because a
dataset may change its records as it reads them. A sample that has been blamed before needs no controls.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from rollcage.records.exception_types import kind_of
from rollcage.records.keys import distinct, identity
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import LONG_EPOCH, Keys, repeats_needed
from rollcage.recovery.events import Finding
from rollcage.recovery.outages import SAMPLES_PER_CONTROL, SURVEYED, Counts

_RARE = 1 / 2000
"""Below this share of bad samples, one that no sample follows in its batch gets the trials."""
_UNUSUAL = 0.02
"""Failures that come so close together with less than this chance get all the controls."""
_TRIALS_PER_SAMPLE = 1e-6
"""Failures that are even less likely get the trials, which then come this often without any outage."""
_REPEATS, _REPEATS_WITH_DRAWS, _BATCH_REPEATS_WITH_DRAWS = 2, 3, 8

Exceptions = tuple[type[Exception], ...]


class Routine(Struct, frozen=True, kw_only=True):
    """The permission to blame a sample for a listed exception without trials, and what the loader has seen so far."""

    mode: str | None
    """It is "skip" or "replace", or None if stand-ins have to come from other batches."""
    kinds: frozenset[str | None]
    """The kinds of exception that trials have confirmed. Another may come from the state of the process."""
    raised_before: frozenset[Hashable]
    """The `identity` of each sample that stands blamed for an exception."""
    batches: int
    left_out: int
    unexplained: int
    expects_runs: bool = False
    """Whether many bad samples in a row have turned out to be damage, and not an outage."""


class Generators(Protocol):
    """Reads and sets the states of all the random generators that the dataset uses."""

    def capture(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


class Progress(Protocol):
    """Tells a watcher which sample is being loaded. Its methods may raise in order to stop the loop."""

    def at(self, position: int) -> None:
        """Note that the sample at this position is next. The position is -1 for a sample from another batch."""

    def again(self) -> None:
        """Note that one more load begins at the same position."""


class Found(NamedTuple):
    """An exception that the loop has dealt with by itself."""

    error: Exception
    keys: Keys
    """The batch's keys as they were at that time."""
    row: int | None
    """This is None if the batch has raised as a whole."""
    finding: Finding


def _place_of(edit: BatchEdit, row: int) -> int:
    """Return where a row's sample stands among the keys that the loop was given, which are all that a watcher knows."""
    key, position, is_stand_in = edit.rows[row]
    return min(edit.positions_of(key)) if is_stand_in else position


class SampleLoop:
    """Fetches one batch after another, and keeps what it has of a batch that raises."""

    def __init__(self, skipped: Exceptions, retried: Exceptions, generators: Generators, progress: Progress) -> None:
        self.keys: Keys = []
        """The keys of the latest batch, with the changes that the loop has made."""
        self.found: list[Found] = []
        """What the latest call has dealt with, in order. The caller reports and clears this."""
        self._finding = Finding.NONE
        self._skipped, self._retried, self._generators, self._progress = skipped, retried, generators, progress
        self._batch: object = None
        self._samples: list[Any] = []
        self._states: list[Any] = []
        """The generators before each of those samples, and before the next one."""
        self._delivered: deque[Any] = deque(maxlen=SURVEYED)
        self._routine: Routine | None = None
        self._start_counting()

    def set_routine(self, routine: Routine | None) -> None:
        if routine != self._routine:
            self._routine = routine
            self._start_counting()

    def _start_counting(self) -> None:
        self._tried = self._bad = self._passed = 0
        self._failed_at: deque[int] = deque(maxlen=SURVEYED)
        """How many samples had been tried at each of the latest failures."""

    def take_finding(self) -> Finding:
        """Return what is known about the exception that the latest call has raised."""
        finding, self._finding = self._finding, Finding.NONE
        return finding

    def fetch(self, read: Callable[[Any], Any], keys: Keys, batch: object, may_edit: bool) -> list[Any]:
        """Return the samples. If `batch` is that of a call which has raised, go on from where that got to."""
        self._finding = Finding.NONE
        if batch == self._batch and self._states:
            self._go_back(keys)
        else:
            self.keys, self._batch, self._samples, self._states = keys, batch, [], []
        samples, states, capture, at = self._samples, self._states, self._generators.capture, self._progress.at
        edit: BatchEdit | None = None
        while (row := len(samples)) < len(self.keys):
            states[row:] = [capture()]
            at(row if edit is None else _place_of(edit, row))
            self._tried += 1
            try:
                samples.append(read(self.keys[row]))
            except Exception as error:
                edit = self._deal_with(error, read, edit or BatchEdit.of(keys), may_edit)
        self._delivered.extend(self.keys)
        self._samples, self._states = [], []
        return samples

    def fetch_in_bulk(self, read_all: Callable[[Keys], Any], keys: Keys, may_edit: bool) -> Any:
        """Return the samples of a dataset that loads whole batches. To find bad ones, each is loaded alone."""
        self.keys, self._finding, before = keys, Finding.NONE, self._generators.capture()
        if may_edit and self._leaves_out_known(read_all):
            self._generators.restore(before)
        try:
            samples = read_all(self.keys)
        except self._skipped as error:
            self.keys = keys
            self.found.clear()
            self._finding = Finding.UNTESTED if self._routine is None else Finding.NONE
            if isinstance(error, self._retried) or not may_edit or self._routine is None:
                raise
            has_drawn = self._generators.capture() != before
            if not self._fetches_singly(read_all, keys):
                raise
            self._generators.restore(before)
            return self._fetch_again_in_bulk(read_all, error, has_drawn)
        self._tried += len(keys)
        self._delivered.extend(self.keys)
        return samples

    def _leaves_out_known(self, read_all: Callable[[Keys], Any]) -> bool:
        """Try alone each sample that has raised before, so that the batch does not fail. Returns whether any had."""
        known = self._routine.raised_before if self._routine else frozenset()
        if not known or known.isdisjoint(map(identity, self.keys)):
            return False
        edit = BatchEdit.of(self.keys)
        for key in distinct(key for key in edit.keys if identity(key) in known):
            row = list(map(identity, self.keys)).index(identity(key))
            self._progress.at(_place_of(edit, row))
            error = self._lasting_error(read_all, key)
            if error is not None and (new := self._without(edit, row)) is not None:
                self.found.append(Found(error, self.keys, row, Finding.AS_BEFORE))
                edit, self.keys = new, new.loaded_keys
        self._progress.at(-1)
        return True

    def _lasting_error(self, read_all: Callable[[Keys], Any], key: Any) -> Exception | None:
        """Return the exception of a sample that raises as before each time that it is loaded alone."""
        before, repeats = self._generators.capture(), 0
        while True:
            try:
                read_all([key])
                return None
            except Exception as error:
                if not self._is_as_before(error, key):
                    return None
                if repeats >= self._repeats(Finding.AS_BEFORE, has_drawn=self._generators.capture() != before):
                    return error
            repeats += 1
            self._progress.again()

    def _fetches_singly(self, read_all: Callable[[Keys], Any], keys: Keys) -> bool:
        """Return whether each sample either loads alone or has been left out."""
        try:
            self.fetch(lambda key: read_all([key]), keys, object(), may_edit=True)
        except Exception:  # A batch of one may be what has raised this, so it says nothing.
            self.keys, self._finding, self._samples, self._states = keys, Finding.NONE, [], []
            self.found.clear()
            self._progress.at(-1)
            return False
        self._progress.at(-1)
        return True

    def _fetch_again_in_bulk(self, read_all: Callable[[Keys], Any], error: Exception, has_drawn: bool) -> Any:
        """Load a batch whose samples load alone: first from the same random state, then with the draws that follow."""
        repeats = 0
        while True:
            try:
                samples = read_all(self.keys)
                break
            except self._skipped as again:
                if not self._is_only_skipped(again) or repeats >= _BATCH_REPEATS_WITH_DRAWS * has_drawn:
                    raise
            repeats += 1
            self._progress.again()
        if not self.found or (repeats and all(found.finding is not Finding.OTHER_DRAWS for found in self.found)):
            self._passed += 1
            self.found.append(Found(error, self.keys, None, Finding.OTHER_DRAWS if repeats else Finding.PASSED))
        return samples

    def _go_back(self, keys: Keys) -> None:
        """Keep the samples with which these keys begin too, and put the generators where they were after those."""
        pairs = zip(self.keys[: len(self._samples)], keys, strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: identity(pair[0]) == identity(pair[1]), pairs))
        self._generators.restore(self._states[same])
        del self._samples[same:], self._states[same + 1 :]
        self.keys = keys

    def _deal_with(self, error: Exception, read: Callable[[Any], Any], edit: BatchEdit, may_edit: bool) -> BatchEdit:
        """Get the sample after all, or return an edit without it, or raise."""
        row, finding = len(self._samples), Finding.NONE
        if self._is_only_skipped(error):
            finding = self._examine(error, read, edit, row)
            error, row = self._first_in_doubt(error, row) if finding is Finding.NONE else (error, row)
        if finding.blames and may_edit and (new := self._without(edit, row)) is not None:
            self.found.append(Found(error, self.keys, row, finding))
            self._go_back(new.loaded_keys)
            return new
        if finding in (Finding.PASSED, Finding.OTHER_DRAWS):
            self.found.append(Found(error, self.keys, row, finding))
            return edit
        self._finding = finding
        self._progress.at(row)
        try:
            raise error
        finally:
            del error  # Otherwise this frame and the exception would keep each other alive.

    def _is_only_skipped(self, error: Exception) -> bool:
        return isinstance(error, self._skipped) and not isinstance(error, self._retried)

    def _is_as_before(self, error: Exception, key: Any) -> bool:
        if self._routine is None or not self._is_only_skipped(error):
            return False
        return identity(key) in self._routine.raised_before and kind_of(error) in self._routine.kinds

    def _first_in_doubt(self, error: Exception, row: int) -> tuple[Exception, int]:
        """Undo the blame that this batch has given so far, and return its first exception that is now in doubt."""
        for number, found in enumerate(self.found):
            if found.finding is Finding.CONFIRMED and found.row is not None:
                del self.found[number:]
                self._go_back(found.keys)
                return found.error, found.row
        return error, row

    def _without(self, edit: BatchEdit, row: int) -> BatchEdit | None:
        """Return the edit that the rules will make too, or None if that takes more than this batch."""
        assert self._routine is not None
        edit = edit.with_bad(edit.positions_of(self.keys[row]))
        if self._routine.mode is None or len(edit.bad) == len(edit.keys):
            return None
        return edit.skipped() if self._routine.mode == "skip" else edit.replaced([])

    def _examine(self, error: Exception, read: Callable[[Any], Any], edit: BatchEdit, row: int) -> Finding:
        """Load the sample again: first from the same random state, and then with the draws that follow."""
        before = self._states[row]
        has_drawn = self._generators.capture() != before
        finding = self._finding_if_it_lasts(error, edit, row)
        if finding is Finding.CONFIRMED and not self._is_no_outage(read, row):
            return Finding.NONE
        self._generators.restore(before)
        self._progress.at(_place_of(edit, row))
        for number in range(self._repeats(finding, has_drawn)):
            self._progress.again()
            try:
                self._samples.append(read(self.keys[row]))
            except Exception as again:
                if type(again) is not type(error):
                    return Finding.NONE
            else:
                self._passed += 1
                return Finding.OTHER_DRAWS if number and has_drawn else Finding.PASSED
        self._bad += finding.blames
        self._failed_at.append(self._tried)
        return finding

    def _finding_if_it_lasts(self, error: Exception, edit: BatchEdit, row: int) -> Finding:
        if self._routine is None:
            return Finding.UNTESTED
        if not edit.suspects(row) or kind_of(error) not in self._routine.kinds:
            return Finding.NONE
        return Finding.AS_BEFORE if self._is_as_before(error, self.keys[row]) else Finding.CONFIRMED

    def _counts(self) -> Counts:
        assert self._routine is not None
        return Counts(self._routine.batches * len(self.keys) + self._tried, self._routine.left_out + self._bad)

    def _repeats(self, finding: Finding, has_drawn: bool) -> int:
        """Return how many more times a sample has to raise for this finding."""
        repeats = _REPEATS if finding is Finding.CONFIRMED else 1
        if self._routine and finding.blames and (by_chance := self._routine.unexplained + self._passed):
            repeats = repeats_needed(by_chance, self._counts().tried, LONG_EPOCH)
        return max(repeats, _REPEATS_WITH_DRAWS * has_drawn)

    def _is_no_outage(self, read: Callable[[Any], Any], row: int) -> bool:
        assert self._routine is not None
        gaps = [self._tried - earlier for earlier in reversed(self._failed_at)]
        near = [gap for gap in gaps if gap < SURVEYED and not self._routine.expects_runs]
        usual = Counts(self._counts().tried, self._counts().bad - len(near))
        chance = min((usual.chance_of(number, gap) for number, gap in enumerate(near, 1)), default=1.0)
        share = (usual.bad + 1) / (usual.tried + 2)
        if chance < min(_UNUSUAL, _TRIALS_PER_SAMPLE / share) or (share < _RARE and row == len(self.keys) - 1):
            return False
        if not self._delivered:  # In a process's first batch, the sample before this one has to do as the control.
            return row > 0
        wanted = SURVEYED if chance < _UNUSUAL else max(1, (gaps[0] if gaps else self._tried) // SAMPLES_PER_CONTROL)
        return self._all_load(read, self._controls()[:wanted])

    def _controls(self) -> Sequence[Any]:
        own = set(map(identity, self.keys))
        return [key for key in reversed(self._delivered) if identity(key) not in own]

    def _all_load(self, read: Callable[[Any], Any], keys: Sequence[Any]) -> bool:
        """Return whether there are keys and each of them loads, if need be at the second attempt."""
        self._progress.at(-1)
        for key in keys:
            for attempt in range(2):
                self._progress.again()
                try:
                    read(key)
                    break
                except Exception:
                    if attempt:
                        return False
        return bool(keys)
