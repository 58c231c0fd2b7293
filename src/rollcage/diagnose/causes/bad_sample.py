"""Tests whether one sample fails alone in a fresh process every time, while other samples load."""

from __future__ import annotations

import dataclasses
import math

import msgspec

from rollcage.diagnose import experiments, guard_trials, reproduction
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import words
from rollcage.records.descriptions import NULL_POINTER
from rollcage.records.exception_types import sounds_transient
from rollcage.records.incident import Incident
from rollcage.records.keys import identity, plain
from rollcage.records.verdict import TrialCount, Verdict
from rollcage.recovery.blame import BlameResult, Keys
from rollcage.supervisor.trials import Outcome

NAME, RANK = "bad-sample", 60


def suggests(context: FailureContext) -> bool:
    return bool(context.in_flight)


def examine(runner: TrialRunner) -> Verdict | str:
    result, failure = experiments.blame_in_flight(runner), runner.context.failure
    if failure.kind == "exception" and result.blamed and sounds_transient(failure.message):
        return _unreachable(runner.context, result)
    if not result.alone:
        return "it fails only together with others." if result.blamed else result.text
    context, blamed = dataclasses.replace(runner.context, blame_result=result), result.blamed
    evidence, proven, confirmed, script = [result.text], True, False, None
    if list(map(plain, context.incident.samples)) != list(map(plain, blamed)) and failure.kind == "exception":
        # The incident's name and difference, if it has any, are those of another sample.
        context = dataclasses.replace(context, incident=_without_suspect(context.incident))
    evidence += filter(None, [context.incident.difference])
    # A sample that only differs from the others loads by itself, so it is tried in their company.
    together = next((keys for keys, ending in reversed(result.trials) if failure.is_like(ending)), blamed)
    failing = together if failure.kind == "exception" or result.fits_no_batch else blamed
    if context.failure.kind == "hang" and context.start_method == "fork":
        try:
            if _loads_when_clean(runner, blamed):
                return "it hangs in a forked worker only."
        except Untested as why:
            if context.failure.is_deadlock:
                proven = False
                evidence.append(f"The fork may play a part. That could not be tested: {why}.")
    if context.failure.kind == "hang" and not context.failure.is_deadlock:  # A deadlock cannot be only slow.
        longer = None
        with runner.if_possible():
            longer = experiments.with_longer_limit(runner, blamed)
        if longer is not None and longer.failure is None:
            return _only_slow(context, longer)
        if (
            longer is None
            and runner.context.blame_result is None
            and (runner.hang_seconds or 0) < (context.hang_seconds or math.inf)
        ):
            raise Untested("the budget is too short to tell a hang from a slow sample")
        if not (proven := longer is not None):
            evidence.append(
                f"It may be only slow. To settle it: {context.command(24 * (context.hang_seconds or 120))}."
            )
    with runner.if_possible():
        if context.incident.sample_name is None:
            name = next(iter(experiments.names_of(runner, blamed[:1])), None)
            context = dataclasses.replace(context, incident=msgspec.structs.replace(context.incident, sample_name=name))
        rest = [key for key in context.batch if identity(key) != identity(blamed[0])]
        rest = rest or context.keys_besides(blamed)[:1]
        confirmed = runner.one("its batch without it", runner.loading(rest, collate=context.collates)).failure is None
    with runner.if_possible():
        script = reproduction.write(runner, failing, evidence)
        if script is None and context.start_method == "fork" and _loads_when_clean(runner, failing):
            proven = False
            spawn = context.option("start_method", "spawn")
            evidence.append(f"It loads in a clean interpreter, so the fork may play a part: {spawn}.")
    verdict = Verdict(
        cause=NAME,
        culprits=blamed,
        confidence="proven" if proven else "likely",
        evidence=evidence,
        fix="",
        fix_confirmed=confirmed,
        script=script,
    )
    verdict = _worded(context, verdict)
    with runner.if_possible():
        if (access := _bad_access(runner, failing)) is not None:
            summary = f"{verdict.summary} Before that, {access.clause}."
            return access.added_to(msgspec.structs.replace(verdict, summary=summary))
    return verdict


