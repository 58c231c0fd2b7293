"""Bad samples in a state, so that a resumed job neither crashes on them again nor forgets its count.

A key of the user's own class would need a pickle, so it is left out. That sample is then found again, as it was
the first time.
"""

from __future__ import annotations

from typing import Any

from rollcage.loader.amendment import Amendment, Row
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.record import KnownBadSample, LoaderRecord
from rollcage.loader.resume.safe_values import is_plain
from rollcage.loader.resume.state_format import BadSample, SavedBatchEdit, State
from rollcage.records.failure import Failure
from rollcage.records.keys import identity


def write(record: LoaderRecord, epoch: BadSamples | None) -> list[BadSample]:
    """Without any that stopped the job, as the user will have repaired those."""
    return [
        BadSample(
            key=one.key,
            kind=one.failure.kind,
            stage=one.failure.stage,
            signal=one.failure.signal,
            exit_code=one.failure.exit_code,
            exception=one.failure.exception,
            listed_name=one.listed_name,
            delayed=one.delayed,
            this_epoch=epoch is not None and name in epoch.convicted,
        )
        for name, one in list(record.convictions.items())
        if one.incident.action != "raised" and is_plain(one.key)
    ]


def read(saved: State, record: LoaderRecord) -> None:
    record.convictions.clear()
    record.reported.clear()
    record.spare_keys = list(saved.spare_keys)
    for one in saved.bad_samples:
        failure = Failure(
            kind=one.kind, stage=one.stage, signal=one.signal, exit_code=one.exit_code, exception=one.exception
        )
        incident = failure.incident(loader=record.description, samples=[one.key], bad_samples=[one.key])
        conviction = KnownBadSample(one.key, failure, incident, one.listed_name, one.delayed)
        record.convictions[name := identity(one.key)] = conviction
        if one.kind == "exception":
            record.reported[name] = conviction


def count_left_out(record: LoaderRecord, epoch: BadSamples) -> int:
    """Those that `write` has, and those that were bad in one batch only."""
    saved = {identity(one.key) for one in write(record, epoch)}
    return sum(name in saved or name not in epoch.convicted for name in list(epoch.charged))


def continue_epoch(saved: State, epoch: BadSamples) -> None:
    assert saved.epoch is not None
    names = {identity(one.key) for one in saved.bad_samples if one.this_epoch}
    epoch.tasks_seen = saved.epoch.numbered
    if epoch.mode != "raise":
        epoch.convicted |= names
        epoch.charged |= names | {object() for _ in range(saved.epoch.left_out - len(names))}


def write_amendment(batch: Amendment | None) -> SavedBatchEdit | None:
    """Which stand-in a batch gets can depend on timing, so the choice is kept."""
    if batch is None or not batch.bad or any(row.position in batch.bad and not row.stand_in for row in batch.rows):
        return None
    rows = [(row.key, row.position, row.stand_in) for row in batch.rows]
    return SavedBatchEdit(rows=rows, bad=sorted(batch.bad)) if is_plain(rows) else None


def read_amendment(saved: SavedBatchEdit, task: Any, batched: bool) -> Amendment:
    batch = Amendment(task, batched)
    batch.rows, batch.bad = [Row(*row) for row in saved.rows], set(saved.bad)
    return batch
