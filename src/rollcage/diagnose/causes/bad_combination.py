"""Tests whether some samples fail together in one batch, though each passes alone."""

from __future__ import annotations

import msgspec

from rollcage.diagnose import experiments, reproduction, shrinking
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.experiments import REPEATS
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import words
from rollcage.records.keys import identity
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import Keys

NAME, RANK = "bad-combination", 70

_MOST_MEMBERS = 8
_OTHERS = "as many other samples together"


def suggests(context: FailureContext) -> bool:
    return bool(context.in_flight) and len(context.batch) > 1 and not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    context, blame_result = runner.context, experiments.blame_in_flight(runner)
    if blame_result.everything_fails or blame_result.alone:
        return "single samples fail too."
    position = context.failure.position
    if not blame_result.blamed and (not position or context.failure.kind == "hang"):
        return "no part of its batch fails every time."
    members = blame_result.blamed or context.batch[: (position or 0) + 1]
    spares = context.keys_besides(context.batch)
    if not spares:
        raise Untested("there are no other samples to compare with")

    def exchanged(kept: set[int]) -> Keys:
        return [key if at in kept else spares[at % len(spares)] for at, key in enumerate(members)]

    def fails(kept: set[int], changed: str = "the batch, with some samples exchanged for others") -> bool:
        return runner.repeats(runner.one(changed, runner.loading(exchanged(kept))))

    if not blame_result.blamed and not fails(set(range(len(members))), "its batch, in a fresh worker"):
        return "its batch loads in a fresh worker."
    if fails(set(), _OTHERS):
        return "other batches fail too."
    if (needed := shrinking.needed(range(len(members)), fails, _MOST_MEMBERS)) is None:
        return "no small set of its samples fails every time."
    if len(needed) == 1:
        apart = runner.loading([members[needed[0]]], exchanged(set()), collate=context.collates)
        if not blame_result.blamed or runner.one("one of them, and the others in the next batch", apart).failure:
            return "only one of its samples matters."
        needed = list(range(len(members)))  # The failure takes one large sample and enough of any others.
    blamed = [members[at] for at in needed]
    for _ in range(REPEATS):
        together = fails(set(needed), f"{words.samples(blamed)} together, in a fresh worker")
        if not together or runner.one(_OTHERS, runner.loading(exchanged(set()))).failure:
            return "no set of its samples fails every time."
    if any(runner.repeats(runner.one("each of them alone", runner.loading([key]))) for key in blamed[:_MOST_MEMBERS]):
        return "one of the samples fails alone."
    evidence, confirmed, script = ["They fail together every time, and each passes alone."], False, None
    with runner.if_possible():
        batch = [spares[0] if identity(key) == identity(blamed[-1]) else key for key in context.batch]
        confirmed = runner.one("their batch without the last of them", runner.loading(batch)).failure is None
        script = reproduction.write(runner, exchanged(set(needed)), evidence)
    found = {"evidence": evidence, "fix_confirmed": confirmed, "script": script}
    return _worded(context, Verdict(cause=NAME, culprits=blamed, confidence="proven", fix="", **found))  # type: ignore[arg-type]


def restate(context: FailureContext, verdict: Verdict) -> Verdict:
    """Adapt an earlier verdict to this incident's own culprits."""
    return _worded(context, msgspec.structs.replace(context.with_own_trials(verdict), culprits=context.blamed))


def _worded(context: FailureContext, verdict: Verdict) -> Verdict:
    """Return the verdict with a summary and a fix that name its culprits."""
    samples = words.samples(verdict.culprits)
    return msgspec.structs.replace(
        verdict,
        summary=f"{context.library or 'The worker'} fails on {samples} in one batch, though on none of them alone.",
        fix=f"Keep {samples} out of one batch, or have {context.line} cope with what they add up to, such as their "
        "total size.",
    )
