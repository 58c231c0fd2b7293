"""Has a dataset in the training process make the generators that it makes on first use, so that they can be set."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rollcage.loader.resume.plain import is_plain
from rollcage.loader.resume.progress import Place, Progress
from rollcage.loader.resume.state import LastBatch, State
from rollcage.loader.resume.surroundings import Surroundings, of_datasets
from rollcage.records import journal, messages
from rollcage.workers.source import sample_reader


def last_batch_at(place: Place, progress: Progress) -> LastBatch | None:
    """The epoch's last batch up to that place, or None if there is none whose keys a state can hold."""
    keys = [] if place.histories else list(place.last_good or place.last_tried)
    return LastBatch(keys=keys, counters=of_datasets(progress.counters)) if keys and is_plain(keys) else None


def last_batch_in(saved: State) -> LastBatch | None:
    """The last batch before the state was taken, in whichever epoch that was."""
    if (epoch := saved.epoch) is not None and not epoch.workers and any(epoch.last_good):
        return LastBatch(keys=epoch.last_good[0], counters=of_datasets(epoch.counters))
    return saved.earlier_batch


def make_generators(loader: DataLoader[Any], saved: State) -> None:
    """Load one batch and throw it away, if the state has a generator that the dataset lacks.

    A worker does the same for itself, and a stream makes its generators as it is replayed.
    """
    if loader.num_workers or isinstance(loader.dataset, IterableDataset) or saved.epoch is None:
        return
    surroundings = Surroundings(loader)
    if not surroundings.lacking(saved.dice[0]):
        return
    if (batch := last_batch_in(saved)) is not None:
        counters = of_datasets(surroundings.counters())
        surroundings.set_counters(batch.counters)  # It may make a generator for each epoch.
        with contextlib.suppress(Exception):
            _load(loader, batch.keys)
        surroundings.set_counters(counters)
    if lacking := Surroundings(loader).lacking(saved.dice[0]):
        text = f"the state has a random generator that this loader lacks ({lacking[0]}), so its draws may repeat."
        journal.say_once(text, messages.printable(f"{text} Make it in the dataset's constructor."))


def _load(loader: Any, keys: list[Any]) -> None:
    dataset, read = loader.dataset, sample_reader(loader.dataset)
    if loader.batch_sampler is None:
        loader.collate_fn(dataset[keys[0]])
    else:
        loader.collate_fn(dataset.__getitems__(keys) if read is None else list(map(read, keys)))
