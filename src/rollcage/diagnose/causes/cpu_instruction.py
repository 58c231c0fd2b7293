"""Tests whether a library was built for another CPU.

SIGILL also comes from a deliberate trap, and from a jump into something that is not code.
"""

from __future__ import annotations

from rollcage.diagnose import experiments
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict

NAME, RANK = "cpu-instruction", 50


def suggests(context: FailureContext) -> bool:
    return context.incident.signal == "SIGILL" and not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    context, incident = runner.context, runner.context.incident
    if (instruction := context.instruction) is None:
        return "the signal did not come from the CPU, or the instruction was not recorded."
    if instruction.is_trap:
        return "the instruction is a deliberate trap, which any CPU refuses."
    if context.library is None:
        return "the instruction lies in no library."
    evidence, again = [f"SIGILL in {context.library}, at the bytes {incident.instruction}."], False
    if incident.cpu_lacks is None:
        if not experiments.blame_in_flight(runner).everything_fails:
            return "this CPU is not known to lack the instruction, and other samples load."
        evidence.append("Every sample fails that way.")
    else:
        evidence.append(f"The CPU of {incident.host} lacks {incident.cpu_lacks}.")
        with runner.if_possible():
            experiments.blame_in_flight(runner)
            again = experiments.is_steady(runner, experiments.replay(runner))
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if again else "likely",
        summary=f"{context.library} was built for another CPU, and uses an instruction that this one does not have.",
        evidence=evidence,
        fix=f"Install a build of {incident.package or incident.library} for this CPU, or compile it on this machine, "
        "or without -march=native and other flags that name a CPU.",
    )
