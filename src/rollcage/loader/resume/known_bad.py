"""Keeps bad samples in a state, so that a resumed job neither crashes on them again nor forgets its count.

A key of the user's own class would need a pickle, so it is left out. That sample is then found again, as it was
the first time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rollcage.loader.epoch import Epoch
from rollcage.loader.resume.safe_values import is_plain
from rollcage.loader.resume.state_format import SavedBadSample, SavedBatchEdit, State
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.recovery.bad_samples import BadSamples, EpochBadSamples, KnownBadSample
from rollcage.recovery.batch_edit import BatchEdit, Row


def write(epoch: EpochBadSamples) -> list[SavedBadSample]:
    """List the known bad samples, except any that stopped the job, as the user will have repaired those."""
    return [
        SavedBadSample(
            key=one.key,
            kind=one.failure.kind,
            stage=one.failure.stage,
            signal=one.failure.signal,
            exit_code=one.failure.exit_code,
            exception=one.failure.exception,
            listed_name=one.listed_name,
            delayed=one.delayed,
            this_epoch=name in epoch.excluded,
        )
        for name, one in list(epoch.of_loader.known.items())
        if one.incident.action != "raised" and is_plain(one.key)
    ]


def read(saved: State, bad_samples: BadSamples, loader: str | None) -> None:
    """Put the state's bad samples in place of the loader's."""
    known = []
    for one in saved.bad_samples:
        failure = Failure(
            kind=one.kind, stage=one.stage, signal=one.signal, exit_code=one.exit_code, exception=one.exception
        )
        incident = failure.incident(loader=loader, samples=[one.key], bad_samples=[one.key])
        known.append(KnownBadSample(one.key, failure, incident, one.listed_name, one.delayed))
    bad_samples.start_from(known, saved.spare_keys)


def count_left_out(epoch: EpochBadSamples, written: Sequence[SavedBadSample]) -> int:
    """Count the epoch's bad samples that are written to the state, and those that were bad in one batch only."""
    saved = {identity(one.key) for one in written}
    return sum(name in saved or name not in epoch.excluded for name in list(epoch.counted))


def continue_epoch(saved: State, epoch: Epoch) -> None:
    """Give a new epoch the counts of the saved one."""
    assert saved.epoch is not None
    # Tasks that have been read ahead are counted as they are loaded or given to a worker.
    epoch.continue_after(saved.epoch.tasks - (len(epoch.read_ahead.waiting) if epoch.read_ahead else 0))
    if epoch.mode != "raise":
        epoch.bad_samples.continue_with([one.key for one in saved.bad_samples if one.this_epoch], saved.epoch.left_out)


def write_edit(edit: BatchEdit | None) -> SavedBatchEdit | None:
    """Keep the stand-ins of a task, because which ones it gets can depend on timing."""
    if edit is None or not edit.bad:
        return None
    rows = [(row.key, row.position, row.stand_in) for row in edit.rows]
    return SavedBatchEdit(rows=rows, bad=sorted(edit.bad)) if is_plain(rows) else None


def read_edit(saved: SavedBatchEdit, keys: list[Any]) -> BatchEdit:
    return BatchEdit(keys, [Row(*row) for row in saved.rows], frozenset(saved.bad))
