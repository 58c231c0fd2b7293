"""Tests whether something that the training process did before the fork is broken in its forks.

The test compares forked workers with a clean interpreter, which is started by exec and inherits nothing. That lays its
heap out differently, which may hide damage, so it has to pass with guard pages too. It also gets far more work
than the fork needed to fail, or a failure that comes by chance could miss it.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator

from rollcage.capture.fork_threads import NATIVE
from rollcage.dataset import pickling
from rollcage.diagnose import experiments, stream_order
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.experiments import ENOUGH_FAILURES, REPEATS
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.machine import cgroups
from rollcage.machine.kernel import mappings
from rollcage.records import words
from rollcage.records.damage import Guard
from rollcage.records.descriptions import NOT_MAPPED
from rollcage.records.protocol import StartMode, TaskRun, Trial, WorkerConfig
from rollcage.records.verdict import Verdict
from rollcage.supervisor.trials import Outcome

NAME, RANK = "fork-hazard", 90

_FORK_UNSAFE = re.compile(r"lib(g|i)?omp|openblas|libcuda\.|grpc|hdf5|opencv|cv2|tokenizers|jvm|decord|arrow|polars")
_WAITS = re.compile("lock|sem_|cond_|futex")
_CLEAN = "the same batches and more, in a clean interpreter"
_CHECKED = "the same, with guard pages"
_LEAST_FAILURES = 6
_ORDER_CHECKS = 4


def suggests(context: FailureContext) -> bool:
    return context.start_method == "fork" and bool(context.workers) and not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    if experiments.is_steady(runner, replays := experiments.replay(runner)):
        return _every_time(runner, "usual", replays)
    # Under `rollcage why`, this process has not done what the job did before its fork.
    if runner.context.target is not None:
        changed = "the same, forked after one sample was loaded"
        trial = runner.trial(experiments.history(runner), start_mode="after-use", most_seconds=runner.share(6))
        outcomes = experiments.repeated(runner, changed, trial)
        if outcomes[0].begun and experiments.is_steady(runner, outcomes):
            # Loading a sample may also move the dataset on to other data, as it does if `__iter__` counts epochs.
            if runner.one("the same, without that fork", dataclasses.replace(trial, start_mode="used")).failure:
                return "it fails after one sample was loaded, with or without a fork."
            return _every_time(runner, "after-use", outcomes)
    return _now_and_then(runner)


def _every_time(runner: TrialRunner, start_mode: StartMode, forks: list[Outcome]) -> Verdict | str:
    """Decide for a failure that every fork repeats at the same place."""
    context, task_runs = runner.context, experiments.history(runner)
    tasks = experiments.count_tasks(task_runs)
    try:
        for run, (trial, outcome) in enumerate(_when_clean(runner, task_runs)):
            if outcome.failure is not None:
                return _fails_clean(runner, outcome)
            if outcome.begun < (min(tasks, forks[0].begun) if context.iterable else tasks):
                raise Untested("a clean interpreter did not get through the same batches in time")
            if context.iterable and start_mode == "usual" and not run:
                _require_steady_order(runner, forks, trial, outcome)
    except Untested as why:
        if runner.interrupted or runner.out_of_time or not (signs := _signs(runner)):
            raise
        return _verdict(runner, [*signs, f"But {why}."], proven=False, spawn_works=False)
    # A fork is tried last, so that an outage which has ended meanwhile is not taken for the cure.
    if not runner.repeats(runner.one(experiments.REPLAY, runner.trial(task_runs, start_mode=start_mode))):
        return "forks have stopped failing too."
    evidence = ["Forked workers fail at the same place every time, and a clean interpreter never does."]
    if start_mode == "after-use":
        evidence.append("They do so only if the process that they are forked from has loaded a sample.")
    return _checked(runner, task_runs, evidence, proven=True)


def _when_clean(runner: TrialRunner, task_runs: list[TaskRun]) -> Iterator[tuple[Trial, Outcome]]:
    """Give the work to clean interpreters, and to the first of them much more of it."""
    context, trial = runner.context, runner.trial(task_runs, start_mode="clean")
    rounds = max(10 * experiments.count_tasks(task_runs), 200 // context.batch_size)
    longer = dataclasses.replace(trial, rounds_until=rounds, most_seconds=runner.share(12))
    if context.failure.is_deadlock:  # It does not depend on the load, and the job is at a standstill meanwhile.
        trials = [longer, *[trial] * (min(REPEATS, max(2, cgroups.usable_cores())) - 1)]
        yield from zip(trials, runner.run(_CLEAN, trials), strict=True)
    else:
        yield from ((one, runner.one(_CLEAN, one)) for one in (longer, *[trial] * (REPEATS - 1)))


def _require_steady_order(runner: TrialRunner, forks: list[Outcome], trial: Trial, clean: Outcome) -> None:
    """Raise Untested if clean interpreters read other records than the forks by chance, as through their hash seeds.

    They may all differ from the forks in the same way, because the training process has read some of the stream.
    """
    if not stream_order.agree(forks) or stream_order.agree([*forks, clean]):
        return
    trial = dataclasses.replace(trial, rounds_until=max(fork.begun for fork in forks))
    for _ in range(_ORDER_CHECKS):
        if (again := runner.one(_CLEAN, trial)).failure is not None or not stream_order.agree([clean, again]):
            raise Untested("each clean interpreter reads other records from the stream, so its passing proves nothing")


def _now_and_then(runner: TrialRunner) -> Verdict | str:
    """Decide for a failure that forks have only now and then, by giving a clean interpreter as much work."""
    forked = experiments.run_until_failures(runner)
    if not forked.tasks and runner.context.iterable:
        return "forks fail too, but not in the job's way or place."
    if not (failures := len(forked.failures) or forked.ambiguous):
        return "a forked worker on its own does not fail."
    if failures < _LEAST_FAILURES:
        raise Untested("forks failed too seldom to compare")
    for outcome in _as_much_when_clean(runner, forked):
        if outcome.failure is not None:
            return _fails_clean(runner, outcome)
    if not runner.repeats(
        runner.one(None, experiments.repeat_tasks(runner, forked.tasks, forked.begun, runner.share(3)))
    ):
        return "forks have stopped failing too."
    samples = f"{forked.begun * runner.context.batch_size:,} samples"
    evidence = [f"Over {samples}, forked workers failed {failures} times and a clean interpreter never."]
    task_runs = [TaskRun(tuple(forked.tasks))]
    return _checked(runner, task_runs, evidence, proven=failures >= ENOUGH_FAILURES)


def _as_much_when_clean(runner: TrialRunner, forked: experiments.RunsUntilFailure) -> Iterator[Outcome]:
    """Give clean interpreters at least the work that the forks had."""
    if forked.ambiguous:  # One long run of such a stream might never come to the records that many short ones did.
        for trial, outcome in forked.stream_runs:
            yield runner.one(_CLEAN, experiments.longer(trial, outcome, runner.left, start_mode="clean"))
        return
    begun = 0
    while begun < forked.begun:
        trial = experiments.repeat_tasks(runner, forked.tasks, forked.begun - begun, runner.left, start_mode="clean")
        if forked.stream_runs:
            model = forked.stream_runs[-1][0]
            trial = dataclasses.replace(trial, redraw=model.redraw, collate=model.collate)
        yield (outcome := runner.one(_CLEAN, trial))
        if not begun:
            _require_steady_order(runner, [fork for _, fork in forked.stream_runs], trial, outcome)
        begun += max(1, outcome.begun)


def _fails_clean(runner: TrialRunner, outcome: Outcome) -> str:
    """Say why a failure in a clean interpreter excludes this cause. Raises Untested if it is another failure."""
    assert outcome.failure is not None
    if not runner.repeats(outcome):
        how = outcome.failure.message.rpartition("\n")[2] or outcome.failure.signal or outcome.failure.kind
        raise Untested(f"a clean interpreter fails in another way ({how})")
    if runner.context.iterable and experiments.replay(runner)[0].place == outcome.place:
        item = runner.context.item_at((outcome.begun, outcome.failure.position))
        return f"a clean interpreter fails too, like every fork at item {item:,} of this worker's stream."
    return "a clean interpreter fails too."


def _checked(runner: TrialRunner, task_runs: list[TaskRun], evidence: list[str], proven: bool) -> Verdict | str:
    """Give the verdict, unless a clean interpreter fails with the job's settings or with guard pages."""
    if lost := ", ".join(sorted(runner.lost_settings)[:5]):
        changed = f"the same, with {lost} set as in the training process"
        outcome = runner.one(changed, runner.trial(task_runs, start_mode="configured", most_seconds=runner.share(6)))
        if runner.repeats(outcome):
            return f"a clean interpreter fails too once it has the training process's {lost}."
        proven = proven and outcome.failure is None
        evidence.append(
            f"Spawned workers would lack what the job has set: {lost}. If they need it, use worker_init_fn."
        )
    if runner.context.failure.is_deadlock:  # Damage to the heap does not make every fork wait at one place.
        return _verdict(runner, evidence, proven, spawn_works=True)
    try:
        trial = runner.trial(task_runs, start_mode="clean", guard=Guard(), most_seconds=runner.share(6))
        outcome = runner.one(_CHECKED, trial)
    except Untested as why:
        return _verdict(
            runner, [*evidence, f"Damage to the heap is not ruled out: {why}."], proven=False, spawn_works=True
        )
    if outcome.failure is not None:
        return "a clean interpreter passes, but not with guard pages, which points to damaged memory."
    return _verdict(runner, evidence, proven, spawn_works=True)


