"""Finds the cause of a failure. It tests each cause that the evidence suggests, and stops at the first that holds."""

from __future__ import annotations

from typing import Any

import msgspec

from rollcage.diagnose import causes, experiments, machine_evidence
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records.verdict import Verdict

BUDGET = 120.0
UNKNOWN = "unknown"


def investigate(runner: TrialRunner) -> Verdict:
    """Return the verdict. Ctrl-C ends the search early with what is known, and sets `runner.interrupted`."""
    ruled_out: list[str] = []
    untested: dict[str, list[str]] = {}
    try:
        for cause in causes.in_order():
            try:
                found = cause.examine(runner) if cause.suggests(runner.context) else None
            except Untested as why:
                untested.setdefault(str(why), []).append(cause.NAME)
                found = None
            if isinstance(found, Verdict):
                return _completed(runner, found, untested)
            if found is not None:
                ruled_out.append(f"Not {cause.NAME}: {found}")
            if runner.interrupted:
                break
    except KeyboardInterrupt:
        runner.interrupted = True
    return _completed(runner, _unknown(runner, ruled_out), untested)


def _completed(runner: TrialRunner, verdict: Verdict, untested: dict[str, list[str]]) -> Verdict:
    """Add the trials, the machine's evidence and the untested causes to a verdict."""
    blame_result = runner.context.blame_result or (
        runner.results.get(experiments.blame_in_flight.__name__) if verdict.confidence else None
    )
    changes: dict[str, Any] = {
        "culprits": verdict.culprits or (blame_result.blamed[-1:] if blame_result else []),
        "trials": list(runner.trial_counts.values()),
        "evidence": [
            *verdict.evidence,
            *machine_evidence.bearing_on(verdict.cause, runner.context.incident),
            *(f"Not tested: {', '.join(names)}; {why}." for why, names in untested.items()),
        ],
    }
    if untested and verdict.confidence:  # An untested cause that ranks before this one might have held.
        changes["confidence"] = "likely"
    if runner.out_of_time and untested and verdict.confidence:
        changes["evidence"].append(f"To settle it: {runner.context.command(10 * runner.budget)}.")
    return msgspec.structs.replace(verdict, **changes)


def _unknown(runner: TrialRunner, ruled_out: list[str]) -> Verdict:
    """Return the verdict for a search that found no cause."""
    context = runner.context
    if runner.interrupted:
        summary, budget = "The search was interrupted before a cause was found.", runner.budget
    elif runner.out_of_time:
        summary, budget = f"No cause was found within {runner.budget:.0f} s.", 10 * runner.budget
    elif runner.no_trials:
        summary, budget = "No cause could be found without trials.", runner.budget
    else:
        summary, budget = "None of the known causes fits what the trials showed.", 10 * runner.budget
    report = (
        f"If it comes back, report it with `rollcage show --html FILE` to {context.library or 'the library at fault'}"
    )
    fix = f"Look at {context.line}. {report}. To search again: {context.command(budget)}."
    return Verdict(cause=UNKNOWN, culprits=[], confidence=None, summary=summary, evidence=ruled_out, fix=fix)


def restated(verdict: Verdict, origin: str, context: FailureContext) -> Verdict:
    """Adapt the verdict on incident `origin` to another incident with the same stack."""
    verdict = msgspec.structs.replace(verdict, culprits=context.blamed[-1:], same_as=origin, script=None)
    named = [cause for cause in causes.in_order() if verdict.cause == cause.NAME]
    cause = max(named, key=lambda cause: cause.suggests(context), default=None)  # Streams may have their own module.
    restate = getattr(cause, "restate", None)
    return restate(context, verdict) if restate else verdict
