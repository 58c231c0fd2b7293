"""Tests whether earlier work damaged the worker's memory, so that the crash came later.

If a replay always crashes, exchanging samples finds the one that it needs, and guard pages then add the write itself.
But whether damage causes a crash depends on the layout of the heap, so a replay may well pass. Guard pages then find
the damage all the same, and it remains to show that this is what the job died of.
"""

from __future__ import annotations

import dataclasses
import math
import time

from rollcage.diagnose import culprit_search, experiments, guard_trials
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.culprit_search import Culprits, FailingTasks
from rollcage.diagnose.damage_reports import damage_in
from rollcage.diagnose.experiments import ENOUGH_FAILURES, REPEATS
from rollcage.diagnose.guard_trials import BadAccess, died_of_heap_damage
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import messages, words
from rollcage.records.damage import Damage
from rollcage.records.descriptions import NULL_POINTER
from rollcage.records.keys import identity
from rollcage.records.protocol import StartMode, Trial
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import Keys
from rollcage.supervisor.trials import Outcome

NAME, RANK = "delayed-corruption", 80

_MOST_SEARCHES = 4
_MOST_COMPARISONS = 10 * ENOUGH_FAILURES
_GUARDED = "the same batches, with guard pages"
_UNSTEADY = "its batches do not fail the same way each time"


def suggests(context: FailureContext) -> bool:
    return context.failure.kind in ("crash", "exit") and not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    context, ruled_out = runner.context, _UNSTEADY
    blame_result = experiments.blame_in_flight(runner)
    if blame_result.everything_fails or blame_result.alone:
        return "single samples fail too."
    task_runs, replays = experiments.history(runner), experiments.replay(runner)
    if context.iterable:
        ruled_out = "a stream's records cannot be exchanged for others"
    elif experiments.is_steady(runner, replays):
        if isinstance(found := culprit_search.find(FailingTasks(runner, task_runs), replays[0]), Culprits):
            return _from_replays(runner, found)
        ruled_out = found.removesuffix(".")
    try:
        trial, outcome = _look_for_damage(runner)
    except Untested as why:
        if runner.interrupted or died_of_heap_damage(context):
            raise
        return f"{ruled_out}. Guard pages were not tried: {why}."
    if (access := guard_trials.bad_access(runner, trial, outcome)) is not None:
        return (
            _without_culprits(runner, access, outcome)
            if context.iterable
            else _from_guard_pages(runner, trial, outcome)
        )
    is_cut_short = outcome.failure is None and outcome.begun < experiments.count_tasks(task_runs)
    is_partial = ruled_out == _UNSTEADY and len(task_runs) < len(context.recent(math.inf))
    seconds = sum(task_run.seconds for task_run in context.task_runs)
    if seconds and (is_partial or (is_cut_short and died_of_heap_damage(context))):
        raise Untested(f"only some of the batches fit in the budget; all would with {context.command(20 * seconds)}")
    return f"{ruled_out}, and guard pages find nothing{f' in {outcome.begun:,} batches' * is_cut_short}."


def _look_for_damage(runner: TrialRunner, start_mode: StartMode | None = None) -> tuple[Trial, Outcome]:
    """Replay the history with guard pages. Raises Untested."""
    task_runs = experiments.history(runner)
    # The history of a map-style dataset has lost its times in being split.
    seconds = max(outcome.seconds for outcome in experiments.replay(runner))
    guarding = guard_trials.settings(runner, seconds, start_mode)
    trial = runner.trial(task_runs, most_seconds=runner.share(5), **guarding)
    outcome = runner.one(_GUARDED + ", in a clean interpreter" * (start_mode is not None), trial)
    if trial.start_mode == "usual" and damage_in(outcome.failure) is None and died_of_heap_damage(runner.context):
        return _look_for_damage(runner, "configured")  # The block may be one that the training process had allocated.
    return trial, outcome


def _guarding(trial: Trial) -> dict[str, object]:
    return {"guard": trial.guard, "start_mode": trial.start_mode, "hang_seconds": trial.hang_seconds}


