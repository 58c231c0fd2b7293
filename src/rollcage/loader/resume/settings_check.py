"""Checks that a state was taken from a loader with these settings, on this rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import msgspec
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from rollcage import _torch
from rollcage.loader.resume import state_format
from rollcage.loader.resume.implicit_state import samplers_of
from rollcage.loader.resume.state_format import State, refusal
from rollcage.records import settings
from rollcage.records.words import counted

_OF_LOADER = ("batch_size", "drop_last")
_OF_WORKERS = ("num_workers", "prefetch_factor", "persistent_workers")
_OF_SAMPLER = ("rank", "num_replicas", "batch_size", "drop_last", "shuffle", "replacement", "num_samples")


def rank() -> int:
    return _torch.rank() or 0


def _ranks() -> int:
    if _torch.in_process_group():
        return dist.get_world_size()
    given = os.environ.get("WORLD_SIZE", "")
    return int(given) if given.isdigit() else 1


def seeds_batches(loader: DataLoader[Any]) -> bool:
    return settings.seeds_batches(getattr(loader, "policy", None)) and not isinstance(loader.dataset, IterableDataset)


def for_these_workers(saved: State, loader: DataLoader[Any]) -> State:
    """Return the state as a loader would have saved it that has workers if this one has, and none if it has none."""
    states = saved.dataset or saved.parent_dataset
    if not states or not seeds_batches(loader):
        return saved
    in_process, for_workers = ([], states) if loader.num_workers else (states, [])
    return msgspec.structs.replace(saved, dataset=in_process, parent_dataset=for_workers)


def describe(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the settings that decide which batches come. States hold these keys, so they must not be reworded."""
    found: dict[str, Any] = {"the number of ranks": _ranks(), "the dataset": type(loader.dataset).__name__}
    if not isinstance(loader.dataset, IterableDataset):  # A stream's length may take a pass over the data.
        with contextlib.suppress(TypeError):
            found["the dataset's length"] = len(loader.dataset)  # type: ignore[arg-type]
    found |= {name: getattr(loader, name) for name in _OF_LOADER}
    found |= {"seeding": "batch"} if seeds_batches(loader) else {name: getattr(loader, name) for name in _OF_WORKERS}
    found["in_order"] = getattr(loader, "in_order", True)
    found["generator"] = None if loader.generator is None else "given"
    if not isinstance(loader.dataset, IterableDataset):
        layers = samplers_of(loader)
        found["the sampler"] = " over ".join(type(sampler).__name__ for sampler in layers)
        for sampler in layers:
            for name in _OF_SAMPLER:
                if isinstance(value := getattr(sampler, name, None), int):
                    found[f"{type(sampler).__name__}.{name}"] = value
    return found


def choose(saved: object) -> State:
    """Read this rank's state, given either that or a list with the state of every rank."""
    if not isinstance(saved, Sequence) or isinstance(saved, str | bytes):
        return state_format.read(saved)
    if len(saved) != _ranks():
        states, ranks = counted(len(saved), "state"), counted(_ranks(), "rank")
        raise refusal(f"it is a list of {states}, and this job has {ranks}. Give one for each.")
    return state_format.read(saved[rank()])


def check(saved: State, loader: DataLoader[Any]) -> None:
    """Raise ValueError, with the reason, unless this loader can resume from the state."""
    if saved.obstacle is not None:
        raise refusal(saved.obstacle)
    if saved.rank != rank():
        raise refusal(
            f"it was taken on rank {saved.rank} and this is rank {rank()}, which has other samples and other random "
            "draws. Save each rank's state, and load this rank's or the list of all. Lightning keeps only rank 0's "
            "unless on_save_checkpoint gathers them, as rollcage's docs/frameworks.md shows."
        )
    here = describe(loader)
    if (seeding := saved.settings.get("seeding", "worker")) != here.get("seeding", "worker"):
        remedy = "Give it Policy(seeding='batch')" if seeding == "batch" else "Leave out seeding and max_workers"
        raise refusal(f"it was taken with seeding={seeding!r}. {remedy}, or load {{}} to begin a new epoch.")
    names = [name for name in {**saved.settings, **here} if saved.settings.get(name) != here.get(name)]
    if names:
        changes = "; ".join(f"{name} was {saved.settings.get(name)} and is {here.get(name)}" for name in names[:4])
        raise refusal(f"{changes}. Build the loader as it was, or load {{}} to begin a new epoch.")
