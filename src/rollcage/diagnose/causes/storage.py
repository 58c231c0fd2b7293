"""Tests whether a mapped file is too short, or a read never returns.

Workers that cut short each other's file get the same SIGBUS, so it has to come with one worker too.
"""

from __future__ import annotations

from rollcage.diagnose import experiments
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict

NAME, RANK = "storage", 30


def suggests(context: FailureContext) -> bool:
    incident = context.incident
    return incident.blocked_on is not None or (incident.signal == "SIGBUS" and incident.fault_file is not None)


def examine(runner: TrialRunner) -> Verdict | str:
    return _blocked(runner) if runner.context.incident.blocked_on else _mapped(runner)


def _blocked(runner: TrialRunner) -> Verdict | str:
    """Return the verdict for a worker that hung in a system call on a file."""
    context, path, lasting = runner.context, runner.context.incident.blocked_on, False
    evidence = [f"The worker was waiting for it in a system call, and had been idle for most of {_limit(context)}."]
    with runner.if_possible():
        blame_result = experiments.blame_in_flight(runner)
        evidence.append(blame_result.text)
        lasting = bool(blame_result.blamed) or blame_result.everything_fails
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if lasting else "likely",
        summary=f"Opening or reading {path} did not return.",
        evidence=evidence,
        fix=f"Check that {path} is a regular file and that its mount answers (`timeout 10 head -c1` on it). If the "
        f"storage is only slow, {context.option('hang_timeout', round(10 * (context.hang_seconds or 120)))}.",
    )


def _limit(context: FailureContext) -> str:
    return f"{context.hang_seconds:g} s" if context.hang_seconds else "the time allowed"


def _mapped(runner: TrialRunner) -> Verdict | str:
    """Decide for a SIGBUS in a mapped file."""
    context, incident = runner.context, runner.context.incident
    path, region = incident.fault_file, context.fault_region
    short = region.size_of_short_file is not None
    alone = bool(experiments.blame_in_flight(runner).blamed) or experiments.is_steady(
        runner, experiments.replay(runner)
    )
    if not alone:
        watched = runner.one(None, runner.trial(experiments.history(runner)[-1:], observe=True, rounds_until=1))
        if not short or region.is_writable or path in watched.files(written=True):
            return f"with one worker, {path} gives no SIGBUS."
    if short:
        summary = f"{path} is mapped into memory, and was cut short after it was mapped."
        fix = (
            f"Restore {path} to its full length. Whatever refreshes it must write a new file and rename that over "
            "the old one, which leaves existing mappings whole."
        )
    else:
        summary = f"A page of {path}, which is mapped into memory, could not be read or written."
        fix = (
            f"Check the free space and the health of the disk or mount that holds {path}, and that nothing rewrites it."
        )
    repeat = "It comes again with one worker." if alone else "It does not come now, and the dataset does not write it."
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if alone and short else "likely",
        summary=summary,
        evidence=[f"SIGBUS at {context.line}, in {region.text()}.", repeat],
        fix=fix,
    )
