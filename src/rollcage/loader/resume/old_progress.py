"""Converts the progress of a StatefulDataLoader that the first release pickled. `old_pickles` has loaded its parts."""

from __future__ import annotations

from typing import Any

import msgspec

from rollcage.loader.resume.epoch_progress import Call, EpochPosition, Latest, PendingTask, Progress
from rollcage.loader.resume.recorder import StepLog, StepPosition, TaskOrigin
from rollcage.loader.resume.state_format import StepCheckpoint
from rollcage.records.protocol import Checkpoint, RandomState
from rollcage.recovery.bad_samples import BadSamples, EpochBadSamples
from rollcage.recovery.batch_edit import BatchEdit, Row
from rollcage.recovery.history import History, MapHistory, ResumePlan, StreamHistory


def progress(old: Any, bad_samples: BadSamples) -> Progress:
    step_log = None
    if old.notes is not None:
        step_log = StepLog(msgspec.convert(old.notes.opening, StepCheckpoint))
        step_log.digests, step_log.complete_from = old.notes.digests, old.notes.complete_from
        step_log.generator_resets.extend(old.notes.throws)
    position, calls, unfinished = old.latest.fields
    calls = tuple(Call(_position(call.fields[0], old.amendments), *call.fields[1:]) for call in calls)
    return Progress(
        old.number,
        old.counters,
        old.base_seed,
        old.shared_seed,
        step_log,
        EpochBadSamples(bad_samples, old.bad_samples.convicted, old.bad_samples.charged),
        Latest(_position(position, old.amendments), calls, unfinished),
        old.miscounted,
    )


def _position(old: Any, edits: dict[int, Any]) -> EpochPosition:
    batches, over, steps, tasks, histories, ended, *rest = old.fields
    pending = [
        PendingTask(_origin(origin), worker, number, _edit(edits.get(number)))
        for origin, worker, number in (task.fields for task in tasks)
    ]
    count, digest, latest = steps.fields
    steps = StepPosition(count, digest, _origin(latest))
    return EpochPosition(batches, over, steps, tuple(pending), tuple(map(_history, histories)), tuple(ended), *rest)


def _origin(old: Any) -> TaskOrigin:
    step, checkpoint = old.fields
    return TaskOrigin(step, checkpoint and msgspec.convert(checkpoint, StepCheckpoint))


def _edit(old: Any) -> BatchEdit | None:
    rows = [Row(*row.fields) for row in old.rows] if old else []
    if old is None or any(row.position in old.bad and not row.stand_in for row in rows):  # The job stopped at it.
        return None
    return BatchEdit(old.keys, rows, frozenset(old.bad))


def _history(old: Any) -> History:
    if hasattr(old, "_since"):
        return MapHistory.of(_random(old.random), old._saved and (_random(old._saved[0]), old._saved[1]), old._since)
    return StreamHistory(
        random=_random(old.random),
        task=old._task,
        first_epoch=old._first_epoch,
        past=None if old._past is None else tuple(old._past),
        past_seconds=old._past_seconds,
        lead_in=tuple(
            ResumePlan(plan.checkpoint and _checkpoint(plan.checkpoint), plan.steps) for plan in old._lead_in
        ),
        start=old._start and _checkpoint(old._start),
        position=old.position,
        seconds=old._seconds,
        digest=old._digest,
        digests=tuple(old._digests.items()),
        checkpoints=tuple((_checkpoint(checkpoint), at) for checkpoint, at in old._marks),
        exhausted=old.exhausted,
    )


def _checkpoint(old: Any) -> Checkpoint:
    return Checkpoint(
        random=_random(old.random),
        saved=old.saved,
        shared_seed=old.shared_seed,
        position=old.position,
        digest=old.digest,
    )


def _random(old: Any) -> RandomState:
    """The first release did not carry private generators."""
    return old[0], old[1], old[2], None
