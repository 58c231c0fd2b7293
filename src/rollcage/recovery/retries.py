"""The rules for trying again after a failure that no sample is blamed for, and the pauses between the attempts."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from rollcage.records import words
from rollcage.records.failure import Failure
from rollcage.records.policy import Policy
from rollcage.records.verdict import Verdict
from rollcage.recovery import leaving_out
from rollcage.recovery.blame import BlameResult
from rollcage.recovery.decisions import Action, Decision, Publish, Revise, Rule
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import StreamHistory
from rollcage.recovery.questions import Investigate, LookUpNames, NoAnswer, Question, RenewTemplate, SampleName

TASK_PAUSES: tuple[float, ...] = (0.0, 0.5, 2.0, 8.0, 20.0, 29.5)
"""The seconds before each retry of one task, so that a short outage of the storage passes. The last one is repeated."""

OUT_OF_TIME = (
    "Stopped: recovery did not finish within 80% of the process group's timeout, and the other ranks are waiting.",
    "Give init_process_group a longer timeout, or Policy a shorter hang_timeout.",
)
_TEMPLATE_LOST = (
    "Stopped: the process that workers are forked from was killed, so a replacement could not have the dataset "
    "as it was when this iterator was made.",
    "Look for an out-of-memory kill or a clean-up script, and resume from a checkpoint.",
)
NEW_TEMPLATE = (
    "No worker had delivered a batch, so the next is forked afresh from the training process. It sees any "
    "change made to the dataset since iter(loader)."
)
_WORKERS_CLASH = "Stopped: the workers damage each other's data, and may do so without crashing."
_AWAITS_LOCK = "It was waiting for a lock that processes share, so no sample was blamed."
_LOCK_LOST = (
    "Stopped: a worker that died earlier has probably held that lock, and then nothing can release it.",
    "Resume from a checkpoint. To survive such a death, use a lock that ends with its holder, such as fcntl.flock.",
)
_OWN_DOING = (
    "The batch had been changed to go on without a bad sample, and collate_fn or __getitems__ may not take that. "
    "Policy(on_bad_sample='replace') keeps its size, and 'skip' repeats no sample."
)
_WAIT_LONGER = "If the storage was away, Policy(max_retries=N) or --max-retries waits half a minute more for each."
_LIMITS = "Check free memory and the limits on processes and open files (ulimit -u, ulimit -n)."


def pause_before(retry: int) -> float:
    return TASK_PAUSES[:retry][-1] if TASK_PAUSES[:retry] else 0.0


def all_pauses(policy: Policy) -> tuple[float, ...]:
    """Return the pause before each retry that the policy allows."""
    return tuple(pause_before(retry + 1) for retry in range(policy.max_retries))


def with_new_failure(facts: Facts) -> Facts:
    """Note when the task's failures began, and forget the last trials unless everything failed in them."""
    attempts = facts.task.attempts
    return facts.with_attempts(
        first_failed_at=facts.loader.now if attempts.first_failed_at is None else attempts.first_failed_at,
        blame=attempts.blame if attempts.everything_fails else None,
    )


def retry_text(doing: str, count: int, facts: Facts) -> str:
    when = f" in {pause:g} s" if (pause := pause_before(count)) else ""
    return f"{doing}{when} (retry {count} of {facts.policy.max_retries}); training goes on."


def after_wait_for_lock(facts: Facts) -> Decision:
    """Retry once after a hang on a shared lock, because a slow worker may have held it. Then stop."""
    attempts = facts.task.attempts
    facts = facts.with_attempts(count=attempts.count + 1)
    if (attempts.last_death and attempts.last_death.awaits_shared_lock) or attempts.count >= facts.policy.max_retries:
        return facts.decision(Rule.LOCK_LOST, Action.STOP, Publish("raised", [_AWAITS_LOCK, *_LOCK_LOST]))
    notice = Publish("retried", [_AWAITS_LOCK, "A new worker redoes the batch; training goes on."])
    return facts.decision(Rule.LOCK_LOST, Action.RESTART, notice)


def may_be_own_doing(facts: Facts, failure: Failure) -> bool:
    """Return whether leaving a sample out of the batch may have caused this failure, which is then no evidence."""
    edit = facts.task.edit
    if edit is None or not edit.bad or failure.kind == "killed" or failure.is_outside_tasks:
        return False
    return failure.position is None or any(row.stand_in for row in edit.rows[failure.position :][:1])


def after_death(facts: Facts, failure: Failure, found: Sequence[str] = ()) -> Question | Decision:
    """Count a death that no sample is blamed for, and retry unless its cause or the count forbids that.

    `found` says what the trials of the samples showed, if there were any.
    """
    facts = facts.with_attempts(count=facts.task.attempts.count + 1)
    is_named = isinstance(facts.worker.history, StreamHistory) or _had_one_sample_in_flight(facts, failure)
    name = facts.task.attempts.sample_name if is_named else None
    is_last = facts.task.attempts.count > facts.policy.max_retries
    if isinstance(verdict := None if may_be_own_doing(facts, failure) else facts.answers.verdict, NoAnswer):
        return investigation(facts, Publish("raised" if is_last else "retried", (), sample_name=name))
    step: Question | Decision | None = None
    if verdict is not None and verdict.confidence == "proven":
        step = _act_on_proof(facts, failure, verdict, name)
    if step is None:
        step = _give_up(facts, failure, found, verdict, name) if is_last else _retry(facts, failure, found, name)
    if isinstance(step, Decision):
        return replace(step, bad_samples=replace(step.bad_samples, unexplained_deaths=1))
    return step


