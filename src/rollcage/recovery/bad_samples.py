"""Which samples are known to be bad, over all epochs of a loader and within one.

The rules only read these records. A decision lists its `BadSampleChanges`, and `EpochBadSamples.apply` makes them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.quarantine import key_cell


@dataclass(frozen=True)
class KnownBadSample:
    """A sample that was blamed, with the failure and the incident that it was blamed for."""

    key: Any
    failure: Failure
    incident: Incident
    listed_name: str | None = None
    """The sample's name in the dataset's attributes. It tells later whether the key still means the same sample."""
    delayed: bool = False
    """Whether the sample loads, and does damage that a later sample dies of."""


class NewBadSample(NamedTuple):
    """A sample that becomes a `KnownBadSample` once its incident has been published."""

    key: Any
    listed_name: str | None = None
    delayed: bool = False


class BadSampleChanges(Struct, frozen=True, kw_only=True):
    """What one decision changes in the records of bad samples."""

    excluded: Sequence[Any] = ()
    """These keys are bad for the rest of the epoch."""
    counted: Sequence[Any] = ()
    """These count against `Policy.max_bad_samples`."""
    new: Sequence[NewBadSample] = ()
    raised_again: Sequence[Any] = ()
    """These had raised an exception in an earlier epoch, and are known to be bad once more."""
    cleared: Sequence[Any] = ()
    """These are no longer known to be bad."""
    spare_keys: Sequence[Any] = ()
    """These were seen to load in a trial."""
    unexplained_deaths: int = 0
    outage_is_lasting: bool = False


@dataclass
class BadSamples:
    """What one loader knows from all its epochs. Samples are listed by the `identity` of their keys."""

    known: dict[Hashable, KnownBadSample] = field(default_factory=dict)
    """The samples that are bad as far as is known. Each epoch checks one again before it leaves that out."""
    reported: dict[Hashable, KnownBadSample] = field(default_factory=dict)
    """The samples that have ever raised a listed exception. Each epoch tries them again, in silence if they fail."""
    quarantined: dict[str, Any] = field(default_factory=dict)
    """The keys that the quarantine means in the latest epoch, by their cells in its file."""
    spare_keys: list[Any] = field(default_factory=list)
    """Samples that are expected to load, for an epoch whose very first batch needs a stand-in."""
    unexplained_deaths: int = 0
    """The deaths that no sample was blamed for. The more there are, the more trials it takes to blame one."""

    def in_quarantine(self, key: Any) -> bool:
        return bool(self.quarantined) and key_cell(key) in self.quarantined

    def any_in_quarantine(self, keys: Sequence[Any]) -> bool:
        return bool(self.quarantined) and any(map(self.in_quarantine, keys))

    def set_quarantined(self, keys: dict[str, Any]) -> None:
        self.quarantined = keys

    def set_spare_keys(self, keys: Sequence[Any]) -> None:
        self.spare_keys = list(keys)

    def remember(self, sample: KnownBadSample) -> None:
        self.known[name := identity(sample.key)] = sample
        if sample.failure.kind == "exception":
            self.reported[name] = sample

    def start_from(self, known: Sequence[KnownBadSample], spare_keys: Sequence[Any]) -> None:
        """Forget what is known, and take what a saved state has instead."""
        self.known, self.reported, self.spare_keys = {}, {}, list(spare_keys)
        for sample in known:
            self.remember(sample)

    def forget(self, keys: Sequence[Any]) -> None:
        for key in keys if self.known else ():
            self.known.pop(identity(key), None)


@dataclass
class EpochBadSamples:
    """The bad samples of one epoch."""

    of_loader: BadSamples
    excluded: set[Hashable] = field(default_factory=set)
    """These are known to be bad for the rest of this epoch, and need no further trial."""
    counted: set[Hashable] = field(default_factory=set)
    """These have counted against `Policy.max_bad_samples`, including any that were bad in one batch only."""
    outage_is_lasting: bool = False
    """Whether an outage has outlasted every retry once. From then on it is taken for damage to the data."""

    def is_out(self, key: Any) -> bool:
        return identity(key) in self.excluded or self.of_loader.in_quarantine(key)

    def give_another_chance(self, keys: Sequence[Any]) -> None:
        """Forget that these samples are bad, because they are about to be loaded again."""
        if self.of_loader.known or self.excluded:
            self.of_loader.forget(keys)
            self.excluded.difference_update(map(identity, keys))

    def apply(self, changes: BadSampleChanges, failure: Failure | None, incident: Incident | None) -> None:
        """Make the changes of one decision. `failure` and `incident` are needed if it has found new bad samples."""
        loader = self.of_loader
        self.excluded.update(map(identity, changes.excluded))
        self.counted.update(map(identity, changes.counted))
        self.outage_is_lasting |= changes.outage_is_lasting
        loader.forget(changes.cleared)
        loader.spare_keys = list(changes.spare_keys) or loader.spare_keys
        loader.unexplained_deaths += changes.unexplained_deaths
        for name in map(identity, changes.raised_again):
            loader.known[name] = loader.reported[name]
        for key, listed_name, delayed in changes.new:
            assert failure is not None and incident is not None
            loader.remember(KnownBadSample(key, failure, incident, listed_name, delayed))

    def continue_with(self, keys: Sequence[Any], count: int) -> None:
        """Take over from a saved state, which has `count` bad samples in this epoch and knows the keys of some."""
        names = set(map(identity, keys))
        self.excluded |= names
        self.counted |= names | {object() for _ in range(count - len(names))}


def mode_of(policy: Policy, shuffles: bool) -> str:
    """Return what is done with a bad sample: "replace", "skip" or "raise"."""
    if policy.on_bad_sample != "auto":
        return policy.on_bad_sample
    return "replace" if shuffles else "raise"


def auto_budget(samples: int) -> int:
    """Return how many bad samples an epoch of this size may have, if the policy does not say."""
    return max(5, min(1000, samples // 100))
