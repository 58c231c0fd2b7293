"""Runs the experiments that several causes need. Those marked `@once` are run at most once in an investigation."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollcage.diagnose import stream_order
from rollcage.diagnose.runner import TrialRunner, Untested, once
from rollcage.records.failure import Failure
from rollcage.records.protocol import TaskRun, Trial
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame, repeats_needed
from rollcage.recovery.outages import SURVEY_SECONDS, SURVEYED, Counts, OutageCheck
from rollcage.supervisor.trials import Outcome
from rollcage.transport.tasks import TaskPickler

REPEATS = 3
ENOUGH_FAILURES = 12
"""It takes this many failures under one condition, and none under the other, to prove a difference.

Fewer will do only if every run fails. Five would all fall under one condition by chance once in 32 times.
"""
# These describe trials in a verdict's table. Trials with the same description are counted in one row.
REPLAY = "the same batches and random draws, in a fresh worker on its own"
ONE_AT_A_TIME = "other batches and draws, one worker at a time"
_REPLAYS_PER_BUDGET = 16
_LEAST_SAMPLES = 1000
_TRUSTED_SAMPLES = 100
_MARGIN = 20
"""To count as a pass, a trial must get through this many times the work that the job did for each failure."""
_MOST_MEASURED_GROWTH = 128 << 20
_MOST_MEASURED_TASKS = 256


def count_tasks(task_runs: Sequence[TaskRun]) -> int:
    return sum(len(task_run.tasks) * task_run.times for task_run in task_runs)


def _require_history(runner: TrialRunner) -> None:
    if not runner.context.task_runs:
        raise Untested("what the process was loading was not recorded")


@once
def blame_in_flight(runner: TrialRunner) -> BlameResult:
    """Test whether one of the samples that were being loaded is to blame, unless recovery has done so already."""
    context = runner.context
    if context.blame_result is None and context.in_flight:
        result = _blame(runner)
        if result.everything_fails and not context.workers:  # The job did not fork, so the fork may be the cause.
            runner.start_mode = "configured"
            result = _blame(runner)
        runner.require_working([failure for _, failure in result.trials])
    else:
        result = context.blame_result or BlameResult(text="No sample is known to have been in flight.")
    for row in result.trial_counts():
        runner.count(row)
    return result


def _blame(runner: TrialRunner) -> BlameResult:
    def run(batches: list[Keys]) -> list[Failure | None]:
        return [outcome.failure for outcome in runner.run(None, [runner.loading(keys) for keys in batches])]

    context, suspects = runner.context, runner.context.in_flight
    spares, size = context.keys_besides(suspects), len(suspects)
    controls = [spares[start : start + size] for start in range(0, min(len(spares), 3 * size), size)]
    attempts = max(100, context.samples_loaded // size)
    repeats = repeats_needed(1, attempts, attempts)
    earlier = [task for task_run in context.task_runs for task in task_run.tasks][-SURVEYED - 1 : -1]
    check = OutageCheck(
        loaded=[key for task in reversed(earlier) for key in context.keys(task)],
        coming=spares,
        # How many bad samples the job had met is not recorded, so its history counts for little.
        counts=Counts(min(context.samples_loaded, _TRUSTED_SAMPLES), 1),
    )
    request = BlameRequest(
        failure=context.failure, suspects=suspects, controls=controls, outage_check=check, repeats=repeats
    )
    return blame(request, run, functools.partial(_survey, runner))


def _survey(runner: TrialRunner, keys: Keys) -> Iterator[Failure | None]:
    """Fetch the samples in one trial, and after each failure go on in another."""
    while keys:
        outcome = runner.one(None, runner.loading(*([key] for key in keys), collate=False, most_seconds=SURVEY_SECONDS))
        begun = max(1, outcome.begun)
        yield from [*[None] * (begun - 1), outcome.failure]
        keys = keys[begun:] if outcome.failure is not None else []


def history(runner: TrialRunner) -> list[TaskRun]:
    """Return as much of the process's latest work as can be replayed many times within the budget."""
    _require_history(runner)
    return runner.context.recent(runner.budget / _REPLAYS_PER_BUDGET)


