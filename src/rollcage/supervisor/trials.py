"""The one experiment: run these samples, from this state, in fresh processes, and say how they ended."""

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
from rollcage.supervisor.poller import Poller
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.process import WorkerProcess


class OutOfTime(Exception):
    """The deadline for recovery, or for an investigation, has passed."""


@dataclass
class Outcome:
    failure: Failure | None = None
    """None if the samples loaded."""
    begun: int = 0
    """How many tasks."""
    seconds: float = 0.0
    growth: int = 0
    """With `measure`, the most that it was seen to add to its memory, also in the middle of a sample."""
    names: list[Name] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    opened: list[tuple[str, bool]] = field(default_factory=list)
    """Files, each with whether it was to be overwritten."""
    lost_settings: list[str] = field(default_factory=list)
    """The names of those that a new interpreter did not have as the training process has."""
    resource_use: list[ResourceUse] = field(default_factory=list)
    answers: list[Any] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    """What kept it from being born as asked, so that it tried nothing."""

    def files(self, written: bool) -> set[str]:
        return {os.path.realpath(path) for path, overwrites in self.opened if overwrites == written}

    @property
    def place(self) -> tuple[int, int | None] | None:
        """Where it failed: the task, counted from 1, and the sample in that."""
        return None if self.failure is None else (self.begun, self.failure.position)


def run_trials(
    pool: Pool,
    trials: Sequence[Trial],
    deadline: float | None,
    *,
    race: bool = False,
    grace: float = 1.0,
    on_wait: Callable[[], None] = lambda: None,
) -> list[Outcome]:
    """Run the trials side by side. Raises OutOfTime, OSError or TemplateLost.

    In a `race`, the first failure stops the others. One that is stopped has `grace` seconds to finish its sample.
    """
    outcomes = [Outcome() for _ in trials]
    running: dict[WorkerProcess, Outcome] = {}
    poller, began = Poller(), time.monotonic()
    try:
        for trial, outcome in zip(trials, outcomes, strict=True):
            running[process := pool.start(trial.worker_id, trial)] = outcome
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
    with contextlib.ExitStack() as stack:  # Runs to the end even through a second Ctrl-C.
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
