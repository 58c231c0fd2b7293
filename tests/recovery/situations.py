"""Builds facts for the rules, and answers their questions without any process."""

import dataclasses
import pickle

from rollcage.records.failure import Failure
from rollcage.records.policy import Policy
from rollcage.records.protocol import BATCH, UNCHANGED, Reply
from rollcage.records.verdict import Verdict
from rollcage.recovery.bad_samples import BadSamples, EpochBadSamples, KnownBadSample, Status
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import BlameResult, blame
from rollcage.recovery.decide import decide
from rollcage.recovery.decisions import Attempts, Decision
from rollcage.recovery.facts import Facts, LoaderFacts, TaskFacts, WorkerFacts
from rollcage.recovery.history import StreamHistory
from rollcage.recovery.questions import (
    Blame,
    BlameRecord,
    Investigate,
    KeepTrying,
    LookUpNames,
    Recheck,
    RenewTemplate,
    SampleName,
)

SERIAL = 7
KEYS = (10, 11, 12, 13)
CRASH = Failure(kind="crash", stage="fetch", signal="SIGSEGV", serial=SERIAL, position=1)
ERROR = Failure(kind="exception", stage="fetch", exception="OSError", position=1)
STREAM_TASK = pickle.dumps([None] * 8)


def changed(failure, **changes):
    return dataclasses.replace(failure, **changes)


def reply(kind=BATCH, serial=0, saved=None, digest=0, seconds=1.0, random=UNCHANGED):
    return Reply(kind, serial, "body", random, saved, digest, seconds)


def stream(batches=3, saved=None):
    history = StreamHistory()
    for number in range(1, batches + 1):
        history = history.after(reply(saved=saved, digest=100 + number), STREAM_TASK)
    return history


def verdict(cause, *culprits, confidence="proven", warning=None):
    return Verdict(cause=cause, culprits=list(culprits), confidence=confidence, evidence=[], fix="", warning=warning)


def bad_samples(*known, failure=CRASH, delayed=False, quarantined=(), due=(), damage_until=0.0, **of_epoch):
    of_loader = BadSamples(
        quarantined={str(key): key for key in quarantined}, due=dict.fromkeys(due, 0.0), damage_until=damage_until
    )
    for key in known:
        of_loader.remember(KnownBadSample(key, failure, failure.incident(), delayed=delayed))
    return EpochBadSamples(of_loader, **of_epoch)


def with_stand_in():
    """Sample 11 has been replaced by sample 10."""
    return BatchEdit.of(KEYS).with_bad([1]).replaced([])


def facts(event, **given):
    """Each keyword is a field of the policy, the attempts, the task, the worker or the loader."""

    def take(kind):
        names = vars(Policy()) if kind is Policy else kind.__struct_fields__
        return {name: given.pop(name) for name in names if name in given}

    edit = None if "history" in given else BatchEdit.of(KEYS)
    loader = {
        "bad_samples": bad_samples(),
        "shuffles": True,
        "loaded_batches": [[0, 1, 2, 3]],
        "epoch_size": lambda: 1000,
    }
    result = Facts(
        event=event,
        policy=Policy(**take(Policy)),
        task=TaskFacts(**{"serial": SERIAL, "edit": edit, "attempts": Attempts(**take(Attempts))} | take(TaskFacts)),
        loader=LoaderFacts(**loader | take(LoaderFacts)),
        worker=WorkerFacts(**take(WorkerFacts)),
    )
    assert not given
    return result


def decided(facts, fails=lambda keys: None, **answers):
    """Returns the decision and the questions before it. `fails` says how a trial of some keys ends."""
    asked = []
    while not isinstance(step := decide(facts), Decision):
        asked.append(step)
        assert len(asked) < 20, asked
        if isinstance(step, Blame):
            found = answers.get("blame") or (blame(step.request, lambda batches: list(map(fails, batches))), NAME)
            facts = facts.with_answers(blame=found)
        elif isinstance(step, BlameRecord):
            facts = facts.with_answers(record=answers.get("record", (BlameResult(text="It loads."), None)))
        elif isinstance(step, Recheck):
            samples = [*step.samples, *step.optional]
            found = {one.key: answers.get("status") or Status.of(one, fails([one.key]), None) for one in samples}
            facts = facts.with_answers(statuses={**facts.answers.statuses, **found})
        elif isinstance(step, KeepTrying):
            facts = facts.with_answers(keeps_failing=answers.get("keeps_failing", True))
        elif isinstance(step, LookUpNames):
            facts = facts.with_answers(names=[f"{key}.jpg" for key in step.keys])
        elif isinstance(step, Investigate):
            facts = facts.with_answers(verdict=answers.get("verdict"))
        elif isinstance(step, RenewTemplate):
            facts = facts.with_answers(has_renewed_template=answers.get("has_renewed_template", True))
        else:
            facts = facts.with_answers(draws=answers.get("draws"))
    return step, asked


NAME = SampleName("path='a.jpg'", "listed")