def _bad_access(runner: TrialRunner, keys: Keys) -> guard_trials.BadAccess | None:
    """Return the overrun or use after free that these samples make and others do not, if the crash may come of one."""
    context = runner.context
    is_wild = context.incident.signal == "SIGSEGV" and context.incident.fault_region != NULL_POINTER.text()
    if not is_wild and not guard_trials.died_of_heap_damage(context):
        return None
    guarding = guard_trials.settings(runner)
    trial = runner.loading(keys, **guarding)
    access = guard_trials.bad_access(runner, trial, runner.one(None, trial))
    if access is None or access.damage.is_in_padding or not (others := context.keys_besides(keys)[: len(keys)]):
        return None
    control = runner.one("other samples, with guard pages", runner.loading(others, **guarding))
    runner.count(TrialCount(f"{words.samples(keys)}, with guard pages", 1, 1))
    return access if control.failure is None else None


def _without_suspect(incident: Incident) -> Incident:
    is_about_another = not incident.bad_samples
    return msgspec.structs.replace(incident, sample_name=None, difference=None) if is_about_another else incident


def _unreachable(context: FailureContext, result: BlameResult) -> Verdict:
    """Return the verdict for a sample that keeps raising a timeout, which no trial can tell from a long outage."""
    samples = words.samples(result.blamed)
    return Verdict(
        cause="unknown",
        culprits=[],
        confidence=None,
        summary=f"Loading {samples} still raises {context.failure.exception}, which says nothing about the sample.",
        evidence=[result.text, "An outage of the server or the storage that holds it would do the same."],
        fix=f"Check what {context.line} connects to for {samples}, and ask again once that answers.",
    )


def _loads_when_clean(runner: TrialRunner, blamed: Keys) -> bool:
    """Return whether the samples load in a new interpreter, which inherits nothing through fork."""
    return (
        runner.one("the same, in a clean interpreter", runner.loading(blamed, start_mode="configured")).failure is None
    )


def _only_slow(context: FailureContext, outcome: Outcome) -> Verdict:
    return Verdict(
        cause="unknown",
        culprits=[],
        confidence=None,
        summary=f"No hang: {words.samples(context.blamed)} is only slow, and loads in {outcome.seconds:.1f} s.",
        evidence=[f"The limit was {context.hang_seconds:g} s."],
        fix=f"To wait for it, {context.option('hang_timeout', math.ceil(3 * outcome.seconds))}.",
    )


def restate(context: FailureContext, verdict: Verdict) -> Verdict:
    """Adapt an earlier verdict to this incident's own culprit."""
    return _worded(context, msgspec.structs.replace(context.with_own_trials(verdict), library=None, stack=[]))


def _worded(context: FailureContext, verdict: Verdict) -> Verdict:
    """Return the verdict with a summary and a fix that name its culprit."""
    incident = context.incident
    sample = words.samples(verdict.culprits) + (f" ({incident.sample_name})" if incident.sample_name else "")
    effect = {"crash": "crashes", "hang": "hangs"}.get(incident.kind, "ends")
    summary = f"Loading {sample} {effect} {context.library or 'the process'}, every time."
    fix = f"Repair or remove {sample}, or have {context.line} check its input first."
    if incident.kind == "exception":
        doing = "Collating" if incident.stage == "collate" else "Loading"
        summary = f"{doing} {sample} raises {context.failure.exception}, every time."
        if incident.stage == "collate":
            fix = f"Repair or remove {sample}, or have the dataset return it in the same form as the others."
    elif incident.stage == "collate":
        others = [key for other in context.similar for key in other.bad_samples]
        if others:
            summary = (
                f"The damage is probably in data that collate_fn holds: {sample}, like {words.samples(others)}, "
                "may only reach it."
            )
        else:
            summary += " The damage may lie in data that collate_fn holds, which this sample only reaches."
        fix = f"Check the data that {context.line} looks up for {sample}, and repair it or remove the sample."
    if incident.action == "died":
        workers = "" if context.workers else "use num_workers=1 or more and "
        fix += f" To go on without it, {workers}{context.option('on_bad_sample', 'replace')}."
    return msgspec.structs.replace(verdict, summary=summary, fix=fix)
