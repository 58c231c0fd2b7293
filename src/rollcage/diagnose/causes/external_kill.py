"""Tests whether another process sent the signal that ended this one."""

from __future__ import annotations

from rollcage.diagnose import experiments
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict

NAME, RANK = "external-kill", 110


def suggests(context: FailureContext) -> bool:
    return context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    incident = runner.context.incident
    signal, sender = incident.signal or "a signal", incident.sender
    if sender is not None:
        evidence = [f"The kernel named {sender} as the sender."]
        fix = f"Find out why {sender} signals this job's workers, and stop it. The data and the dataset need no change."
    else:
        # Native code may end its own process that way.
        if any(map(runner.repeats, experiments.replay(runner))):
            return "a fresh worker is killed on the same batches."
        evidence = [f"The sender of {signal} is not known.", "The same batches load in a fresh worker."]
        fix = (
            "Look in `dmesg` and the scheduler's log for what ends processes. `auditctl -a always,exit -F arch=b64 "
            "-S kill` records the next sender."
        )
    with runner.if_possible():
        experiments.blame_in_flight(runner)
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="likely" if sender is None else "proven",
        summary=f"The process did not fail: {sender or 'another process'} ended it with {signal}.",
        evidence=evidence,
        fix=fix,
    )
