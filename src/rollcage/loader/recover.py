"""Carries out recovery for a loader with workers. It all happens inside the training loop's `next()`.

For each event this has `gathering` collect the facts and `recovery.decide` decide, runs the trials that are asked for,
and applies the decision. No rule stands here. This module never calls the dispatcher back.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Hashable, Mapping
from typing import Any

import msgspec

from rollcage.loader.answers import Answerer
from rollcage.loader.drill import Drill
from rollcage.loader.epoch import Epoch
from rollcage.loader.gathering import FactGatherer
from rollcage.loader.processes import Processes
from rollcage.loader.record import LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.loader.resume import state_format
from rollcage.records import log
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident, WorkerError
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.records.protocol import Resume, WorkerConfig
from rollcage.recovery import exception_rules
from rollcage.recovery.bad_samples import Status
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.decide import decide
from rollcage.recovery.decisions import (
    Action,
    Decision,
    NoteInexact,
    Notice,
    Publish,
    Refuse,
    Revise,
    Rule,
    TakeBack,
    Warn,
)
from rollcage.recovery.events import (
    Closing,
    Died,
    Diverged,
    Event,
    Finding,
    Overdue,
    OverMemory,
    Raised,
    Rechecked,
    RecordBlamed,
    RestartDue,
    Sending,
    StartFailed,
)
from rollcage.recovery.facts import Facts
from rollcage.recovery.state import PENDING, Task, Worker, WorkerState
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import GRACE_SECONDS
from rollcage.supervisor.standbys import StandbyLost
from rollcage.transport.tasks import TaskPickler, keys_in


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
        self.answerer = Answerer(processes.pool, config, policy, record, reporter, workers)
        self._gatherer = FactGatherer(processes, config, policy, record, self.answerer, workers)
        self._ahead: set[Worker] = set()
        """The interrupted workers whose processes have gone on from a change that the rules have not accepted."""

    def begin_epoch(self, epoch: Epoch) -> None:
        self.epoch = epoch
        self._renew_routine()

    def _renew_routine(self) -> None:
        if self._record.bad_samples.reported or self._processes.routine is not None:
            self._processes.set_routine(exception_rules.routine_for(self._policy, self.epoch.facts()))

    # There is one method for each occasion of an event.

    def recover(self, worker: Worker, is_needed_next: bool, holds_cuda_batches: bool) -> bool:
        """Deal with the event that has interrupted a worker. Returns False if that has to wait."""
        event, task, process = worker.interruption, _first_task(worker), self._processes.by_worker[worker]
        assert event is not None
        facts = self._facts(
            event,
            worker,
            task,
            is_needed_next=is_needed_next,
            holds_cuda_batches=holds_cuda_batches,
            is_outdated_fork=process.is_fork and not self._processes.pool.forks,
        )
        if isinstance(step := decide(facts), Decision) and step.action is Action.WAIT:
            return False
        incident = None
        if isinstance(event, Raised):
            incident = self._reporter.draft_for(worker, event.failure)
            if self._config.iterable or worker in self._ahead:
                self._ahead.discard(worker)
                self._processes.vacate(worker)
        else:
            if isinstance(event, Died):  # This comes before the process is closed and the task is edited.
                incident = self._reporter.draft_of_death(worker, process)
                self.answerer.note_death(worker, process, event.failure, incident)
            self._processes.close(worker, GRACE_SECONDS if isinstance(event, OverMemory) else 0.0)
        self._handle(facts, worker, task, incident)
        if self.answerer.had_ctrl_c:  # Ctrl-C has ended a search, and what that found is on record by now.
            raise KeyboardInterrupt
        return True

    def take_findings(self, worker: Worker, serial: int, events: list[Raised], edited: bytes | None) -> Raised | None:
        """Apply the rules to the exceptions that a process has dealt with by itself, and has gone on from.

        Returns the first for which they do not simply agree with it. That process is then not used again.
        """
        if (task := _first_task(worker)) is None or task.serial != serial:  # The task has been withdrawn.
            return None
        for event in events:
            if event.finding is Finding.CONFIRMED and self._processes.routine is None:
                self._ahead.add(worker)  # An outage has been noticed since.
                return msgspec.structs.replace(event, finding=Finding.NONE)
            step = decide(facts := self._facts(event, worker, task))
            agreed = ((Rule.BAD_SAMPLE, Action.REDO), (Rule.PASSED, Action.REPORT))
            if not isinstance(step, Decision) or (step.rule, step.action) not in agreed:
                self._ahead.add(worker)
                return event
            incident = self._reporter.draft_for(worker, event.failure) if step.notices else None
            self._apply(facts, step, worker, task, incident)
        keys_of = self._gatherer.keys_of
        if edited is not None and identity(keys_of(edited)) != identity(keys_of(task.payload)):
            self._processes.vacate(worker)
        return None

    def leave_out_records(self, worker: Worker, task: Task, events: list[RecordBlamed]) -> None:
        """Report the records that a stream's finished task lacks. The task fails if the rules do not allow that."""
        for event in events:
            decision = decide(self._facts(event, worker, task))
            assert isinstance(decision, Decision)
            (notice,) = decision.notices
            assert isinstance(notice, Publish)
            error = self._reporter.publish(self._reporter.draft(event.failure, worker.id, task.number, []), notice)
            self._change_bad_samples(decision, task, None, None)
            self._act(decision, worker, task, error)
            if decision.action is Action.FAIL_TASK:
                return

    def note_rechecks(self, worker: Worker, statuses: Mapping[Hashable, Status]) -> None:
        self._handle(self._facts(Rechecked(statuses), worker, None), worker, None)

    def launch_first(self, worker: Worker) -> None:
        """Give a new worker its first process. Raises OSError or TemplateLost."""
        if worker.restart_state.from_saved_state:
            self._on(RestartDue(), worker)
        else:
            self._processes.launch(worker, Resume())

    def restart(self, worker: Worker) -> None:
        """Give a worker that is down or paused its tasks again, or arrange another attempt, or give up."""
        self._remove_all_known_bad(worker)
        if not worker.tasks:
            return
        if worker.state is WorkerState.PAUSED:
            self._processes.send_again(worker)
            return
        try:
            self._on(RestartDue(), worker)
        except StandbyLost:
            self._on(Diverged(), worker)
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
        self._handle(self._facts(Sending(), worker, task), worker, task)

    def close(self) -> None:
        """Report the deaths that the training loop never came to, and the end of the drill."""
        for worker, process in list(self._processes.by_worker.items()):
            if process.has_failed() and process.failure is not None:
                facts = self._facts(Closing(process.failure), worker, None)
                if isinstance(step := decide(facts), Decision) and step.action is Action.REPORT:
                    self._handle(facts, worker, None, self._reporter.draft_of_death(worker, process))
        if self.drill is not None:
            self.drill.finish(None)

    # The decision is made and applied.

    def _facts(self, event: Event, worker: Worker, task: Task | None, **of_worker: bool) -> Facts:
        return self._gatherer.gather(event, worker, task, self._epoch_of(task), self.deadline, **of_worker)

    def _epoch_of(self, task: Task | None) -> Epoch:
        """Return the task's epoch, which is a later one if an endless sampler has gone on to its next pass."""
        return task.origin if task is not None and isinstance(task.origin, Epoch) else self.epoch

    def _on(self, event: Event, worker: Worker) -> None:
        task = _first_task(worker)
        self._handle(self._facts(event, worker, task), worker, task)

    def _handle(self, facts: Facts, worker: Worker, task: Task | None, incident: Incident | None = None) -> None:
        """Answer questions until there is a decision, and carry that out. `incident` is the event's first draft."""
        while True:
            while not isinstance(step := decide(facts), Decision):
                facts = self.answerer.answer(step, facts, worker, task, self.deadline)
                facts = facts.at(time.monotonic())
            error = self._apply(facts, step, worker, task, incident)
            if step.action is not Action.CHECK_AGAIN or task is None or task.state is not PENDING:
                break
            facts = facts.after(step)
        self._act(step, worker, task, error)

    def _apply(
        self, facts: Facts, decision: Decision, worker: Worker, task: Task | None, incident: Incident | None
    ) -> WorkerError | None:
        """Make all of a decision's changes but its action. Returns the error to raise, if that is the action."""
        if decision.restart_state is not facts.worker.restart_state or decision.history is not facts.worker.history:
            worker.note_restart_state(decision.restart_state, decision.history)  # Otherwise a trial's change stays.
            self._processes.drop_old_standbys(worker)
        if task is not None:
            task.note_attempts(decision.attempts)
            if decision.edit is not None and decision.edit is not facts.task.edit:
                self.edit(worker, task, decision.edit)
        error = None
        for notice in decision.notices:
            error = self._give(notice, worker, incident) or error
        failure = facts.event.failure if isinstance(facts.event, Died | Raised) else None
        self._change_bad_samples(decision, task, failure, error.incident if error else None)
        if (is_renewed := exception_rules.changes_routine(facts.event, decision)) is not None:
            self._renew_routine() if is_renewed else self._processes.set_routine(None)
        return error

    def _change_bad_samples(
        self, decision: Decision, task: Task | None, failure: Failure | None, incident: Incident | None
    ) -> None:
        self._epoch_of(task).bad_samples.apply(decision.bad_samples, failure, incident, time.monotonic())
        if decision.bad_samples.records_left_out:
            self._record.count_left_out(decision.bad_samples.records_left_out)

    def edit(self, worker: Worker, task: Task, edit: BatchEdit) -> None:
        """Have the task load the edit's rows, or drop it if there are none."""
        if not edit.rows:
            task.apply_edit(edit, task.payload)
            worker.settle(task)
            return
        own = edit.skipped().loaded_keys if edit.has_stand_ins else []
        payloads = [
            self._pickler.dumps_like(task.payload, keys, self._config.batched)
            for keys in (edit.loaded_keys, own)
            if keys
        ]
        task.apply_edit(edit, *payloads)

    def _give(self, notice: Notice, worker: Worker, incident: Incident | None) -> WorkerError | None:
        """Tell the user. Returns the error that goes with the notice, in case the action is to raise."""
        match notice:
            case Publish():
                assert incident is not None
                error = self._reporter.publish(incident, notice)
                if incident.kind != "exception" or self._config.iterable:
                    worker.note_incident(error.incident)
                return error
            case Revise(incident=Incident() as earlier):
                return self._reporter.revise(earlier, notice)
            case Revise():
                return self._revise_last_death(worker, notice)
            case TakeBack():
                self._reporter.take_back(notice)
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
            incident = self.answerer.with_last_verdict(worker, incident)
        error = self._reporter.revise(incident, notice)
        worker.note_incident(error.incident)
        return error

    def _act(self, decision: Decision, worker: Worker, task: Task | None, error: WorkerError | None) -> None:
        match decision.action:
            case Action.REDO | Action.PROPAGATE:
                if task is not None and decision.action is Action.PROPAGATE:
                    task.let_exceptions_through()
                if self._processes.by_worker[worker].closed:
                    self._processes.release(worker)
                    worker.go_down(restart_at=time.monotonic() + decision.pause)
                else:
                    worker.pause(until=time.monotonic() + decision.pause)
            case Action.RESTART:
                if decision.rule is Rule.START_AFRESH:
                    self._processes.pool.start_afresh()
                worker.go_down(restart_at=time.monotonic() + decision.pause)
            case Action.LAUNCH:
                assert decision.resume is not None
                is_restart = not (
                    decision.restart_state.from_saved_state or worker.has_made_room or decision.resume.is_test
                )
                self._processes.launch(worker, decision.resume)
                if is_restart:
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