def is_steady(runner: TrialRunner, outcomes: Sequence[Outcome]) -> bool:
    """Return whether all the trials failed as the incident did, and at one place. Chance failures do not."""
    return all(map(runner.repeats, outcomes)) and len({outcome.place for outcome in outcomes}) == 1


def repeated(runner: TrialRunner, changed: str, trial: Trial) -> list[Outcome]:
    """Run a trial up to REPEATS times, and stop once it passes or fails in another way or place.

    The trials of a hang run side by side, as each takes the whole time limit.
    """
    if runner.context.failure.kind == "hang":
        return runner.run(changed, [trial] * REPEATS)
    outcomes = [runner.one(changed, trial)]
    while len(outcomes) < REPEATS and is_steady(runner, outcomes):
        outcomes.append(runner.one(changed, trial))
    return outcomes


@once
def replay(runner: TrialRunner) -> list[Outcome]:
    """Repeat the process's latest work in fresh workers, with the same random draws."""
    outcomes = repeated(runner, REPLAY, runner.trial(history(runner), most_seconds=runner.share(6)))
    runner.require_working([outcome.failure if outcome.begun <= 1 else None for outcome in outcomes])
    return outcomes


@once
def measure_growth(runner: TrialRunner) -> Outcome:
    """Measure memory and open files over the start of the history, stopping far short of exhausting either."""
    _require_history(runner)
    task_runs = runner.context.task_runs
    tasks = min(_MOST_MEASURED_TASKS, count_tasks(task_runs))
    limits = {"rounds_until": tasks, "most_growth": _MOST_MEASURED_GROWTH, "most_seconds": runner.share(10)}
    return runner.one(
        "the worker's first batches, measuring what it holds", runner.trial(task_runs, measure=True, **limits)
    )


def with_longer_limit(runner: TrialRunner, keys: Keys) -> Outcome | None:
    """Load the samples that hung with a longer time limit. Return None if the budget is too short for that."""
    limit = runner.context.hang_seconds or runner.budget
    if (longer := min(3 * limit, runner.left / 2)) < 1.5 * limit:
        return None
    return runner.one(f"the same, given {longer:.0f} s", runner.loading(keys, hang_seconds=longer))


def names_of(runner: TrialRunner, keys: Keys) -> list[str | None]:
    """Look up the samples' names in a trial. The list is empty if that fails."""
    outcome = runner.one(None, runner.trial([], about=tuple(map(TaskPickler().dumps, keys))))
    return [name.text() for name in outcome.names]


