"""Answers the questions of the recovery rules, for a loader with workers. Most answers take trials."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

import msgspec

from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.record_trials import RecordTrials
from rollcage.diagnose.sample_trials import SampleTrials
from rollcage.loader.auto_diagnosis import AutoDiagnosis
from rollcage.loader.record import LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.records import log
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.records.verdict import Verdict
from rollcage.recovery.bad_samples import Status
from rollcage.recovery.blame import Keys
from rollcage.recovery.facts import Facts
from rollcage.recovery.history import MapHistory, StreamHistory
from rollcage.recovery.questions import (
    Blame,
    BlameRecord,
    Investigate,
    KeepTrying,
    LookUpNames,
    NoAnswer,
    Question,
    Recheck,
    RenewTemplate,
    TryOtherDraws,
)
from rollcage.recovery.state import Task, Worker
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.process import WorkerProcess
from rollcage.supervisor.trials import OutOfTime
from rollcage.transport.tasks import TaskPickler, seed_in, with_keys

_T = TypeVar("_T")
_SEARCHING = "look for the cause"
_OPTIONAL_SECONDS = 2.0


class Answerer:
    """Runs the trials and searches that the rules ask for, in the pool of one iterator."""

    def __init__(
        self,
        pool: Pool,
        config: WorkerConfig,
        policy: Policy,
        record: LoaderRecord,
        reporter: Reporter,
        workers: list[Worker],
    ) -> None:
        self.has_renewed_template = False
        self._pool = pool
        self._config = config
        self._reporter = reporter
        self._diagnosis = AutoDiagnosis(pool, config, policy, record, workers)
        self._contexts: dict[Worker, FailureContext] = {}
        """What was known about each worker's latest death, before recovery changed anything."""

    @property
    def had_ctrl_c(self) -> bool:
        """Whether Ctrl-C has cut some trials short, and has yet to be raised."""
        return self._diagnosis.interrupted

    def note_death(self, worker: Worker, process: WorkerProcess, failure: Failure, incident: Incident) -> None:
        self._contexts.pop(worker, None)
        with log.guarded(_SEARCHING):
            self._contexts[worker] = self._diagnosis.context_of(worker, failure, incident, process.clock.seconds)

    def answer(
        self, question: Question, facts: Facts, worker: Worker, task: Task | None, deadline: float | None
    ) -> Facts:
        """Return the facts with the answer added."""
        if isinstance(question, Investigate):
            return facts.with_answers(verdict=self._investigate(question, worker, deadline))
        if isinstance(question, RenewTemplate):
            return facts.with_answers(has_renewed_template=self._renew_template())
        assert task is not None
        if isinstance(question, BlameRecord):
            history = worker.history
            assert isinstance(history, StreamHistory)
            of_records = RecordTrials(self._pool, worker.id, history.start, history.log, deadline)
            return facts.with_answers(record=_try(of_records.blame, question, task.payload))
        trials = self.trials(worker, task.payload, deadline)
        match question:
            case Blame(request):
                return facts.with_answers(blame=_try(trials.blame, request))
            case TryOtherDraws(keys, failure, redraw, repeats):
                return facts.with_answers(draws=_try(trials.test_draws, keys, failure, redraw, repeats))
            case Recheck():
                found = recheck(trials, question, facts.loader.bad_samples.of_loader.spare_keys)
                return facts.with_answers(statuses={**facts.answers.statuses, **found})
            case KeepTrying():
                return facts.with_answers(keeps_failing=_try(trials.keeps_failing, question))
            case LookUpNames(keys):
                try:
                    names = [_try(trials.listed_name, key) for key in keys]
                except KeyboardInterrupt:  # It is raised again once the incident has been published.
                    names, self._diagnosis.interrupted = [None] * len(keys), True
                return facts.with_answers(names=[None if isinstance(name, NoAnswer) else name for name in names])

    def trials(self, worker: Worker, payload: bytes, deadline: float | None) -> SampleTrials:
        """Prepare trials in a worker's place. `payload` is any task, which shows how the sampler packs its keys."""
        assert isinstance(worker.history, MapHistory)
        task_of = functools.partial(with_keys, pickle.loads(payload), batched=self._config.batched)
        checkpoint = worker.history.for_trials()
        return SampleTrials(self._pool, worker.id, checkpoint, task_of, TaskPickler(), deadline, seed_in(payload))

    def with_last_verdict(self, worker: Worker, incident: Incident) -> Incident:
        """Add the cause that can be found without trials to an incident which has turned out to end the job."""
        with log.guarded(_SEARCHING):
            verdict = self._diagnosis.without_trials(self._contexts[worker]) if worker in self._contexts else None
            if verdict is not None and verdict.confidence:  # The advice for an unknown cause would only distract.
                return msgspec.structs.replace(incident, verdict=verdict)
        return incident

    def _investigate(self, question: Investigate, worker: Worker, deadline: float | None) -> Verdict | None:
        with log.guarded(_SEARCHING):
            if (context := self._contexts.get(worker)) is not None:
                incident = self._reporter.completed(context.incident, question.notice)
                context = dataclasses.replace(
                    context, incident=incident, blame_result=question.blame, no_trials=question.no_trials
                )
                return self._diagnosis.verdict(context, deadline)
        return None

    def _renew_template(self) -> bool:
        self.has_renewed_template = True
        try:
            self._pool.renew_template(self._config)
        except OSError:
            return False
        return True


def recheck(trials: SampleTrials, question: Recheck, company: Keys) -> dict[Hashable, Status | NoAnswer]:
    found = {identity(sample.key): _try(trials.recheck, sample, company) for sample in question.samples}
    until = time.monotonic() + _OPTIONAL_SECONDS
    for sample in question.optional:
        if time.monotonic() < until:
            found[identity(sample.key)] = _try(trials.recheck, sample, company)
    return found


def _try(run_trials: Callable[..., _T], *arguments: object) -> _T | NoAnswer:
    try:
        return run_trials(*arguments)
    except OutOfTime:
        return NoAnswer.OUT_OF_TIME
    except (OSError, TemplateLost):
        return NoAnswer.COULD_NOT_START
