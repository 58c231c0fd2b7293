"""Tells from their checksums whether several trials of a stream have read the same records.

A stream's records have no keys, and the one that crashes is never seen. In a stream that is shuffled anew, one bad
record fails at another place each time, just as a crash by chance does. So a place counts as sound only if the trials
are shown to have had the same record there.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from rollcage.supervisor.trials import Outcome


def _read(outcome: Outcome) -> list[int]:
    return [checksum for task in outcome.checksums for checksum in task or ()]


def agree(outcomes: Sequence[Outcome]) -> bool:
    """Return whether the trials read the same, as far as each of them got."""
    longest = max((outcome.checksums for outcome in outcomes), key=len, default=[])
    return all(outcome.checksums == longest[: len(outcome.checksums)] for outcome in outcomes)


def is_fixed(outcomes: Sequence[Outcome]) -> bool:
    """Return whether the trials show that the order is the same each time. Records that are all alike cannot."""
    if len(outcomes) < 2 or not agree(outcomes):
        return False
    second_longest = sorted(outcomes, key=lambda outcome: len(outcome.checksums))[-2]
    return len(set(_read(second_longest))) > 1


def _one_read_all(outcomes: Sequence[Outcome]) -> bool:
    """Return whether some trial got through a whole epoch, and that had every record that any of them read."""
    seen = {checksum for outcome in outcomes for checksum in _read(outcome)}
    for outcome in outcomes:
        if None in outcome.checksums:
            epoch = list(itertools.chain(*itertools.takewhile(bool, outcome.checksums)))  # type: ignore[arg-type]
            if len(epoch) == len(set(epoch)) == len(seen) > 1:
                return True
    return False


def failed_on_sound_records(outcomes: Sequence[Outcome]) -> list[int]:
    """Return the indices of the trials that failed on a record which has loaded in another."""
    failed = [run for run, outcome in enumerate(outcomes) if outcome.failure is not None]
    if not failed or _one_read_all(outcomes):
        return failed
    if not is_fixed(outcomes):
        return []
    furthest = max(map(_reached, outcomes))
    return [run for run in failed if _reached(outcomes[run]) < furthest]


def _reached(outcome: Outcome) -> tuple[int, int]:
    """Return the first place that the trial did not get past."""
    return (outcome.begun + 1, 0) if outcome.failure is None else (outcome.begun, outcome.failure.position or 0)
