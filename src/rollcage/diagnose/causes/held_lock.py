"""Explains a deadlock on a lock that a thread of the training process was seen to hold at the fork.

This is a fork hazard that needs no clean interpreter, which a dataset with a lock often cannot be given. It ranks
before a bad sample, because the lock may be taken for only a few samples, and those then fail every time.
"""

from __future__ import annotations

import msgspec

from rollcage.diagnose import experiments
from rollcage.diagnose.causes import fork_hazard
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict

NAME, RANK = fork_hazard.NAME, 55


def suggests(context: FailureContext) -> bool:
    return context.incident.deadlock is not None and context.incident.deadlock.holder is not None


def examine(runner: TrialRunner) -> Verdict | str:
    context, compared = runner.context, None
    assert context.incident.deadlock is not None
    repeats = False
    with runner.if_possible():
        if repeats := experiments.is_steady(runner, experiments.replay(runner)):
            compared = fork_hazard.examine(runner)
    if isinstance(compared, str):
        return compared
    holder = context.incident.deadlock.holder
    how = "that thread from holding the lock at iter(loader), or give each worker a new lock in worker_init_fn."
    verdict = Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if repeats else "likely",
        summary=f"{context.line} waits for a lock that was held at the fork, and a fork has no thread to release it.",
        evidence=[f"It was held by {holder}.", *["Every fork deadlocks at the same place."] * repeats],
        fix=f"Keep {how}",
    )
    if compared is None or not compared.fix_confirmed:
        return verdict
    evidence = [verdict.evidence[0], *compared.evidence]
    fix = f"{fork_hazard.how_to_start_afresh(context, spawn_works=True)} Or keep {how}"
    return msgspec.structs.replace(compared, summary=verdict.summary, evidence=evidence, fix=fix)
