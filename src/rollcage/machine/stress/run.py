"""Runs the stress test on all CPUs, and turns its outcomes into findings.

Half the time goes to each CPU in turn, when it runs at its fastest. The other half goes to all CPUs at once, when they
run hot.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence

import msgspec

from rollcage.machine import cgroups
from rollcage.machine.stress.process import CRASHED, PASSED, STOPPED, UNABLE, WRONG, Outcome, StressProcess
from rollcage.records.profile import ERROR, WARNING, CheckResult, Profile
from rollcage.records.words import counted, size

_OVERHEAD = 64 << 20
"""A stress process needs this much memory besides its test patterns."""
_LEAST_PATTERNS, _MOST_PATTERNS, _PATTERNS_PER_SECOND = 4 << 20, 4 << 30, 32 << 20
_GRACE_SECONDS = 120
_PROVES_LITTLE = (
    "A pass proves little: a fault may need hours, heat, another kind of work, or memory that this did not touch."
)


def stress(profile: Profile, seconds: float) -> Profile:
    """Run the test, and return the profile with its results. Ctrl-C ends the test and keeps the results so far."""
    cpus, spare = sorted(os.sched_getaffinity(0)), cgroups.spare_bytes()
    budget = (1 << 29 if spare is None else spare) // 2
    if not (at_once := min(len(cpus), budget // (_OVERHEAD + _LEAST_PATTERNS))):
        return profile.with_results([f"The stress test: only {size(2 * budget)} of memory is free."])
    waves = [cpus[start : start + at_once] for start in range(0, len(cpus), at_once)]
    plan = [([cpu], seconds / 2 / len(cpus)) for cpu in cpus] + [(wave, seconds / 2 / len(waves)) for wave in waves]
    with_numpy = not any(finding.check == "numpy-import" for finding in profile.findings)
    gaps = [] if with_numpy else ["Matrix products under stress: NumPy does not import."]
    if waves[1:]:
        gaps.append(f"All CPUs at once: there is memory for only {at_once} stress processes.")
    outcomes: list[Outcome] = []
    most = 0
    try:
        for group, share in plan:
            wanted = max(_LEAST_PATTERNS, int(min(share * _PATTERNS_PER_SECOND, _MOST_PATTERNS)))
            memory = min(wanted, budget // len(group) - _OVERHEAD)
            most = max(most, memory * len(group))
            for outcome in _together(group, share, memory, with_numpy):
                outcomes.append(outcome)
    except KeyboardInterrupt:
        gaps.append("The rest of the stress test: it was interrupted.")
    passed = sum(outcome.kind == PASSED for outcome in outcomes)
    summary = (
        f"{passed} of {2 * len(cpus)} runs passed, on {counted(len(cpus), 'CPU')} and up to {size(most)} of memory. "
    )
    return msgspec.structs.replace(profile, stress=summary + _PROVES_LITTLE).with_results(
        [*findings_from(outcomes), *gaps]
    )


def _together(cpus: Sequence[int], seconds: float, memory: int, with_numpy: bool) -> Iterator[Outcome]:
    """Stress these CPUs at the same time, and yield each outcome as it comes."""
    running = []
    try:
        for cpu in cpus:
            try:
                running.append(StressProcess(cpu, seconds, memory, with_numpy))
            except OSError as error:
                yield Outcome(cpu, UNABLE, f"no process could be started ({error.strerror})")
        # The limit counts our own waits and not the clock, so that a suspended test does not become overdue.
        for _ in range(int((seconds + _GRACE_SECONDS) / 0.02)):
            for process in list(running):
                if outcome := process.outcome():
                    running.remove(process)
                    yield outcome
            if not running:
                return
            time.sleep(0.02)
        yield from (Outcome(process.cpu, STOPPED, f"it was {_GRACE_SECONDS} s overdue") for process in running)
    finally:
        for process in running:
            process.kill()


def findings_from(outcomes: Sequence[Outcome]) -> Iterator[CheckResult | str]:
    """Yield a finding for each CPU that failed or whose process was killed, and a sentence for each untested one."""
    faults = [outcome for outcome in outcomes if outcome.kind in (WRONG, CRASHED)]
    failed = sorted({fault.cpu for fault in faults})
    others = {outcome.cpu for outcome in outcomes if outcome.kind == PASSED} - set(failed)
    for cpu in failed:
        own = [f"it crashed with {f.detail}" if f.kind == CRASHED else f.detail for f in faults if f.cpu == cpu]
        runs = sum(outcome.cpu == cpu for outcome in outcomes)
        seen = f"CPU {cpu} failed {len(own)} of {counted(runs, 'stress run')}: {'; '.join(dict.fromkeys(own))}."
        if others:
            fix = (
                f"Run it again, for longer. If the fault stays with CPU {cpu}, keep jobs off it (taskset -c) and have "
                "it replaced. If it moves, test the memory with memtest86+."
            )
        else:
            seen += " No other CPU passed, so this does not single it out."
            fix = "Try a fresh Python environment, to rule out NumPy's BLAS. Then test the memory with memtest86+."
        yield CheckResult(ERROR, "stress", seen, fix)
    for outcome in outcomes:
        if outcome.kind == STOPPED:
            seen = (
                f"The stress process on CPU {outcome.cpu} was killed: {outcome.detail}. That need not be the hardware."
            )
            fix = "Look for an out-of-memory kill or a watchdog in `sudo dmesg -T`, and run the test again."
            yield CheckResult(WARNING, "stress-killed", seen, fix)
        elif outcome.kind == UNABLE:
            yield f"CPU {outcome.cpu} under stress: {outcome.detail}."
