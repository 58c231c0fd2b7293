"""Which samples are known to be bad, over all epochs of a loader and within one.

The rules only read these records. A decision lists its `BadSampleChanges`, and `EpochBadSamples.apply` makes them.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.quarantine import key_cell
from rollcage.records.streams import BadRecord
from rollcage.recovery.outages import DAMAGE_SECONDS, SETTLED_SECONDS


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
    failing_since: float = -math.inf
    """When it first failed, by this process's monotonic clock."""


class Status(enum.Enum):
    """What is found when a known bad sample is tried again."""

    STILL_BAD = enum.auto()
    LOADS = enum.auto()
    CHANGED = enum.auto()
    """Its key now means another sample, or it fails in another way."""

    @classmethod
    def of(cls, sample: KnownBadSample, failure: Failure | None, listed_name: str | None) -> Status:
        if listed_name != sample.listed_name:
            return cls.CHANGED
        return cls.LOADS if failure is None else cls.STILL_BAD if sample.failure.is_like(failure) else cls.CHANGED


class NewBadSample(NamedTuple):
    """A sample that becomes a `KnownBadSample` once its incident has been published."""

    key: Any
    listed_name: str | None = None
    delayed: bool = False
    failing_since: float = -math.inf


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
    taken_back: Sequence[Any] = ()
    """These have proved to load, and count no longer against `Policy.max_bad_samples`."""
    rechecked: Sequence[Any] = ()
    """These were tried again and did not load."""
    spare_keys: Sequence[Any] = ()
    """These were seen to load in a trial."""
    records: Mapping[Hashable, tuple[Failure, BadRecord]] = {}
    records_left_out: int = 0
    unexplained_deaths: int = 0
    outage_is_lasting: bool = False
    duplicates_fail: bool = False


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
    due: dict[Hashable, float] = field(default_factory=dict)
    """When each sample that may have been blamed during an outage is to be tried again, unless the epoch ends first."""
    damage_until: float = -math.inf
    """Once an outage of samples that never loaded has outlasted every retry, it is taken for damage until then."""
    duplicates_fail: bool = False
    """Whether a batch that held a sample twice has failed, so that stand-ins come from other batches."""
    records: dict[Hashable, tuple[Failure, BadRecord]] = field(default_factory=dict)
    """The records of a stream that trials have blamed, by their steps and names, each with its failure."""

    def blamed(self, name: Hashable) -> KnownBadSample | None:
        """Return the sample if it stands blamed, even if this epoch is giving it another chance."""
        return self.known.get(name) or self.reported.get(name)

    def take_due(self, now: float, is_epoch_over: bool) -> list[KnownBadSample]:
        """Return the samples that are to be tried again now. Those that get no answer come due once more."""
        names = [name for name, time in self.due.items() if time <= now or is_epoch_over]
        self.due |= {name: now + SETTLED_SECONDS for name in names if self.due[name] <= now}
        return [sample for name in names if (sample := self.blamed(name)) is not None]

    def note_failure(self, name: Hashable, now: float) -> None:
        """Note that a blamed sample fails now. It is tried again later, unless it has been failing for long enough."""
        self.due.pop(name, None)
        sample = self.blamed(name)
        is_timed = sample is not None and not sample.delayed and sample.failure.may_be_outage
        if sample is not None and is_timed and now < sample.failing_since + SETTLED_SECONDS:
            self.due[name] = sample.failing_since + SETTLED_SECONDS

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
        self.known, self.reported, self.due, self.spare_keys = {}, {}, {}, list(spare_keys)
        for sample in known:
            self.remember(sample)

    def forget(self, keys: Sequence[Any], now: float) -> None:
        """Let these samples be loaded again. One that had raised is rechecked later, unless it raises again."""
        for name in map(identity, keys) if self.known else ():
            if (sample := self.known.pop(name, None)) is None:
                continue
            if name in self.reported and sample.failure.may_be_outage:
                self.due.setdefault(name, now + SETTLED_SECONDS)
            else:
                self.due.pop(name, None)


@dataclass
class EpochBadSamples:
    """The bad samples of one epoch."""

    of_loader: BadSamples
    excluded: set[Hashable] = field(default_factory=set)
    """These are known to be bad for the rest of this epoch, and need no further trial."""
    counted: set[Hashable] = field(default_factory=set)
    """These have counted against `Policy.max_bad_samples`, including any that were bad in one batch only."""

    def is_out(self, key: Any) -> bool:
        return identity(key) in self.excluded or self.of_loader.in_quarantine(key)

    def give_another_chance(self, keys: Sequence[Any], now: float) -> None:
        """Forget that these samples are bad, because they are about to be loaded again."""
        if self.of_loader.known or self.excluded:
            self.of_loader.forget(keys, now)
            self.excluded.difference_update(map(identity, keys))

    def apply(self, changes: BadSampleChanges, failure: Failure | None, incident: Incident | None, now: float) -> None:
        """Make the changes of one decision. `failure` and `incident` are needed if it has found new bad samples."""
        loader = self.of_loader
        self.excluded.update(map(identity, changes.excluded))
        self.counted.update(map(identity, changes.counted))
        if changes.outage_is_lasting:
            loader.damage_until = now + DAMAGE_SECONDS
        loader.duplicates_fail |= changes.duplicates_fail
        loader.forget(changes.cleared, now)
        for name in map(identity, changes.taken_back):
            for records in (loader.known, loader.reported, loader.due):
                records.pop(name, None)
            self.excluded.discard(name)
            self.counted.discard(name)
        loader.spare_keys = list(changes.spare_keys) or loader.spare_keys
        loader.unexplained_deaths = max(0, loader.unexplained_deaths + changes.unexplained_deaths)
        loader.records |= changes.records
        for name in map(identity, changes.raised_again):
            loader.known[name] = loader.reported[name]
        for key, *others in changes.new:
            assert failure is not None and incident is not None
            loader.remember(KnownBadSample(key, failure, incident, *others))  # type: ignore[arg-type]
        for key in (*changes.rechecked, *changes.raised_again, *(new.key for new in changes.new)):
            loader.note_failure(identity(key), now)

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
