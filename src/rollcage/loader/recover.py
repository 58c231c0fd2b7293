"""Carries out recovery for a loader with workers. It all happens inside the training loop's `next()`.

For each event this gathers the facts, has `recovery.decide` decide, runs the trials that it asks for, and applies its
decision. No rule stands here. Only the dispatcher calls this module, which never calls the dispatcher back.
"""

from __future__ import annotations

import pickle
import time
from typing import Any

import msgspec

from rollcage.loader.answers import Answerer
from rollcage.loader.drill import Drill
from rollcage.loader.epoch import Epoch
from rollcage.loader.processes import Processes
from rollcage.loader.record import LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.loader.resume import state_format
from rollcage.records import log
from rollcage.records.incident import Incident, WorkerError
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.protocol import Resume, WorkerConfig
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import Keys
from rollcage.recovery.decide import decide
from rollcage.recovery.decisions import Action, Decision, NoteInexact, Notice, Publish, Refuse, Revise, Warn
from rollcage.recovery.events import (
    Closing,
    Died,
    Event,
    Overdue,
    OverMemory,
    Raised,
    RestartDue,
    Sending,
    StartFailed,
)
from rollcage.recovery.facts import Facts, TaskFacts, WorkerFacts
from rollcage.recovery.state import PENDING, Task, Worker
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import GRACE_SECONDS
from rollcage.transport.tasks import TaskPickler, keys_in, with_keys

_BATCHES_AT_HAND = 3
"""How many loaded batches, and how many coming ones, the rules get to take controls and stand-ins from."""


