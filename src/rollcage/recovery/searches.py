"""When a death is worth a search for its cause. A search takes up to two minutes, so its verdict is used again."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from rollcage.records.incident import Evidence, Incident
from rollcage.records.policy import Policy
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import BlameResult

_RECURRING = 3
_MOST_KEPT = 12


@dataclass
class FailureGroup:
    """The deaths of one loader that share a stack."""

    deaths: int = 0
    latest: list[Incident] = field(default_factory=list)
    verdict: Verdict | None = None
    origin: str = ""
    """The id of the incident that the verdict was found for."""

    def add(self, incident: Incident) -> None:
        # The stacks and most other evidence are dropped, because this is kept for as long as the loader.
        lean = Evidence(memory_history=incident.memory_history[-1:])
        self.latest = [
            *self.latest[1 - _MOST_KEPT :],
            msgspec.structs.replace(incident, **msgspec.structs.asdict(lean)),
        ]
        self.deaths += 1

    def settle(self, verdict: Verdict, origin: str) -> None:
        self.verdict, self.origin = verdict, origin


class Search(enum.Enum):
    """How a death gets its verdict."""

    NONE = "The death gets no verdict."
    REUSE = "It gets the verdict that its group has."
    RUN = "A search is due."


def may_be_fork_hazard(
    policy: Policy, incident: Incident, blame: BlameResult | None, group: FailureGroup, has_python_threads: bool
) -> bool:
    """Return whether a fork's death is worth a search at once. One that trials have not repeated is simply retried.

    `has_python_threads` says whether the training process had any other at the fork.
    """
    is_blamed = blame is not None and bool(blame.blamed)
    if is_blamed and policy.start_method == "auto":  # A hazard that can be cured is to cost no sample.
        return True
    if (deadlock := incident.deadlock) is None:
        return False
    if is_blamed:
        return bool(deadlock.holder or incident.library or has_python_threads)
    return bool(deadlock.holder or group.deaths > 1 or (blame is not None and blame.everything_fails))


def search_for(
    investigate: str,
    incident: Incident,
    has_blamed_sample: bool,
    group: FailureGroup,
    earlier: Sequence[Incident],
    unexplained_crashes: int,
    is_urgent: bool = False,
) -> Search:
    """Say how a death gets its verdict.

    `investigate` is the policy's. `group` and `unexplained_crashes` count this death already, and `earlier` are the
    group's deaths before it. If `is_urgent`, a group that has no verdict gets a search.
    """
    if investigate == "never":
        return Search.NONE
    if (verdict := group.verdict) is not None:
        is_at_new_samples = all(other.samples != incident.samples for other in earlier)
        may_be_random = verdict.cause == "unknown" and group.deaths == _RECURRING and is_at_new_samples
        # Where the cause has culprits and no sample was blamed, only a search finds those of this death.
        if has_blamed_sample or not (verdict.culprits or may_be_random):
            return Search.REUSE
    # Damage to the heap comes out in another place each time, so crashes are also counted over all groups.
    recurs = group.deaths >= _RECURRING or (incident.kind == "crash" and unexplained_crashes == _RECURRING)
    is_due = investigate == "always" or incident.action == "raised" or (recurs and not has_blamed_sample)
    return Search.RUN if is_due or (is_urgent and verdict is None) else Search.NONE
