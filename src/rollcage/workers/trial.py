"""The one experiment: run these samples, from this state, in fresh processes, and say how they ended."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollcage.capture.resources import anonymous_bytes
from rollcage.records.failure import Failure
from rollcage.transport.channel import Closed
from rollcage.workers import protocol
from rollcage.workers.naming import Name
from rollcage.workers.pool import GRACE_SECONDS, Pool
from rollcage.workers.process import WorkerProcess
from rollcage.workers.protocol import Gauge, Trial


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
    """With `gauge`, the most that it was seen to add to its memory, also in the middle of a sample."""
    names: list[Name] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    opened: list[tuple[str, bool]] = field(default_factory=list)
    """Files, each with whether it was to be overwritten."""
    lost_settings: list[str] = field(default_factory=list)
    """The names of those that a new interpreter did not have as the training process has."""
    gauges: list[Gauge] = field(default_factory=list)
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
    running: dict[int, tuple[WorkerProcess, Outcome]] = {}
    poller, began = select.poll(), time.monotonic()
    try:
        for trial, outcome in zip(trials, outcomes, strict=True):
            process = pool.start(trial.worker_id, trial)
            running[process.channel.fileno()] = process, outcome
            poller.register(process.channel, select.POLLIN)
        while running and not (race and any(outcome.failure for outcome in outcomes)):
            if deadline is not None and time.monotonic() >= deadline:
                raise OutOfTime
            on_wait()
            for descriptor, _ in poller.poll(5 if trials[0].gauge else 200):
                process, outcome = running[descriptor]
                if _has_finished(process, outcome):
                    outcome.begun, outcome.seconds = process.whereabouts().serial or 0, time.monotonic() - began
                    poller.unregister(descriptor)
                    running.pop(descriptor)[0].close(GRACE_SECONDS)
            for process, outcome in running.values():
                if outcome.gauges:
                    outcome.growth = max(outcome.growth, anonymous_bytes(process.pid) - outcome.gauges[0].anonymous)
    finally:
        _stop(list(running.values()), grace)
    return outcomes


def _stop(running: list[tuple[WorkerProcess, Outcome]], grace: float) -> None:
    with contextlib.ExitStack() as stack:  # Runs to the end even through a second Ctrl-C.
        for process, _ in running:
            stack.callback(process.close)
            process.ask_to_stop()
        deadline = time.monotonic() + grace
        for process, outcome in running:
            process.wait(deadline - time.monotonic())
            outcome.begun = process.whereabouts().serial or 0


def _has_finished(process: WorkerProcess, outcome: Outcome) -> bool:
    try:
        process.channel.read(wait=False)
        while reply := process.replies.take():
            match reply.kind, reply.body:
                case protocol.LOADED, None | Failure():
                    outcome.failure = reply.body
                    return True
                case protocol.NOTE, (str(name), entry) if isinstance(getattr(outcome, name, None), list):
                    getattr(outcome, name).append(entry)
                case _:
                    raise process.replies.refusal()
    except Closed:
        outcome.failure = process.post_mortem()
        return True
    return False