class Recovery:
    """Handles the events of one iterator's workers."""

    def __init__(
        self,
        processes: Processes,
        config: WorkerConfig,
        policy: Policy,
        record: LoaderRecord,
        reporter: Reporter,
        workers: list[Worker],
    ) -> None:
        self.epoch = Epoch(0, policy, record)
        self.deadline: float | None = None
        """When the present `next()` has to give up, because other ranks are waiting."""
        self.drill: Drill | None = None
        self._processes = processes
        self._config = config
        self._policy = policy
        self._record = record
        self._reporter = reporter
        self._workers = workers
        self._pickler = TaskPickler()
        self._answerer = Answerer(processes.pool, config, policy, record, reporter, workers)

    # There is one method for each occasion of an event.

    def recover(self, worker: Worker, is_needed_next: bool, holds_cuda_batches: bool) -> bool:
        """Deal with the event that has interrupted a worker. Returns False if that has to wait."""
        event, task, process = worker.interruption, _first_task(worker), self._processes.by_worker[worker]
        assert event is not None
        facts = self._facts(event, worker, task, is_needed_next=is_needed_next, holds_cuda_batches=holds_cuda_batches)
        if isinstance(step := decide(facts), Decision) and step.action is Action.WAIT:
            return False
        incident = None
        if isinstance(event, Raised):
            incident = self._reporter.draft_for(worker, event.failure)
        else:
            if isinstance(event, Died):  # This comes before the process is closed and the task is edited.
                incident = self._reporter.draft_of_death(worker, process)
                self._answerer.note_death(worker, process, event.failure, incident)
            self._processes.close(worker, GRACE_SECONDS if isinstance(event, OverMemory) else 0.0)
        self._handle(facts, worker, task, incident)
        if self._answerer.had_ctrl_c:  # Ctrl-C has ended a search, and what that found is on record by now.
            raise KeyboardInterrupt
        return True

    def launch_first(self, worker: Worker) -> None:
        """Give a new worker its first process. Raises OSError or TemplateLost."""
        if worker.restart_state.from_saved_state:
            self._on(RestartDue(), worker)
        else:
            self._processes.launch(worker, Resume())

    def restart(self, worker: Worker) -> None:
        """Give a worker that is down a process, or arrange another attempt, or give up."""
        self._remove_all_known_bad(worker)
        if not worker.tasks:
            return
        try:
            self._on(RestartDue(), worker)
        except (TemplateLost, OSError) as error:
            self._on(StartFailed(None if isinstance(error, TemplateLost) else str(error)), worker)

    def give_up(self, worker: Worker) -> None:
        """End a recovery that the other ranks cannot wait for."""
        self._processes.close(worker)
        self._on(Overdue(), worker)

    def remove_known_bad(self, worker: Worker, task: Task, keys: Any) -> None:
        """Before a task is sent, take out of it the samples that are quarantined or known to be bad."""
        bad_samples, rows = self._record.bad_samples, keys_in(keys, self._config.batched)
        is_quarantined = bad_samples.any_in_quarantine(rows)
        if not is_quarantined and (not bad_samples.known or bad_samples.known.keys().isdisjoint(map(identity, rows))):
            return
        facts, decision = self._handle(self._facts(Sending(), worker, task), worker, task)
        while decision.action is Action.CHECK_AGAIN and decision.edit is not None and task.state is PENDING:
            facts, decision = self._handle(facts.with_edit(decision.edit), worker, task)

    def may_recheck(self, keys: Any) -> bool:
        """Return whether `remove_known_bad` may have to run a trial for these keys."""
        names = set(map(identity, keys_in(keys, self._config.batched))) - self.epoch.bad_samples.excluded
        return not names.isdisjoint(self._record.bad_samples.known)

    def close(self) -> None:
        """Report the deaths that the training loop never came to, and the end of the drill."""
        for worker, process in list(self._processes.by_worker.items()):
            if process.has_failed() and process.failure is not None:
                facts = self._facts(Closing(process.failure), worker, None)
                if isinstance(step := decide(facts), Decision) and step.action is Action.REPORT:
                    self._handle(facts, worker, None, self._reporter.draft_of_death(worker, process))
        if self.drill is not None:
            self.drill.finish(None)

    # The facts are gathered.

    def _facts(self, event: Event, worker: Worker, task: Task | None, **of_worker: bool) -> Facts:
        workers = [worker, *(other for other in self._workers if other is not worker)]
        of_task, of_loader, later = TaskFacts(), dict[str, Any](), list[Any]()
        if task is not None:
            of_task = TaskFacts(serial=task.serial, starts_epoch=task.number is None, attempts=task.attempts)
            # Reading keys runs the user's code, so it is done only for the events that can be about samples.
            if task.number is not None and not self._config.iterable and isinstance(event, Died | Raised | Sending):
                of_task = msgspec.structs.replace(of_task, edit=task.edit or BatchEdit.of(self._keys(task.payload)))
                of_loader = self._batches_at_hand(workers, task)
                if not isinstance(event, Sending):
                    later = [key for payload in worker.batch_payloads()[1:] for key in self._keys(payload)]
        return Facts(
            event=event,
            policy=self._policy,
            task=of_task,
            worker=WorkerFacts(
                id=worker.id,
                history=worker.history,
                restart_state=worker.restart_state,
                has_made_a_batch=worker.last_good is not None,
                made=worker.made,
                made_since=worker.made_since,
                later_keys=later,
                **of_worker,
            ),
            loader=self.epoch.facts(
                has_made_a_batch=any(other.last_good is not None for other in workers),
                has_failing_worker=any(other.is_failing for other in workers),
                replay_has_matched=any(other.restart_state.replay_has_matched for other in workers),
                replay_has_diverged=any(other.restart_state.replay_has_diverged for other in workers),
                forks=self._processes.pool.forks,
                has_renewed_template=self._answerer.has_renewed_template,
                seconds_left=None if self.deadline is None else self.deadline - time.monotonic(),
                **of_loader,
            ),
        )

    def _batches_at_hand(self, workers: list[Worker], task: Task) -> dict[str, Any]:
        loaded = [worker.last_good for worker in workers[:_BATCHES_AT_HAND] if worker.last_good]
        coming = [one for worker in workers for one in worker.tasks if one is not task and one.number is not None]
        return {
            "loaded_batches": list(map(self._keys, loaded)),
            "spare_keys": self._record.bad_samples.spare_keys,
            "coming_batches": [self._keys(one.payload) for one in coming[-_BATCHES_AT_HAND:]],
        }

    def _keys(self, payload: bytes) -> Keys:
        return keys_in(pickle.loads(payload), self._config.batched)

    # The decision is made and applied.

    def _on(self, event: Event, worker: Worker) -> None:
        task = _first_task(worker)
        self._handle(self._facts(event, worker, task), worker, task)

    def _handle(
        self, facts: Facts, worker: Worker, task: Task | None, incident: Incident | None = None
    ) -> tuple[Facts, Decision]:
        """Answer questions until there is a decision, and apply that. `incident` is the event's, as first drafted."""
        while not isinstance(step := decide(facts), Decision):
            facts = self._answerer.answer(step, facts, worker, task, self.deadline)
        worker.note_restart_state(step.restart_state, step.history)
        if task is not None:
            task.note_attempts(step.attempts)
            if step.edit is not None and step.edit is not facts.task.edit:
                self.edit(worker, task, step.edit)
        error = None
        for notice in step.notices:
            error = self._give(notice, worker, incident) or error
        failure = facts.event.failure if isinstance(facts.event, Died | Raised) else None
        self.epoch.bad_samples.apply(step.bad_samples, failure, error.incident if error else None)
        self._act(step, worker, task, error)
        return facts, step

    def edit(self, worker: Worker, task: Task, edit: BatchEdit) -> None:
        """Have the task load the edit's rows, or drop it if there are none."""
        if edit.rows:
            keys = with_keys(pickle.loads(task.payload), edit.loaded_keys, self._config.batched)
            task.apply_edit(edit, self._pickler.dumps(keys))
        else:
            task.apply_edit(edit, task.payload)
            worker.settle(task)

    def _give(self, notice: Notice, worker: Worker, incident: Incident | None) -> WorkerError | None:
        """Tell the user. Returns the error that goes with the notice, in case the action is to raise."""
        match notice:
            case Publish():
                assert incident is not None
                error = self._reporter.publish(incident, notice)
                if incident.kind != "exception":
                    worker.note_incident(error.incident)
                return error
            case Revise(incident=Incident() as earlier):
                return self._reporter.revise(earlier, notice)
            case Revise():
                return self._revise_last_death(worker, notice)
            case Refuse():
                return WorkerError(notice.text)
            case NoteInexact():
                self._reporter.note_inexact(worker, notice.reason)
            case Warn():
                if notice.topic is None or log.first_time(notice.topic):
                    log.say(notice.text)
        return None

    def _revise_last_death(self, worker: Worker, notice: Revise) -> WorkerError:
        if (incident := worker.open_incident) is None:
            log.say(
                text := "\n  ".join([f"worker {worker.id} had not died, but was to be replaced", *notice.explanation])
            )
            return WorkerError(text)
        if incident.verdict is None and notice.action == "raised":
            incident = self._answerer.with_last_verdict(worker, incident)
        error = self._reporter.revise(incident, notice)
        worker.note_incident(error.incident)
        return error

    def _act(self, decision: Decision, worker: Worker, task: Task | None, error: WorkerError | None) -> None:
        match decision.action:
            case Action.REDO | Action.PROPAGATE:
                if task is not None and decision.action is Action.PROPAGATE:
                    task.let_exceptions_through()
                self._remove_all_known_bad(worker)
                self._processes.send_again(worker)
            case Action.RESTART:
                worker.go_down(restart_at=time.monotonic() + decision.pause)
            case Action.LAUNCH:
                assert decision.resume is not None
                self._processes.launch(worker, decision.resume)
                if not decision.restart_state.from_saved_state:
                    self._record.count_restart()
            case Action.FAIL_TASK:
                assert task is not None and error is not None
                worker.settle(task, error)
            case Action.STOP:
                assert task is not None and error is not None
                worker.fail(task, error)
                if self.drill is not None and not worker.id and error.incident is not None:
                    self.drill.finish(" ".join(error.incident.explanation))
            case Action.REFUSE_STATE:
                for other in self._workers:  # Another may have diverged too, which is no death to report.
                    self._processes.close(other)
                raise state_format.diverged(f"dataset in worker {worker.id}")

    def _remove_all_known_bad(self, worker: Worker) -> None:
        """Check the tasks that are about to be sent again, as a sample may have been blamed since they first were."""
        for task in list(worker.tasks) if self._record.bad_samples.known and not self._config.iterable else ():
            if task.number is not None:
                self.remove_known_bad(worker, task, pickle.loads(task.payload))


def _first_task(worker: Worker) -> Task | None:
    return worker.tasks[0] if worker.tasks else None
