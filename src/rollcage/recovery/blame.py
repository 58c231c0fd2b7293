"""Tests whether a failure is one sample's fault. The loader, `scan` and `why` all blame samples through here.

The suspect and a control are loaded in turn, each in a fresh process. A control comes first and last, so that an
outage which begins or ends meanwhile is not taken for the suspect's fault. Only the same failure counts against the
suspect, and it is cleared if it loads even once. Where the failure has no position in the batch, bisection finds the
suspect first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollcage.records import messages, words
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.records.verdict import TrialCount

Keys = list[Any]
Run = Callable[[list[Keys]], list[Failure | None]]
"""A function that loads each list of keys in a trial of its own, all at once, and returns how each one failed."""

_LEAST_REPEATS, _MOST_REPEATS = 3, 20
_TOLERATED_MISTAKES = 1e-4
"""The expected number of good samples that are blamed in an epoch."""
_CONTROLS_TRIED = 3
_HANGS_AT_ONCE = 7
_MOST_COMPANIONS = 3


def repeats_needed(unexplained_deaths: int, attempts: int, attempts_per_epoch: int) -> int:
    """Return how often a suspect must fail, given how often workers die through no sample's fault."""
    rate = min(0.5, unexplained_deaths / max(1, attempts))
    if not rate:
        return _LEAST_REPEATS
    # A good sample is blamed if the first death and every repeat all come by chance.
    needed = math.log(_TOLERATED_MISTAKES / max(1, attempts_per_epoch)) / math.log(rate) - 1
    return max(_LEAST_REPEATS, min(_MOST_REPEATS, math.ceil(needed)))


@dataclass(frozen=True, kw_only=True)
class BlameRequest:
    """A failure, the samples that may have caused it, and the samples to compare them with."""

    failure: Failure
    suspects: Keys
    """The one sample that was being fetched, or else the whole batch."""
    controls: Sequence[Keys]
    """Batches to take a control from. Those that are known to load come first. They may include suspects."""
    untouched: Sequence[Any] = ()
    """Samples that have not been loaded yet. Behind a cache, an outage spares the controls but not these."""
    repeats: int = _LEAST_REPEATS


@dataclass(frozen=True, kw_only=True)
class BlameResult:
    """Whom the trials blame, if anyone, and the trials themselves."""

    text: str
    """A sentence for the user that says what was found."""
    suspects: Sequence[Any] = ()
    culprit: int | None = None
    """The index of the blamed sample among the suspects."""
    companions: tuple[int, ...] = ()
    """The indices of the suspects that the culprit fails together with."""
    alone: bool = False
    """Whether the culprit fails by itself, and so is bad outside this batch too."""
    control: Keys | None = None
    """Samples that were seen to load."""
    everything_fails: bool = False
    trials: Sequence[tuple[Keys, Failure | None]] = ()
    """The keys that each trial loaded, and how it failed."""

    @property
    def blamed(self) -> Keys:
        """The keys of the companions, and then that of the culprit."""
        return [] if self.culprit is None else [self.suspects[index] for index in (*self.companions, self.culprit)]

    def trial_counts(self) -> list[TrialCount]:
        """Sum up the trials for a verdict's table."""
        subject = self.blamed or self.suspects
        wanted = set(map(identity, subject))
        rows: dict[str, list[bool]] = {}
        for keys, failure in self.trials:
            present = set(map(identity, keys))
            if present == wanted:
                company = "alone" if len(wanted) == 1 else "together"
                changed = f"{words.samples(subject)} {company}, in a fresh worker"
            elif present & wanted:
                changed = f"part of the batch with {'it' if len(wanted) == 1 else 'some or all of them'}"
            else:
                changed = "other samples, in a fresh worker"
            rows.setdefault(changed, []).append(failure is not None)
        return [TrialCount(changed, sum(failed), len(failed)) for changed, failed in rows.items()]


def blame(request: BlameRequest, run: Run) -> BlameResult:
    """Find out by trials whether one of the suspects is at fault."""
    trials: list[tuple[Keys, Failure | None]] = []

    def run_and_record(batches: list[Keys]) -> list[Failure | None]:
        failures = run(batches)
        trials.extend(zip(batches, failures, strict=True))
        return failures

    return replace(_search(request, run_and_record), suspects=request.suspects, trials=trials)


def _search(request: BlameRequest, run: Run) -> BlameResult:
    if not (controls := _controls(request)):
        return BlameResult(text="There is no other sample to compare it with, so none was blamed.")
    turns = [controls[:1], controls[1:]] if request.failure.kind == "hang" else [[control] for control in controls]
    outcomes = itertools.chain.from_iterable(map(run, turns))
    for failed, (control, failure) in enumerate(zip(controls, outcomes, strict=False)):
        if failure is None:
            if _all_fail(_without(request.untouched, request.suspects)[:_CONTROLS_TRIED], run):
                text = "The samples after it fail too, as in an outage of the storage, so none was blamed."
                return BlameResult(text=text, everything_fails=True)
            # Each control that failed is a sign of deaths that come by chance.
            return _Search(request, run, control, request.repeats + 2 * failed).conclude()
    return BlameResult(text="Other samples fail in a fresh worker too, so none was blamed.", everything_fails=True)


