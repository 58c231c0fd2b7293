"""The rules for finding the sample of a map-style dataset that a death or an exception is the fault of."""

from __future__ import annotations

import dataclasses
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records.failure import Failure
from rollcage.records.keys import distinct, identity
from rollcage.recovery import leaving_out, rechecks, retries
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, repeats_needed
from rollcage.recovery.decisions import Decision, Rule
from rollcage.recovery.events import Finding, Raised
from rollcage.recovery.facts import Facts
from rollcage.recovery.outages import Counts, OutageCheck
from rollcage.recovery.questions import Blame, KeepTrying, NoAnswer, Question, SampleName

_SHORT_HANG_SECONDS = 30
_FEW_SAMPLES = 2
_NO_TIME_TO_WAIT = "The job had only just begun, so it has not waited to rule out a short outage."


class NobodyBlamed(Struct, frozen=True):
    """The outcome of a failure that no sample is blamed for."""

    facts: Facts
    found: list[str]
    """Sentences that say why."""


def find_culprit(facts: Facts, failure: Failure) -> Question | Decision | NobodyBlamed:
    """Find the sample that is at fault, by trials if need be, and leave it out."""
    edit, attempts = facts.edit, facts.task.attempts
    if not (positions := edit.suspects(failure.position)):
        return NobodyBlamed(facts, ["It was standing in for a bad sample, and a stand-in is never blamed."])
    suspects = [edit.keys[position] for position in positions]
    if (result := without_trials(facts, failure)) is not None:
        name = SampleName(failure.sample_name, failure.listed_name)
    elif attempts.everything_fails and _retries_used(facts) < facts.policy.max_retries:
        # Trials come once more before the last retry, in case an outage has hidden a bad sample.
        return NobodyBlamed(facts, [])
    elif facts.answers.blame is NoAnswer.NOT_ASKED:
        return Blame(_request(facts, failure, suspects))
    elif isinstance(facts.answers.blame, NoAnswer):
        return NobodyBlamed(facts, ["No trial could be started, so no sample was blamed."])
    else:
        result, name = facts.answers.blame
        name = SampleName(name.text or failure.sample_name, name.listed) if len(suspects) == 1 else name
    if result.culprit is not None and result.alone and _would_stop(facts, failure, positions[result.culprit]):
        if (step := _before_stopping(facts, failure, suspects[result.culprit])) is not None:
            return step
        if facts.answers.keeps_failing is False:
            result = BlameResult(text="It loads again after a wait, as after an outage, so it was not blamed.")
        elif _is_too_young_to_wait(facts):
            result = dataclasses.replace(result, text=f"{result.text} {_NO_TIME_TO_WAIT}")
    were_cleared = result.culprit is None and not result.everything_fails
    facts = facts.with_attempts(blame=result, samples_were_cleared=were_cleared, sample_name=name.text)
    if result.culprit is None:
        return NobodyBlamed(facts, [result.text])
    facts = facts.with_edit(edit.distrusting(suspects[index] for index in result.companions))
    return leaving_out.after_blame(facts, Rule.BAD_SAMPLE, failure, positions[result.culprit], result, name)


def without_trials(facts: Facts, failure: Failure) -> BlameResult | None:
    """Return whom to blame, if enough is known already."""
    epoch, suspects = facts.loader.bad_samples, [facts.edit.keys[at] for at in facts.edit.suspects(failure.position)]
    excluded = [index for index, key in enumerate(suspects) if identity(key) in epoch.excluded]
    if excluded:  # This task had been sent before the sample was blamed in another.
        text = "It holds a sample already found to be bad."
        return BlameResult(text=text, suspects=suspects, culprit=excluded[0], alone=True)
    if not isinstance(facts.event, Raised) or failure.position is None or not suspects:
        return None
    if facts.event.finding is Finding.CONFIRMED:
        return BlameResult(text=Finding.CONFIRMED.value, suspects=suspects, culprit=0, alone=True)
    earlier = epoch.of_loader.reported.get(identity(suspects[0]))
    if earlier is not None and earlier.failure.is_like(failure) and earlier.listed_name == failure.listed_name:
        return BlameResult(text=Finding.AS_BEFORE.value, suspects=suspects, culprit=0, alone=True)
    return None


def _would_stop(facts: Facts, failure: Failure, position: int) -> bool:
    """Return whether blaming this sample would stop the job for something that an outage could explain."""
    is_new = identity(facts.edit.keys[position]) not in facts.loader.bad_samples.excluded
    return is_new and failure.may_be_outage and leaving_out.is_refused(facts, position)


def _before_stopping(facts: Facts, failure: Failure, key: Any) -> Question | Decision | None:
    if facts.answers.keeps_failing is NoAnswer.NOT_ASKED and (pauses := _pauses_before_stopping(facts, failure)):
        return KeepTrying(key, failure, pauses)
    return rechecks.before_stopping(facts)


