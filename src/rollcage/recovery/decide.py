"""The one place that decides what to do after a failure. docs/architecture.md has the rules as a table.

`decide` is a pure function of the facts. Where a rule needs a trial, it returns a question. The caller runs the
trial, adds the answer to the facts and calls `decide` again, until that returns a decision for it to carry out. So the
rules can be tested, and simulated in bulk, without any process.
"""

from __future__ import annotations

from msgspec.structs import replace

from rollcage.records import words
from rollcage.records.failure import Failure, suggests_heap_damage
from rollcage.records.protocol import Resume
from rollcage.records.verdict import Verdict
from rollcage.recovery import (
    exception_rules,
    fork_rules,
    leaving_out,
    map_rules,
    rechecks,
    record_rules,
    retries,
    stream_rules,
)
from rollcage.recovery.decisions import Action, Decision, Publish, Revise, Rule, Warn
from rollcage.recovery.events import (
    Closing,
    Died,
    Diverged,
    Finding,
    Interruption,
    OpeningRepeated,
    Overdue,
    OverMemory,
    Raised,
    Rechecked,
    RecordBlamed,
    RestartDue,
    Sending,
    StartFailed,
)
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import MapHistory
from rollcage.recovery.questions import NoAnswer, Question

_NEVER_BOOTED = (
    "Stopped: the worker exited before it could load the dataset.",
    "Under spawn and forkserver, the script must keep its work under `if __name__ == '__main__':`, and the "
    "dataset's class must be defined outside that. Policy(start_method=...) sends any class by value.",
)


def decide(facts: Facts) -> Question | Decision:
    event, history = facts.event, facts.worker.history
    if isinstance(event, Interruption) and _must_wait(facts):
        return facts.decision(Rule.NOT_YET, Action.WAIT)
    match event:
        case OverMemory():
            return _after_growth(facts, event)
        case Died():
            return _after_death(facts, event)
        case Raised():
            return exception_rules.after_exception(facts, event)
        case RecordBlamed():
            return record_rules.after_blamed_record(facts, event)
        case Diverged():
            if isinstance(history, MapHistory):
                return map_rules.after_other_seeds(facts)
            if event.position_repeated:
                return stream_rules.after_repeated_position(facts, history)
            return stream_rules.after_divergence(facts, history)
        case OpeningRepeated():
            return stream_rules.after_repeated_opening(facts)
        case RestartDue():
            if facts.worker.restart_state.from_saved_state:
                return _launch_from_saved_state(facts)
            if isinstance(history, MapHistory):
                return map_rules.launch(facts, history)
            return stream_rules.launch(facts, history)
        case StartFailed():
            return retries.after_failed_start(facts, event.error)
        case Overdue():
            return facts.decision(Rule.OUT_OF_TIME, Action.STOP, Revise("raised", retries.OUT_OF_TIME))
        case Sending():
            return leaving_out.before_sending(facts)
        case Rechecked():
            return rechecks.after_review(facts, event.statuses, Action.REPORT)
        case Closing():
            return _on_closing(facts, event.failure)


def _must_wait(facts: Facts) -> bool:
    """Return whether an interrupted worker is better left as it is for now."""
    if facts.worker.holds_cuda_batches:
        return True
    if isinstance(facts.event, Raised) and facts.event.finding not in (Finding.NONE, Finding.UNTESTED):
        return False
    # The whole job may be shutting down. And while one worker gets nowhere, trials for the others are wasted.
    may_be_shutdown = isinstance(facts.event, Died) and facts.event.failure.may_be_shutdown
    return not facts.worker.is_needed_next and (may_be_shutdown or facts.loader.has_failing_worker)


def _after_growth(facts: Facts, event: OverMemory) -> Decision:
    text = (
        f"worker {facts.worker.id} {event.reason}. It is replaced between two batches (Policy.max_worker_memory), and "
        "further ones are replaced in silence. To find what grows: rollcage check FILE.py:NAME"
    )
    facts = facts.without_standbys()  # A standby copy has grown nearly as much.
    facts = facts.with_restart_state(plans=(), from_saved_state=False)
    return facts.decision(Rule.OVER_MEMORY, Action.RESTART, Warn(text, topic="over memory"))


