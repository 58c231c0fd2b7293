"""Tests whether workers fail when several run at once, though one alone does not.

Bad hardware looks the same, as it often fails only under load. So this cause counts as proven only if the file that the
workers share can be named.
"""

from __future__ import annotations

import os
import time

from rollcage.diagnose import experiments
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.experiments import ENOUGH_FAILURES
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import messages
from rollcage.records.protocol import TaskRun, Trial
from rollcage.records.verdict import Verdict
from rollcage.supervisor.trials import Outcome
from rollcage.worker import inherited_files

NAME, RANK = "concurrency", 100

_MOST_AT_ONCE = 4
_LEAST_FAILURES = 8
_EACH_ALONE = "each of those that failed, on its own"


def suggests(context: FailureContext) -> bool:
    return context.workers > 1 and not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    if (
        experiments.is_steady(runner, experiments.replay(runner))
        or (alone := experiments.run_until_failures(runner)).failures
        or alone.ambiguous
    ):
        return "one worker on its own fails too."
    if not alone.tasks:
        raise Untested("no batch loads")
    count = min(runner.context.workers, _MOST_AT_ONCE)
    failed, begun, moved = _together(runner, alone.tasks, count)
    if not (failures := len(failed)):
        return f"{count} workers at once got through {begun * runner.context.batch_size:,} samples."
    if failures < _LEAST_FAILURES:
        raise Untested(
            f"workers failed too seldom to compare; there is time with {runner.context.command(10 * runner.budget)}"
        )
    # Another worker's id or other draws may have led to other data, so each trial that failed is repeated on its own.
    for trial, outcome in failed:
        again = experiments.longer(trial, outcome, runner.left, shares_files=False)
        if runner.one(_EACH_ALONE, again).failure is not None:
            return "one worker on its own fails too."
    done = 0
    while done < begun:  # One worker gets as much work as the several had, and it runs after them as well as before.
        outcome = runner.one(
            experiments.ONE_AT_A_TIME,
            experiments.repeat_tasks(runner, alone.tasks, begun - done, runner.left),
        )
        if outcome.failure is not None:
            return "one worker on its own fails too."
        done += max(1, outcome.begun)
    samples = f"{begun * runner.context.batch_size:,} samples"
    evidence = [f"Over {samples}, {count} workers at once failed {failures} times, and one at a time never."]
    written: dict[str, bool] = {}
    with runner.if_possible():
        written = _written_by_all(runner, alone.tasks)
    return _verdict(runner.context, evidence, failures >= ENOUGH_FAILURES, written, moved)


def _together(
    runner: TrialRunner, tasks: list[bytes], count: int
) -> tuple[list[tuple[Trial, Outcome]], int, list[str]]:
    """Run several workers at once. Return those that failed, their tasks, and the files whose position they share."""
    failed: list[tuple[Trial, Outcome]] = []
    begun = 0
    positions = inherited_files.read_positions()
    moved: set[str] = set()
    shares = not runner.context.own_file_positions
    began, first_share, whole_share = time.monotonic(), runner.share(8), runner.share(3)
    while len(failed) < ENOUGH_FAILURES and begun < experiments.tasks_needed(runner) * (1 + len(failed)):
        if (left := (whole_share if failed else first_share) - (time.monotonic() - began)) <= 0:
            break
        trials = []
        for worker in range(count):
            start = (begun + worker * len(tasks) // count) % len(tasks)
            own = tasks[start:] + tasks[:start]
            trials.append(
                experiments.repeat_tasks(
                    runner, own, experiments.tasks_needed(runner), left, worker_id=worker, shares_files=shares
                )
            )
        try:
            outcomes = runner.run(f"{count} workers at once", trials, race=True)
        finally:  # This is checked after each run, as any one run may happen to end at the position where it began.
            moved.update(inherited_files.put_back(positions))
        failed += [
            (trial, outcome) for trial, outcome in zip(trials, outcomes, strict=True) if runner.repeats(outcome)
        ][:1]
        begun += max(1, sum(outcome.begun for outcome in outcomes))
    return failed, begun, sorted(moved)


def _written_by_all(runner: TrialRunner, tasks: list[bytes]) -> dict[str, bool]:
    """Return the files that two workers both write, each with whether it is also read, as a lock file is not."""
    first, second = (
        runner.one(None, runner.trial([TaskRun((task,))], worker_id=worker, observe=True))
        for worker, task in enumerate([tasks[0], tasks[-1]])
    )
    # Native code opens files unseen, but the line that failed shows what it was given.
    frame = messages.users_frame(runner.context.incident)
    given = [value for name, value in (frame.locals or {}).items() if name in (frame.source or "")] if frame else []
    hints = " ".join([*given, (frame and frame.source) or ""])
    common = sorted(first.files(written=True) & second.files(written=True))
    return {path: path in first.files(written=False) or os.path.basename(path) in hints for path in common}


def _verdict(
    context: FailureContext, evidence: list[str], enough: bool, common: dict[str, bool], moved: list[str]
) -> Verdict:
    mapped, written = context.incident.fault_file, [path for path, is_read in common.items() if is_read]
    if mapped and (mapped in common or context.fault_region.is_shared_for_writing):
        written = [mapped]
    if common and not written:
        evidence.append(f"They all write {', '.join(list(common)[:3])}, but none was seen to read that.")
    if written:
        summary = f"The workers all write {', '.join(written[:3])}, and trample each other's data."
        cure = "give each worker a file of its own, with get_worker_info().id in its name"
    elif moved:
        summary = f"The workers share one position in {', '.join(moved[:3])}, which was opened before the fork."
        cure = "open it in each worker, in worker_init_fn or on first use"
    else:
        summary = "Workers fail only when several run at once: they share something, or the machine fails under load."
        cure = f"look for a file or a device that {context.line} uses from every worker, and try another machine"
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if enough and (written or moved) else "likely",
        summary=summary,
        evidence=evidence,
        fix=f"Give {context.loader} num_workers=1{' and no max_workers' * context.seeds_batches}, as the trials did. "
        f"To keep more: {cure}.",
        fix_confirmed=True,
        warning="Such workers also make wrong batches without crashing, so any batch may be affected.",
    )