def _from_replays(runner: TrialRunner, found: Culprits) -> Verdict:
    """Return the verdict for samples without which a replay does not crash."""
    evidence = ["The worker's batches fail again with it, whatever the other samples are, and load without it."]
    access = None
    try:
        access = _access_of(runner, found)
    except Untested as why:
        evidence.append(f"The write itself was not looked for: {why}.")
    return _verdict(runner, found.keys, access, evidence, proven=found.suffice, fix_confirmed=True)


def _access_of(runner: TrialRunner, found: Culprits) -> BadAccess | None:
    """Return the harmful access that guard pages find with the culprits and not without them. Raises Untested."""
    modes: list[StartMode | None] = [None, "configured"] if died_of_heap_damage(runner.context) else [None]
    for start_mode in modes:
        guarded = dataclasses.replace(found.failing, guarding=guard_trials.settings(runner, start_mode=start_mode))
        outcome = guarded.run(f"other samples, with {words.samples(found.keys)} put back", found.needed)
        if (access := guard_trials.bad_access(runner, guarded.trial(found.needed), outcome)) is not None:
            is_theirs = guarded.run("as many other samples", set()).failure is None
            return access if is_theirs and not access.damage.is_in_padding else None
    return None


def _from_guard_pages(runner: TrialRunner, trial: Trial, outcome: Outcome) -> Verdict | str:
    """Find the samples that guard pages stop, one after another, and decide whether the job died of them."""
    rest = FailingTasks(runner, experiments.history(runner), _guarding(trial))
    finds: list[tuple[Culprits, BadAccess]] = []
    while rest.shows_failure(outcome) and len(finds) < _MOST_SEARCHES:
        if isinstance(found := culprit_search.find(rest, outcome), str):
            break
        alone = found.failing.trial(found.needed)
        if (access := guard_trials.bad_access(runner, alone, runner.one(None, alone))) is None:
            break
        finds.append((found, access))
        rest = dataclasses.replace(rest, filler=found.failing.filler).exchanging(found.keys)
        outcome = runner.one("the same batches without those found so far, with guard pages", rest.trial())
    is_from_a_scan = Damage.of(runner.context.incident) is not None
    harmful = [(found, access) for found, access in finds if is_from_a_scan or not access.damage.is_in_padding]
    if not harmful:
        if (access := guard_trials.bad_access(runner, rest.trial(), outcome)) is not None:
            return _without_culprits(runner, access, outcome)
        if not finds:
            return "guard pages found damage once, and not again."
        return _not_tied(finds[0][1], f"at {words.samples(finds[0][0].keys)}")
    culprits, access = [key for found, _ in harmful for key in found.keys], harmful[0][1]
    evidence = ["That happens with it every time, whatever the other samples are, and not without it."]
    is_tied, is_whole = _is_tied(runner.context, access), not rest.shows_failure(outcome)
    if not is_whole:
        if not is_tied:
            return _not_tied(access, f"at {words.samples(culprits)} and others")
        evidence.append("Other samples do damage too. `rollcage scan --guard` lists those that overrun.")
        return _verdict(runner, culprits, access, evidence, proven=False, fix_confirmed=False)
    if (crashes := _crashes_only_with_culprits(runner, rest, is_tied)) is None:
        return f"{_found(access, f'at {words.samples(culprits)}')}, but the crash comes without that too."
    if not is_tied and not crashes:
        # An exit or a null pointer is far more often a mistake of its own than the effect of damage.
        if runner.context.failure.kind != "crash" or runner.context.fault_region == NULL_POINTER:
            return _not_tied(access, f"at {words.samples(culprits)}")
        evidence.append("No trial repeated the crash itself, which depends on what lies beside the block.")
    proven = all(found.suffice for found, _ in harmful) and (is_tied or crashes >= ENOUGH_FAILURES)
    return _verdict(runner, culprits, access, evidence, proven=proven, fix_confirmed=True)


def _is_tied(context: FailureContext, access: BadAccess) -> bool:
    """Return whether the job died of a damaged heap, or in the very function that makes this access."""
    places = [(one.library, one.library_function) for one in (context.incident, access.evidence)]
    is_same_function = places[0] == places[1] and context.library is not None and access.damage.is_freed
    return died_of_heap_damage(context) or is_same_function


