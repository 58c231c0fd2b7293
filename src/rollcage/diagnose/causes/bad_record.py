"""Tests whether one record of a stream is a bad sample.

This is for a record that no trial has loaded alone, so the test is by exclusion. The stream has to fail where the job
did, whatever the random draws, the heap's layout and the way in which the process was started. Another worker has to
get further, or the count of items could be the cause.
"""

from __future__ import annotations

import msgspec

from rollcage.diagnose import experiments, guard_trials, stream_order
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.damage_reports import damage_in
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import messages
from rollcage.records.failure import suggests_heap_damage
from rollcage.records.verdict import Verdict

NAME, RANK = "bad-sample", 61


def suggests(context: FailureContext) -> bool:
    failure = context.failure
    in_a_record = failure.stage == "fetch" and failure.kind in ("crash", "exit", "exception")
    return context.iterable and in_a_record and not context.from_outside


def examine(runner: TrialRunner) -> Verdict | str:
    context, replays = runner.context, experiments.replay(runner)
    tasks = experiments.count_tasks(context.task_runs)
    if not experiments.is_steady(runner, replays) or replays[0].place != (tasks, context.failure.position):
        return "a replay of the stream does not always fail where the job did."
    try:
        return _exclude_other_causes(runner, tasks)
    except Untested as why:
        if runner.interrupted or runner.out_of_time:
            raise
        return f"{_place(context)} fails in every replay, but {why}."


def _exclude_other_causes(runner: TrialRunner, tasks: int) -> Verdict | str:
    context, replays = runner.context, experiments.replay(runner)
    fails = f"{_place(context)} fails in every replay"
    redrawn = [
        runner.one("the same, with other draws", runner.trial(context.task_runs, redraw=next(runner.redraws)))
        for _ in range(experiments.REPEATS)
    ]
    if not experiments.is_steady(runner, [*replays, *redrawn]):
        return f"{fails}, but not with other random draws. They may move a bad record, or be the cause themselves."
    if context.workers < 2:
        return f"{fails}, but no other worker can show that the record matters, and not the count of items."
    other_id = ((context.incident.worker or 0) + 1) % context.workers
    trial = runner.trial(context.task_runs, worker_id=other_id, rounds_until=2 * tasks + 1)
    other = runner.one("as many batches and more, as another worker", trial)
    if other.begun <= 2 * tasks or None in other.checksums[:tasks]:
        return f"{fails}, but another worker does not get much further."
    if tasks > 1 and stream_order.is_fixed([replays[0], other]):
        return f"{fails}, but another worker reads the same records."
    clean = runner.one("the same, in a clean interpreter", runner.trial(context.task_runs, start_mode="configured"))
    if not experiments.is_steady(runner, [*replays, clean]):
        return f"{fails}, but not in the same way in a clean interpreter."
    if clean.failure and suggests_heap_damage(clean.failure.message):
        return f"{fails}, but with a damaged heap, which an earlier record may have left."
    guarding = guard_trials.settings(runner, clean.seconds)
    guarded = runner.one("the same, with guard pages", runner.trial(context.task_runs, **guarding))
    if (damage := damage_in(guarded.failure)) and (
        damage.is_noticed_later or damage.may_be_earlier or guarded.place != clean.place
    ):
        return f"{fails}, but guard pages find damage that an earlier record may have done."
    if damage is None and not experiments.is_steady(runner, [*replays, guarded]):
        return f"{fails}, but not in the same way with guard pages."
    evidence = [
        "A replay fails at that item every time, also with other random draws and in a clean interpreter.",
        "Another worker reads twice as many items. The record was not tried alone.",
    ]
    return _worded(context, Verdict(cause=NAME, culprits=[], confidence="likely", evidence=evidence, fix=""))


def _place(context: FailureContext) -> str:
    item = context.item_at((experiments.count_tasks(context.task_runs), context.failure.position))
    return f"item {item:,} of the stream of {messages.who(context.incident)}"


def restate(context: FailureContext, verdict: Verdict) -> Verdict:
    """Adapt an earlier verdict to this incident's own place, which no trial has tested."""
    evidence = ["An earlier failure with the same stack came at one item of the stream in every replay."]
    return _worded(context, msgspec.structs.replace(verdict, evidence=evidence, trials=[]))


def _worded(context: FailureContext, verdict: Verdict) -> Verdict:
    summary = (
        f"A record fails in {context.library or context.line} on the way to {_place(context)}, counted from 0. "
        "If the stream reads ahead, in a buffer or a batched step, it is a later record than that item's."
    )
    fix = f"Repair or remove that record, or have {context.line} check its input first."
    return msgspec.structs.replace(verdict, summary=summary, fix=fix)
