"""Stands in for the training loop, which reads each batch."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def consume(batch: Any) -> None:
    """Read one value from every page, so that no loader gains from memory that is never touched."""
    if type(batch) is int:
        return
    if isinstance(batch, torch.Tensor):
        batch.view(-1)[:: 4096 // batch.element_size()].sum()
    elif isinstance(batch, np.ndarray):
        batch.reshape(-1)[:: 4096 // batch.itemsize].sum()
    else:
        for part in batch.values() if isinstance(batch, dict) else batch:
            consume(part)


def take(batches: Iterator[Any], count: int) -> None:
    for _ in range(count):
        consume(next(batches))


def layout(batch: Any) -> str:
    if isinstance(batch, torch.Tensor | np.ndarray):
        kind = f"numpy.{batch.dtype}" if isinstance(batch, np.ndarray) else str(batch.dtype).removeprefix("torch.")
        return f"{kind}[{','.join(map(str, batch.shape))}]"
    if isinstance(batch, dict):
        return "{" + ", ".join(f"{key}: {layout(batch[key])}" for key in sorted(batch)) + "}"
    if isinstance(batch, list | tuple):
        return f"({', '.join(map(layout, batch))})"
    return type(batch).__name__


def check(batch: Any, expected: str) -> None:
    if not re.fullmatch(re.escape(expected).replace(r"\*", r"\d+"), found := layout(batch)):
        raise ValueError(f"delivered {found}, not {expected}")