def _controls(request: BlameRequest) -> list[Keys]:
    """Return the controls to try, each with as many samples as there are suspects."""
    suspects = request.suspects
    if len(suspects) == 1:
        batches = [_without(keys, suspects) for keys in request.controls]
    else:  # A batch that shares a sample with the suspects is still another batch.
        batches = [keys for keys in request.controls if identity(keys) != identity(suspects)]
    return [list(itertools.islice(itertools.cycle(keys), len(suspects))) for keys in batches if keys][:_CONTROLS_TRIED]


def _without(keys: Sequence[Any], unwanted: Keys) -> Keys:
    names = set(map(identity, unwanted))
    return [key for key in keys if identity(key) not in names]


def _all_fail(keys: Keys, run: Run) -> bool:
    """Return whether there are at least two samples and all of them fail. A single one may simply be bad as well."""
    return len(keys) > 1 and run([[keys[0]]]) != [None] and None not in run([[key] for key in keys[1:]])


class _Search:
    """Narrows the suspects down to those that the failure needs, and confirms them against a control that loads."""

    def __init__(self, request: BlameRequest, run: Run, control: Keys, repeats: int) -> None:
        self._request = request
        self._run = run
        self._control = control
        self._repeats = repeats
        # Each trial that hangs costs the whole time limit, so those run together. Others might disturb each other.
        self._at_once = _HANGS_AT_ONCE if request.failure.kind == "hang" else 1

    def conclude(self) -> BlameResult:
        all_suspects = list(range(len(self._request.suspects)))
        if len(all_suspects) == 1:
            return self._confirm(all_suspects)
        if not self._fail([all_suspects])[0]:
            return self._nobody("The same batch did not fail that way in a fresh worker.")
        members = [last := self._last_needed(all_suspects, [])]
        while not self._fail([members])[0]:
            if len(members) > _MOST_COMPANIONS or not members[0]:
                members = all_suspects[: last + 1]
                break
            members.insert(0, self._last_needed(all_suspects[: members[0]], members))
        return self._confirm(members)

    def _last_needed(self, pool: list[int], given: list[int]) -> int:
        """Return the last member of the shortest start of `pool` that fails with `given`, as all of `pool` does."""
        passes, fails = 0, len(pool)
        while (gap := fails - passes) > 1:
            parts = min(gap, self._at_once + 1)
            lengths = [passes + gap * part // parts for part in range(1, parts)]
            for length, failed in zip(lengths, self._fail([pool[:n] + given for n in lengths]), strict=True):
                if failed:
                    fails = length
                    break
                passes = length
        return pool[fails - 1]

    def _keys(self, members: list[int], padded: bool) -> Keys:
        suspects = self._request.suspects
        if padded:
            return [key if index in members else self._control[index] for index, key in enumerate(suspects)]
        return [suspects[index] for index in members]

    def _outcomes(self, groups: list[list[int]]) -> list[tuple[Keys, Failure | None]]:
        """Load each group. A collate_fn that refuses a short batch gets it filled up from the control."""
        results = []
        batches = [self._keys(group, padded=False) for group in groups]
        for group, keys, failure in zip(groups, batches, self._run(batches), strict=True):
            refused = failure is not None and failure.kind == "exception" and not self._request.failure.is_like(failure)
            if refused and len(group) < len(self._request.suspects):
                keys = self._keys(group, padded=True)
                (failure,) = self._run([keys])
            results.append((keys, failure))
        return results

    def _fail(self, groups: list[list[int]]) -> list[bool]:
        return [self._request.failure.is_like(failure) for _, failure in self._outcomes(groups)]

    def _confirm(self, members: list[int]) -> BlameResult:
        suspect = self._keys(members, padded=False)
        if len(members) < len(self._request.suspects):
            ((suspect, _),) = self._outcomes([members])
        if len(members) > 1 and self._outcomes([members[:-1]])[0][1] is not None:
            return self._nobody("The batch fails in a fresh worker, but not for any one sample's fault.")
        # The control is as short as the suspect, because a collate_fn may crash on any short batch.
        control = self._control[: len(suspect)]
        rounds = [[suspect, control]] * self._repeats
        plan = [list(itertools.chain(*rounds))] if self._at_once > 1 else [[keys] for pair in rounds for keys in pair]
        for batches in plan:
            for keys, failure in zip(batches, self._run(batches), strict=True):
                if keys is control and failure is not None:
                    return self._nobody("Another sample failed in a fresh worker too, so none was blamed.")
                if keys is suspect and not self._request.failure.is_like(failure):
                    how = "It loads" if failure is None else "It fails in another way"
                    return self._nobody(f"{how} in a fresh worker, so it was not blamed.")
        *companions, culprit = members
        others = words.key_list([self._request.suspects[index] for index in companions])
        company = f"in a batch with {others}" if companions else "alone" if len(suspect) == 1 else "among good samples"
        times = f"{messages.verb(self._request.failure.kind)} {self._repeats} times of {self._repeats}"
        return BlameResult(
            text=f"It {times} {company} in a fresh worker, where other samples load.",
            culprit=culprit,
            alone=not companions,
            companions=tuple(companions),
            control=self._control,
        )

    def _nobody(self, text: str) -> BlameResult:
        return BlameResult(text=text, control=self._control)