def _own_mappings(_: WorkerConfig) -> list[tuple[int, int, str]]:
    return mappings()


def _mappings_of_fork(runner: TrialRunner) -> list[tuple[int, int, str]]:
    """Return the memory mappings that a fresh fork has."""
    if not (answers := runner.one(None, runner.trial([], call=_own_mappings)).answers):
        raise Untested("a fork could not read its own memory map")
    return list(answers[0])


def _other_threads(runner: TrialRunner) -> list[str]:
    """Return the names of the threads that the forks lack."""
    return [thread.name for thread in runner.pool.threads_at_fork[1:]]


def _signs(runner: TrialRunner) -> list[str]:
    """Return the evidence for this cause that can be had without a clean interpreter."""
    context, incident = runner.context, runner.context.incident
    if context.fault_region == NOT_MAPPED and context.target is None:
        address = int(incident.fault_address or "0", 16)
        ours, theirs = (
            any(start <= address < end for start, end, _ in found) for found in (mappings(), _mappings_of_fork(runner))
        )
        if ours and not theirs:
            return ["It died on memory that the training process has, and that its forks do not inherit."]
    threads = [name for name in _other_threads(runner) if name not in (NATIVE, "MainThread", "tqdm_monitor")]
    waits = incident.deadlock or any(_WAITS.search(frame.function) for frame in incident.native_stack[-6:])
    if (
        incident.kind == "hang"
        and waits
        and (threads or incident.library in {path for *_, path in _mappings_of_fork(runner)})
    ):
        return ["Every fork waits at the same place for a lock or another thread, which a fork does not inherit."]
    return []