def investigation(facts: Facts, notice: Publish) -> Investigate:
    """Ask for the cause of the death that this notice is about."""
    no_trials = None
    if isinstance(facts.worker.history, StreamHistory):
        can_be_replayed = facts.loader.replay_has_matched or facts.worker.restart_state.replay_has_matched
        if facts.worker.history.log.left_out:
            no_trials = "a trial would end at a record that has been left out"
        elif facts.loader.replay_has_diverged:
            no_trials = "a trial would use up part of this stream"
        elif not can_be_replayed and notice.action != "raised":
            no_trials = "this stream may not be replayable"
    return Investigate(notice, facts.task.attempts.blame, no_trials)


def after_failed_start(facts: Facts, error: str | None) -> RenewTemplate | Decision:
    """Decide whether to launch again, after the template was lost or the system has refused a process."""
    if error is None:
        if isinstance(is_renewed := _renew_template(facts), RenewTemplate):
            return is_renewed
        if is_renewed:
            return facts.decision(Rule.TEMPLATE_LOST, Action.RESTART, Revise("retried", [NEW_TEMPLATE]))
        return facts.decision(Rule.TEMPLATE_LOST, Action.STOP, Revise("raised", _TEMPLATE_LOST))
    facts = facts.with_attempts(count=(count := facts.task.attempts.count + 1))
    if count > facts.policy.max_retries:
        lines = [f"Stopped: a new worker could not be started: {error}.", _LIMITS]
        return facts.decision(Rule.NO_PROCESS, Action.STOP, Revise("raised", lines))
    return facts.decision(Rule.NO_PROCESS, Action.RESTART, pause=pause_before(count))


def was_in_the_samples(facts: Facts, failure: Failure) -> bool:
    """Return whether the process died while it was working on the task's samples."""
    in_task = failure.serial == facts.task.serial and not failure.is_outside_tasks
    return in_task and facts.task.edit is not None


def _had_one_sample_in_flight(facts: Facts, failure: Failure) -> bool:
    is_own = was_in_the_samples(facts, failure) and not may_be_own_doing(facts, failure)
    return is_own and (failure.position is not None or len(facts.edit.rows) == 1)


def _act_on_proof(facts: Facts, failure: Failure, verdict: Verdict, name: str | None) -> LookUpNames | Decision | None:
    """Return what a proven cause calls for, or None if that is no more than a retry."""
    if verdict.cause == "concurrency":
        return facts.decision(Rule.WORKERS_CLASH, Action.STOP, Publish("raised", [_WORKERS_CLASH], sample_name=name))
    if (edit := facts.task.edit) is None:
        return None
    if verdict.cause == "delayed-corruption":
        return leaving_out.after_delayed_damage(facts, verdict.culprits, name)
    if verdict.cause == "bad-combination" and (positions := edit.positions_of(verdict.culprits[-1]) - edit.bad):
        facts = facts.with_edit(edit.distrusting(verdict.culprits[:-1]))
        result = BlameResult(text="It fails in a batch with certain others.")
        return leaving_out.after_blame(facts, Rule.BAD_COMBINATION, failure, max(positions), result, SampleName(name))
    return None


def _retry(facts: Facts, failure: Failure, found: Sequence[str], name: str | None) -> RenewTemplate | Decision:
    count, lines = facts.task.attempts.count, list(found)
    # A lock that some thread held at the instant of the fork is held in every copy of that template.
    if failure.kind == "hang" and count > 1:
        if isinstance(is_renewed := _renew_template(facts), RenewTemplate):
            return is_renewed
        lines += [NEW_TEMPLATE] * is_renewed
    notice = Publish("retried", [*lines, retry_text("A new worker redoes the batch", count, facts)], sample_name=name)
    return facts.decision(Rule.RETRY, Action.RESTART, notice, pause=pause_before(count))


def _give_up(
    facts: Facts, failure: Failure, found: Sequence[str], verdict: Verdict | None, name: str | None
) -> Decision:
    workers = words.counted(facts.task.attempts.count, "worker")
    died = f"{workers} died on this batch (Policy.max_retries is {facts.policy.max_retries})"
    lines = [*found, f"Stopped: {died}; no sample was left out."]
    if may_be_own_doing(facts, failure):
        lines.append(_OWN_DOING)
    elif verdict is None or verdict.confidence is None:
        lines += [_WAIT_LONGER] * facts.task.attempts.everything_fails + [_advice(failure, facts.loader.forks)]
    return facts.decision(Rule.RETRY, Action.STOP, Publish("raised", lines, sample_name=name))


def _renew_template(facts: Facts) -> RenewTemplate | bool:
    """Return whether there is a new template. It may differ from the old one, so no batch may have been made yet."""
    loader, answer = facts.loader, facts.answers.has_renewed_template
    if not loader.forks or loader.has_renewed_template or loader.has_made_a_batch:
        return False
    return RenewTemplate() if answer is NoAnswer.NOT_ASKED else answer is True


def _advice(failure: Failure, forks: bool) -> str:
    """Say what to try when workers keep dying and no cause is known."""
    if failure.kind == "killed":
        return "Look for the out-of-memory killer (dmesg, the cgroup's memory.events) or whatever else ends processes."
    if failure.signal == "SIGILL":
        return "A library was built for another CPU; install a build for this one."
    if failure.kind == "exit":
        return "Look for what calls exit() in the worker, starting from the last lines that it printed."
    if failure.kind == "hang":
        first = "Check that the storage answers, and raise Policy(hang_timeout=...) if the work is only slow."
    elif failure.signal == "SIGBUS":
        first = "Check that no file which the dataset maps into memory has been cut short."
    else:
        first = "Check the library that the line above calls."
    spawn = "Policy(start_method='spawn') or --start-method spawn"
    return f"{first} If a library was in use before the workers were forked, try {spawn}." if forks else first
