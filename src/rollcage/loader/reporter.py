"""Turns failures into incidents. A death is stored as soon as it is seen, and again once it is dealt with."""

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
from rollcage.loader.lane import Item, Lane
from rollcage.loader.record import LoaderRecord
from rollcage.machine import stored_profile
from rollcage.records import log, messages, words
from rollcage.records.failure import Failure
from rollcage.records.incident import Frame, Incident, WorkerError
from rollcage.records.policy import Policy
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport.tasks import keys_in

_UNATTENDED_SECONDS = 15.0
"""How long a death may wait for the loop before it is logged without what was done about it."""
_NOT_YET = "The training loop has not asked for its batch since; it is replaced when the loop does."


class Reporter:
    def __init__(self, ledger: LoaderRecord, policy: Policy, dataset: Any, iterable: bool, batched: bool) -> None:
        log.begin()
        self.epoch = 0
        self._ledger = ledger
        self._policy = policy
        self._dataset = dataset
        self._iterable = iterable
        self._batched = batched
        self._rank = _torch.rank()
        self._lock = threading.RLock()
        self._drafts: weakref.WeakKeyDictionary[WorkerProcess, Incident] = weakref.WeakKeyDictionary()
        self._announced: weakref.WeakSet[WorkerProcess] = weakref.WeakSet()

    def draft(self, failure: Failure, worker_id: int | None, batch: int | None, samples: list[Any]) -> Incident:
        loader = self._ledger.description
        place = {"rank": self._rank, "worker": worker_id, "loader": loader, "epoch": self.epoch, "batch": batch}
        return failure.incident(**place, samples=samples, profile=stored_profile.reference())

    def draft_in(self, lane: Lane, failure: Failure) -> Incident:
        item = next((item for item in list(lane.pending) if item.serial == failure.serial), None)
        if failure.kind == "exception":
            item = lane.pending[0]
        return self.draft(failure, lane.id, item.number if item else None, self._in_flight(item, failure))

    def _in_flight(self, item: Item | None, failure: Failure) -> list[Any]:
        if item is None or item.number is None or self._iterable or failure.stage in ("init", "idle"):
            return []
        with contextlib.suppress(Exception):
            keys = keys_in(pickle.loads(item.payload), self._batched)
            return keys if failure.position is None else [keys[failure.position]]
        return []

    def notice(self, lane: Lane, worker: WorkerProcess) -> Incident:
        """The incident for a dead worker, made and stored by whichever thread comes first."""
        assert worker.failure is not None
        with self._lock:
            if worker not in self._drafts:
                self._drafts[worker] = self.draft_in(lane, worker.failure)
                log.keep(self._drafts[worker])
            return self._drafts[worker]

    def unattended(self, lane: Lane, worker: WorkerProcess) -> None:
        """The worker is dead, and the loop is busy elsewhere."""
        if worker.failure is None or worker.failure.may_be_shutdown:
            return
        incident = self.notice(lane, worker)
        if time.monotonic() - worker.failed_at > _UNATTENDED_SECONDS and worker not in self._announced:
            self._announced.add(worker)
            log.say(messages.describe(msgspec.structs.replace(incident, explanation=[_NOT_YET]), stored=False))

    def slow(self, lane: Lane, worker: WorkerProcess, stack: Sequence[Frame]) -> None:
        place = worker.current_step()
        data = messages.subject(self.draft_in(lane, place))
        lines = [f"worker {lane.id} has spent {worker.clock.seconds:.0f} s on {data or f'its {place.stage} stage'}"]
        lines += messages.stack_lines(stack)
        lines.append("Still waiting. Policy(hang_timeout=SECONDS) sets when such a worker is replaced.")
        log.say("\n  ".join(map(words.printable, lines)))

    def entries(self, incident: Incident, keys: Sequence[Any], name: str | None) -> list[list[str]]:
        """For `show --quarantine`."""
        with log.guarded("note a sample for the quarantine"):
            return [list(labels.entry_for(self._dataset, key, name, messages.cause(incident))) for key in keys]
        return []

    def publish(self, incident: Incident, action: str, explanation: Sequence[str], **fields: Any) -> WorkerError:
        """Give the incident its final form. Returns the error to raise, should that be the action."""
        final = msgspec.structs.replace(incident, action=action, explanation=list(explanation), **fields)
        return WorkerError(log.publish(final, self._policy.on_incident), final)

    def revise(self, incident: Incident, action: str, explanation: Sequence[str], **fields: Any) -> WorkerError:
        """Correct a published incident, whose recovery took another turn."""
        final = msgspec.structs.replace(incident, action=action, explanation=list(explanation), **fields)
        return WorkerError(log.revise(final), final)
