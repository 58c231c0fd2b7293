"""Runs trials, each of which loads some samples from a given state in a fresh process, and says how they ended."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollcage.capture.resources import anonymous_bytes
from rollcage.dataset.sample_names import Name
from rollcage.records import protocol
from rollcage.records.failure import Failure
from rollcage.records.protocol import Reply, ResourceUse, Trial
from rollcage.supervisor.fork_trust import ForkTrust
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.poller import Poller
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.process import WorkerProcess


class OutOfTime(Exception):
    """The deadline for recovery, or for an investigation, has passed."""


@dataclass
class Outcome:
    """Says how one trial ended and what it observed. The trial adds to the lists by their names."""

    failure: Failure | None = None
    """This is None if the samples loaded."""
    begun: int = 0
    """This counts the tasks that the trial began."""
    seconds: float = 0.0
    growth: int = 0
    """With `measure`, this is the most that the trial was seen to add to its memory, even in the middle of a sample."""
    raised: list[tuple[int, Failure]] = field(default_factory=list)
    """With `passes_exceptions`, these are the tasks that raised, counted from 1, each with its exception in brief."""
    names: list[Name] = field(default_factory=list)
    """These are the names of the samples in `Trial.about`."""
    seen: list[str] = field(default_factory=list)
    """With `observe`, these are the files that the dataset's code read or named."""
    opened: list[tuple[str, bool]] = field(default_factory=list)
    """With `observe`, these are the files that Python code opened, each with whether that was for writing."""
    lost_settings: list[str] = field(default_factory=list)
    """These name the settings of the user's modules that a new interpreter did not have as the training process has."""
    resource_use: list[ResourceUse] = field(default_factory=list)
    checksums: list[list[int] | None] = field(default_factory=list)
    """With `Trial.checksums`, this has a list for each of the first tasks, and None where a stream has ended."""
    answers: list[Any] = field(default_factory=list)
    """This has what `Trial.call` returned, or what `Trial.watcher` yielded."""
    set_up_errors: list[str] = field(default_factory=list)
    """These say why the trial could not be set up as asked, so that it tried nothing."""

    def files(self, written: bool) -> set[str]:
        return {os.path.realpath(path) for path, overwrites in self.opened if overwrites == written}

    @property
    def place(self) -> tuple[int, int | None] | None:
        """Return where the trial failed: the task, counted from 1, and the position of the sample in that."""
        return None if self.failure is None else (self.begun, self.failure.position)


def run_trials(
    pool: Pool,
    trials: Sequence[Trial],
    deadline: float | None,
    *,
    race: bool = False,
    grace: float = 1.0,
    on_wait: Callable[[], None] = lambda: None,
    may_fork: bool = True,
) -> list[Outcome]:
    """Run the trials side by side. Raises OutOfTime, OSError or TemplateLost.

    In a `race`, the first failure stops the others. A stopped trial has `grace` seconds to finish its sample. Where
    workers are spawned, the trials are forks of one spawned process if that is safe, unless `may_fork` is false.
    """

    def run(some: Sequence[Trial], as_forks: bool) -> list[Outcome]:
        return _run(pool, some, deadline, race, grace, on_wait, as_forks)

    forks = pool.trial_forks
    if forks is None or race or not may_fork or not trials or not all(map(forks.trust.allows, trials)):
        return run(trials, False)
    while not forks.has_started(trials[0].worker_id, 0.2):
        if deadline is not None and time.monotonic() >= deadline:
            raise OutOfTime
        on_wait()
    with contextlib.suppress(TemplateLost):
        if forks.trust.is_intact and (outcomes := _confirmed(forks.trust, trials, run)) is not None:
            return outcomes
    forks.give_up()
    return run(trials, False)


def _confirmed(
    trust: ForkTrust, trials: Sequence[Trial], run: Callable[[Sequence[Trial], bool], list[Outcome]]
) -> list[Outcome] | None:
    """Run the trials as forks, and check their failures by spawning. Return None if the fork has caused one."""
    outcomes = run(trials, True)
    for number, trial in enumerate(trials):
        if unconfirmed := _exceptions_in(outcomes[number]) - trust.confirmed_exceptions:
            (outcomes[number],) = run([trial], False)
            trust.confirmed_exceptions |= _exceptions_in(outcomes[number])
            if (missing := unconfirmed - trust.confirmed_exceptions) and missing & _exceptions_in(*run([trial], True)):
                return None
            continue
        if trust.accepts(trial, failure := outcomes[number].failure) or failure is None:
            continue
        (outcomes[number],) = run([trial], False)
        if failure.is_like(outcomes[number].failure):
            trust.confirm(trial, failure)
        elif run([trial], True)[0].failure is not None:  # If forks pass now too, it was chance or an outage.
            return None
    return outcomes


def _exceptions_in(outcome: Outcome) -> set[str | None]:
    return {failure.exception for _, failure in outcome.raised}


def _run(
    pool: Pool,
    trials: Sequence[Trial],
    deadline: float | None,
    race: bool,
    grace: float,
    on_wait: Callable[[], None],
    as_forks: bool,
) -> list[Outcome]:
    outcomes = [Outcome() for _ in trials]
    running: dict[WorkerProcess, Outcome] = {}
    poller, began = Poller(), time.monotonic()
    try:
        for trial, outcome in zip(trials, outcomes, strict=True):
            running[process := pool.start(trial.worker_id, trial, as_forks)] = outcome
            poller.add(process)
        while running and not (race and any(outcome.failure for outcome in outcomes)):
            if deadline is not None and time.monotonic() >= deadline:
                raise OutOfTime
            on_wait()
            for process, replies, failure in poller.wait(0.005 if trials[0].measure else 0.2):
                if _has_finished(process, replies, failure, outcome := running[process]):
                    outcome.begun, outcome.seconds = process.current_step().serial or 0, time.monotonic() - began
                    poller.remove(process)
                    del running[process]
                    process.close(GRACE_SECONDS)
            for process, outcome in running.items():
                if outcome.resource_use:
                    growth = anonymous_bytes(process.pid) - outcome.resource_use[0].anonymous
                    outcome.growth = max(outcome.growth, growth)
    finally:
        _stop(list(running.items()), grace)
    return outcomes


def _stop(running: list[tuple[WorkerProcess, Outcome]], grace: float) -> None:
    with contextlib.ExitStack() as stack:  # The stack runs every callback, even after a second Ctrl-C.
        for process, _ in running:
            stack.callback(process.close)
            process.ask_to_stop()
        deadline = time.monotonic() + grace
        for process, outcome in running:
            process.wait(deadline - time.monotonic())
            outcome.begun = process.current_step().serial or 0


def _has_finished(process: WorkerProcess, replies: list[Reply], failure: Failure | None, outcome: Outcome) -> bool:
    """Add a trial's news to its outcome, and return whether the trial is over."""
    for reply in replies:
        match reply.kind, reply.body:
            case protocol.LOADED, None | Failure():
                outcome.failure = reply.body
                return True
            case protocol.NOTE, (str(name), entry) if isinstance(getattr(outcome, name, None), list):
                getattr(outcome, name).append(entry)
            case _:
                failure = process.reject_reply()
                break
    outcome.failure = failure
    return failure is not None
