"""Reports an exception from a sample as it is raised in the training loop. No trial has run, so nothing is blamed."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from torch.utils.data import IterableDataset, default_collate, default_convert

from rollcage.capture import handler
from rollcage.diagnose import replay_files
from rollcage.diagnose.context import FailureContext
from rollcage.loader.epoch import Epoch
from rollcage.loader.reporter import Reporter
from rollcage.records import exception_types, log, loop_exceptions
from rollcage.records.exception_types import ExceptionType
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident, WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import UNCHANGED, RandomState, TaskRun, WorkerConfig
from rollcage.records.replay import Replay
from rollcage.recovery.history import MapHistory
from rollcage.recovery.state import Task, Worker
from rollcage.transport.tasks import TaskPickler, keys_in
from rollcage.worker import exceptions
from rollcage.worker.error_reply import ErrorReply

_REPORTING = "report an exception"
_NOT_TESTED = "The exception goes to the training loop. No trial has tested whether the data is at fault."


@dataclasses.dataclass(frozen=True)
class ExceptionReporter:
    """Makes the incidents of the exceptions that one iterator raises. A fault in here only gives a warning."""

    reporter: Reporter
    policy: Policy
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool

    def from_worker(
        self,
        error: Exception,
        reply: ErrorReply,
        task: Task,
        epoch: Epoch,
        workers: Sequence[Worker],
        config: WorkerConfig,
        start_method: str | None,
    ) -> None:
        """Report the exception that a worker has sent in answer to a task."""
        with log.guarded(_REPORTING):
            if (failure := reply.failure) is None or _is_in_a_worker():
                return
            keys = self._keys(pickle.loads(task.payload))
            incident = self._incident(failure, reply.exception_type, keys, epoch, task.worker_id, task.number)
            history, run, start = task.history, TaskRun((task.payload,), reply.random), None
            if history is not None and not isinstance(history, MapHistory):
                run, start = TaskRun((task.payload,), UNCHANGED, history.position, history.seconds), history.start
            others = [other for one in workers for other in (*reversed(one.recent.latest()), *one.batch_payloads())]
            context = FailureContext(
                incident=incident,
                failure=failure,
                task_runs=[run],
                others=[] if config.iterable else others,
                checkpoint=start,
                iterable=config.iterable,
                batched=config.batched,
                workers=len(workers),
                start_method=start_method,
                base_seed=config.base_seed,
                samples_loaded=epoch.tasks * max(1, len(keys)),
                own_file_positions=not config.iterable,
            )
            self._publish(error, context)

    def in_process(
        self, error: Exception, failure: Failure, task: Any, epoch: Epoch, batch: int, random: RandomState
    ) -> None:
        """Report the exception that a loader without workers has met in a task."""
        with log.guarded(_REPORTING):
            keys = self._keys(task)
            # A loader inside this one's dataset may have reported it, and knows better which sample it came from.
            is_reported = isinstance(error, WorkerError) or loop_exceptions.incident_id(error) is not None
            if is_reported or _is_in_a_worker() or exceptions.is_control_flow(error, self.dataset, keys):
                return
            iterable = isinstance(self.dataset, IterableDataset)
            try:
                runs = [TaskRun((TaskPickler().dumps(task),), random, batch + 1 if iterable else 1)]
            except Exception:  # Without workers, keys need not pickle.
                runs = []
            context = FailureContext(
                incident=self._incident(failure, ExceptionType.of(error), keys, epoch, None, batch),
                failure=failure,
                task_runs=runs,
                iterable=iterable,
                batched=self.batched,
                samples_loaded=(batch + 1) * max(1, len(keys)),
            )
            self._publish(error, context)

    def describe(self, error: Exception, task: Any, position: int, samples: Sequence[Any] | None) -> Failure:
        """Describe an exception in a loader without workers. `samples` is None unless they were being collated."""
        stage = "main" if isinstance(self.dataset, IterableDataset) else "fetch" if samples is None else "collate"
        row = position if position >= 0 else None
        return exceptions.describe(error, self.dataset, self._keys(task), stage, row, samples)

    def _keys(self, task: Any) -> list[Any]:
        try:
            return [] if isinstance(self.dataset, IterableDataset) else keys_in(task, self.batched)
        except Exception:  # A batch sampler may yield anything that `__getitems__` understands.
            return []

    def _incident(
        self, failure: Failure, kind: ExceptionType, keys: list[Any], epoch: Epoch, worker: int | None, batch: Any
    ) -> Incident:
        row = failure.named_position
        draft = self.reporter.draft(failure, worker, batch, keys if row is None else keys[row : row + 1])
        iterable = isinstance(self.dataset, IterableDataset)
        advice = exception_types.advice(kind, self.policy, iterable, epoch.mode == "raise", failure.wrapped_loop)
        explanation = [_NOT_TESTED, advice]
        return msgspec.structs.replace(draft, action="raised", sample_name=failure.sample_name, explanation=explanation)

    def _publish(self, error: Exception, context: FailureContext) -> None:
        is_default = self.collate_fn in (default_collate, default_convert)

        def make_replay() -> Replay:
            return replay_files.replay_of(context, True, is_default)

        loop_exceptions.publish(error, context.incident, make_replay, self.policy.on_incident)


def _is_in_a_worker() -> bool:
    """Return whether this loader is part of another's dataset, in a worker or a trial. The outer one reports then."""
    return bool(handler.settings.worker)
