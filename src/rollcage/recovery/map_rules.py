"""The rules for a map-style dataset, where a failure may be one sample's fault."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.records.protocol import Resume
from rollcage.recovery import leaving_out, retries
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, repeats_needed
from rollcage.recovery.decisions import Action, Decision, NoteInexact, Publish, Rule
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import MapHistory
from rollcage.recovery.questions import Blame, FatalDraws, NoAnswer, Question, SampleName, TryOtherDraws

LISTED_EXCEPTION = "Policy.skip_exceptions marks that as a bad sample."

_ATTEMPTS_BEFORE_INEXACT = 3
_OTHER_SEEDS = (
    "The dataset now gives a generator another seed than before, as from the epoch or the clock, so it is left to "
    "seed that one afresh. If it does so once in each epoch, and this one had not begun, nothing has changed."
)


class _NobodyBlamed(Struct, frozen=True):
    """The outcome of a failure that no sample is blamed for."""

    facts: Facts
    found: list[str]
    """Sentences that say why."""


def after_death(facts: Facts, failure: Failure) -> Question | Decision:
    if not retries.was_in_the_samples(facts, failure):
        return retries.after_death(facts, failure)
    if _may_come_from_the_draws(facts, failure):
        if (draws := facts.answers.draws) is NoAnswer.NOT_ASKED:
            repeats = _repeats(facts, whole_batch=True)
            return TryOtherDraws(facts.edit.loaded_keys, failure, facts.task.attempts.redraw, repeats)
        if isinstance(draws, FatalDraws):
            return _with_other_draws(facts, draws)
    if NoAnswer.OUT_OF_TIME in (facts.answers.draws, facts.answers.blame):
        return facts.decision(Rule.OUT_OF_TIME, Action.STOP, Publish("raised", retries.OUT_OF_TIME))
    step = _blame(facts, failure)
    return _with_side_results(
        facts, _after_unexplained_death(step, failure) if isinstance(step, _NobodyBlamed) else step
    )


def after_exception(facts: Facts, failure: Failure) -> Question | Decision:
    step = _blame(facts, failure)
    return _with_side_results(
        facts, _after_unexplained_exception(step.facts) if isinstance(step, _NobodyBlamed) else step
    )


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


def _blame(facts: Facts, failure: Failure) -> Blame | Decision | _NobodyBlamed:
    """Find the sample that is at fault, by trials if need be, and leave it out."""
    edit, attempts = facts.edit, facts.task.attempts
    if not (positions := edit.suspects(failure.position)):
        return _NobodyBlamed(facts, ["It was standing in for a bad sample, and a stand-in is never blamed."])
    suspects, name = [edit.keys[position] for position in positions], SampleName()
    excluded = [index for index, key in enumerate(suspects) if identity(key) in facts.loader.bad_samples.excluded]
    if excluded:  # This task had been sent before the sample was blamed in another.
        text = "It holds a sample already found to be bad."
        result = BlameResult(text=text, suspects=suspects, culprit=excluded[0], alone=True)
    elif failure.kind == "exception" and failure.position is not None:
        result = BlameResult(text=LISTED_EXCEPTION, suspects=suspects, culprit=0, alone=True)
        name = SampleName(failure.sample_name)
    elif attempts.everything_fails and attempts.count < facts.policy.max_retries:
        # Trials come once more before the last retry, in case an outage has hidden a bad sample.
        return _NobodyBlamed(facts, [])
    elif facts.answers.blame is NoAnswer.NOT_ASKED:
        return Blame(_request(facts, failure, suspects))
    elif isinstance(facts.answers.blame, NoAnswer):
        return _NobodyBlamed(facts, ["No trial could be started, so no sample was blamed."])
    else:
        result, name = facts.answers.blame
    were_cleared = result.culprit is None and not result.everything_fails
    facts = facts.with_attempts(blame=result, samples_were_cleared=were_cleared, sample_name=name.text)
    if result.culprit is None:
        return _NobodyBlamed(facts, [result.text])
    facts = facts.with_edit(edit.distrusting(suspects[index] for index in result.companions))
    return leaving_out.after_blame(facts, Rule.BAD_SAMPLE, failure, positions[result.culprit], result, name)


def _request(facts: Facts, failure: Failure, suspects: Keys) -> BlameRequest:
    keys, position = facts.edit.loaded_keys, failure.position
    # The sample just before the suspect has loaded in the very process that died, so it is the best control.
    controls = [[key] for key in keys[: position or 0][-1:]] + leaving_out.other_batches(facts)
    # A batch of one repeated sample always collates, so it proves nothing against an exception from collating.
    if failure.kind != "exception" or failure.stage == "fetch":
        controls += [[key] for key in keys[-2:]]
    return BlameRequest(
        failure=failure,
        suspects=suspects,
        controls=controls,
        untouched=[] if position is None or _outage_is_lasting(facts) else _untouched(facts, position),
        repeats=_repeats(facts, whole_batch=position is None),
    )


def _outage_is_lasting(facts: Facts) -> bool:
    return facts.loader.bad_samples.outage_is_lasting or facts.task.attempts.count >= facts.policy.max_retries


def _untouched(facts: Facts, position: int) -> Keys:
    """Return a few samples that the dead process had not come to. The furthest, and so least related, is first."""
    keys = [*(row.key for row in facts.edit.rows[position + 1 :] if not row.stand_in), *facts.worker.later_keys][::-1]
    known = facts.loader.bad_samples.of_loader.known
    return [key for key in keys[:: len(keys) // 3 or 1] if identity(key) not in known]


def _repeats(facts: Facts, whole_batch: bool) -> int:
    size, loader = len(facts.edit.keys), facts.loader
    deaths, per_attempt = loader.bad_samples.of_loader.unexplained_deaths, size if whole_batch else 1
    per_epoch = leaving_out.epoch_size(facts) // per_attempt if deaths else 0
    return repeats_needed(deaths, (loader.batches + 1) * size // per_attempt, per_epoch)


def _with_side_results(facts: Facts, step: Question | Decision) -> Question | Decision:
    """Add to a decision which samples have loaded in its trials, and whether an outage has lasted through them."""
    if not isinstance(step, Decision) or (answer := facts.answers.blame) is NoAnswer.NOT_ASKED:
        return step
    control = None if isinstance(answer, NoAnswer) else answer[0].control
    changes = replace(step.bad_samples, spare_keys=control or (), outage_is_lasting=_outage_is_lasting(facts))
    return replace(step, bad_samples=changes)


def _after_unexplained_death(nobody: _NobodyBlamed, failure: Failure) -> Question | Decision:
    facts, edit, position = nobody.facts, nobody.facts.edit, failure.position
    rows = edit.rows if position is None else edit.rows[position : position + 1]
    if failure.kind != "killed" and any(row.stand_in for row in rows):
        facts = leaving_out.with_other_stand_ins(facts)
        if not edit.uses_other_batches:
            notice = Publish("retried", [*nobody.found, "Took its stand-in from another batch instead."])
            return facts.decision(Rule.STAND_IN_FAILED, Action.RESTART, notice)
    return retries.after_death(facts, failure, nobody.found)


def _after_unexplained_exception(facts: Facts) -> Decision:
    facts = facts.with_attempts(count=facts.task.attempts.count + 1)
    if facts.edit.has_stand_ins and facts.task.attempts.count <= facts.policy.max_retries:
        return leaving_out.with_other_stand_ins(facts).decision(Rule.UNEXPLAINED_EXCEPTION, Action.REDO)
    return facts.decision(Rule.UNEXPLAINED_EXCEPTION, Action.PROPAGATE)
