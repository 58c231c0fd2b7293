"""Tests whether time, and not the sample, explains a failure.

A control shows an outage of the whole storage. It misses one that spares the control, because that lies on another
mount or in a cache. So many more samples are tried: some that have loaded before, of which none may fail now, and some
that have not been loaded yet, of which no more may fail than the bad samples so far would explain.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollcage.records.failure import Failure
from rollcage.records.keys import shown

Survey = Callable[[list[Any]], Iterable[Failure | None]]
"""A function that loads the samples one after the other, and yields how each failed. It may end early to save time."""

SURVEYED = 32
"""So many samples of each kind are tried. That finds an outage of an eighth of the data 99 times in 100."""
SAMPLES_PER_CONTROL = 64
"""Where many samples raise, a worker tries one control for so many good samples, so that it is not slowed."""
SURVEY_SECONDS = 3.0
"""Where samples are slow, fewer are tried, so that each kind takes about this long."""
SETTLED_SECONDS = 60.0
"""A sample that still fails this long after it was blamed is no longer suspected of having met an outage."""
DAMAGE_SECONDS = 600.0
"""If samples that never loaded go on failing through every retry, such failures count as damage for this long."""
SECONDS_BETWEEN_ROUNDS = 1.0
"""The samples that are due to be tried again are looked for this often."""
_FAILURES_IN_A_ROW = 6
_FALSE_ALARMS = 0.01


class Counts(NamedTuple):
    """How many samples have been tried so far, and how many of those were bad."""

    tried: int = 0
    bad: int = 0

    def chance_of(self, failures: int, samples: int) -> float:
        """Return the chance that at least so many of the next samples are bad, if the data goes on as it has."""
        # This is the beta-binomial distribution, which allows for how little a short history says.
        bad, good, exactly = self.bad + 1, max(0, self.tried - self.bad) + 1, 1.0
        for number in range(samples):
            exactly *= (good + number) / (bad + good + number)
        at_least = 1.0
        for number in range(min(failures, samples)):
            at_least -= exactly
            exactly *= (samples - number) / (number + 1) * (number + bad) / (samples - number - 1 + good)
        return max(0.0, at_least) if failures <= samples else 0.0


@dataclass(frozen=True, kw_only=True)
class OutageCheck:
    """The samples that are tried to rule out an outage."""

    loaded: Sequence[Any] = ()
    """These have loaded a moment ago."""
    coming: Sequence[Any] = ()
    """These are about to be loaded for the first time. The least related to the suspect is first."""
    elsewhere: Sequence[Any] = ()
    """These come from all over the dataset."""
    counts: Counts = field(default_factory=Counts)


def sign_of_outage(check: OutageCheck, failure: Failure, survey: Survey) -> str | None:
    """Return a sentence that says why the failure looks like an outage, or None if it does not."""

    def fails_again(key: Any, outcome: Failure | None, times: int) -> bool:
        """Return whether a failure is like the suspect's and no accident. Each repeat of a hang would take too long."""
        repeats = (again for _ in range(times * (failure.kind != "hang")) for again in survey([key]))
        return failure.is_like(outcome) and all(map(failure.is_like, repeats))

    loaded = list(check.loaded[:SURVEYED])
    for key, outcome in zip(loaded, survey(loaded) if loaded else (), strict=False):
        if fails_again(key, outcome, times=2):
            return f"Sample {shown(key)} had loaded and now fails too, as in an outage of the storage"
    keys, failed = [*check.coming, *check.elsewhere][:SURVEYED], 0
    # The limit tightens with each bad sample, so that data with thousands of them raises no more false alarms.
    limit = _FALSE_ALARMS / (check.counts.bad + 1) ** 2
    is_countable = check.counts.chance_of(len(keys) // 2 + 1, len(keys)) < limit
    for tried, (key, outcome) in enumerate(zip(keys, survey(keys) if keys else (), strict=False), 1):
        failed += fails_again(key, outcome, times=1)
        # One failure proves nothing, because that sample may simply be bad as well.
        if failed == tried == min(_FAILURES_IN_A_ROW, len(check.coming)) > 1:
            return "The samples after it fail too, as in an outage of the storage"
        if failed > 1 and check.counts.chance_of(failed, len(keys)) < limit:
            return "Far more samples fail now than before, as in an outage of a part of the storage"
        if failed < tried and not is_countable:
            break
    return None