def _is_too_young_to_wait(facts: Facts) -> bool:
    """Return whether the loader's age has cut short the wait before it stops for a sample."""
    began, loader = facts.task.attempts.first_failed_at or facts.loader.now, facts.loader
    return max(began - loader.built_at, loader.now - began) < sum(retries.all_pauses(facts.policy))


def _pauses_before_stopping(facts: Facts, failure: Failure) -> list[float]:
    """Return the pauses that make the failure last as long as the retries would.

    A job that has just begun has little to lose, so none waits for longer than its loader had existed.
    """
    loader, began = facts.loader, facts.task.attempts.first_failed_at or facts.loader.now
    usual = retries.all_pauses(facts.policy)
    left = min(sum(usual), began - loader.built_at) - (loader.now - began)
    left = left if loader.seconds_left is None else min(left, loader.seconds_left / 2)
    pauses = []
    for pause in filter(None, usual):
        if left > 0:
            pauses.append(min(pause, left))
        left -= pause
    return [sum(pauses)] if pauses and failure.kind == "hang" else pauses


def _request(facts: Facts, failure: Failure, suspects: Keys) -> BlameRequest:
    keys, position, check = facts.edit.loaded_keys, failure.position, _outage_check(facts, failure)
    # The sample just before the suspect has loaded in the very process that died, so it is the best control.
    controls = [[key] for key in keys[: position or 0][-1:]] + leaving_out.other_batches(facts)
    # Where nothing has loaded yet, the samples at hand may all lie in the same damaged file.
    if failure.stage == "fetch" and not check.loaded:
        controls[1:1] = filter(None, [list(check.elsewhere[: len(suspects)])])
    # A batch of one repeated sample always collates, so it proves nothing against an exception from collating.
    if failure.kind != "exception" or failure.stage == "fetch":
        controls += [[key] for key in keys[-2:]]
    if _outage_is_lasting(facts):
        check = OutageCheck(loaded=check.loaded)
    repeats = repeats_for(facts, whole_batch=position is None)
    return BlameRequest(failure=failure, suspects=suspects, controls=controls, outage_check=check, repeats=repeats)


def _outage_check(facts: Facts, failure: Failure) -> OutageCheck:
    loader, rows, position = facts.loader, facts.edit.rows, failure.position
    others, known = loader.other_samples(), loader.bad_samples.of_loader

    def unsuspected(keys: Keys) -> Keys:
        return [key for key in distinct(keys) if known.blamed(identity(key)) is None and not known.in_quarantine(key)]

    rest = [] if position is None else [row.key for row in rows[position + 1 :] if not row.stand_in]
    coming, elsewhere = unsuspected([*rest, *others.coming])[::-1], unsuspected([*others.elsewhere])
    if not loader.shuffles:  # The suspect's neighbours may lie in the same damaged file.
        coming = coming[: max(_FEW_SAMPLES, len(coming) // 2)]
    limit = facts.policy.hang_timeout
    is_short = isinstance(limit, int | float) and limit < _SHORT_HANG_SECONDS and not loader.in_process_group
    if failure.kind == "hang" and not is_short:  # Each other sample that hangs costs the whole time limit.
        coming, elsewhere = coming[:_FEW_SAMPLES], []
    return OutageCheck(
        loaded=unsuspected([*(row.key for row in rows[: position or 0][::-1]), *others.loaded]),
        coming=coming,
        elsewhere=elsewhere,
        counts=Counts(loader.batches * len(facts.edit.keys), len(known.known.keys() | known.reported.keys())),
    )


def _retries_used(facts: Facts) -> int:
    return facts.task.attempts.raises if isinstance(facts.event, Raised) else facts.task.attempts.count


def _outage_is_lasting(facts: Facts) -> bool:
    return _has_outlasted_retries(facts) or facts.loader.now < facts.loader.bad_samples.of_loader.damage_until


def _has_outlasted_retries(facts: Facts) -> bool:
    return _retries_used(facts) >= facts.policy.max_retries


def repeats_for(facts: Facts, whole_batch: bool) -> int:
    size, loader = len(facts.edit.keys), facts.loader
    deaths, per_attempt = loader.bad_samples.of_loader.unexplained_deaths, size if whole_batch else 1
    per_epoch = leaving_out.epoch_size(facts) // per_attempt if deaths else 0
    return repeats_needed(deaths, (loader.batches + 1) * size // per_attempt, per_epoch)


def with_side_results(facts: Facts, step: Question | Decision) -> Question | Decision:
    """Add to a decision which samples have loaded in its trials, and whether an outage has turned out to be damage."""
    if not isinstance(step, Decision) or isinstance(answer := facts.answers.blame, NoAnswer):
        return step
    was_outage = facts.task.attempts.everything_fails and _has_outlasted_retries(facts)
    is_lasting = was_outage and answer[0].culprit is not None
    changes = replace(step.bad_samples, spare_keys=answer[0].control or (), outage_is_lasting=is_lasting)
    return replace(step, bad_samples=changes)
