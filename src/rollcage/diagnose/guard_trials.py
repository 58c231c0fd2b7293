"""Runs trials with guard pages, which stop a process at the overrun or use after free that a later crash comes from."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import msgspec

from rollcage.capture import guard_pages
from rollcage.diagnose import damage_reports
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.damage_reports import damage_in
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import messages
from rollcage.records.damage import Damage, Guard
from rollcage.records.failure import Failure, suggests_heap_damage
from rollcage.records.incident import Evidence
from rollcage.records.protocol import StartMode, Trial
from rollcage.records.verdict import Verdict
from rollcage.supervisor.trials import Outcome

_ALLOCATOR = re.compile(r"malloc|realloc|calloc|unlink_chunk|(^|_|c)free$")
_SLOWDOWN = 6
"""Full guard pages make most pipelines about this many times slower."""


@dataclasses.dataclass(frozen=True)
class BadAccess:
    """Describes one misuse of memory, with the stack of the code that made it as far as that is known."""

    damage: Damage
    evidence: Evidence
    place: tuple[int, int | None]
    """The trial was stopped at this task, counted from 1, and at this position in it."""

    @property
    def clause(self) -> str:
        return damage_reports.as_clause(self.damage, self.evidence)

    @property
    def repair(self) -> str:
        """Return the change to make in the native code, as the end of a sentence."""
        line = messages.users_line(self.evidence) or "the dataset"
        code = messages.library_at_fault(self.evidence) or f"the native code that {line} calls"
        return f"have {code} " + ("drop its pointers to what it frees" if self.damage.is_freed else "check its bounds")

    def added_to(self, verdict: Verdict) -> Verdict:
        """Return the verdict with this access as its first evidence, and with its library and stack."""
        return msgspec.structs.replace(
            verdict,
            evidence=[damage_reports.in_full(self.damage, self.evidence), *verdict.evidence],
            library=self.evidence.library if messages.library_at_fault(self.evidence) else None,
            stack=damage_reports.stack_of(self.evidence),
        )


def died_of_heap_damage(context: FailureContext) -> bool:
    """Return whether the failure itself shows a damaged heap: the allocator or guard pages stopped the process."""
    inside = any(_ALLOCATOR.search(frame.function) for frame in context.incident.native_stack[-4:])
    return inside or suggests_heap_damage(context.incident.message) or Damage.of(context.incident) is not None


def settings(runner: TrialRunner, seconds: float = 0.0, start_mode: StartMode | None = None) -> dict[str, Any]:
    """Return the fields of a Trial that give it guard pages, for work that usually takes so long. Raises Untested."""
    try:
        guard_pages.require(in_new_interpreter=True)
    except guard_pages.Unavailable as why:
        raise Untested(str(why)) from None
    if start_mode is None:
        start_mode = "configured" if guard_pages.has_other_allocator() else runner.start_mode
    # The job's limit for a hang would take the slowdown for one.
    guard = Guard(is_quick=seconds * _SLOWDOWN > runner.budget / 8)
    return {"guard": guard, "start_mode": start_mode, "hang_seconds": runner.budget}


def bad_access(runner: TrialRunner, trial: Trial, outcome: Outcome) -> BadAccess | None:
    """Return what guard pages stopped this trial for, if they did. It may take another trial to get the stack."""

    outcomes = [outcome]

    def run_again(size: int, in_python: bool) -> Failure | None:
        assert trial.guard is not None
        guard = trial.guard._replace(exact_size=size, exact_in_python=in_python)
        with runner.if_possible():
            outcomes.append(runner.one(None, dataclasses.replace(trial, guard=guard)))
        return outcomes[-1].failure

    failure = outcome.failure and damage_reports.at_the_write(outcome.failure, run_again)
    if failure is None or (damage := damage_in(failure)) is None:
        return None
    return BadAccess(damage, failure.evidence, (outcomes[0 if damage.is_noticed_later else -1].begun, failure.position))
