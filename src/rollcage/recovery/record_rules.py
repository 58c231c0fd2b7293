"""The rules for blaming one record of a stream, and for going on without it."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records import messages
from rollcage.records.exception_types import sounds_transient
from rollcage.records.failure import Failure
from rollcage.records.policy import Policy
from rollcage.records.streams import PARTLY_DELIVERED, BadRecord, LeftOut
from rollcage.records.verdict import Verdict
from rollcage.recovery import leaving_out, retries
from rollcage.recovery.bad_samples import BadSampleChanges, auto_budget
from rollcage.recovery.blame import LONG_EPOCH, BlameResult, repeats_needed
from rollcage.recovery.decisions import Action, Decision, Publish, Rule
from rollcage.recovery.events import Raised, RecordBlamed
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import LONGEST_REPLAY, StreamHistory
from rollcage.recovery.outages import Counts
from rollcage.recovery.questions import BlameRecord, NoAnswer

RAISED_EACH_TIME = "It raised the same each time, while other records load."
_ALONE = "the record alone, in a fresh worker"
_AS_BEFORE = "Trials had already shown that this record is bad."
_PARTLY_DELIVERED = "A batch with a part of this record may have been delivered, so it cannot be left out now."
_STILL_THERE = "A new worker did not recognise the record, which must be the same each time that it is read."
_STEP_OVER = (
    "Repair or remove the record. To step over it, use Policy(on_bad_sample='skip') or "
    "`rollcage run --on-bad-sample skip`."
)
_RANKS_WAIT = (
    "Stopped: without it this rank's stream is shorter, and the other ranks would wait for a batch that never comes.",
    "Policy(on_bad_sample='replace') or --on-bad-sample replace repeats another record in its place.",
)


class NotBlamed(Struct, frozen=True):
    """The outcome of a failure that no record is blamed for."""

    facts: Facts
    found: list[str]
    """Sentences that say why."""


def steps_over(policy: Policy) -> bool:
    return policy.on_bad_sample in ("skip", "replace")


def record_pauses(policy: Policy) -> tuple[float, ...] | None:
    """Return the pauses before the retries of a stream's record, or None if the policy leaves none out."""
    return retries.all_pauses(policy) if steps_over(policy) else None


def known_record(facts: Facts, history: StreamHistory, failure: Failure) -> BadRecord | None:
    """Return the record that trials have blamed before for such a failure under this name, unless it is left out."""
    if (place := failure.record) is None or place.number < 0:
        return None
    earlier, record = facts.loader.bad_samples.of_loader.records.get(place[:2], (None, None))
    if record is None or not failure.is_like(earlier):
        return None
    record = replace(record, at=(history.position + 1, place.number))
    return None if LeftOut.of(record, history.log.epoch) in history.log.left_out else record


def find_culprit(facts: Facts, history: StreamHistory, failure: Failure) -> BlameRecord | Decision | NotBlamed:
    """Find out whether the record that was in hand is at fault, by trials if need be, and leave it out."""
    assert failure.record is not None
    if failure.record.number == PARTLY_DELIVERED:
        return NotBlamed(facts, [_PARTLY_DELIVERED])
    if (record := known_record(facts, history, failure)) is not None:
        return _without(facts, history, failure, record, BlameResult(text=_AS_BEFORE))
    attempts = facts.task.attempts
    # Trials come once more before the last retry, in case an outage has hidden a bad record.
    is_last = max(attempts.count, attempts.raises + 1) >= facts.policy.max_retries
    if attempts.everything_fails and not is_last:
        return NotBlamed(facts, [])
    if facts.answers.record is NoAnswer.NOT_ASKED:
        return _question(facts, history, failure, outage_is_lasting=attempts.everything_fails)
    if isinstance(facts.answers.record, NoAnswer):
        return NotBlamed(facts, ["No trial could be run, so no record was blamed."])
    result, record = facts.answers.record
    if result.culprit is None or record is None:
        return NotBlamed(facts.with_attempts(blame=result), [result.text])
    if LeftOut.of(record, history.log.epoch) in history.log.left_out:
        return NotBlamed(facts, [result.text, _STILL_THERE])
    decision = _without(facts, history, failure, record, result)
    return replace(decision, bad_samples=replace(decision.bad_samples, outage_is_lasting=attempts.everything_fails))


def _question(facts: Facts, history: StreamHistory, failure: Failure, outage_is_lasting: bool) -> BlameRecord:
    known, read = facts.loader.bad_samples.of_loader, _records_read(facts, history)
    left = facts.loader.seconds_left
    plans = history.plans(LONGEST_REPLAY if left is None else left, epoch_is_over=False, opening_repeats=True)
    # The death before this one was counted before it could be known to be this record's.
    by_chance = max(0, known.unexplained_deaths - facts.task.attempts.count)
    return BlameRecord(
        failure=failure,
        position=history.position + 1,
        resumes=[history.resume(plan, init_worked=True) for plan in plans],
        repeats=repeats_needed(by_chance, read, LONG_EPOCH),
        counts=Counts(read, len(facts.loader.bad_samples.counted)),
        outage_is_lasting=outage_is_lasting or facts.loader.now < known.damage_until,
    )


