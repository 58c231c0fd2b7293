"""Tests whether the failure comes at random at some rate, whatever the sample."""

from __future__ import annotations

from rollcage.diagnose import experiments, stream_order
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.experiments import ENOUGH_FAILURES
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import words
from rollcage.records.failure import suggests_heap_damage
from rollcage.records.verdict import Verdict

NAME, RANK = "flaky", 120

_LEAST_PLACES = 3


def suggests(context: FailureContext) -> bool:
    return not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    context = runner.context
    if experiments.blame_in_flight(runner).blamed:
        return "one sample fails every time."
    if context.incident.signal == "SIGBUS" and context.incident.fault_file:
        return f"it comes from {context.incident.fault_file}, which something else may be changing."
    trials = experiments.RunsUntilFailure(context.spare_tasks)
    with runner.if_possible():
        trials = experiments.run_until_failures(runner)
    if runner.interrupted:
        raise Untested("interrupted")
    if not trials.tasks and context.task_runs:
        return "it fails every time."
    if trials.ambiguous >= _LEAST_PLACES:
        raise Untested(
            "the stream's records cannot be matched from one trial to the next, so one bad record would look the same"
        )
    failures, samples = len(trials.failures), trials.begun * context.batch_size
    if len(places := set(trials.failures.values())) >= _LEAST_PLACES:
        if max(trials.samples_reached) < 2 * min(trials.samples_reached):
            return (
                f"every worker fails after about {min(trials.samples_reached):,} samples, as if something were used up."
            )
        rate = max(1, round((samples - failures * (context.batch_size - 1) / 2) / failures))
        evidence = [f"In trials it came {failures} times, at {len(places)} different samples that also loaded."]
        return _verdict(runner, rate, evidence, proven=failures >= ENOUGH_FAILURES)
    if not failures and trials.begun >= experiments.tasks_needed(runner) // 4:
        return f"it did not come again in {samples:,} samples."
    return _from_the_job(runner, trials)


def _from_the_job(runner: TrialRunner, trials: experiments.RunsUntilFailure) -> Verdict | str:
    """Decide from the job's own incidents, as the failure is too rare to measure within the budget."""
    context = runner.context
    deaths = [*context.similar, context.incident]
    pace = trials.seconds / (trials.begun * context.batch_size) if trials.begun else 0.0
    command = context.command(max(10 * runner.budget, 4 * ENOUGH_FAILURES * context.samples_per_failure * pace))
    places = {(death.epoch, death.batch) if context.iterable else repr(death.samples) for death in deaths}
    ages = [death.memory_history[-1][0] for death in deaths if death.memory_history]
    regular = len(ages) > 1 and max(ages) < 1.3 * min(ages)
    if len(places) < _LEAST_PLACES or regular or suggests_heap_damage(context.incident.message):
        raise Untested(f"it has come too seldom to measure; there is time with {command}")
    if context.iterable and not _stream_got_past(runner, trials):
        raise Untested(f"it has come too seldom to measure; there is time with {command}")
    evidence = [
        f"In the job it came {context.deaths} times in {context.samples_loaded:,} samples, at different ones.",
        f"Trials got through only {trials.begun * context.batch_size:,}. To settle it: {command}.",
    ]
    return _verdict(runner, context.samples_per_failure, evidence, proven=False)


def _stream_got_past(runner: TrialRunner, trials: experiments.RunsUntilFailure) -> bool:
    """Return whether the records at which the job's earlier workers died were then read by their replacements.

    That is so if the stream can be replayed, and no place has failed twice.
    """
    context = runner.context
    deaths = [*context.similar, context.incident]
    places = {(death.worker, death.epoch, death.batch) for death in deaths}
    if len(places) < len(deaths) or any(death.action != "retried" for death in context.similar):
        return False
    outcomes = [outcome for _, outcome in trials.stream_runs]
    if len(outcomes) == 1:
        outcomes.append(runner.one(None, experiments.longer(*trials.stream_runs[0], runner.share(20))))
    return stream_order.is_fixed(outcomes)


def _verdict(runner: TrialRunner, rate: int, evidence: list[str], proven: bool) -> Verdict:
    context, seeded = runner.context, False
    with runner.if_possible():
        seeded = experiments.is_steady(runner, experiments.replay(runner))
    library = context.library or f"the code that {context.line} calls"
    if seeded:
        evidence.append("The same random draws bring it back every time, which bad hardware would not.")
        fix = f"Find which random values {context.line} passes on when it fails, and keep them in range."
    else:
        fix = (
            f"Run the same job on another machine. If it fails there too, it is a bug in {library}: try another "
            "version, and report it. If not, or if the crashes move from library to library, test this machine's "
            "memory and CPU with `rollcage doctor --stress 600`, and give `rollcage compare` each machine's "
            "`rollcage doctor --json`."
        )
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if proven else "likely",
        summary=f"About once in {words.counted(rate, 'sample')}, whatever the sample, it fails in {library}.",
        evidence=evidence,
        fix=fix,
    )
