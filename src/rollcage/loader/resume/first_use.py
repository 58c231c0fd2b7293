"""Has a dataset in the training process make the generators that it makes on first use, so that they can be set."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rollcage.loader.resume.state import State
from rollcage.loader.resume.surroundings import Surroundings, of_datasets
from rollcage.records import journal, messages
from rollcage.workers.source import sample_reader


def make_generators(loader: DataLoader[Any], saved: State) -> None:
    """Load one batch and throw it away, if the state has a generator that the dataset lacks.

    A worker does the same for itself, and a stream makes its generators as it is replayed.
    """
    if loader.num_workers or isinstance(loader.dataset, IterableDataset) or saved.epoch is None:
        return
    surroundings = Surroundings(loader)
    if not surroundings.lacking(saved.dice[0]):
        return
    counters = of_datasets(surroundings.counters())
    surroundings.set_counters(of_datasets(saved.epoch.counters))  # It may make a generator for each epoch.
    with contextlib.suppress(Exception):
        _load(loader, saved.epoch.last_good[0])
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
