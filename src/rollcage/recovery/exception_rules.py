"""The rules for an exception that the policy lists, or that a change to the batch may have caused."""

from __future__ import annotations

from msgspec.structs import replace

from rollcage.records.policy import Policy
from rollcage.recovery import leaving_out, record_rules, retries, suspects
from rollcage.recovery.bad_samples import BadSampleChanges, mode_of
from rollcage.recovery.decisions import Action, Decision, Publish, Rule
from rollcage.recovery.events import Finding, Raised
from rollcage.recovery.facts import Facts, LoaderFacts
from rollcage.recovery.history import StreamHistory
from rollcage.recovery.questions import Question
from rollcage.recovery.sample_loop import Routine

_LISTED = "Policy.retry_exceptions lists that."
_IN_REPLAY = "That was in the replay, on data that had loaded before, as in an outage of the storage."
_REPLAY_RAISES = (
    "Stopped: the stream cannot be resumed: data that had loaded before still raises after every retry.",
    "Check the storage. Policy(max_retries=N) or --max-retries waits half a minute more for each.",
)


def after_exception(facts: Facts, event: Raised) -> Question | Decision:
    failure = event.failure
    if event.finding in (Finding.PASSED, Finding.OTHER_DRAWS):
        notice = Publish("retried", [event.finding.value], sample_name=failure.sample_name)
        return facts.decision(Rule.PASSED, Action.REPORT, notice, bad_samples=BadSampleChanges(unexplained_deaths=1))
    facts = retries.with_new_failure(_with_progress(facts, failure.position))
    if isinstance(history := facts.worker.history, StreamHistory):
        return _in_stream(facts.with_restart_state(plans=(), from_saved_state=False), history, event)
    has_retries = facts.task.attempts.raises < facts.policy.max_retries
    if event.is_retried and has_retries and not (event.is_skipped and suspects.without_trials(facts, failure)):
        return _retry(facts, event, Rule.RETRY_EXCEPTION, [_LISTED])
    if event.finding is Finding.UNTESTED and facts.loader.has_routine and not event.is_retried:
        return facts.decision(Rule.NOW_ROUTINE, Action.REDO)
    step = suspects.find_culprit(facts, failure) if event.is_skipped else suspects.NobodyBlamed(facts, [])
    if isinstance(step, suspects.NobodyBlamed):
        step = _after_unexplained(step.facts, event, step.found)
    return suspects.with_side_results(facts, step)


def _in_stream(facts: Facts, history: StreamHistory, event: Raised) -> Question | Decision:
    """The stream's iterator is finished, so a new process has to replay it, with or without the record in hand."""
    if facts.task.attempts.raises >= max(1, facts.policy.max_retries):  # The task itself lets its exception through.
        return facts.decision(Rule.BROKEN_STREAM, Action.STOP, Publish("raised", _REPLAY_RAISES))
    # The last retry lets the exception through, so the trials take its place.
    has_retries = event.is_retried and facts.task.attempts.raises + 1 < facts.policy.max_retries
    if not event.is_skipped or (has_retries and not record_rules.known_record(facts, history, event.failure)):
        return _retry(facts, event, Rule.RETRY_EXCEPTION, [_LISTED if event.is_retried else _IN_REPLAY])
    if not isinstance(step := record_rules.find_culprit(facts, history, event.failure), record_rules.NotBlamed):
        return step
    if not facts.policy.max_retries:
        return step.facts.decision(Rule.UNEXPLAINED_EXCEPTION, Action.PROPAGATE)
    return _retry(step.facts, event, Rule.UNEXPLAINED_EXCEPTION, step.found)


