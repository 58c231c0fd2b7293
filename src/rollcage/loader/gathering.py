"""Gathers what the rules of recovery need to know about an event, for a loader with workers. It changes nothing."""

from __future__ import annotations

import functools
import itertools
import pickle
import time
from typing import Any

import msgspec

from rollcage.loader.answers import Answerer
from rollcage.loader.epoch import Epoch
from rollcage.loader.processes import Processes
from rollcage.loader.record import LoaderRecord
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import Keys
from rollcage.recovery.events import Died, Event, Raised, Sending
from rollcage.recovery.facts import Facts, OtherSamples, TaskFacts, WorkerFacts
from rollcage.recovery.outages import SURVEYED
from rollcage.recovery.state import Task, Worker
from rollcage.transport.tasks import keys_in

_BATCHES_AT_HAND = 3
"""How many loaded batches, and how many coming ones, the rules get to take controls and stand-ins from."""


class FactGatherer:
    """Reads the state of one iterator."""

    def __init__(
        self,
        processes: Processes,
        config: WorkerConfig,
        policy: Policy,
        record: LoaderRecord,
        answerer: Answerer,
        workers: list[Worker],
    ) -> None:
        self._processes, self._config, self._policy = processes, config, policy
        self._record, self._answerer, self._workers = record, answerer, workers

    def gather(
        self, event: Event, worker: Worker, task: Task | None, epoch: Epoch, deadline: float | None, **of_worker: bool
    ) -> Facts:
        workers = [worker, *(other for other in self._workers if other is not worker)]
        of_task, of_loader = TaskFacts(), dict[str, Any]()
        if task is not None:
            of_task = TaskFacts(serial=task.serial, starts_epoch=task.number is None, attempts=task.attempts)
            # Reading keys runs the user's code, so it is done only for the events that can be about samples.
            if task.number is not None and not self._config.iterable and isinstance(event, Died | Raised | Sending):
                of_task = msgspec.structs.replace(of_task, edit=task.edit or BatchEdit.of(self.keys_of(task.payload)))
                of_loader = self._batches_at_hand(workers, task, epoch)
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
                **of_worker,
            ),
            loader=epoch.facts(
                has_made_a_batch=any(other.last_good is not None for other in workers),
                has_failing_worker=any(other.is_failing for other in workers),
                replay_has_matched=any(other.restart_state.replay_has_matched for other in workers),
                replay_has_diverged=any(other.restart_state.replay_has_diverged for other in workers),
                has_routine=self._processes.routine is not None,
                has_had_a_death=self._record.deaths > isinstance(event, Died),
                unrecoverable=self._config.unrecoverable,
                forks=self._processes.pool.forks,
                has_renewed_template=self._answerer.has_renewed_template,
                seconds_left=None if deadline is None else deadline - time.monotonic(),
                **of_loader,
            ),
        )

    def _batches_at_hand(self, workers: list[Worker], task: Task, epoch: Epoch) -> dict[str, Any]:
        loaded = [worker.last_good for worker in workers[:_BATCHES_AT_HAND] if worker.last_good]
        coming = [one for worker in workers for one in worker.tasks if one is not task and one.number is not None]
        return {
            "loaded_batches": list(map(self.keys_of, loaded)),
            "neighbours": epoch.neighbours(task.number or 0),
            "spare_keys": self._record.bad_samples.spare_keys,
            "coming_batches": [self.keys_of(one.payload) for one in coming[-_BATCHES_AT_HAND:]],
            "other_samples": functools.partial(self._other_samples, workers, coming, epoch),
        }

    def _other_samples(self, workers: list[Worker], coming: list[Task], epoch: Epoch) -> OtherSamples:
        latest = itertools.zip_longest(*(reversed(worker.latest_batches()) for worker in workers))
        loaded = (key for payload in filter(None, itertools.chain(*latest)) for key in self.keys_of(payload))
        return OtherSamples(
            loaded=list(itertools.islice(loaded, 2 * SURVEYED)),
            coming=[key for task in sorted(coming, key=lambda task: task.serial) for key in self.keys_of(task.payload)],
            elsewhere=epoch.keys_from_all_over,
        )

    def keys_of(self, payload: bytes) -> Keys:
        return keys_in(pickle.loads(payload), self._config.batched)
