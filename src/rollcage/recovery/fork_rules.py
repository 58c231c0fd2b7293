"""The rules for a death whose cause is that the workers are forks."""

from __future__ import annotations

from msgspec.structs import replace

from rollcage.records.failure import Failure
from rollcage.records.policy import Policy
from rollcage.records.verdict import Verdict
from rollcage.recovery import retries
from rollcage.recovery.decisions import Action, Attempts, Decision, Publish, Rule
from rollcage.recovery.facts import Facts
from rollcage.recovery.questions import NoAnswer, RenewTemplate

_FORK_HAZARD = "fork-hazard"
_AFRESH = (
    "From now on this loader's workers start as new interpreters (Policy.start_method is 'auto'). One redoes the "
    "batch, and no sample is left out; training goes on."
)
_LAST_OF_THE_FORKS = "It was one of the forked workers. A new interpreter redoes the batch; training goes on."
_EVERY_FORK = "Stopped: every forked worker deadlocks here, so trying again cannot help; no sample was left out."
_AUTO = "With Policy(start_method='auto') or --start-method auto, the job would have gone on without forks."


def calls_for_new_interpreters(policy: Policy, verdict: Verdict | None) -> bool:
    """Return whether the policy lets workers start afresh, and trials have confirmed that as the cure."""
    return policy.start_method == "auto" and verdict is not None and _is_curable(verdict)


def _is_curable(verdict: Verdict) -> bool:
    return (verdict.cause, verdict.confidence, verdict.fix_confirmed) == (_FORK_HAZARD, "proven", True)


def after_outdated_fork(facts: Facts) -> Decision:
    """A worker that was forked before the change to new interpreters has died, which needs no trials."""
    return _start_afresh(facts, _LAST_OF_THE_FORKS)


def instead_of(usual: Decision, facts: Facts, failure: Failure, verdict: Verdict) -> RenewTemplate | Decision | None:
    """Return what a fork hazard calls for in place of the usual decision, or None if that decision stands."""
    if verdict.cause != _FORK_HAZARD or not facts.loader.forks:
        return None
    if calls_for_new_interpreters(facts.policy, verdict) and usual.rule is not Rule.OUT_OF_TIME:
        return _start_afresh(facts, _AFRESH)
    # A thread pool may be used for large samples only, which are sound all the same.
    blames_wrongly = usual.rule is Rule.BAD_SAMPLE and verdict.confidence == "proven"
    if not failure.is_deadlock or not (blames_wrongly or usual.rule in (Rule.RETRY, Rule.SAME_PLACE)):
        return None
    count, deadlock = facts.task.attempts.count + 1, failure.evidence.deadlock
    # A thread may hold its lock only now and then, so each new template has another chance. A thread pool is lost in
    # every fork.
    is_worth_renewing = deadlock is not None and deadlock.holder is not None and not facts.loader.has_made_a_batch
    facts = facts.with_attempts(count=count, blame=None if blames_wrongly else usual.attempts.blame)
    if is_worth_renewing and count <= facts.policy.max_retries:
        if facts.answers.has_renewed_template is NoAnswer.NOT_ASKED:
            return RenewTemplate()
        if facts.answers.has_renewed_template:
            lines = [retries.NEW_TEMPLATE, f"That is retry {count} of {facts.policy.max_retries}; training goes on."]
            return facts.decision(Rule.FORK_DEADLOCK, Action.RESTART, Publish("retried", lines))
    never_starts = failure.stage == "init" and not facts.loader.has_made_a_batch
    if (
        blames_wrongly
        or usual.action is Action.STOP
        or (count > 1 and (usual.attempts.everything_fails or never_starts))
    ):
        lines = [_EVERY_FORK, *[_AUTO] * _is_curable(verdict)]
        return facts.decision(Rule.FORK_DEADLOCK, Action.STOP, Publish("raised", lines))
    return None


def _start_afresh(facts: Facts, text: str) -> Decision:
    facts = facts.without_standbys()  # A standby copy is a fork too.
    decision = facts.decision(Rule.START_AFRESH, Action.RESTART, Publish("retried", [text]))
    return replace(decision, attempts=Attempts(redraw=decision.attempts.redraw))
