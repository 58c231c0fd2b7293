"""Makes a state from a loader's progress, and says so if it is one that cannot be resumed."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

import msgspec
from torch.utils.data import DataLoader, IterableDataset

from rollcage.dataset.parts import has_position, state_holders
from rollcage.loader.read_ahead import SampledTask
from rollcage.loader.record import LoaderRecord
from rollcage.loader.resume import known_bad, lightning, parent_dataset, recorder, saved_workers, settings_check
from rollcage.loader.resume.epoch_progress import EpochPosition, Latest, Progress
from rollcage.loader.resume.implicit_state import ImplicitState, changed, of_datasets
from rollcage.loader.resume.safe_values import is_plain
from rollcage.loader.resume.state_format import (
    Counters,
    GeneratorStates,
    LastBatch,
    SavedBadSample,
    SavedEpoch,
    SavedTask,
    State,
)
from rollcage.loader.resume.steppers import SamplerStepper, states_of, states_or_error
from rollcage.records import log
from rollcage.recovery.bad_samples import EpochBadSamples
from rollcage.recovery.history import MapHistory

_REBUILT = (
    "the batches came from a copy of this loader that a library made, as Accelerate and Ray Train do. Iterate over "
    "the StatefulDataLoader itself, with a DistributedSampler if there are several ranks."
)
_OUT_OF_STEP = (
    "Lightning had trained on {wanted} batches of the epoch, and the loader had given {given}. Let only the Trainer "
    "iterate over the loader and load its state."
)
_NO_DATASET_STATE = "the dataset's state_dict() failed{how}. It must work after any batch, and its result must pickle."
_NO_PLAN = (
    "a persistent worker's stream cannot be replayed from any point that could be checked. Give the dataset "
    "state_dict and load_state_dict."
)


class EpochPart(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a state that comes from the latest epoch. A pickled loader holds this in place of its progress."""

    epoch: SavedEpoch
    bad_samples: list[SavedBadSample]
    last_batch: LastBatch | None
    obstacle: str | None
    redone_calls: list[GeneratorStates] = []
    """The generators at the start of each `next()` that the resumed job has to make again."""
    is_cut_short: bool = False
    """Whether the last of those calls, or the training step after it, never finished."""
    dataset: list[Any] | None = None
    """The dataset's states at the start of the first of those calls."""


def holders_in_process(loader: DataLoader[Any]) -> list[Any]:
    """Return the parts of a map-style dataset that have a state and that no worker reads."""
    return [] if loader.num_workers or isinstance(loader.dataset, IterableDataset) else state_holders(loader.dataset)


def take(
    loader: DataLoader[Any],
    record: LoaderRecord,
    part: EpochPart | None,
    as_built: Counters,
    epochs: int,
    earlier_batch: LastBatch | None,
) -> State:
    """Return the loader's state. `part` is None before its first epoch, and `epochs` is how many it has begun."""
    implicit, epoch, sampler = ImplicitState(loader), part.epoch if part else None, []
    generators, dataset = [implicit.generators()], states_or_error(holders_in_process(loader))
    obstacle = _REBUILT if record.epochs != epochs else None
    if part is None:
        with contextlib.suppress(Exception):  # Its `state_dict` may rely on attributes that `__iter__` sets.
            sampler = states_of(SamplerStepper(implicit.samplers).holders)
    else:
        generators = part.redone_calls + ([] if part.is_cut_short else generators)
        dataset = dataset if part.dataset is None else part.dataset
        obstacle, earlier_batch = obstacle or part.obstacle, part.last_batch or earlier_batch
    if isinstance(dataset, Exception):
        obstacle, dataset = obstacle or _NO_DATASET_STATE.format(how=f" with {dataset!r}"), []
    if loader.num_workers:
        generators[0] = implicit.private_generators() | generators[0]
    if obstacle is not None:  # Raising would cost the job the rest of its checkpoint.
        log.say_once(obstacle, f"this loader's state will be refused when it is loaded: {obstacle}")
    spare_keys = record.bad_samples.spare_keys
    return State(
        rank=settings_check.rank(),
        settings=settings_check.describe(loader),
        generators=generators,
        counters=changed(implicit.counters(), as_built),
        dataset=dataset,
        parent_dataset=parent_dataset.write(loader, between_epochs=epoch is None or epoch.over),
        sampler=sampler,
        epoch=epoch,
        earlier_batch=None if epoch and any(epoch.last_good) else earlier_batch,
        bad_samples=part.bad_samples if part else known_bad.write(EpochBadSamples(record.bad_samples)),
        spare_keys=spare_keys if is_plain(spare_keys) else [],
        early_iter=lightning.view() is not None,
        obstacle=obstacle,
    )


