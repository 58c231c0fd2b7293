"""Describes the loader that is checked, and does to it what its training loop and its workers would do."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import multiprocessing
import pickle
from collections.abc import Callable, Mapping, Sized
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from rollcage import _torch
from rollcage.dataset import code_names, labels, reachable, samplers
from rollcage.dataset.target import TargetError
from rollcage.records import settings
from rollcage.worker import inherited_files

ASSUMED_WORKERS = 2
"""A dataset that comes without a loader is checked with this many workers."""
_PLAIN_LOADERS = ("torch", "torchdata", "rollcage")
_EPOCH_ATTRIBUTES = ("epoch", "_epoch", "current_epoch")


def _unchanged(sample: Any) -> Any:
    return sample


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Holds a loader, with what the experiments need to know about it."""

    loader: DataLoader[Any]
    is_assumed: bool = False
    """This is true if the user gave only a dataset."""
    is_wrapped: bool = False
    """This is true if the user's loop does not iterate the loader itself, but something that holds it."""

    @classmethod
    def of(cls, data: Any) -> Pipeline:
        pipeline = cls(data) if isinstance(data, DataLoader) else cls._of_dataset(data)
        keys: Any = pipeline.dataset
        if not pipeline.iterable and isinstance(keys, Sized) and not len(keys):
            raise TargetError(f"{labels.described(keys)} is empty. Check the path or the filter that it is built from.")
        return pipeline

    @classmethod
    def _of_dataset(cls, dataset: Any) -> Pipeline:
        keys = list(dataset) if isinstance(dataset, Mapping) else None
        if isinstance(dataset, IterableDataset):
            for path, part in reachable.objects(dataset=dataset).items():
                # WebDataset's WebLoader is a stream whose first stage is a loader.
                if issubclass(type(part), DataLoader) and path.startswith("dataset.") and part.num_workers:
                    return cls(part, is_wrapped=True)
        elif not isinstance(dataset, Sized):
            name = type(dataset).__name__
            raise TargetError(f"{name} has no length, so its keys are not known. Name its loader instead.")
        return cls(DataLoader(dataset, None, sampler=keys, num_workers=ASSUMED_WORKERS, collate_fn=_unchanged), True)

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def name(self) -> str:
        return type(self.dataset).__name__

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def batched(self) -> bool:
        return self.loader.batch_sampler is not None

    @property
    def index_sampler(self) -> Any:
        return self.loader.batch_sampler if self.batched else self.loader.sampler

    @property
    def workers(self) -> int:
        return self.loader.num_workers

    @property
    def seeds_batches(self) -> bool:
        """Whether the loader seeds every generator for each batch, so that the states they begin with do not matter."""
        return settings.seeds_batches(getattr(self.loader, "policy", None)) and not self.iterable

    @property
    def keeps_workers(self) -> bool:
        """Whether the process that loads one epoch also loads the next."""
        return self.loader.persistent_workers or not self.workers

    @property
    def has_own_iterator(self) -> bool:
        """Whether a library's or the user's code runs around each epoch, which the experiments would leave out."""
        return self.is_wrapped or type(self.loader).__iter__.__module__.partition(".")[0] not in _PLAIN_LOADERS

    @property
    def forks(self) -> bool:
        """Whether the workers are forks, and not new interpreters that get the dataset as a pickle."""
        chosen = getattr(getattr(self.loader, "policy", None), "start_method", None)
        if chosen in (None, "auto"):
            context = self.loader.multiprocessing_context
            default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
            chosen = default if context is None else context.get_start_method()
        return not self.workers or chosen == "fork"

    @property
    def roots(self) -> dict[str, Any]:
        loader = self.loader
        return {"dataset": loader.dataset, "collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}

    @functools.cached_property
    def objects(self) -> dict[str, Any]:
        return reachable.objects(**self.roots)

    @property
    def is_resampled(self) -> bool:
        """Whether WebDataset draws the shards with replacement, so that its readers are meant to overlap."""
        return any(type(part).__name__.startswith("ResampledShard") for part in self.objects.values())

    @functools.cached_property
    def file_positions(self) -> dict[int, int]:
        """The position in each file that workers would inherit, by descriptor."""
        return inherited_files.read_positions(reachable.file_holders(self.objects))

    @functools.cached_property
    def epoch_holders(self) -> dict[str, Any]:
        """The parts of the dataset and of `collate_fn` that a training loop would tell the number of the epoch."""
        holders: dict[str, Any] = {}
        for path, part in self.objects.items():
            is_inside = any(path.startswith(f"{outer}.") for outer in holders)
            if path.startswith(("dataset", "collate_fn")) and not is_inside and _takes_epoch(part):
                holders[path] = part
        return holders

    def tell_dataset(self, epoch: int) -> None:
        for holder in self.epoch_holders.values():
            _tell(holder, epoch)

    def tell_sampler(self, epoch: int) -> None:
        for layer in filter(_takes_epoch, samplers.layers_of(self.index_sampler)):
            _tell(layer, epoch)

    def become_worker(self, worker_id: int, base_seed: int, workers: int | None = None) -> Pipeline:
        """Set this process up as torch sets up a worker, and return the pipeline as that worker has it."""
        if not self.workers:
            _torch.shard_in_process(self.dataset)
            return self
        own = self if self.forks else self._pickled()
        dataset, ranks = own.dataset, (dist.get_world_size(), dist.get_rank()) if _torch.in_process_group() else (1, 0)
        _torch.keep_collation_private()
        _torch.seed_worker(base_seed, worker_id)
        _torch.set_worker_info(worker_id, workers or self.workers, base_seed + worker_id, dataset)
        if (init := _torch.with_sharding(dataset, own.loader.worker_init_fn, *ranks)) is not None:
            init(worker_id)
        return own

    def _pickled(self) -> Pipeline:
        """Return the pipeline as it comes out of a pickle, where `__getstate__` may have dropped a part."""
        # Locks and shared counters pickle only while a process is being spawned. Then the fork has to do.
        with contextlib.suppress(Exception):
            vars(self.loader).update(pickle.loads(pickle.dumps(self.roots)))
        return dataclasses.replace(self)


def _setter(thing: Any) -> Callable[[int], object] | None:
    if callable(getattr(type(thing), "set_epoch", None)):
        with contextlib.suppress(TypeError, ValueError):
            inspect.signature(setter := thing.set_epoch).bind(0)
            return setter  # type: ignore[no-any-return]
    return None


def _epoch_attribute(thing: Any) -> str | None:
    """Return the attribute in which a loop would put the epoch's number, unless the object counts epochs itself."""
    attributes = reachable.attributes_of(thing)
    name = next((name for name in _EPOCH_ATTRIBUTES if type(attributes.get(name)) is int), None)
    if name is None or isinstance(thing, type) or not reachable.is_users_class(type(thing)):
        return None
    return None if name in code_names.assigned_attributes(code_names.loading_code(type(thing))) else name


def _takes_epoch(thing: Any) -> bool:
    return _setter(thing) is not None or _epoch_attribute(thing) is not None


def _tell(holder: Any, epoch: int) -> None:
    if (setter := _setter(holder)) is not None:
        setter(epoch)
    elif (name := _epoch_attribute(holder)) is not None:
        setattr(holder, name, epoch)
