"""The public StatefulDataLoader. Its parts are in the package `resume`."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from torch.utils.data import IterableDataset

from rollcage import _torch
from rollcage.dataset.loaded_position import LoadedPosition
from rollcage.loader import fallback
from rollcage.loader.dataloader import DataLoader
from rollcage.loader.resume import (
    first_use,
    known_bad,
    lightning,
    old_progress,
    parent_dataset,
    safe_values,
    save,
    settings_check,
    state_format,
)
from rollcage.loader.resume.deferred_epoch import DeferredEpoch
from rollcage.loader.resume.epoch_progress import Progress
from rollcage.loader.resume.implicit_state import ImplicitState, changed, of_datasets
from rollcage.loader.resume.iterators import ReplayedState, SavableInProcessIterator, SavableWorkerIterator
from rollcage.loader.resume.recorder import StepRecorder
from rollcage.loader.resume.state_format import LastBatch, State
from rollcage.loader.resume.steppers import SamplerStepper, StreamStepper, load_states
from rollcage.records import settings

T_co = TypeVar("T_co", covariant=True)
_NOT_PICKLED = ("_loaded", "_progress", "_copied_epoch", "_earlier_batch", "_deferred", "_loaded_position")


class _PickledPlace(msgspec.Struct):
    """Where a pickled loader was. It is pickled as dicts, so that any later release can load it."""

    loaded: State | None
    epoch: save.EpochPart | None
    earlier_batch: LastBatch | None
    version: int = 1


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` that can go on in another process, with the batches that would have come.

    It takes the same arguments and yields the same batches. Datasets, samplers and their iterators may have
    `state_dict` and `load_state_dict`, as for torchdata's loader of this name.
    """

    _loaded_position: LoadedPosition | None = None
    """What was last loaded into a stream that is read in this process."""
    _earlier_batch: LastBatch | None = None
    """The last batch of the epochs before the latest, if there are no workers."""
    _progress: Progress | None = None
    _copied_epoch: save.EpochPart | None = None
    """In a deep copy or an unpickled loader, this says where the original's latest epoch was."""
    _deferred: weakref.ref[DeferredEpoch] | None = None
    _loaded: State | None = None
    """The state that was loaded, until the next epoch or the rest of its own has begun."""

    def _after_construction(self) -> None:
        # A seed belongs to the state even if it never changes, as a generator does.
        self._as_built = {name: value for name, value in ImplicitState(self).counters().items() if "seed" not in name}
        self._epochs = 0
        self._touched = False
        """Whether it has been iterated over or given a state."""
        self._pending: list[Any] = []
        """After a state from between epochs, these are the tasks that persistent workers have yet to run and drop."""

    def __copy__(self) -> StatefulDataLoader[T_co]:
        """A shallow copy shares the original's progress, and so keeps following its latest iterator."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _deferred=None, _loaded_position=None)
        return other

    def __getstate__(self) -> dict[str, Any]:
        place = _PickledPlace(self._loaded, self._epoch_part(None), self._earlier_batch)
        attributes = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return attributes | {"_place": safe_values.as_dicts(place)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (place := vars(self).pop("_place", None)) is not None:
            place = msgspec.convert(place, _PickledPlace)
            self._loaded, self._copied_epoch, self._earlier_batch = place.loaded, place.epoch, place.earlier_batch
        else:  # The first release pickled it.
            self._pending = vars(self).pop("_owed")
            self._loaded = self._loaded and msgspec.convert(self._loaded, State)
            self._progress = self._progress and old_progress.progress(self._progress, self._rollcage.bad_samples)

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest iterator is, after the last batch that it gave. This has no effect on the batches."""
        self._require_our_iterator()
        saved = self._loaded or save.take(
            self, self._rollcage, self._epoch_part(lightning.view()), self._as_built, self._epochs, self._earlier_batch
        )
        return state_format.write(saved)

    def _epoch_part(self, view: lightning.View | None) -> save.EpochPart | None:
        if self._progress is None:
            return self._copied_epoch
        return save.epoch_part(self, self._progress, self._as_built, view)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next `iter()` go on from a state, or from this rank's in a list of every rank's.

        This sets the global generators of `random`, NumPy and torch's CPU too. `{}` begins a new epoch.

        Raises:
            ValueError: with the reason, if the same batches cannot be given. Where that shows only in a
                replay, it is `iter()` or `next()` that raises.
        """
        self._require_our_iterator()
        saved = None if isinstance(state_dict, Mapping) and not state_dict else settings_check.choose(state_dict)
        if saved is not None:
            settings_check.check(saved, self)
            saved = settings_check.for_these_workers(saved, self)
        if self._iterator is not None:
            self._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._leave_epoch()
        self._iterator = self._loaded = self._deferred = None
        if saved is not None:
            self._load(saved)
        self._loaded, self._epochs, self._touched = saved, self._rollcage.epochs, True

    def _leave_epoch(self) -> None:
        if (progress := self._progress) is not None:
            self._earlier_batch = save.last_batch_at(progress.latest.position, progress) or self._earlier_batch
        elif self._copied_epoch is not None:
            self._earlier_batch = self._copied_epoch.last_batch or self._earlier_batch
        self._progress = self._copied_epoch = None

    def _load(self, saved: State) -> None:
        self._earlier_batch = first_use.last_batch_in(saved)
        if not settings_check.seeds_batches(self):
            first_use.make_generators(self, saved)
        implicit, epoch = ImplicitState(self), saved.epoch
        if epoch is None or epoch.over:
            # This cannot wait for `iter()`: what the loop does to prepare the next epoch has to come on top.
            set_already = {} if self._touched else changed(implicit.counters(), self._as_built)
            if epoch is not None:
                self._pending = self._replay(saved).pending
            elif saved.sampler:
                load_states(SamplerStepper(implicit.samplers).holders, saved.sampler)
            load_states(save.holders_in_process(self), saved.dataset)
            epochs = {name: value for name, value in set_already.items() if "epoch" in name}
            implicit.set_counters(self._as_built | saved.counters)
            parent_dataset.restore(self, saved.parent_dataset)
            implicit.set_counters(epochs)
        ImplicitState(self).set_generators(saved.generators[0])
        known_bad.read(saved, self._rollcage.bad_samples, self._rollcage.description)
        self._rollcage.continue_at(0 if epoch is None else epoch.number + 1)

    def _replay(self, saved: State) -> ReplayedState:
        implicit, epoch = ImplicitState(self), saved.epoch
        assert epoch is not None
        counters, generators = self._as_built | epoch.counters, implicit.generators()
        if epoch.recording is None:
            implicit.set_counters(counters)
            return ReplayedState(saved, None, [])
        iterable = isinstance(self.dataset, IterableDataset)
        stepper = (
            StreamStepper(self, epoch.shared_seed, self._loaded_position)
            if iterable
            else SamplerStepper(implicit.samplers)
        )
        steps = [pending.step for pending in epoch.pending]
        try:
            recorder, tasks = StepRecorder.replayed(stepper, implicit, epoch.recording, counters, set(steps))
        finally:
            implicit.set_generators(generators)
            self._loaded_position = stepper.loaded if isinstance(stepper, StreamStepper) else None
        return ReplayedState(saved, recorder, [tasks[step] for step in steps])

    def __iter__(self) -> Any:
        if not self._touched and (unloaded := lightning.claim_unloaded_state(self)):
            self.load_state_dict(unloaded)
        deferred = self._deferred() if self._deferred else None
        if deferred is not None and deferred.give_again():
            return deferred
        saved = self._loaded
        if saved is not None and saved.early_iter and (saved.epoch is None or saved.epoch.over):
            self._deferred = weakref.ref(deferred := DeferredEpoch(self))
            return deferred
        return self._begin()

    @_torch.uncompiled
    def _begin(self) -> Any:
        iterator: Any = None
        if (saved := self._loaded) is not None:
            settings_check.check(saved, self)  # A process group may have been made since.
            if saved.epoch is not None and (self.persistent_workers or not saved.epoch.over):
                iterator = self._resume(saved, saved.epoch)
        if iterator is None or (saved and saved.epoch and saved.epoch.over):
            iterator = super().__iter__()
        self._leave_epoch()
        self._progress = getattr(iterator, "progress", None)
        self._loaded, self._pending, self._epochs, self._touched = None, [], self._rollcage.epochs, True
        return iterator

    def _resume(self, saved: State, epoch: state_format.SavedEpoch) -> Any:
        implicit = ImplicitState(self)
        of_dataset = of_datasets(implicit.counters())
        generators = implicit.generators() if epoch.over else saved.generators[0]
        if epoch.over:
            replayed = ReplayedState(saved, None, self._pending)
            implicit.set_counters(of_datasets(self._as_built | epoch.counters))
        else:
            replayed = self._replay(saved)
            load_states(save.holders_in_process(self), saved.dataset)
            parent_dataset.restore(self, saved.parent_dataset)
        self._rollcage.continue_at(epoch.number)
        iterator = self._make_iterator(replayed)
        if self.persistent_workers:  # They have the dataset as it was when the first ones started.
            self._iterator = iterator
            implicit.set_counters(of_dataset)
        ImplicitState(self).set_generators(generators)
        return iterator

    def _get_iterator(self) -> Any:
        return super()._get_iterator() if fallback.applies(self) else self._make_iterator(None)

    def _make_iterator(self, replayed: ReplayedState | None) -> Any:
        policy = settings.effective_policy(self.policy)
        if not self.num_workers:
            if replayed is None and self._loaded_position is not None and not self._loaded_position.begin_epoch():
                self._loaded_position = None
            return SavableInProcessIterator(self, policy, self._rollcage, replayed, self._loaded_position)
        self.check_worker_number_rationality()
        return SavableWorkerIterator(self, policy, self._rollcage, replayed)

    def _require_our_iterator(self) -> None:
        if why := fallback.reason(self):
            raise fallback.no_state(why)
