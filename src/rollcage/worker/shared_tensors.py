"""Lets a worker that turns into a new interpreter go on sharing tensors with the training process, as spawn does.

A plain pickle would copy such a tensor, and the worker would never see the epoch that the loop writes to it.
"""

from __future__ import annotations

import copyreg
import multiprocessing.context
import os
import pickle
import warnings
from typing import Any, NamedTuple

import numpy as np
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
        if storage.device.type != "cpu":
            raise pickle.PicklingError("a fork cannot read the memory of a GPU")
        return reducers[type(storage)](storage) if storage.is_shared() else storage.__reduce__()

    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    multiprocessing.context.set_spawning_popen(_Exec())  # type: ignore[arg-type]
    copyreg.pickle(torch.TypedStorage, reduce)
    copyreg.pickle(torch.UntypedStorage, reduce)
    copyreg.pickle(np.ndarray, _reduce_array)


def _reduce_array(array: Any) -> Any:
    """Keep an array shared that views a shared tensor, as the result of `numpy()` does."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, torch.Tensor) and owner.is_shared()):
        return array.__reduce__()
    storage = owner.untyped_storage()
    return _view_of, (storage, array.shape, array.dtype, array.ctypes.data - storage.data_ptr(), array.strides)


def _view_of(storage: torch.UntypedStorage, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, torch.empty(0, dtype=torch.uint8).set_(storage).numpy(), offset, strides)
