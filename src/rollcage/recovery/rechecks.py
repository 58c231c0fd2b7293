"""The rules for trying a blamed sample again, and for taking the blame back if it loads.

An outage of a small part of the storage cannot be told from bad samples while it lasts. So each sample is tried again a
minute after it was blamed and at the end of its epoch. A job that stops cannot do that later, so it waits first.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping

from msgspec.structs import replace

from rollcage.records.keys import identity
from rollcage.recovery.bad_samples import BadSampleChanges, KnownBadSample, Status
from rollcage.recovery.decisions import Action, Decision, Rule, TakeBack
from rollcage.recovery.facts import Facts
from rollcage.recovery.questions import NoAnswer, Recheck

_MOST_OPTIONAL = 64
_LOADS_AGAIN = "It has loaded since, so it is no longer blamed. Its storage may have had an outage, or it was repaired."


def unchecked(facts: Facts, besides: KnownBadSample) -> list[KnownBadSample]:
    """Return other samples that this epoch has yet to recheck, and that are quick to try."""
    epoch = facts.loader.bad_samples
    others = (
        sample
        for name, sample in epoch.of_loader.known.items()
        if sample is not besides and name not in epoch.excluded and sample.failure.kind not in ("exception", "hang")
    )
    return list(itertools.islice(others, _MOST_OPTIONAL))


def after_review(facts: Facts, statuses: Mapping[Hashable, Status | NoAnswer], action: Action) -> Decision:
    """Take back the blame from the samples that have loaded, and note that the others have been tried."""
    loads = _with(facts, statuses, Status.LOADS)
    tried = _with(facts, statuses, Status.STILL_BAD) + _with(facts, statuses, Status.CHANGED)
    changes = BadSampleChanges(taken_back=[one.key for one in loads], rechecked=[one.key for one in tried])
    return facts.decision(Rule.RECHECKED, action, *(TakeBack(one, _LOADS_AGAIN) for one in loads), bad_samples=changes)


def after_new_epoch(facts: Facts) -> Decision:
    """Keep out for this epoch the samples that are still bad, and let the others be loaded."""
    statuses = facts.answers.statuses
    decision = after_review(facts, statuses, Action.CHECK_AGAIN)
    excluded, cleared = ([one.key for one in _with(facts, statuses, it)] for it in (Status.STILL_BAD, Status.CHANGED))
    return replace(decision, bad_samples=replace(decision.bad_samples, excluded=excluded, cleared=cleared))


def before_stopping(facts: Facts) -> Recheck | Decision | None:
    """Try again the samples that have used up the budget lately. Returns None if none of them loads."""
    epoch, statuses = facts.loader.bad_samples, facts.answers.statuses
    samples = filter(None, (epoch.of_loader.blamed(name) for name in epoch.of_loader.due if name in epoch.counted))
    # Each hang takes the whole time limit, so those are tried only once it is known that there has been an outage.
    was_outage = facts.answers.keeps_failing is False
    untried = [one for one in samples if identity(one.key) not in statuses]
    if untried := [one for one in untried if was_outage or one.failure.kind != "hang"]:
        return Recheck(untried)
    return after_review(facts, statuses, Action.CHECK_AGAIN) if _with(facts, statuses, Status.LOADS) else None


def _with(facts: Facts, statuses: Mapping[Hashable, Status | NoAnswer], wanted: Status) -> list[KnownBadSample]:
    """Return the samples that have this status and still stand blamed."""
    names = (name for name, status in statuses.items() if status is wanted)
    return list(filter(None, map(facts.loader.bad_samples.of_loader.blamed, names)))
