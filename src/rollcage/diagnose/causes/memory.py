"""Tests whether the worker grew until it was killed, or was refused more memory.

SIGKILL does not say who sent it. So unless the kernel has counted the kill, or the worker has said that it was
refused, growth makes this cause only likely. Under `ulimit -v` or `ulimit -d`, native code often crashes without a word
when it is refused memory. There the proof is that the worker had less room left than a batch needs.
"""

from __future__ import annotations

import dataclasses
import functools
import re

import msgspec

from rollcage.diagnose import experiments, leaks, mapping_limits
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.leak_watcher import Leak
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import words
from rollcage.records.descriptions import Sender
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import Keys

NAME, RANK = "memory", 40

_REFUSED = re.compile(r"MemoryError|bad_alloc|can(no|')t allocate memory(?! in static)|out of memory", re.IGNORECASE)
_SIGNIFICANT_GROWTH = 100 << 20
_LEAST_SLOPE = 256
"""Below this many bytes for each sample, a short trial cannot tell growth from noise."""
_MIB = 1 << 20


def suggests(context: FailureContext) -> bool:
    incident = context.incident
    if incident.kind == "killed":  # earlyoom and its like send SIGTERM first.
        return incident.signal == "SIGKILL" or "oom" in Sender.parse(incident.sender).name
    return _was_refused(context) or (not context.from_outside and bool(mapping_limits.in_reach(incident)))


def _was_refused(context: FailureContext) -> bool:
    return "CUDA" not in context.incident.message and _REFUSED.search(context.last_error) is not None


@dataclasses.dataclass
class _Growth:
    """Says by how many bytes a worker grows for each sample."""

    leaked: float = 0.0
    """This is memory that the worker allocates and keeps."""
    copied: float = 0.0
    """This is memory that it shared with its parent until it wrote to it."""