def routine_for(policy: Policy, loader: LoaderFacts) -> Routine | None:
    """Return the permission for the sample loop to blame samples by itself, if trials have blamed one before."""
    known = loader.bad_samples.of_loader
    if not policy.skip_exceptions or not known.reported or (mode := mode_of(policy, loader.shuffles)) == "raise":
        return None
    return Routine(
        mode=None if mode == "replace" and known.duplicates_fail else mode,
        kinds=frozenset(sample.failure.exception_kind for sample in known.reported.values()),
        raised_before=frozenset(known.reported),
        batches=loader.batches,
        left_out=max(len(known.reported), loader.left_out),
        unexplained=known.unexplained_deaths,
        expects_runs=loader.now < known.damage_until,
    )


def changes_routine(event: object, decision: Decision) -> bool | None:
    """Return True if a decision renews that permission, False if it ends it, and otherwise None."""
    is_outdated = isinstance(event, Raised) and event.finding is Finding.AS_BEFORE and decision.rule != Rule.BAD_SAMPLE
    if decision.attempts.everything_fails or is_outdated:
        return False
    was_blamed_by_trials = isinstance(event, Raised) and not event.finding.blames and decision.rule is Rule.BAD_SAMPLE
    return True if was_blamed_by_trials or decision.bad_samples.duplicates_fail else None


def _with_progress(facts: Facts, row: int | None) -> Facts:
    """Give each sample retries of its own, so that a large batch survives errors that come at random."""
    edit = facts.task.edit
    if edit is None or row is None or (position := edit.rows[row].position) <= facts.task.attempts.furthest_raise:
        return facts
    return facts.with_attempts(
        raises=0, furthest_raise=position, first_failed_at=None, blame=None, samples_were_cleared=False
    )


def _after_unexplained(facts: Facts, event: Raised, found: list[str]) -> Decision:
    failure, edit, attempts = event.failure, facts.edit, facts.task.attempts
    if retries.may_be_own_doing(facts, failure) and edit.has_stand_ins and attempts.raises < facts.policy.max_retries:
        facts = leaving_out.with_other_stand_ins(facts)
        if failure.stage != "fetch" and (event.is_skipped or not edit.uses_other_batches):
            facts, changes = facts.with_attempts(raises=attempts.raises + 1), BadSampleChanges(duplicates_fail=True)
            return facts.decision(Rule.UNEXPLAINED_EXCEPTION, Action.REDO, bad_samples=changes)
    if failure.stage != "fetch" or not event.is_skipped or attempts.raises >= facts.policy.max_retries:
        return facts.decision(Rule.UNEXPLAINED_EXCEPTION, Action.PROPAGATE)
    # A sample that loads in trials, and keeps raising here, fails with the random draws that it gets here.
    if attempts.samples_were_cleared and attempts.raises > 1:
        facts = facts.with_attempts(redraw=attempts.redraw + 1)
        found = [*found, "It gets other random draws."]
    decision = _retry(facts, event, Rule.UNEXPLAINED_EXCEPTION, found)
    return replace(decision, bad_samples=BadSampleChanges(unexplained_deaths=int(attempts.samples_were_cleared)))


def _retry(facts: Facts, event: Raised, rule: Rule, found: list[str]) -> Decision:
    """Load the batch again after a pause. A stream's last attempt lets its exception through, to save a replay."""
    facts = facts.with_attempts(raises=(count := facts.task.attempts.raises + 1))
    is_stream, pause = isinstance(facts.worker.history, StreamHistory), retries.pause_before(count)
    if (left := facts.loader.seconds_left) is not None and pause > left / 2:  # The other ranks cannot wait that long.
        facts, pause = facts.with_attempts(raises=max(count, facts.policy.max_retries)), max(0.0, left / 2)
    is_last = is_stream and facts.task.attempts.raises >= facts.policy.max_retries
    doing = "A new worker replays the stream" if is_stream else "It is tried again"
    name = event.failure.sample_name or facts.task.attempts.sample_name
    notice = Publish("retried", [*found, retries.retry_text(doing, count, facts)], sample_name=name)
    return facts.decision(rule, Action.PROPAGATE if is_last else Action.REDO, notice, pause=pause)
