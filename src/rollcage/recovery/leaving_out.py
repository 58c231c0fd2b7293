"""The rules for going on without a sample of a map-style dataset: whether the policy allows that, and how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records import words
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.recovery import rechecks
from rollcage.recovery.bad_samples import BadSampleChanges, KnownBadSample, NewBadSample, Status, auto_budget, mode_of
from rollcage.recovery.blame import BlameResult, Keys
from rollcage.recovery.decisions import Action, Decision, Publish, Refuse, Revise, Rule
from rollcage.recovery.events import Raised
from rollcage.recovery.facts import Facts
from rollcage.recovery.questions import LookUpNames, NoAnswer, Recheck, SampleName

_OPTIONS = (
    "To go on without it, use Policy(on_bad_sample='replace') or `rollcage run --on-bad-sample replace`, which "
    "repeats another sample in its place, or 'skip', which shortens the batch."
)
_NO_STAND_IN = ("Stopped: no good sample is at hand to put in its place.", "Repair or remove it.")
_EMPTY_BATCH = (
    "Stopped: skipping it leaves an empty batch, and a rank with fewer batches would hang the others.",
    "Use Policy(on_bad_sample='replace').",
)
_IN_COLLATION = "The damage may lie in data that collate_fn holds, which this sample only reaches."


class _Effect(Struct, frozen=True):
    """What comes of trying to go on without some samples."""

    facts: Facts
    changes: BadSampleChanges
    action: str = "retried"
    """As in an Incident. It is "raised" if the loader cannot go on."""
    explanation: Sequence[str] = ()

    @property
    def is_refused(self) -> bool:
        return self.action == "raised"

    def refused(self, *explanation: str) -> _Effect:
        return replace(self, action="raised", explanation=explanation)


def before_sending(facts: Facts) -> Recheck | Decision:
    """Take the next quarantined or known bad sample out of a task, or let the task go if it has none left."""
    edit, epoch = facts.edit, facts.loader.bad_samples
    if epoch.of_loader.any_in_quarantine(edit.loaded_keys):
        return _without_quarantined(facts)
    for key in edit.loaded_keys:
        if (known := epoch.of_loader.known.get(identity(key))) is None:
            continue
        if identity(key) not in epoch.excluded and (step := _recheck(facts, known)) is not None:
            return step
        if positions := edit.positions_of(key) - edit.bad:
            effect = _without(facts, min(positions), alone=True)
            if effect.is_refused:
                notice = Revise("raised", effect.explanation, known.incident)
                return facts.decision(Rule.KNOWN_BAD, Action.FAIL_TASK, notice, bad_samples=effect.changes)
            return effect.facts.decision(Rule.KNOWN_BAD, Action.CHECK_AGAIN, bad_samples=effect.changes)
    return facts.decision(Rule.SEND, Action.SEND)


def _without_quarantined(facts: Facts) -> Decision:
    """Leave out the samples that are in quarantine. They use up none of the budget."""
    edit, in_quarantine = facts.edit, facts.loader.bad_samples.of_loader.in_quarantine
    positions = [position for position, key in enumerate(edit.keys) if in_quarantine(key)]
    effect = _rearranged(_counted(facts.with_edit(edit.with_bad(positions)), [], alone=True))
    if effect.is_refused:
        held = words.printable(f"the quarantine has {words.samples([edit.keys[position] for position in positions])}")
        return facts.decision(Rule.QUARANTINED, Action.FAIL_TASK, Refuse("\n  ".join([held, *effect.explanation])))
    return effect.facts.decision(Rule.QUARANTINED, Action.CHECK_AGAIN)


def _recheck(facts: Facts, known: KnownBadSample) -> Recheck | Decision | None:
    """Check a sample that was bad in an earlier epoch. Returns None if it is to be left out all the same."""
    # An exception is cheaper to meet again than to try, and in the mode "raise" nothing is left out anyway.
    if known.delayed or not (known.failure.kind == "exception" or _mode(facts) == "raise"):
        status = facts.answers.statuses.get(identity(known.key), NoAnswer.NOT_ASKED)
        if status is NoAnswer.NOT_ASKED:
            return Recheck([known], [] if _mode(facts) == "raise" else rechecks.unchecked(facts, besides=known))
        if isinstance(status, Status):
            return rechecks.after_new_epoch(facts)
        if known.delayed:
            return None
    return facts.decision(Rule.CLEARED, Action.CHECK_AGAIN, bad_samples=BadSampleChanges(cleared=[known.key]))


def is_refused(facts: Facts, position: int) -> bool:
    """Return whether the policy would stop the job if the sample at this position were blamed."""
    return _counted(facts, [facts.edit.keys[position]], alone=True).is_refused


def after_blame(
    facts: Facts, rule: Rule, failure: Failure, position: int, result: BlameResult, name: SampleName
) -> Decision:
    """Redo the task without the sample at this position, which has just been blamed, or else stop."""
    key, epoch = facts.edit.keys[position], facts.loader.bad_samples
    is_new, earlier = identity(key) not in epoch.excluded, epoch.of_loader.reported.get(identity(key))
    was_reported = earlier is not None and earlier.listed_name == name.listed
    since = facts.task.attempts.first_failed_at or facts.loader.now
    effect = _without(facts, position, result.alone)
    effect = replace(effect, facts=effect.facts.with_attempts(raises=0, first_failed_at=None))
    has_raised = isinstance(facts.event, Raised)
    if has_raised and not effect.is_refused and (was_reported or not is_new):
        changes = replace(effect.changes, raised_again=[key] if was_reported else [])
        return effect.facts.decision(rule, Action.REDO, bad_samples=changes)
    is_remembered = is_new and result.alone
    row = failure.named_position
    is_named = row is not None and any(one.position == position for one in facts.edit.rows[row:][:1])
    text = name.text or (failure.sample_name if is_named else None)
    is_in_collation = failure.stage == "collate" and result.alone and not result.fits_no_batch
    notice = Publish(
        effect.action,
        [result.text, *[_IN_COLLATION] * is_in_collation, *effect.explanation],
        bad_samples=[key] if is_new else [],
        stand_ins=[row.key for row in effect.facts.edit.rows if row.stand_in and row.position == position],
        sample_name=text,
        for_quarantine=[(key, text)] if is_remembered else [],
        is_about_another=not is_named,
    )
    changes = replace(effect.changes, new=[NewBadSample(key, name.listed, False, since)] if is_remembered else [])
    if effect.is_refused:
        return facts.decision(rule, Action.STOP, notice, bad_samples=changes)
    return effect.facts.decision(rule, Action.REDO if has_raised else Action.RESTART, notice, bad_samples=changes)


def after_delayed_damage(facts: Facts, culprits: Keys, sample_name: str | None) -> LookUpNames | Decision:
    """Keep out from now on the samples that have damaged a worker's memory, or else stop.

    They have been delivered already. One that is in this very task is taken out as the task is sent again.
    """
    new = [key for key in culprits if identity(key) not in facts.loader.bad_samples.of_loader.known]
    if isinstance(names := facts.answers.names, NoAnswer):
        return LookUpNames(new)
    effect = _counted(facts, culprits, alone=True)
    goes_on = f"Keeps {words.samples(culprits)} out from now on. A new worker redoes the batch; training goes on."
    notice = Publish(
        effect.action,
        effect.explanation or [goes_on],
        bad_samples=new,
        sample_name=sample_name,
        for_quarantine=[(key, None) for key in new],
    )
    changes = replace(effect.changes, new=[NewBadSample(*pair, delayed=True) for pair in zip(new, names, strict=True)])
    action = Action.STOP if effect.is_refused else Action.RESTART
    return facts.decision(Rule.DELAYED_DAMAGE, action, notice, bad_samples=changes)


def with_other_stand_ins(facts: Facts) -> Facts:
    """Take the task's stand-ins from another batch, if there is one."""
    return _rearranged(_Effect(facts.with_edit(facts.edit.distrusting_stand_ins()), BadSampleChanges())).facts


