"""The rules for an iterable dataset: resume its stream exactly or say that it is broken, and leave out bad records."""

from __future__ import annotations

from msgspec.structs import replace

from rollcage.records.failure import Failure
from rollcage.records.policy import Policy
from rollcage.records.protocol import Resume
from rollcage.recovery import leaving_out, retries
from rollcage.recovery.bad_samples import BadSampleChanges, auto_budget
from rollcage.recovery.decisions import Action, Decision, Notice, Publish, Revise, Rule, StreamRestarts, Warn
from rollcage.recovery.events import RecordBlamed
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import LONGEST_REPLAY, ResumePlan, StreamHistory
from rollcage.recovery.questions import Question

_MOST_RESTARTS = 100
"""This limits the restarts in one epoch, as a shuffled stream meets its bad record at another place each time."""
_SECONDS_WORTH_MENTIONING = 5.0

_DIVERGED = "replaying it gave other batches than the first time, as a queue or a socket does"
_TOO_LONG = "replaying it would take too long"
_SAME_PLACE = "it failed twice at the same place, and an iterator cannot step over a sample"
_REPEATS_POSITION = (
    "the dataset seems to start a new epoch from the position that load_state_dict gave it in the one before, so "
    "its worker is replaced by one that replays the stream instead. Let a loaded position apply to one iter() only."
)
_REPAIR = "Repair the data or the code at that place."
_RESTART = "Policy(on_broken_stream='restart') takes a fresh iter(dataset) instead, and accepts repeats."
_BLAMED = "It raised the same each time, while other records load."
_RANKS_WAIT = "Stopped: under a process group, a shorter stream can leave the other ranks waiting."


def after_death(facts: Facts, history: StreamHistory, failure: Failure) -> Question | Decision:
    # A kill from outside says nothing about the place, however often it lands there.
    in_the_data = failure.kind != "killed" and failure.stage in ("fetch", "collate", "send")
    if not (in_the_data and failure.is_at_same_place_as(facts.task.attempts.last_death)):
        return retries.after_death(facts, failure)
    before, place, epoch = facts.worker.restart_state.stream, (history.position, failure.position), facts.loader.epoch
    now = StreamRestarts(
        place=place,
        at_place=before.at_place + 1 if before.place == place else 1,
        epoch=epoch,
        in_epoch=before.in_epoch + 1 if before.epoch == epoch else 1,
    )
    facts = facts.with_restart_state(stream=now)
    if facts.policy.on_broken_stream == "raise":
        lines = [f"Stopped: the stream cannot be resumed: {_SAME_PLACE}.", f"{_REPAIR} {_RESTART}"]
    elif now.at_place > facts.policy.max_retries:
        lines = [f"Stopped: the stream was restarted {now.at_place - 1} times and failed here each time.", _REPAIR]
    elif now.in_epoch > _MOST_RESTARTS:
        lines = [f"Stopped: the stream was restarted {_MOST_RESTARTS} times in this epoch.", _REPAIR]
    else:
        notice = Publish("retried", [_restarted_because(_SAME_PLACE)])
        return _from_the_start(facts, history).decision(Rule.SAME_PLACE, Action.RESTART, notice)
    return facts.decision(Rule.SAME_PLACE, Action.STOP, Publish("raised", lines))


def record_pauses(policy: Policy) -> tuple[float, ...] | None:
    """Return the pauses before the retries of a stream's record, or None if the policy leaves none out."""
    if not policy.skip_exceptions or policy.on_bad_sample not in ("skip", "replace"):
        return None
    return retries.all_pauses(policy)


def after_blamed_record(facts: Facts, event: RecordBlamed) -> Decision:
    """Count a record that a worker has passed over, or refuse the batch that lacks it."""
    total, budget = len(facts.loader.bad_samples.counted) + 1, facts.policy.max_bad_samples
    if budget == "auto":
        budget = auto_budget(facts.loader.epoch_size() or event.records_read)
    name = event.failure.sample_name
    if facts.loader.in_process_group:  # The group was made after the workers had started.
        lines = [_RANKS_WAIT, _REPAIR]
    elif total > budget:
        lines = leaving_out.over_budget(budget)
    else:
        lines = [_BLAMED, f"Skipped it ({total:,} of {budget:,} allowed); training goes on."]
        changes = BadSampleChanges(counted=[object()])  # A record has no key.
        notice = Publish("skipped", lines, sample_name=name)
        return facts.decision(Rule.BAD_RECORD, Action.REPORT, notice, bad_samples=changes)
    return facts.decision(Rule.BAD_RECORD, Action.FAIL_TASK, Publish("raised", [_BLAMED, *lines], sample_name=name))


def after_repeated_position(facts: Facts, history: StreamHistory) -> Decision:
    """A position that was loaded into the dataset has come back in the following epoch, so load none again."""
    facts = facts.with_history(replace(history, repeats_positions=True)).with_restart_state(
        plans=(), from_saved_state=False
    )
    return facts.decision(Rule.POSITION_REPEATED, Action.RESTART, Warn(_REPEATS_POSITION, topic=_REPEATS_POSITION))


def after_divergence(facts: Facts, history: StreamHistory) -> Decision:
    plans = facts.worker.restart_state.plans[1:]
    if facts.worker.restart_state.from_saved_state:
        return facts.with_restart_state(plans=plans).decision(
            Rule.SAVED_STATE, Action.RESTART if plans else Action.REFUSE_STATE
        )
    facts = facts.with_restart_state(plans=plans, replay_has_diverged=True)
    if plans:
        return facts.decision(Rule.NEXT_PLAN, Action.RESTART)
    return _broken(facts.with_restart_state(is_unreplayable=True), history, _DIVERGED)


def launch(facts: Facts, history: StreamHistory) -> Decision:
    if not (plans := facts.worker.restart_state.plans):
        if facts.worker.restart_state.is_unreplayable:
            return _broken(facts, history, _DIVERGED)
        left = facts.loader.seconds_left
        seconds = LONGEST_REPLAY if left is None else min(LONGEST_REPLAY, left)
        if not (plans := history.plans(seconds, epoch_is_over=facts.task.starts_epoch)):
            return _broken(facts, history, _TOO_LONG)
    plan = plans[0]
    resume = Resume(
        checkpoint=plan.checkpoint,
        steps=plan.steps,
        first_sample=None if history.position else history.first_sample,
        init_worked=facts.worker.has_made_a_batch,
        random=history.random,
    )
    facts = facts.with_restart_state(plans=plans, is_replaying=any(step.digest is not None for step in plan.steps))
    return facts.decision(Rule.LAUNCH, Action.LAUNCH, *_announcements(facts, plan), resume=resume)


def _announcements(facts: Facts, plan: ResumePlan) -> list[Notice]:
    notices: list[Notice] = [Revise("retried", [plan.caveat])] if plan.caveat else []
    if plan.seconds > _SECONDS_WORTH_MENTIONING:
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
