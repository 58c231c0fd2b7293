"""Lets a worker that turns into a new interpreter go on sharing tensors with the training process, as spawn does.

A plain pickle would copy such a tensor, and the worker would never see the epoch that the loop writes to it.
"""

from __future__ import annotations

import copyreg
import multiprocessing.context
import os
import warnings
from typing import Any, NamedTuple

import torch

from rollcage import _torch


class _Inherited(NamedTuple):
    """Stands in a pickle for a descriptor that stays open across `exec`."""

    descriptor: int

    def detach(self) -> int:
        return self.descriptor


class _Exec:
    """Stands in for the `Popen` to which `multiprocessing` gives the descriptors that a child needs."""

    DupFd = _Inherited

    def duplicate_for_child(self, descriptor: int) -> int:
        os.set_inheritable(copy := os.dup(descriptor), True)
        return copy


def pickle_by_reference() -> None:
    """From now on, pickle a shared storage as its descriptor. Call this only in a process that is about to `exec`."""
    reducers = _torch.reducers()

    def reduce(storage: Any) -> Any:
        is_shared = storage.device.type == "cpu" and storage.is_shared()
        return reducers[type(storage)](storage) if is_shared else storage.__reduce__()

    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    multiprocessing.context.set_spawning_popen(_Exec())  # type: ignore[arg-type]
    copyreg.pickle(torch.TypedStorage, reduce)
    copyreg.pickle(torch.UntypedStorage, reduce)