def other_batches(facts: Facts) -> list[Keys]:
    """Return batches to take controls and stand-ins from. Those that have loaded come first."""
    loader = facts.loader
    blame = facts.task.attempts.blame if facts.answers.blame is not NoAnswer.NOT_ASKED else None
    batches = [*loader.loaded_batches, (blame and blame.control) or loader.spare_keys, *loader.coming_batches]
    return _unblamed(facts, batches)


def _unblamed(facts: Facts, batches: Sequence[Sequence[Any]]) -> list[Keys]:
    known = facts.loader.bad_samples.of_loader
    return [good for keys in batches if (good := [key for key in keys if known.blamed(identity(key)) is None])]


def epoch_size(facts: Facts) -> int:
    """Return the number of samples in the epoch or, if the sampler does not say, the number so far."""
    return facts.loader.epoch_size() or facts.loader.tasks_in_epoch * len(facts.edit.keys)


def over_budget(budget: int) -> list[str]:
    """Return the sentences for a job that stops because an epoch has too many bad samples."""
    return [
        f"Stopped: that is more bad samples than the {budget:,} allowed in one epoch.",
        "Check the data and its storage, or raise Policy(max_bad_samples=N) or --max-bad-samples.",
    ]


def _mode(facts: Facts) -> str:
    return mode_of(facts.policy, facts.loader.shuffles)


