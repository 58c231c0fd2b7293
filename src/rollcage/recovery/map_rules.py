"""The rules for the death of a worker of a map-style dataset, and for launching its next process."""

from __future__ import annotations

from rollcage.records.failure import Failure
from rollcage.records.protocol import Resume
from rollcage.recovery import leaving_out, retries, suspects
from rollcage.recovery.bad_samples import BadSampleChanges
from rollcage.recovery.decisions import Action, Decision, NoteInexact, Publish, Rule
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import MapHistory
from rollcage.recovery.questions import FatalDraws, NoAnswer, Question, TryOtherDraws

_OTHER_STAND_IN = "The stand-in for a bad sample may have caused that. Took one from another batch instead."
_ATTEMPTS_BEFORE_INEXACT = 3
_OTHER_SEEDS = (
    "The dataset now gives a generator another seed than before, as from the epoch or the clock, so it is left to "
    "seed that one afresh. If it does so once in each epoch, and this one had not begun, nothing has changed."
)


def after_death(facts: Facts, failure: Failure) -> Question | Decision:
    if not retries.was_in_the_samples(facts, failure):
        return retries.after_death(facts, failure)
    if _may_come_from_the_draws(facts, failure) and not retries.may_be_own_doing(facts, failure):
        if (draws := facts.answers.draws) is NoAnswer.NOT_ASKED:
            repeats = suspects.repeats_for(facts, whole_batch=True)
            return TryOtherDraws(facts.edit.loaded_keys, failure, facts.task.attempts.redraw, repeats)
        if isinstance(draws, FatalDraws):
            return _with_other_draws(facts, draws)
    if NoAnswer.OUT_OF_TIME in (facts.answers.draws, facts.answers.blame):
        return facts.decision(Rule.OUT_OF_TIME, Action.STOP, Publish("raised", retries.OUT_OF_TIME))
    step = suspects.find_culprit(facts, failure)
    if isinstance(step, suspects.NobodyBlamed):
        step = _after_unexplained_death(step, failure)
    return suspects.with_side_results(facts, step)


def after_other_seeds(facts: Facts) -> Decision:
    """A new process has made a generator again, and the dataset has given that another seed than the first time."""
    facts = facts.with_restart_state(seeds_have_changed=True, from_saved_state=False)
    return facts.decision(Rule.OTHER_SEEDS, Action.RESTART, NoteInexact(_OTHER_SEEDS))


def launch(facts: Facts, history: MapHistory) -> Decision:
    plan, attempts = history.plan(), facts.task.attempts
    # A batch that is loaded again only for the generators that it made may itself have become fatal.
    death = attempts.last_death
    fails_to_start = death is not None and death.stage == "init" and death.kind != "killed"
    is_fatal = fails_to_start and attempts.count >= _ATTEMPTS_BEFORE_INEXACT
    resume = Resume(
        checkpoint=plan.checkpoint,
        steps=plan.steps,
        redraw=attempts.redraw,
        init_worked=facts.worker.has_made_a_batch,
        remakes_generators=not (is_fatal or facts.worker.restart_state.seeds_have_changed),
    )
    return facts.decision(Rule.LAUNCH, Action.LAUNCH, resume=resume)


def _may_come_from_the_draws(facts: Facts, failure: Failure) -> bool:
    """Return whether the task has died in the same way and place again, though trials have cleared its samples."""
    attempts = facts.task.attempts
    is_repeat = failure.is_at_same_place_as(attempts.last_death)
    return is_repeat and attempts.samples_were_cleared and attempts.redraw <= 3 * facts.policy.max_retries


def _with_other_draws(facts: Facts, draws: FatalDraws) -> Decision:
    lines = ["In fresh workers the batch fails with the random draws that it got, and loads with others."]
    if draws.last_file:
        lines.append(f"With those draws it reaches {draws.last_file!r} and gets no further.")
    lines.append("It is redone with other draws, and no sample is left out; training goes on.")
    return facts.with_attempts(redraw=draws.redraw).decision(
        Rule.FATAL_DRAWS, Action.RESTART, Publish("retried", lines)
    )


def _after_unexplained_death(nobody: suspects.NobodyBlamed, failure: Failure) -> Question | Decision:
    facts, edit = nobody.facts, nobody.facts.edit
    if retries.may_be_own_doing(facts, failure) and edit.has_stand_ins:
        facts = leaving_out.with_other_stand_ins(facts)
        if not edit.uses_other_batches:
            notice = Publish("retried", [*nobody.found, _OTHER_STAND_IN])
            changes = BadSampleChanges(duplicates_fail=failure.position is None)
            return facts.decision(Rule.STAND_IN_FAILED, Action.RESTART, notice, bad_samples=changes)
    return retries.after_death(facts, failure, nobody.found)
