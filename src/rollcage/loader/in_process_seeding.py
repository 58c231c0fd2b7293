"""Seeds each batch of a loader without workers as a worker would, and leaves the training loop's generators alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from rollcage.dataset import reachable
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, words
from rollcage.records.policy import Policy
from rollcage.worker.batch_seeds import BatchSeeder, derive

_T = TypeVar("_T")


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Have torch compute as it does in a worker. With more threads, a sum adds up in another order."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    try:
        torch.set_num_threads(1)
        yield
    finally:
        torch.set_num_threads(threads)


class SeedingInProcess:
    """Implements `seeding="batch"` for one iterator."""

    def __init__(self, loader: DataLoader[Any], policy: Policy, record: LoaderRecord) -> None:
        self.seed = 0
        """The seed of the batch in hand."""
        self._parts = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self._seeder = record.keep_seeder(BatchSeeder())
        self._seeder.take_stock(reachable.find_for_seeding(self._parts))
        if policy.max_workers is not None:
            text = words.printable(
                f"{record.describe(loader.dataset)} gets no workers from max_workers, because with num_workers=0 its "
                "dataset may rely on running in the training process. To have them added, start from num_workers=1."
            )
            log.say_once(text, text)

    def load(self, load: Callable[[], _T], position: Sequence[int], redraw: int = 0) -> _T:
        """Return what `load` makes. Any `redraw` but 0 gives it other draws than the batch's own."""
        seeder = self._seeder
        with seeder.leaving_no_trace(), _one_thread():
            batch = seeder.load(derive(self.seed, redraw) if redraw else self.seed, load, self._parts, position)
        if seeder.warning is not None:
            log.say_once(seeder.warning, words.printable(seeder.warning))
        return batch