def _budget(facts: Facts) -> int:
    given = facts.policy.max_bad_samples
    return auto_budget(epoch_size(facts)) if given == "auto" else given


def _total(facts: Facts, keys: Sequence[Any]) -> int:
    """Return how many bad samples the epoch has once these are counted."""
    counted = facts.loader.bad_samples.counted
    return len(counted) + len(set(map(identity, keys)) - counted)


def _without(facts: Facts, position: int, alone: bool) -> _Effect:
    """Leave one sample out. If it fails `alone`, it goes from every row and for the whole epoch."""
    key = facts.edit.keys[position]
    edit = facts.edit.with_bad(facts.edit.positions_of(key) if alone else [position])
    effect = _rearranged(_counted(facts.with_edit(edit), [key], alone))
    if effect.is_refused:
        return effect
    action, scope = "replaced" if _mode(facts) == "replace" else "skipped", "" if alone else " in this batch"
    text = (
        f"{action.capitalize()} it{scope} ({_total(facts, [key]):,} of {_budget(facts):,} allowed); training goes on."
    )
    return replace(effect, action=action, explanation=[text])


def _counted(facts: Facts, keys: Keys, alone: bool) -> _Effect:
    """Count these samples as bad, and refuse if the policy does not go on without them."""
    excluded = keys if alone else []
    if _mode(facts) == "raise":
        why = "Policy.on_bad_sample is 'raise'"
        if facts.policy.on_bad_sample == "auto":
            why = "this loader is not known to shuffle, so your code may rely on each row's position"
        effect = _Effect(facts, BadSampleChanges(excluded=excluded))
        return effect.refused(f"Stopped: {why}.", f"Repair or remove the sample. {_OPTIONS}")
    effect = _Effect(facts, BadSampleChanges(excluded=excluded, counted=keys))
    if _total(facts, keys) > (budget := _budget(facts)):
        return effect.refused(*over_budget(budget))
    return effect


def _rearranged(effect: _Effect) -> _Effect:
    """Lay out the task's rows without its bad samples, and refuse if that cannot be done."""
    facts = effect.facts
    if effect.is_refused:
        return effect
    if _mode(facts) == "replace":
        epoch, edit = facts.loader.bad_samples, facts.edit
        edit = replace(edit, uses_other_batches=edit.uses_other_batches or epoch.of_loader.duplicates_fail)
        batches = [*_unblamed(facts, facts.loader.neighbours), *other_batches(facts)] if edit.may_need_spares else []
        if (laid_out := edit.replaced([key for keys in batches for key in keys if not epoch.is_out(key)])) is None:
            return effect.refused(*_NO_STAND_IN)
    elif not (laid_out := facts.edit.skipped()).rows and facts.loader.in_process_group:
        return effect.refused(*_EMPTY_BATCH)
    return replace(effect, facts=facts.with_edit(laid_out))
