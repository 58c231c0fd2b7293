"""The rules for an iterable dataset: resume its stream exactly, or say that it is broken."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from rollcage.records.exception_types import ONE_AT_A_TIME
from rollcage.records.failure import Failure, suggests_heap_damage
from rollcage.recovery import record_rules, retries
from rollcage.recovery.decisions import Action, Decision, Notice, Publish, Revise, Rule, StreamRestarts, Warn
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import LONGEST_REPLAY, ResumePlan, StreamHistory
from rollcage.recovery.questions import Question

_MOST_RESTARTS = 100
"""This limits the restarts in one epoch, as a shuffled stream meets its bad record at another place each time."""
_SECONDS_WORTH_MENTIONING = 5.0

_DIVERGED = "replaying it gave other batches than the first time, as a queue or a socket does"
_TOO_LONG = "replaying it would take too long"
_SAME_PLACE = "it failed twice at the same place, and nothing there can step over a record"
_REPEATS_POSITION = (
    "the dataset seems to start a new epoch from the position that load_state_dict gave it in the one before, so "
    "its worker is replaced by one that replays the stream instead. Let a loaded position apply to one iter() only."
)
_REPAIR = "Repair the data or the code at that place."
_RESTART = "Policy(on_broken_stream='restart') takes a fresh iter(dataset) instead, and accepts repeats."
_TO_STEP_OVER = "To have such a record named and stepped over"
_WRAP = f"{_TO_STEP_OVER}, wrap the source of the loop that decodes it"
_SAME_RECORD = "it failed twice on the same record, which could not be left out"


def after_death(facts: Facts, history: StreamHistory, failure: Failure) -> Question | Decision:
    if why := facts.loader.unrecoverable:
        notice = Publish("raised", _cannot_be_resumed(why), sample_name=_name(facts, failure))
        return facts.decision(Rule.UNRECOVERABLE, Action.STOP, notice)
    if suggests_heap_damage(failure.message):  # A copy may have the damage too.
        facts = facts.with_history(history := replace(history, standbys=()))
    last, policy, found = facts.task.attempts.last_death, facts.policy, list[str]()
    is_same_record = last is not None and _is_on_same_record(failure, last)
    has_trials = record_rules.steps_over(policy) or policy.on_broken_stream == "raise"
    # Most deaths do not come again, and trials cost a replay, so they wait for a second unless no retry is left.
    is_last = failure.record is not None and facts.task.attempts.count >= policy.max_retries
    if has_trials and (is_same_record or is_last or record_rules.known_record(facts, history, failure)):
        if not isinstance(step := record_rules.find_culprit(facts, history, failure), record_rules.NotBlamed):
            return step
        facts, found = step.facts, step.found
    # A kill from outside says nothing about the place, however often it lands there.
    in_the_data = failure.kind != "killed" and failure.stage in ("fetch", "collate", "send")
    is_repeat = in_the_data and (is_same_record or failure.is_at_same_place_as(last))
    # The cause may lie in what the copy has inherited.
    if last is not None and facts.worker.restart_state.from_standby:
        facts, is_repeat = facts.with_history(replace(history, standbys=())), False
    facts = facts.with_attempts(sample_name=_name(facts, failure))
    if not is_repeat or facts.task.attempts.everything_fails:
        return retries.after_death(facts, failure, found)
    return _after_same_place(facts, history, failure, found)


def _cannot_be_resumed(why: str) -> list[str]:
    return [f"Stopped: the stream cannot be resumed: {why}.", "Resume the job from a checkpoint."]


def _is_on_same_record(failure: Failure, last: Failure) -> bool:
    if failure.record is None or last.record is None or not failure.is_like(last):
        return False
    return failure.record[:2] == last.record[:2] if failure.record.name else failure.record == last.record


def _name(facts: Facts, failure: Failure) -> str | None:
    """Return the name of the record in hand. Only the first crash with a stack has the variables that may give it."""
    last = facts.task.attempts.last_death
    is_repeat = failure.record is None and failure.is_at_same_place_as(last)
    return failure.sample_name or (facts.task.attempts.sample_name if is_repeat else None)


def _after_same_place(facts: Facts, history: StreamHistory, failure: Failure, found: list[str]) -> Decision:
    why, name = _SAME_PLACE if failure.record is None else _SAME_RECORD, facts.task.attempts.sample_name
    before, place, epoch = facts.worker.restart_state.stream, (history.position, failure.position), facts.loader.epoch
    now = StreamRestarts(
        place=place,
        at_place=before.at_place + 1 if before.place == place else 1,
        epoch=epoch,
        in_epoch=before.in_epoch + 1 if before.epoch == epoch else 1,
    )
    facts = facts.with_restart_state(stream=now)
    if facts.policy.on_broken_stream == "raise":
        lines = [f"Stopped: the stream cannot be resumed: {why}.", f"{_REPAIR} {_RESTART}"]
        if failure.wrapped_loop is not None:
            lines += [f"{_WRAP}, and use Policy(on_bad_sample='skip'):", f"  {failure.wrapped_loop}"]
        elif failure.record is None and failure.stage == "fetch":
            lines.append(f"{_TO_STEP_OVER}, use Policy(on_bad_sample='skip') and {ONE_AT_A_TIME}.")
    elif now.at_place > facts.policy.max_retries:
        lines = [f"Stopped: the stream was restarted {now.at_place - 1} times and failed here each time.", _REPAIR]
    elif now.in_epoch > _MOST_RESTARTS:
        lines = [f"Stopped: the stream was restarted {_MOST_RESTARTS} times in this epoch.", _REPAIR]
    else:
        notice = Publish("retried", [*found, _restarted_because(why)], sample_name=name)
        return _from_the_start(facts, history).decision(Rule.SAME_PLACE, Action.RESTART, notice)
    return facts.decision(Rule.SAME_PLACE, Action.STOP, Publish("raised", [*found, *lines], sample_name=name))


def after_repeated_opening(facts: Facts) -> Decision:
    facts = facts.with_restart_state(plans=facts.worker.restart_state.plans[1:], opening_repeats=True)
    return facts.decision(Rule.OPENING_REPEATED, Action.RESTART)


def after_repeated_position(facts: Facts, history: StreamHistory) -> Decision:
    """A position that was loaded into the dataset has come back in the following epoch, so load none again."""
    facts = facts.with_history(replace(history, repeats_positions=True)).with_restart_state(
        plans=(), from_saved_state=False
    )
    return facts.decision(Rule.POSITION_REPEATED, Action.RESTART, Warn(_REPEATS_POSITION, topic=_REPEATS_POSITION))


def after_divergence(facts: Facts, history: StreamHistory) -> Decision:
    failed, plans = facts.worker.restart_state.plans[:1], facts.worker.restart_state.plans[1:]
    if failed and (failed[0].is_test or failed[0].standby is not None):
        plans = tuple(plan for plan in plans if plan.standby is None)
        facts = facts.with_history(history := replace(history, standbys=()))
    if facts.worker.restart_state.from_saved_state:
        return facts.with_restart_state(plans=plans).decision(
            Rule.SAVED_STATE, Action.RESTART if plans else Action.REFUSE_STATE
        )
    facts = facts.with_restart_state(plans=plans, replay_has_diverged=True)
    if plans:
        return facts.decision(Rule.NEXT_PLAN, Action.RESTART)
    return _broken(facts.with_restart_state(is_unreplayable=True), history, _DIVERGED)


def launch(facts: Facts, history: StreamHistory) -> Decision:
    if why := facts.loader.unrecoverable:
        return facts.decision(Rule.UNRECOVERABLE, Action.STOP, Revise("raised", _cannot_be_resumed(why)))
    if not (plans := facts.worker.restart_state.plans):
        if facts.worker.restart_state.is_unreplayable:
            return _broken(facts, history, _DIVERGED)
        left = facts.loader.seconds_left
        seconds = LONGEST_REPLAY if left is None else min(LONGEST_REPLAY, left)
        if not (plans := history.plans(seconds, facts.task.starts_epoch, facts.worker.restart_state.opening_repeats)):
            return _broken(facts, history, _TOO_LONG)
    plan = plans[0]
    resume = history.resume(plan, init_worked=facts.worker.has_made_a_batch)
    if (last := facts.task.attempts.last_death) and last.record is None and last.stage == "fetch":
        resume = dataclasses.replace(resume, watches_files=last.kind != "killed")
    is_replaying = any(step.digest is not None for step in plan.steps)
    facts = facts.with_restart_state(plans=plans, is_replaying=is_replaying, from_standby=plan.standby is not None)
    return facts.decision(Rule.LAUNCH, Action.LAUNCH, *_announcements(facts, plan), resume=resume)


def _announcements(facts: Facts, plan: ResumePlan) -> list[Notice]:
    notices: list[Notice] = [Revise("retried", [plan.caveat])] if plan.caveat else []
    if not plan.is_test and plan.seconds > _SECONDS_WORTH_MENTIONING:
        batches = sum(step.times for step in plan.steps)
        text = (
            f"worker {facts.worker.id} replays {batches:,} batches to get back to its place, in about "
            f"{plan.seconds:,.0f} s. A dataset with state_dict and load_state_dict resumes at once."
        )
        notices.append(Warn(text))
    return notices


def _broken(facts: Facts, history: StreamHistory, why: str) -> Decision:
    if facts.policy.on_broken_stream == "restart":
        notice = Revise("retried", [_restarted_because(why)])
        return _from_the_start(facts, history).decision(Rule.BROKEN_STREAM, Action.RESTART, notice)
    lines = [
        f"Stopped: the stream cannot be resumed: {why}.",
        f"Give the dataset state_dict and load_state_dict. {_RESTART}",
    ]
    return facts.decision(Rule.BROKEN_STREAM, Action.STOP, Revise("raised", lines))


def _from_the_start(facts: Facts, history: StreamHistory) -> Facts:
    history = history.restarted()
    return facts.with_history(history).with_restart_state(plans=(ResumePlan(history.start),))


def _restarted_because(why: str) -> str:
    return f"The stream cannot be resumed: {why}. Restarted it, so samples may be repeated or missed."