def _after_death(facts: Facts, event: Died) -> Question | Decision:
    failure, restart_state = event.failure, facts.worker.restart_state
    # A process that dies after its start has got through its replay.
    has_matched = restart_state.replay_has_matched or (restart_state.is_replaying and failure.stage != "init")
    facts = facts.with_restart_state(plans=(), from_saved_state=False, replay_has_matched=has_matched)
    if event.in_drill:
        notice = Publish("retried", ["That was the drill. A new worker redoes its batches."])
        return _completed(facts, facts.decision(Rule.DRILL, Action.RESTART, notice), failure, None)
    step = _first_matching_rule(facts := retries.with_new_failure(facts), failure)
    if not isinstance(step, Decision) or step.action is Action.CHECK_AGAIN:
        return step
    if step.rule is Rule.BAD_RECORD:  # Its trials have given the cause, and the next death is another matter.
        return _completed(
            facts, replace(step, attempts=replace(step.attempts, last_death=None)), failure, _notice_of(step).verdict
        )
    needs_no_cause = step.rule in (Rule.NEVER_BOOTED, Rule.START_AFRESH, Rule.LOCK_LOST, Rule.UNRECOVERABLE) or (
        step.rule is not Rule.BAD_SAMPLE and retries.may_be_own_doing(facts, failure)
    )
    verdict = None if needs_no_cause else facts.answers.verdict
    if isinstance(verdict, NoAnswer):
        return retries.investigation(facts.with_attempts(blame=step.attempts.blame), _notice_of(step))
    if verdict is not None and (other := fork_rules.instead_of(step, facts, failure, verdict)) is not None:
        if not isinstance(other, Decision):
            return other
        step, verdict = other, replace(verdict, culprits=[])
    last_death = None if step.rule is Rule.START_AFRESH else failure
    return _completed(facts, replace(step, attempts=replace(step.attempts, last_death=last_death)), failure, verdict)


def _first_matching_rule(facts: Facts, failure: Failure) -> Question | Decision:
    if facts.task.serial is None:
        notice = Publish("retried", ["It had no batch in hand, and is replaced when it is needed."])
        return facts.decision(Rule.NO_TASK, Action.RESTART, notice)
    # Once a batch has come, in any epoch, the script and the dataset's class are known to be in order.
    if failure.booting and failure.kind == "exit" and not (facts.loader.batches or facts.loader.has_made_a_batch):
        return facts.decision(Rule.NEVER_BOOTED, Action.STOP, Publish("raised", _NEVER_BOOTED))
    if facts.worker.is_outdated_fork:
        return fork_rules.after_outdated_fork(facts)
    if failure.awaits_shared_lock and facts.loader.has_had_a_death:
        return retries.after_wait_for_lock(facts)
    if isinstance(history := facts.worker.history, MapHistory):
        return map_rules.after_death(facts, failure)
    return stream_rules.after_death(facts, history, failure)


def _on_closing(facts: Facts, failure: Failure) -> Decision:
    if failure.may_be_shutdown:
        return facts.decision(Rule.NOT_YET, Action.WAIT)
    notice = Publish("died", ["The iterator was closed before it needed this worker again."])
    return _completed(facts, facts.decision(Rule.UNHANDLED_DEATH, Action.REPORT, notice), failure, None)


def _notice_of(decision: Decision) -> Publish:
    """Return the one notice that every decision about a death has."""
    (notice,) = decision.notices
    assert isinstance(notice, Publish)
    return notice


def _completed(facts: Facts, decision: Decision, failure: Failure, verdict: Verdict | None) -> Decision:
    """Add the verdict to the notice of a death, and a warning if batches that were delivered may be damaged."""
    notice, worker = _notice_of(decision), facts.worker
    lines = list(notice.explanation)
    has_warning = verdict is not None and verdict.warning is not None
    if worker.made and failure.kind == "crash" and suggests_heap_damage(failure.message) and not has_warning:
        epoch, first = worker.made_since
        made = f"{words.counted(worker.made, 'batch', 'batches')}, from batch {first} of epoch {epoch} on"
        lines.insert(0, f"Its heap was damaged, perhaps earlier: it had made {made}, which may be affected.")
    return replace(decision, notices=(replace(notice, explanation=lines, verdict=verdict),))


def _launch_from_saved_state(facts: Facts) -> Decision:
    restart_state, history = facts.worker.restart_state, facts.worker.history
    if not restart_state.plans:
        return facts.decision(Rule.SAVED_STATE, Action.REFUSE_STATE)
    # A process reports an error in its set-up in place of its batches. Those of a past epoch are dropped unseen, so
    # there the error has to count as a death.
    is_unseen = history.exhausted or restart_state.saved_epoch_is_over
    plan = restart_state.plans[0]
    if isinstance(history, MapHistory):
        resume = Resume(checkpoint=plan.checkpoint, steps=plan.steps, init_worked=is_unseen, random=history.random)
    else:
        resume = history.resume(plan, init_worked=is_unseen)
    return facts.decision(Rule.SAVED_STATE, Action.LAUNCH, resume=resume)