def _present_at_fork(runner: TrialRunner) -> list[str]:
    """Describe the threads, and the libraries known to break in forks, that were present at the fork."""
    threads, own = _other_threads(runner), {frame.module for frame in runner.context.incident.native_stack}
    names = [name for name in threads if name != NATIVE][:8]
    if native := threads.count(NATIVE):
        names.append(words.counted(native, "native thread"))
    paths = set()
    with runner.if_possible():
        paths = {path for *_, path in _mappings_of_fork(runner) if ".so" in path}
    unsafe = {path for path in paths if _FORK_UNSAFE.search(os.path.basename(path))}
    at_fault = [runner.context.incident.library] if runner.context.incident.library in paths & own else []
    libraries = dict.fromkeys(os.path.basename(path or "") for path in [*at_fault, *sorted(unsafe)])
    where = "" if runner.context.target is None else " in this process"
    return [
        f"Other threads at the fork{where}: {', '.join(names) or 'none'}.",
        *([f"Among the libraries loaded then: {', '.join(list(libraries)[:6])}."] if libraries else []),
    ]


def how_to_start_afresh(context: FailureContext, spawn_works: bool) -> str:
    unguarded = context.target is None and pickling.lacks_guard()
    steps = ["put the script's work under `if __name__ == '__main__':`"] * unguarded
    steps += ["open what does not pickle in worker_init_fn"] * (not spawn_works)
    steps.append(context.option("start_method", "spawn"))
    return f"Start the workers afresh: {'; then '.join(steps)}."


def _verdict(runner: TrialRunner, evidence: list[str], proven: bool, spawn_works: bool) -> Verdict:
    context = runner.context
    used = context.library or f"Something that {context.line} uses"
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if proven else "likely",
        summary=f"{used} has state in the training process that does not survive a fork.",
        evidence=[*evidence, *_present_at_fork(runner)],
        fix=f"{how_to_start_afresh(context, spawn_works)} Or keep the training process from using "
        f"{context.library or 'it'} before the workers start.",
        fix_confirmed=spawn_works,
    )
