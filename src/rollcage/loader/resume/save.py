"""Makes a state from a loader's progress, and says so if it is one that cannot be resumed."""

from __future__ import annotations

import contextlib
from typing import Any

import msgspec
from torch.utils.data import DataLoader, IterableDataset

from rollcage.dataset.parts import has_position, state_holders
from rollcage.loader.record import LoaderRecord
from rollcage.loader.resume import first_use, known_bad, lightning, parent_dataset, recorder, settings_check
from rollcage.loader.resume.epoch_progress import EpochPosition, Latest, Progress
from rollcage.loader.resume.histories import SavableMapHistory
from rollcage.loader.resume.implicit_state import ImplicitState, changed
from rollcage.loader.resume.safe_values import is_plain
from rollcage.loader.resume.state_format import Counters, Epoch, LastBatch, State
from rollcage.loader.resume.steppers import SamplerStepper, states_of, states_or_error
from rollcage.records import log

_REBUILT = (
    "the batches came from a copy of this loader that a library made, as Accelerate and Ray Train do. Iterate over "
    "the StatefulDataLoader itself, with a DistributedSampler if there are several ranks."
)
_OUT_OF_STEP = (
    "Lightning had trained on {wanted} batches of the epoch, and the loader had given {given}. Let only the Trainer "
    "iterate over the loader and load its state."
)
_NO_DATASET_STATE = "the dataset's state_dict() failed{how}. It must work after any batch, and its result must pickle."
_NO_ROUTE = (
    "a persistent worker's stream cannot be replayed from any point that could be checked. Give the dataset "
    "state_dict and load_state_dict."
)


def holders_in_process(loader: DataLoader[Any]) -> list[Any]:
    """The stateful parts of a map-style dataset that no worker reads."""
    return [] if loader.num_workers or isinstance(loader.dataset, IterableDataset) else state_holders(loader.dataset)


def take(
    loader: DataLoader[Any],
    record: LoaderRecord,
    progress: Progress | None,
    as_built: Counters,
    epochs: int,
    earlier_batch: LastBatch | None,
) -> State:
    """`epochs` is what the ledger's count should be."""
    implicit = ImplicitState(loader)
    generators, dataset = [implicit.generators()], states_or_error(holders_in_process(loader))
    view = lightning.view()
    epoch, sampler = None, []
    obstacle = _REBUILT if record.epochs != epochs else None
    if progress is None:
        with contextlib.suppress(Exception):  # It may rely on attributes that `__iter__` sets.
            sampler = states_of(SamplerStepper(implicit.samplers).holders)
    else:
        latest = progress.latest
        if view is not None and view.batches is not None:
            view = view._replace(batches=view.batches - progress.miscounted)
        position, first = latest.position, _first_call_to_redo(latest, view, loader)
        if isinstance(first, str):
            obstacle = obstacle or first
        elif first is not None:
            position, _, dataset = latest.calls[first]
            cut_short = latest.unfinished or (view is not None and view.mid_step)
            generators = [call.generators for call in latest.calls[first:]] + ([] if cut_short else generators)
        over = position.over if view is None else view.over
        epoch = progress.write(position, over, as_built, known_bad.count_left_out(record, progress.bad_samples))
        earlier_batch = first_use.last_batch_at(position, progress) or earlier_batch
        obstacle = obstacle or _obstacle_in(loader, position, epoch)
    if isinstance(dataset, Exception):
        obstacle, dataset = obstacle or _NO_DATASET_STATE.format(how=f" with {dataset!r}"), []
    state = State(
        rank=settings_check.rank(),
        settings=settings_check.describe(loader),
        generators=[implicit.private_generators() | generators[0], *generators[1:]]
        if loader.num_workers
        else generators,
        counters=changed(implicit.counters(), as_built),
        dataset=dataset,
        parent_dataset=parent_dataset.write(loader, between_epochs=epoch is None or epoch.over),
        sampler=sampler,
        epoch=epoch,
        earlier_batch=None if epoch and any(epoch.last_good) else earlier_batch,
        bad_samples=known_bad.write(record, progress.bad_samples if progress else None),
        spare_keys=record.spare_keys if is_plain(record.spare_keys) else [],
        early_iter=view is not None,
    )
    # Raising would cost the job the rest of its checkpoint.
    if obstacle is not None:
        log.say_once(obstacle, f"this loader's state will be refused when it is loaded: {obstacle}")
    return msgspec.structs.replace(state, obstacle=obstacle)


def _first_call_to_redo(latest: Latest, view: lightning.View | None, loader: DataLoader[Any]) -> int | str | None:
    """Among `latest.calls`; None if every batch given has been used; or why that cannot be told."""
    given = latest.position.batches
    wanted = given if view is None or view.over or view.batches is None else view.batches
    if wanted > given and latest.position.over:  # A longer loader goes on without it.
        wanted = given
    elif wanted > given:  # A longer loader has made it start again.
        with contextlib.suppress(TypeError, ZeroDivisionError):
            wanted = given - (given - wanted) % len(loader)
    if wanted == given and not latest.unfinished:
        return None
    found = [number for number, call in enumerate(latest.calls) if call.position.batches == wanted]
    return found[-1] if found else _OUT_OF_STEP.format(wanted=view and view.batches, given=given)


def _obstacle_in(loader: DataLoader[Any], position: EpochPosition, epoch: Epoch) -> str | None:
    if epoch.recording is not None:
        name = "dataset" if isinstance(loader.dataset, IterableDataset) else "sampler"
        if found := recorder.obstacle(epoch.recording, name, first_epoch=not epoch.number):
            return found
    if epoch.over and not loader.persistent_workers:
        return None
    has_state = any(map(has_position, state_holders(loader.dataset)))
    for history in position.histories:
        if isinstance(history, SavableMapHistory) and history.lacks_dataset_state and has_state:
            return _NO_DATASET_STATE.format(how=" in a worker")
        if not history.exact_routes():
            return _NO_ROUTE
    return None