def _measure(runner: TrialRunner) -> _Growth:
    outcome = experiments.measure_growth(runner)
    if len(resource_use := outcome.resource_use) < 3:
        return _Growth()
    # Only the second half counts. By then the libraries are loaded, and a cache with a bound may be full.
    middle, last = resource_use[len(resource_use) // 2], resource_use[-1]
    samples = (len(resource_use) - 1 - len(resource_use) // 2) * runner.context.batch_size
    leaked = max(0, last.anonymous - middle.anonymous) / samples
    copied = max(0.0, (last.unshared - middle.unshared) / samples - leaked)
    return _Growth(leaked, copied)


def examine(runner: TrialRunner) -> Verdict | str:
    context, incident = runner.context, runner.context.incident
    evidence = []
    if counted := incident.kind == "killed" and bool(incident.resources.get("recent_oom_kills")):
        evidence.append("The cgroup's count of out-of-memory kills went up at the time.")
    if incident.kind != "killed" and _was_refused(context) and (refusal := _REFUSED.search(context.last_error)):
        evidence.append(f"Its last error says {refusal[0]!r}.")
    if incident.kind != "killed" and mapping_limits.in_reach(incident):
        try:
            if (reached := mapping_limits.reached(runner)) is not None:
                return _at_limit(runner, reached, evidence)
        except Untested:
            if not evidence:
                raise
        if not evidence:
            return "the worker had not grown to the limit that `ulimit` sets."
    certain, growth = bool(evidence), _Growth()
    try:
        if blamed := experiments.blame_in_flight(runner).blamed:
            return _one_sample(runner, blamed, evidence if counted else [])
        growth = _measure(runner)
    except Untested:
        if not certain:
            raise
    slope = growth.leaked + growth.copied
    history = incident.memory_history
    samples = experiments.count_tasks(context.task_runs) * context.batch_size
    # Memory is read only now and then, so a quick worker may have grown far past what was last seen.
    seen = max(incident.resources.get("unshared_bytes", 0), history[-1][1] - history[0][1] if history else 0)
    grown = max(seen, int(slope * samples))
    growing = (
        slope >= _LEAST_SLOPE
        and grown >= _SIGNIFICANT_GROWTH
        and slope * max(samples, context.samples_per_failure) > grown / 4
    )
    if not certain and not growing:
        return f"the worker held {words.size(seen)} of its own, and a trial shows no growth to account for a kill."
    sizes = [other.memory_history[-1][1] for other in (*context.similar, incident) if other.memory_history]
    if not certain and sizes and max(sizes) > 4 * min(sizes):
        return "workers were killed at very different sizes."
    evidence.append(f"The worker had come to hold about {words.size(grown)} of its own.")
    if not certain and incident.resources.get("recent_oom_kills") == 0:
        evidence.append("The kernel counted no out-of-memory kill, so it would be a supervisor's limit.")
    if not growing:
        fewer = f"give {context.loader} fewer workers, or a smaller batch_size or prefetch_factor"
        summary, fix = "The job ran out of memory; this worker was not seen to grow.", f"Allow it more, or {fewer}."
        confidence = "proven" if counted else "likely"
        return Verdict(cause=NAME, culprits=[], confidence=confidence, summary=summary, evidence=evidence, fix=fix)
    return _growing(runner, growth, grown, certain, evidence)


def _growing(runner: TrialRunner, growth: _Growth, grown: int, certain: bool, evidence: list[str]) -> Verdict:
    """Return the verdict for a worker that grows with every sample."""
    context, leak = runner.context, Leak()
    if growth.leaked >= growth.copied:
        leak = _what_leaks(runner, grown, counts_mapped=False)
        summary = f"Each worker keeps about {words.size(growth.leaked)} more for every sample: a leak or a cache."
        evidence.append("In a trial its resident size grew, which copying pages from the parent would not do.")
        cure = leaks.cure(leak) or "Bound or drop what the dataset keeps from one sample to the next"
    else:
        summary = f"Each worker copies about {words.size(growth.copied)} of the dataset for every sample: copy-on-read."
        evidence.append(
            "In a trial its private size grew and its resident size did not: reading an object copies its page."
        )
        cure = "Hold the dataset's large lists and dicts as NumPy arrays or tensors, which stay shared"
    mebibytes = max(32, grown // 2 // _MIB // 16 * 16)
    confirmed = False
    with runner.if_possible():
        confirmed = bool(context.workers) and not context.iterable and _limit_helps(runner, mebibytes * _MIB)
    verdict = Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if certain else "likely",
        summary=summary,
        evidence=evidence,
        fix=f"{cure}. {_replace_in_time(context, mebibytes)}" if context.workers else f"{cure}.",
        fix_confirmed=confirmed,
    )
    return _naming(leak, verdict)


def _what_leaks(runner: TrialRunner, grown: int, counts_mapped: bool) -> Leak:
    """Look for what leaks, in a trial that grows to half of what the worker did at most."""
    with runner.if_possible():
        trial, most_growth = runner.trial(runner.context.task_runs), min(grown, runner.most_growth) / 2
        return leaks.find(functools.partial(runner.one, None), trial, most_growth, runner.share(8), counts_mapped)
    return Leak()


def _naming(leak: Leak, verdict: Verdict) -> Verdict:
    """Return the verdict with what is known about the leak."""
    return msgspec.structs.replace(
        verdict,
        summary=" ".join(filter(None, [verdict.summary, leaks.summary(leak)])),
        evidence=[*verdict.evidence, *leaks.evidence(leak)],
        library=leaks.library(leak),
        stack=leaks.stack(leak),
    )


def _at_limit(runner: TrialRunner, reached: mapping_limits.Reached, evidence: list[str]) -> Verdict:
    """Return the verdict for a worker that has grown until `ulimit` refused it more."""
    context, limit = runner.context, reached.limit
    evidence = [
        *evidence,
        f"`{limit.command}` allows it {words.size(reached.allowed)} of {limit.what}. It had grown by "
        f"{words.size(reached.grown)}, which left {words.size(reached.left)}, and a batch takes up to "
        f"{words.size(reached.needed)}.",
        f"In a trial its {limit.what} grew by {words.size(reached.slope)} for each sample.",
    ]
    # The line that was refused memory need not be the one that keeps it, so only a trial may name one.
    leak = _what_leaks(runner, reached.grown, counts_mapped=True)
    cure = leaks.cure(leak) or "Free or bound what the dataset keeps after each sample"
    fix = f"{cure}. A higher `{limit.command}` only gains time."
    # `max_worker_memory` counts the memory that was touched, which may be a small part of what is mapped.
    mebibytes = int(_measure(runner).leaked * reached.grown / reached.slope) // 2 // _MIB // 16 * 16
    if mebibytes >= 32 and context.workers:
        fix += f" {_replace_in_time(context, mebibytes)}"
    verdict = Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven",
        summary=f"Each worker keeps about {words.size(reached.slope)} more for every sample, a leak or a cache, until "
        f"`{limit.command}` refuses it memory.",
        evidence=evidence,
        fix=fix,
    )
    return _naming(leak, verdict)


def _replace_in_time(context: FailureContext, mebibytes: int) -> str:
    limit = context.option("max_worker_memory", f"{mebibytes}M", f"{mebibytes} << 20")
    needs = " (an iterable dataset needs state_dict for that)" * context.iterable
    return f"Until then, have workers replaced in time{needs}: {limit}."


def _limit_helps(runner: TrialRunner, limit: int) -> bool:
    """Return whether one worker reaches that size, and the next gets through the batch that had failed."""
    if limit > runner.most_growth // 2:
        return False
    changed, tasks = f"workers that are replaced at {words.size(limit)}", runner.context.spare_tasks
    first = runner.one(
        changed, experiments.repeat_tasks(runner, tasks, len(tasks), runner.share(10), measure=True, most_growth=limit)
    )
    reached = first.failure is None and bool(first.resource_use) and first.resource_use[-1].unshared >= limit
    return reached and runner.one(changed, runner.trial(runner.context.task_runs[-1:])).failure is None


def _one_sample(runner: TrialRunner, blamed: Keys, evidence: list[str]) -> Verdict | str:
    """Decide whether the blamed samples fail because of the memory that they take."""
    outcome = runner.one(
        f"{words.samples(blamed)}, measuring the worker's memory", runner.loading(blamed, measure=True)
    )
    if not evidence and outcome.growth < _SIGNIFICANT_GROWTH:
        return f"loading {words.samples(blamed)} alone, a worker grew by only {words.size(outcome.growth)}."
    grew = [f"Alone, it made a worker grow by {words.size(outcome.growth)}."] * (outcome.growth >= _MIB)
    return Verdict(
        cause=NAME,
        culprits=blamed,
        confidence="proven",
        summary="Loading one sample takes more memory than a worker can have.",
        evidence=[*evidence, *grew, experiments.blame_in_flight(runner).text],
        fix=f"Remove or shrink that sample, or have {runner.context.line} check its size before decoding it.",
    )
