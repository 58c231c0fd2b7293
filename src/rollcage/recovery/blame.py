"""Tests whether a failure is one sample's fault. The loader, `scan` and `why` all blame samples through here.

The suspect and a control are loaded in turn, each in a fresh process. A control comes first and last, so that an
outage which begins or ends meanwhile is not taken for the suspect's fault. Only the same failure counts against the
suspect, and it is cleared if it loads even once. Between two of its failures, `outages` looks for an outage that spares
the control. Where the failure has no position in the batch, `bisection` finds the suspect first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollcage.records import messages, words
from rollcage.records.failure import Failure
from rollcage.records.keys import distinct, identity
from rollcage.records.verdict import TrialCount
from rollcage.recovery import bisection
from rollcage.recovery.outages import OutageCheck, Survey, sign_of_outage

Keys = list[Any]
Run = Callable[[list[Keys]], list[Failure | None]]
"""A function that loads each list of keys in a trial of its own, all at once, and returns how each one failed."""

LONG_EPOCH = 1_000_000
"""An epoch is taken to have so many samples where its size is not known."""
_LEAST_REPEATS, _MOST_REPEATS = 3, 20
_REPEATS_OF_A_COMBINATION = 10
_TOLERATED_MISTAKES = 1e-4
"""The expected number of good samples that are blamed in an epoch."""
_CONTROLS_TRIED = 3
_HANGS_AT_ONCE = 7
_FEWEST_COMPARED, _COMPARED = 3, 8
"""A sample that fits no batch is compared with about so many others."""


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
    outage_check: OutageCheck = field(default_factory=OutageCheck)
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
    """Whether the culprit needs no particular companions to fail, and so is bad outside this batch too."""
    fits_no_batch: bool = False
    """Whether the culprit loads by itself, and fails when it is collated with others that collate together."""
    control: Keys | None = None
    """Samples that were seen to load."""
    everything_fails: bool = False
    """Whether other samples fail too, as in an outage."""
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


def blame(request: BlameRequest, run: Run, survey: Survey | None = None) -> BlameResult:
    """Find out by trials whether one of the suspects is at fault. Without `survey`, each sample gets its own trial."""
    trials: list[tuple[Keys, Failure | None]] = []

    def run_and_record(batches: list[Keys]) -> list[Failure | None]:
        failures = run(batches)
        trials.extend(zip(batches, failures, strict=True))
        return failures

    result = _search(request, run_and_record, survey or (lambda keys: (run([[key]])[0] for key in keys)))
    return replace(result, suspects=request.suspects, trials=trials)


def _search(request: BlameRequest, run: Run, survey: Survey) -> BlameResult:
    if not (controls := _controls(request)[:_CONTROLS_TRIED]):
        return BlameResult(text="There is no other sample to compare it with, so none was blamed.")
    if request.failure.stage == "fetch" and len(controls[0]) > 1:  # Each whole batch may have a bad sample of its own.
        controls.append(controls[0][:1] * len(controls[0]))
    turns = [controls[:1], controls[1:]] if request.failure.kind == "hang" else [[control] for control in controls]
    outcomes = itertools.chain.from_iterable(map(run, turns))
    for failed, (control, failure) in enumerate(zip(controls, outcomes, strict=False)):
        if failure is None:
            # Each control that failed is a sign of deaths that come by chance.
            return _Search(request, run, survey, control, request.repeats + 2 * failed).conclude()
    return BlameResult(text="Other samples fail in a fresh worker too, so none was blamed.", everything_fails=True)


def _controls(request: BlameRequest) -> list[Keys]:
    """Return the controls to try, each with as many samples as there are suspects."""
    suspects, size = request.suspects, len(request.suspects)
    if size == 1:
        return [[key] for key in distinct(key for keys in request.controls for key in _without(keys, suspects)[:1])]
    # A batch that shares a sample with the suspects is still another batch.
    batches = [distinct(keys) for keys in request.controls if keys and identity(keys) != identity(suspects)]
    # A collate_fn may fail on a sample that comes twice, so a control repeats samples only if nothing else is left.
    whole, short = ([keys for keys in batches if (len(keys) >= size) is wanted] for wanted in (True, False))
    mixed = _without(distinct(itertools.chain(*short)), suspects)
    return [
        list(itertools.islice(itertools.cycle(keys), size))
        for keys in (*whole, *[mixed] * (len(mixed) >= size), *short)
    ]


def _without(keys: Sequence[Any], unwanted: Keys) -> Keys:
    names = set(map(identity, unwanted))
    return [key for key in keys if identity(key) not in names]


class _Search:
    """Narrows the suspects down to those that the failure needs, and confirms them against a control that loads."""

    def __init__(self, request: BlameRequest, run: Run, survey: Survey, control: Keys, repeats: int) -> None:
        self._request = request
        self._run = run
        self._survey = survey
        self._control = control
        self._repeats = repeats
        # Each trial that hangs costs the whole time limit, so those run together. Others might disturb each other.
        self._at_once = _HANGS_AT_ONCE if request.failure.kind == "hang" else 1

    def conclude(self) -> BlameResult:
        size = len(self._request.suspects)
        if self._at_once > 1 and (outage := self._outage()):
            return outage
        if size == 1:
            return self._confirm([0])
        if not self._fail([list(range(size))])[0]:
            return self._nobody("The same batch did not fail that way in a fresh worker.")
        return self._confirm(bisection.needed(size, self._fail, self._at_once))

    def _is_repeat(self, failure: Failure | None) -> bool:
        # A lock that another process holds, or has held when it died, says nothing about the sample.
        return failure is not None and self._request.failure.is_like(failure) and not failure.awaits_shared_lock

    def _keys(self, members: list[int], padded: bool) -> Keys:
        suspects = self._request.suspects
        own = [suspects[index] for index in members]
        if not padded:
            return own
        others = itertools.cycle(_without(self._control, own) or self._control)
        return [key if index in members else next(others) for index, key in enumerate(suspects)]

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
        return [self._is_repeat(failure) for _, failure in self._outcomes(groups)]

    def _confirm(self, members: list[int]) -> BlameResult:
        suspect = self._keys(members, padded=False)
        if len(members) < len(self._request.suspects):
            ((suspect, _),) = self._outcomes([members])
        if len(members) > 1 and self._outcomes([members[:-1]])[0][1] is not None:
            return self._nobody("The batch fails in a fresh worker, but not for any one sample's fault.")
        if cleared := self._alternate(suspect, self._repeats):
            return cleared
        times = self._times(self._repeats)
        if len(members) == 2 and (odd := self._odd_one(members)) is not None:
            text = f"It {times} in a fresh worker, when collated with samples that collate without it."
            return BlameResult(text=text, culprit=odd, alone=True, fits_no_batch=True, control=self._control)
        # A long batch often fails by chance, and bisection then ends at a combination of its samples.
        if len(members) > 1 and self._repeats < _REPEATS_OF_A_COMBINATION:
            if cleared := self._alternate(suspect, _REPEATS_OF_A_COMBINATION - self._repeats):
                return cleared
            times = self._times(_REPEATS_OF_A_COMBINATION)
        *companions, culprit = members
        others = words.key_list([self._request.suspects[index] for index in companions])
        company = f"in a batch with {others}" if companions else "alone" if len(suspect) == 1 else "among good samples"
        return BlameResult(
            text=f"It {times} {company} in a fresh worker, where other samples load.",
            culprit=culprit,
            alone=not companions,
            companions=tuple(companions),
            control=self._control,
        )

    def _times(self, repeats: int) -> str:
        return f"{messages.verb(self._request.failure.kind)} {repeats} times of {repeats}"

    def _alternate(self, suspect: Keys, repeats: int) -> BlameResult | None:
        """Try the suspect and the control in turn. Returns the result if that clears the suspect."""
        # The control is as short as the suspect, because a collate_fn may crash on any short batch.
        control = self._control[: len(suspect)]
        turns = [suspect, control] * repeats
        plan = [turns] if self._at_once > 1 else [[keys] for keys in turns]
        for number, batches in enumerate(plan):
            if number == 1 and self._at_once == 1 and (outage := self._outage()):
                return outage
            failures = self._run(batches)
            for keys, failure in zip(batches, failures, strict=True):
                if keys is control and failure is not None:
                    return self._nobody("Another sample failed in a fresh worker too, so none was blamed.")
                if keys is suspect and not self._is_repeat(failure):
                    how = "It loads" if failure is None else "It fails in another way"
                    return self._nobody(f"{how} in a fresh worker, so it was not blamed.")
            # Trials that were at work side by side may have slowed each other past the limit.
            if len(batches) > 1 and any(failure and failure.was_active for failure in failures):
                plan.append([suspect])
        return None

    def _outage(self) -> BlameResult | None:
        request, check = self._request, self._request.outage_check
        # A sample that is loaded alone shows nothing about a failure in a later stage.
        if not request.failure.may_be_outage:
            return None
        others = {name: _without(getattr(check, name), request.suspects) for name in ("loaded", "coming", "elsewhere")}
        sign = sign_of_outage(replace(check, **others), request.failure, self._survey)  # type: ignore[arg-type]
        return None if sign is None else BlameResult(text=f"{sign}, so none was blamed.", everything_fails=True)

    def _odd_one(self, pair: list[int]) -> int | None:
        """Return which of two suspects that fail together also fails with ordinary samples, if only one does.

        Samples of other batches are asked first. Where the sampler groups samples by their shape, those fit neither of
        the two, and the rest of the batch decides.
        """
        request, keys = self._request, self._keys(pair, padded=False)
        if request.failure.stage == "fetch":
            return None
        size = len(request.suspects) - 1
        for candidates in (itertools.chain(self._control, *request.controls), request.suspects):
            others = _without(distinct(candidates), keys)[: max(_COMPARED, 2 * size)]
            groups = [others[at : at + size] for at in range(0, max(1, len(others) - size + 1), size)]
            votes = [self._odd_with(group, keys) for group in groups if len(others) >= _FEWEST_COMPARED]
            # Where samples come in several shapes, a few that happen to agree must not make another look odd.
            if found := set(votes) - {None}:
                odd = found.pop()
                return pair[odd] if odd is not None and not found and 2 * votes.count(odd) >= len(votes) else None
        return None

    def _odd_with(self, others: Keys, pair: Keys) -> int | None:
        """Return which of the pair fails with these samples, if the other loads with them."""
        failures = [self._run([[*others, key]])[0] for key in pair]
        return next((at for at in (0, 1) if self._is_repeat(failures[at]) and failures[1 - at] is None), None)

    def _nobody(self, text: str) -> BlameResult:
        return BlameResult(text=text, control=self._control)
