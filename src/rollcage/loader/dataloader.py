"""The public DataLoader, which is torch's with another iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from rollcage import _torch
from rollcage.loader import fallback, hooks, old_pickles
from rollcage.loader.record import LoaderRecord, callers_line
from rollcage.records import settings
from rollcage.records.policy import NEEDS_MAP_STYLE, Policy, require_policy
from rollcage.records.statistics import Statistics

T_co = TypeVar("T_co", covariant=True)

old_pickles.register()  # A pickle names this module before any other of the loader's.


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """torch's `DataLoader`, with workers that are replaced when they crash or hang.

    It takes the same arguments and yields the same batches. `policy` says what to do about bad samples,
    hangs and retries.
    """

    # The arguments are spelled out, and `policy` is stored under its own name, because Lightning rebuilds a loader
    # by matching this signature against its attributes.
    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        policy: Policy | None = None,
        **newer: Any,
    ) -> None:
        require_policy(policy)
        if policy is not None and policy.seeding == "batch" and isinstance(dataset, IterableDataset):
            raise ValueError(f"Policy: {NEEDS_MAP_STYLE}. Leave both out for {type(dataset).__name__}.")
        hooks.hook_torch()
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer,
        )
        self.in_order = in_order  # torch only stores this, and before 2.6 does not take the argument.
        self.policy = policy
        self._rollcage = LoaderRecord(callers_line())
        self._after_construction()

    def _after_construction(self) -> None:
        """A subclass sets itself up here, because a constructor of its own would have to repeat the signature."""

    @property
    def bad_samples(self) -> list[Any]:
        """The keys of the samples in quarantine, followed by those of the bad samples in the order of their finding."""
        from rollcage.loader import quarantine

        if not self._rollcage.epochs:
            quarantine.match(self.dataset, settings.effective_policy(self.policy), self._rollcage)
        bad_samples = self._rollcage.bad_samples
        return [*bad_samples.quarantined.values(), *(sample.key for sample in bad_samples.known.values())]

    def statistics(self) -> Statistics:
        """Return the totals over every epoch so far."""
        return self._rollcage.statistics()

    def _get_iterator(self) -> _torch.BaseIterator:
        if fallback.applies(self):
            return super()._get_iterator()
        iterator: _torch.BaseIterator = hooks.make_iterator(self, self.policy, self._rollcage)
        return iterator