def _crashes_only_with_culprits(runner: TrialRunner, rest: FailingTasks, is_tied: bool) -> int | None:
    """Count the crashes of the history without guard pages. Return None if it crashes without its culprits too."""
    whole, without = FailingTasks(runner, experiments.history(runner)), dataclasses.replace(rest, guarding={})
    crashes, deadline = 0, time.monotonic() + runner.share(8)
    for run in range(1 if is_tied else _MOST_COMPARISONS):
        redraw = run and next(runner.redraws)
        if without.run("the same batches without the culprits", redraw=redraw).failure is not None:
            return None
        if not is_tied:
            crashes += whole.run("the same batches with the culprits", redraw=redraw).failure is not None
        if crashes >= ENOUGH_FAILURES or time.monotonic() > deadline or (not crashes and run >= 4 * REPEATS):
            break
    return crashes


def _found(access: BadAccess, where: str) -> str:
    return f"guard pages do find that {access.clause}, {where}"


def _not_tied(access: BadAccess, where: str) -> str:
    return f"{_found(access, where)}, but nothing ties that to this failure."


def _without_culprits(runner: TrialRunner, access: BadAccess, outcome: Outcome) -> Verdict | str:
    """Decide on damage in a stream, or on damage that no particular sample accounts for."""
    context, where = runner.context, "with no particular sample"
    if context.iterable:
        item = "batch" if access.damage.is_noticed_later or access.place[1] is None else "item"
        number = access.place[0] - 1 if item == "batch" else context.item_at(access.place)
        where = f"on the way to {item} {number:,} of the stream of {messages.who(context.incident)}, counted from 0"
    if access.damage.is_in_padding or not _is_tied(context, access):
        return _not_tied(access, where)
    with runner.if_possible():
        if context.start_method == "fork" and not runner.context.iterable:
            _, clean = _look_for_damage(runner, "configured")
            if clean.failure is None and clean.begun >= outcome.begun:
                return f"{_found(access, where)}, but only in a forked worker."
    verdict = Verdict(
        cause=NAME,
        culprits=[],
        confidence="likely",
        summary=f"The process's memory was damaged before the crash: {access.clause}.",
        evidence=[f"That happened {where}."],
        fix=f"To repair it, {access.repair}, or try another version.",
        warning="Any batch that a worker delivered may be affected.",
    )
    return access.added_to(verdict)


def _verdict(
    runner: TrialRunner,
    culprits: Keys,
    access: BadAccess | None,
    evidence: list[str],
    proven: bool,
    fix_confirmed: bool,
) -> Verdict:
    samples = words.samples(culprits)
    with runner.if_possible():
        if names := "; ".join(filter(None, experiments.names_of(runner, culprits))):
            samples += f" ({names})"
    later = " The crash came later, in other work." * (Damage.of(runner.context.incident) is None)
    how = f": {access.clause}" if access else ""
    repair = access.repair if access else "have the native code that loads it check its bounds"
    verdict = Verdict(
        cause=NAME,
        culprits=culprits,
        confidence="proven" if proven else "likely",
        summary=f"Loading {samples} damaged the process's memory{how}.{later}",
        evidence=evidence,
        fix=f"Repair or remove {samples}, and {repair}.",
        fix_confirmed=fix_confirmed,
        warning=_affected_batches(runner, culprits),
    )
    return access.added_to(verdict) if access else verdict


def _affected_batches(runner: TrialRunner, culprits: Keys) -> str:
    """Return a sentence on the batches that the worker delivered from the first culprit's on."""
    context, incident, blamed = runner.context, runner.context.incident, set(map(identity, culprits))
    batches = [context.keys(task_run.tasks[0]) for task_run in experiments.history(runner)]
    first = next(at for at, keys in enumerate(batches) if blamed.intersection(map(identity, keys)))
    if not (since := len(batches) - 1 - first):
        return "Batches already delivered after this sample in other epochs may be affected."
    at = "" if incident.batch is None else f" before batch {incident.batch} of epoch {incident.epoch}"
    last = f"The last {'batch' if since == 1 else f'{since:,} batches'} that {messages.who(incident)} delivered{at}"
    return f"{last} may be affected, as may any made after this sample in other epochs."
