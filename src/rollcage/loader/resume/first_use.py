"""Makes a dataset in the training process create the generators that it creates on first use, so they can be set."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rollcage.dataset.parts import sample_reader
from rollcage.loader.resume.implicit_state import ImplicitState, of_datasets
from rollcage.loader.resume.state_format import LastBatch, State
from rollcage.records import log, words
from rollcage.worker.fetch import fetch_samples


def last_batch_in(saved: State) -> LastBatch | None:
    """Return the last batch before the state was taken, in whichever epoch that was."""
    if (epoch := saved.epoch) is not None and not epoch.workers and any(epoch.last_good):
        return LastBatch(keys=epoch.last_good[0], counters=of_datasets(epoch.counters))
    return saved.earlier_batch


def make_generators(loader: DataLoader[Any], saved: State) -> None:
    """Load one batch and throw it away, if the state has a generator that the dataset lacks.

    A worker does the same for itself, and a stream makes its generators as it is replayed.
    """
    if loader.num_workers or isinstance(loader.dataset, IterableDataset) or saved.epoch is None:
        return
    implicit = ImplicitState(loader)
    if not implicit.lacking(saved.generators[0]):
        return
    if (batch := last_batch_in(saved)) is not None:
        counters = of_datasets(implicit.counters())
        implicit.set_counters(batch.counters)  # It may make a generator for each epoch.
        with contextlib.suppress(Exception):
            _load(loader, batch.keys)
        implicit.set_counters(counters)
    if lacking := ImplicitState(loader).lacking(saved.generators[0]):
        text = f"the state has a random generator that this loader lacks ({lacking[0]}), so its draws may repeat."
        log.say_once(text, words.printable(f"{text} Make it in the dataset's constructor."))


def _load(loader: Any, keys: list[Any]) -> None:
    dataset, batched = loader.dataset, loader.batch_sampler is not None
    loader.collate_fn(fetch_samples(dataset, sample_reader(dataset), keys if batched else keys[0], batched, [0]))