def epoch_part(
    loader: DataLoader[Any], progress: Progress, as_built: Counters, view: lightning.View | None
) -> EpochPart:
    """Say where the epoch is. `view` is what Lightning knows, if it is the one that asks."""
    latest, redo, obstacle = progress.latest, dict[str, Any](), None
    if view is not None and view.batches is not None:
        view = view._replace(batches=view.batches - progress.miscounted)
    position, first = latest.position, _first_call_to_redo(latest, view, loader)
    if isinstance(first, str):
        obstacle = first
    elif first is not None:
        position, _, dataset = latest.calls[first]
        if isinstance(dataset, Exception):
            obstacle, dataset = _NO_DATASET_STATE.format(how=f" with {dataset!r}"), []
        redo = {
            "redone_calls": [call.generators for call in latest.calls[first:]],
            "is_cut_short": latest.unfinished or (view is not None and view.mid_step),
            "dataset": dataset,
        }
    bad_samples = known_bad.write(progress.bad_samples)
    left_out = known_bad.count_left_out(progress.bad_samples, bad_samples)
    epoch = _write_epoch(progress, position, position.over if view is None else view.over, as_built, left_out)
    return EpochPart(
        epoch=epoch,
        bad_samples=bad_samples,
        last_batch=last_batch_at(position, progress),
        obstacle=obstacle or _obstacle_in(loader, position, epoch),
        **redo,
    )


def last_batch_at(position: EpochPosition, progress: Progress) -> LastBatch | None:
    """Return the epoch's last batch up to that position, or None if there is none whose keys a state can hold."""
    keys = [] if position.histories else list(position.last_good or position.last_tried)
    return LastBatch(keys=keys, counters=of_datasets(progress.counters)) if keys and is_plain(keys) else None


def _write_epoch(
    progress: Progress, position: EpochPosition, over: bool, as_built: Counters, left_out: int
) -> SavedEpoch:
    pending = [
        SavedTask(step=task.origin.step, number=task.number)
        if isinstance(task, SampledTask)
        else SavedTask(
            step=task.origin.step, worker=task.worker_id, number=task.number or 0, edit=known_bad.write_edit(task.edit)
        )
        for task in position.pending
    ]
    if position.histories:
        last_good = [[pickle.loads(task)] if task else [] for task in position.last_good]
    else:
        last_good = [list(position.last_good)]
    origins = [task.origin for task in position.pending]
    return SavedEpoch(
        number=progress.number,
        batches=position.batches,
        over=over,
        miscounted=progress.miscounted,
        counters=changed(progress.counters, as_built),
        base_seed=progress.base_seed,
        shared_seed=progress.shared_seed,
        recording=progress.step_log.recording(position.steps, origins) if progress.step_log else None,
        pending=pending,
        workers=list(map(saved_workers.write, position.histories)),
        ended=list(position.ended),
        turn=position.turn,
        tasks=position.tasks,
        left_out=left_out,
        last_good=[keys if is_plain(keys) else [] for keys in last_good],
    )


def _first_call_to_redo(latest: Latest, view: lightning.View | None, loader: DataLoader[Any]) -> int | str | None:
    """Return the index of the first of `latest.calls` whose batch has not been trained on.

    The result is None if every batch has been, and a sentence if that cannot be told.
    """
    given = latest.position.batches
    wanted = given if view is None or view.over or view.batches is None else view.batches
    if wanted > given and latest.position.over:  # A longer loader goes on without this one.
        wanted = given
    elif wanted > given:  # A longer loader has made this one start again.
        with contextlib.suppress(TypeError, ZeroDivisionError):
            wanted = given - (given - wanted) % len(loader)
    if wanted == given and not latest.unfinished:
        return None
    found = [number for number, call in enumerate(latest.calls) if call.position.batches == wanted]
    return found[-1] if found else _OUT_OF_STEP.format(wanted=view and view.batches, given=given)


def _obstacle_in(loader: DataLoader[Any], position: EpochPosition, epoch: SavedEpoch) -> str | None:
    """Return why the epoch cannot be resumed from this position, if a reason is known already."""
    if epoch.recording is not None:
        name = "dataset" if isinstance(loader.dataset, IterableDataset) else "sampler"
        if found := recorder.obstacle(epoch.recording, name, first_epoch=not epoch.number):
            return found
    if epoch.over and not loader.persistent_workers:
        return None
    has_state = any(map(has_position, state_holders(loader.dataset)))
    for history in position.histories:
        if isinstance(history, MapHistory) and has_state and history.saved is not None and not history.saved[1]:
            return _NO_DATASET_STATE.format(how=" in a worker")
        if not history.exact_plans():
            return _NO_PLAN
    return None