def _records_read(facts: Facts, history: StreamHistory) -> int:
    return max(1, facts.loader.tasks_in_epoch) * history.batch_size


def _without(
    facts: Facts, history: StreamHistory, failure: Failure, record: BadRecord, result: BlameResult
) -> Decision:
    """Have the next process step over a record that has just been blamed, or else stop."""
    assert failure.record is not None
    notice, changes = _outcome(facts, record, result.text, _records_read(facts, history))
    if result.trials and (failure.kind != "exception" or notice.action == "raised"):
        notice = replace(notice, verdict=_verdict(failure, record, result))
    if failure.record.name:
        changes = replace(changes, records={(failure.record.step, failure.record.name): (failure, record)})
    changes = replace(changes, unexplained_deaths=-min(1, facts.task.attempts.count))
    if notice.action == "raised":
        return facts.decision(Rule.BAD_RECORD, Action.STOP, notice, bad_samples=changes)
    facts = facts.with_history(replace(history, log=history.log.without(LeftOut.of(record, history.log.epoch))))
    facts = facts.with_attempts(count=0, raises=0, blame=None, first_failed_at=None)
    action = Action.REDO if isinstance(facts.event, Raised) else Action.RESTART
    return facts.decision(Rule.BAD_RECORD, action, notice, bad_samples=replace(changes, records_left_out=1))


def after_blamed_record(facts: Facts, event: RecordBlamed) -> Decision:
    """Count a record that a worker has passed over by itself, or refuse the batch that lacks it."""
    notice, changes = _outcome(facts, event.record, RAISED_EACH_TIME, event.records_read)
    notice = replace(notice, sample_name=event.failure.sample_name)
    if notice.action == "raised":
        verdict = _verdict(event.failure, event.record, BlameResult(text=RAISED_EACH_TIME))
        return facts.decision(Rule.BAD_RECORD, Action.FAIL_TASK, replace(notice, verdict=verdict))
    return facts.decision(Rule.BAD_RECORD, Action.REPORT, notice, bad_samples=replace(changes, records_left_out=1))


def _outcome(facts: Facts, record: BadRecord, evidence: str, records_read: int) -> tuple[Publish, BadSampleChanges]:
    """Say what the policy makes of a bad record. The notice's action is "raised" if the job has to stop."""
    policy, loader = facts.policy, facts.loader
    key = record.id if record.is_unique else object()
    total, budget = len(loader.bad_samples.counted | {key}), policy.max_bad_samples
    if budget == "auto":
        budget = auto_budget(loader.epoch_size() or records_read)
    action, changes = "raised", BadSampleChanges()
    if record.why_not_left_out is not None:
        lines = [f"Stopped: {record.why_not_left_out}"]
    elif not steps_over(policy):
        why = (
            "Policy.on_bad_sample is 'raise'"
            if policy.on_bad_sample == "raise"
            else "by default no record of a stream is left out"
        )
        advice = _STEP_OVER.replace("skip", "replace") if loader.in_process_group else _STEP_OVER
        lines = [f"Stopped: {why}.", advice]
    elif loader.in_process_group and not record.keeps_length:
        lines = list(_RANKS_WAIT)
    elif total > budget:
        lines = leaving_out.over_budget(budget)
    else:
        action, changes = "replaced" if record.has_stand_in else "skipped", BadSampleChanges(counted=[key])
        lines = [f"{action.capitalize()} it ({total:,} of {budget:,} allowed); training goes on."]
        lines[:0] = ["This rank's stream keeps its length, so no other rank is left waiting."] * loader.in_process_group
    entries = [] if record.quarantine_key is None else [(record.quarantine_key, record.name)]
    return Publish(action, [evidence, *lines], sample_name=record.name, for_quarantine=entries), changes


def _verdict(failure: Failure, record: BadRecord, result: BlameResult) -> Verdict | None:
    if failure.kind == "exception" and sounds_transient(failure.message):  # No trial can tell that from a long outage.
        return None
    counts = [
        replace(count, changed="other records, in a fresh worker" if count.changed.startswith("other") else _ALONE)
        for count in result.trial_counts()
    ]
    is_hang = failure.kind == "hang"
    effect = " ".join(filter(None, [messages.verb(failure.kind), failure.exception]))
    return Verdict(
        cause="bad-sample",
        culprits=[],
        confidence="likely" if is_hang else "proven",
        summary=f"The worker {effect} on this record ({record.name}), every time.",
        evidence=[result.text, *["It may be only slow. A longer hang_timeout would settle that."] * is_hang],
        trials=counts,
        fix="Repair or remove that record"
        + (", or list it with `rollcage show --quarantine FILE`." if record.quarantine_key else "."),
    )