def tasks_needed(runner: TrialRunner) -> int:
    """Return the number of tasks that it takes to show that a failure does not come again."""
    return -(-max(_LEAST_SAMPLES, _MARGIN * runner.context.samples_per_failure) // runner.context.batch_size)


def repeat_tasks(runner: TrialRunner, tasks: Sequence[bytes], count: int, seconds: float, **changes: object) -> Trial:
    """Return a trial that cycles through the tasks with new random draws, until `count` are done or time is up."""
    limits = {"rounds_until": max(1, count), "most_seconds": seconds}
    return runner.trial([TaskRun(tuple(tasks))], **{"redraw": next(runner.redraws), **limits, **changes})


def longer(trial: Trial, outcome: Outcome, seconds: float, **changes: Any) -> Trial:
    """Return a trial from `repeat_tasks` again, set to go well past the place that it reached."""
    tasks = outcome.begun if outcome.failure is None else 2 * outcome.begun
    return replace(trial, rounds_until=max(1, tasks), most_seconds=seconds, **changes)


@dataclass
class RunsUntilFailure:
    """Holds the results of `run_until_failures`."""

    tasks: list[bytes]
    """These are the tasks that were tried, without those that always fail."""
    begun: int = 0
    seconds: float = 0.0
    failures: dict[int, tuple[bytes | int, int | None]] = field(default_factory=dict)
    """This maps a run to the task and position where it failed, if that sample loaded in another run.

    A stream's task is known by its number.
    """
    samples_reached: list[int] = field(default_factory=list)
    """This says how many samples each of those runs reached."""
    stream_runs: list[tuple[Trial, Outcome]] = field(default_factory=list)
    """For a stream, these are all the runs."""
    ambiguous: int = 0
    """This counts a stream's failures that may all be one record's, as the runs are not known to have read the same."""


@once
def run_until_failures(runner: TrialRunner) -> RunsUntilFailure:
    """Run one worker at a time, until enough have failed or it is clear that none will."""
    _require_history(runner)
    return _run_stream(runner) if runner.context.iterable else _run_tasks(runner)


def _run_stream(runner: TrialRunner) -> RunsUntilFailure:
    """Read a stream from its start again and again.

    The runs have the job's random draws, as others may shuffle it. Only if those always fail at one place are others
    tried.
    """
    context, began = runner.context, time.monotonic()
    found, failed = RunsUntilFailure(context.spare_tasks), dict[int, tuple[int, int | None]]()
    first_share, whole_share = runner.share(10), runner.share(3)
    while max(len(found.failures), found.ambiguous) < ENOUGH_FAILURES:
        left = (whole_share if failed else first_share) - (time.monotonic() - began)
        if left <= 0 or found.begun >= tasks_needed(runner) * (1 + len(failed)):
            break
        outcomes = [outcome for _, outcome in found.stream_runs]
        redraws = len(outcomes) >= REPEATS and is_steady(runner, outcomes[:REPEATS])
        changes = {
            "redraw": next(runner.redraws) * redraws,
            "collate": context.collates and context.failure.stage != "fetch",
        }
        trial = repeat_tasks(runner, found.tasks, tasks_needed(runner), left, **changes)
        outcomes.append(outcome := runner.one(ONE_AT_A_TIME, trial))
        found.stream_runs.append((trial, outcome))
        found.begun, found.seconds = found.begun + outcome.begun, found.seconds + outcome.seconds
        if outcome.place is not None:
            if not runner.repeats(outcome) or (len(outcomes) == 2 * REPEATS and is_steady(runner, outcomes)):
                found.tasks = []
                break
            failed[len(outcomes) - 1] = outcome.place
        cleared = {run: failed[run] for run in stream_order.failed_on_sound_records(outcomes)}
        found.failures, found.samples_reached = dict(cleared), [context.item_at(at) + 1 for at in cleared.values()]
        found.ambiguous = 0 if cleared else len(failed)
    return found


def _run_tasks(runner: TrialRunner) -> RunsUntilFailure:
    """Load the spare tasks of a map-style dataset in turn, with new random draws in each run."""
    context, began = runner.context, time.monotonic()
    found, tasks = RunsUntilFailure([]), deque(context.spare_tasks)
    first_share, whole_share = runner.share(10), runner.share(3)
    loaded: dict[bytes | int, float] = {}  # This says how far into each task some run has got.
    failed: dict[int, tuple[bytes | int, int | None]] = {}
    samples_reached: list[int] = []
    while tasks and len(found.failures) < ENOUGH_FAILURES:
        left = (whole_share if failed else first_share) - (time.monotonic() - began)
        if left <= 0 or found.begun >= tasks_needed(runner) * (1 + len(found.failures)):
            break
        outcome = runner.one(ONE_AT_A_TIME, repeat_tasks(runner, tasks, tasks_needed(runner), left))
        found.begun, found.seconds = found.begun + outcome.begun, found.seconds + outcome.seconds
        done = max(0, outcome.begun - (outcome.failure is not None))
        loaded |= dict.fromkeys(list(tasks)[:done], float("inf"))
        tasks.rotate(-done)  # The next run begins with the task that this one failed in.
        position = outcome.failure.position if outcome.failure else None
        samples_reached.append(done * context.batch_size + (position or 0) + 1)
        if outcome.failure is not None:
            task = tasks[0]
            loaded[task] = max(loaded.get(task, 0), position or 0)
            always = list(failed.values()).count((task, position)) > 1 and not _has_loaded(loaded, task, position)
            if always or not runner.repeats(outcome):
                tasks.popleft()
            else:
                failed[len(samples_reached) - 1] = task, position
        found.failures = {run: place for run, place in failed.items() if _has_loaded(loaded, *place)}
    found.tasks, found.samples_reached = list(tasks), [samples_reached[run] for run in found.failures]
    return found


def _has_loaded(loaded: dict[bytes | int, float], task: bytes | int, position: int | None) -> bool:
    return loaded[task] == float("inf") if position is None else loaded[task] > position
