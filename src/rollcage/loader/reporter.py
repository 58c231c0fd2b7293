"""Turns failures into incidents. A death is stored as soon as it is seen, and again once it has been dealt with."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import msgspec

from rollcage import _torch
from rollcage.dataset import labels
from rollcage.loader.record import LoaderRecord
from rollcage.machine import stored_profile
from rollcage.records import log, messages, words
from rollcage.records.failure import Failure
from rollcage.records.incident import Frame, Incident, WorkerError
from rollcage.records.keys import identity
from rollcage.records.policy import Policy
from rollcage.recovery.decisions import Publish, Revise, TakeBack
from rollcage.recovery.state import Task, Worker
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport.tasks import keys_in

_UNATTENDED_SECONDS = 15.0
"""How long a death may wait for the training loop before it is logged without what was done about it."""
_NOT_YET = "The training loop has not asked for its batch since; it is replaced when the loop does."


class Reporter:
    """Makes, stores and logs the incidents of one iterator."""

    def __init__(self, record: LoaderRecord, policy: Policy, dataset: Any, iterable: bool, batched: bool) -> None:
        log.begin()
        self.epoch = 0
        self._record = record
        self._policy = policy
        self._dataset = dataset
        self._iterable = iterable
        self._batched = batched
        self._rank = _torch.rank()
        self._lock = threading.RLock()
        self._drafts: weakref.WeakKeyDictionary[WorkerProcess, Incident] = weakref.WeakKeyDictionary()
        self._announced: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()

    def draft(self, failure: Failure, worker_id: int | None, batch: int | None, samples: list[Any]) -> Incident:
        """Return a failure's incident as it stands before anything has been decided."""
        loader = self._record.description
        place = {"rank": self._rank, "worker": worker_id, "loader": loader, "epoch": self.epoch, "batch": batch}
        name = None if failure.position is None and failure.record is None else failure.sample_name
        return failure.incident(**place, samples=samples, sample_name=name, profile=stored_profile.reference())

    def draft_for(self, worker: Worker, failure: Failure) -> Incident:
        tasks = list(worker.tasks)  # The watcher thread calls this too.
        task = next((task for task in tasks if task.serial == failure.serial or failure.kind == "exception"), None)
        return self.draft(failure, worker.id, task.number if task else None, self._in_flight(task, failure))

    def _in_flight(self, task: Task | None, failure: Failure) -> list[Any]:
        if task is None or task.number is None or self._iterable or failure.is_outside_tasks:
            return []
        with contextlib.suppress(Exception):
            if task.edit is not None:  # A stand-in is our own doing, and is not to look like a suspect.
                return [task.edit.keys[position] for position in task.edit.suspects(failure.position)]
            keys = keys_in(pickle.loads(task.payload), self._batched)
            return keys if failure.position is None else [keys[failure.position]]
        return []

    def draft_of_death(self, worker: Worker, process: WorkerProcess) -> Incident:
        """Return the draft for a dead process. Whichever thread comes first makes and stores it."""
        assert process.failure is not None
        with self._lock:
            if process not in self._drafts:
                self._drafts[process] = self.draft_for(worker, process.failure)
                log.keep(self._drafts[process])
            return self._drafts[process]

    def unattended(self, worker: Worker, process: WorkerProcess) -> None:
        """Store a death while the training loop is busy elsewhere, and log it if that lasts."""
        if process.failure is None or process.failure.may_be_shutdown:
            return
        incident = self.draft_of_death(worker, process)
        if time.monotonic() - process.failed_at > _UNATTENDED_SECONDS and process not in self._announced:
            self._announced.add(process)
            log.say(messages.describe(msgspec.structs.replace(incident, explanation=[_NOT_YET]), stored=False))

    def slow(self, worker: Worker, process: WorkerProcess, stack: Sequence[Frame]) -> None:
        step = process.current_step()
        data = messages.subject(self.draft_for(worker, step))
        lines = [f"worker {worker.id} has spent {process.clock.seconds:.0f} s on {data or f'its {step.stage} stage'}"]
        lines += messages.stack_lines(stack)
        lines.append("Still waiting. Policy(hang_timeout=SECONDS) sets when such a worker is replaced.")
        log.say("\n  ".join(map(words.printable, lines)))

    def note_inexact(self, worker: Worker, reason: str) -> None:
        """Say why a new process may differ from the old one, also in the incident if the old one died."""
        reason, incident = words.printable(reason), worker.open_incident
        log.say_once(reason, f"a new worker may not go on exactly as the one before it. {reason}")
        if incident is not None and reason not in incident.explanation:
            incident = msgspec.structs.replace(incident, explanation=[*incident.explanation, reason])
            worker.note_incident(incident)
            log.keep(incident)

    def completed(self, draft: Incident, notice: Publish) -> Incident:
        """Return the draft with what was decided."""
        entries = []
        with log.guarded("note a sample for the quarantine"):
            cause = messages.cause(draft)
            entries = [list(labels.entry_for(self._dataset, key, name, cause)) for key, name in notice.for_quarantine]
        # Trials pass over a file that other samples use too, but the exception shows which file it came from.
        is_same_sample = identity(list(notice.bad_samples)) == identity(draft.samples)
        return msgspec.structs.replace(
            draft,
            action=notice.action,
            explanation=list(notice.explanation),
            bad_samples=list(notice.bad_samples),
            stand_ins=list(notice.stand_ins),
            sample_name=notice.sample_name or (draft.sample_name if is_same_sample else None),
            verdict=notice.verdict,
            quarantine=entries,
            difference=None if notice.is_about_another else draft.difference,
        )

    def publish(self, draft: Incident, notice: Publish) -> WorkerError:
        """Store and log the incident in its final form. Returns the error to raise, if that is the action."""
        final = self.completed(draft, notice)
        return WorkerError(log.publish(final, self._policy.on_incident), final)

    def revise(self, incident: Incident, notice: Revise) -> WorkerError:
        """Store and log a published incident again. Returns the error to raise, if that is the action."""
        final = msgspec.structs.replace(incident, action=notice.action, explanation=list(notice.explanation))
        return WorkerError(log.revise(final), final)

    def take_back(self, notice: TakeBack) -> None:
        """Store a sample's incident again without the blame, and say so."""
        incident, key = notice.sample.incident, notice.sample.key
        corrected = msgspec.structs.replace(
            incident,
            samples=[key],
            bad_samples=[other for other in incident.bad_samples if identity(other) != identity(key)],
            quarantine=[],
            explanation=[*incident.explanation[-1:], notice.explanation],
            verdict=None,
        )
        # A sample that a saved state has brought has its incident in the store of an earlier job.
        log.take_back(corrected, notice.explanation, is_ours=incident.action != "died")
