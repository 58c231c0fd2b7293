"""Tells what can be read from a dataset without running any of the user's code that could have an effect.

Another thread needs that while the dataset is in use. Even `__len__` may move a file's position under `__getitem__`.
"""

from __future__ import annotations

import dis
import inspect
from pathlib import PosixPath, PurePosixPath

import numpy as np
import torch

_PLAIN = frozenset(
    {
        int,
        float,
        bool,
        str,
        bytes,
        list,
        tuple,
        range,
        dict,
        PosixPath,
        PurePosixPath,
        np.ndarray,
        np.memmap,
        torch.Tensor,
    }
)
_CHANGES = ("STORE_", "DELETE_", "IMPORT_")


def is_plain(value: object) -> bool:
    """Return whether measuring or indexing the value runs only code that is known to change nothing."""
    kind = type(value)
    is_of_pandas = kind.__name__ in ("DataFrame", "Series") and kind.__module__.partition(".")[0] == "pandas"
    return kind in _PLAIN or issubclass(kind, np.generic) or is_of_pandas


def has_plain_length(dataset: object) -> bool:
    """Return whether the dataset's `__len__` only computes with plain attributes, as `len(self.paths)` does."""
    if not inspect.isfunction(method := inspect.getattr_static(type(dataset), "__len__", None)):
        return False
    code = method.__code__
    if code.co_freevars or any(step.opname.startswith(_CHANGES) for step in dis.get_instructions(code)):
        return False
    return all(
        name in ("len", "shape") or is_plain(inspect.getattr_static(dataset, name, None)) for name in code.co_names
    )
