"""Describes a sample's structure, and checks whether its numbers are finite."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

_DEEPEST = 6
_MOST_ITEMS = 16
"""A longer tuple is taken for a sequence, whose length may vary."""
_SIMPLE = {int: "int", str: "str", bytes: "bytes", bool: "bool", type(None): "None"}


def inspect(sample: Any, not_finite: list[str], path: str = "sample", depth: int = _DEEPEST) -> Hashable:
    """Return the structure, without any length. The paths of parts that are not finite are added to `not_finite`."""
    kind = type(sample)
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if isinstance(sample, torch.Tensor):
        if sample.is_floating_point() or sample.is_complex():
            _check_tensor(sample, not_finite, path)
        return sample.dtype, sample.dim()
    if isinstance(sample, np.ndarray | np.generic):
        if sample.dtype.kind in "fc" and not np.isfinite(sample).all():
            not_finite.append(path)
        return "numpy.str" if sample.dtype.kind in "US" else sample.dtype, sample.ndim
    if isinstance(sample, float):
        if not math.isfinite(sample):
            not_finite.append(path)
        return "float"
    if not depth:
        return kind.__name__
    if isinstance(sample, tuple) and len(sample) <= _MOST_ITEMS:
        return "()", *(inspect(part, not_finite, f"{path}[{at}]", depth - 1) for at, part in enumerate(sample))
    if isinstance(sample, list | tuple):
        kinds = set(map(type, sample))
        # This is a list of simple values, such as tokens. An empty list is taken for one too.
        if kinds <= _SIMPLE.keys():
            return "[]", frozenset()
        return "[]", frozenset(inspect(part, not_finite, f"{path}[]", depth - 1) for part in sample)
    if dataclasses.is_dataclass(sample) and not isinstance(sample, type):
        sample = {field.name: getattr(sample, field.name, None) for field in dataclasses.fields(sample)}
    elif kind.__module__.startswith("torch_geometric."):
        sample = sample.to_dict()
    if isinstance(sample, Mapping):
        return "{}", frozenset(
            (str(key), inspect(part, not_finite, f"{path}[{key!r}]", depth - 1)) for key, part in sample.items()
        )
    mode = getattr(sample, "mode", None) if kind.__module__.startswith("PIL.") else None
    return f"Image({mode})" if mode else kind.__name__


def _check_tensor(tensor: torch.Tensor, not_finite: list[str], path: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.element_size() == 1:
        return
    # The sum is quick, and is finite unless a value is not or it overflows.
    if not math.isfinite(abs(tensor.detach().sum().item())) and not torch.isfinite(tensor).all():
        not_finite.append(path)


def in_words(structure: Any) -> str:
    """Return a structure as text, such as "(torch.float32[3-d], int)"."""
    if isinstance(structure, str):
        return structure
    kind, *parts = structure
    if not isinstance(kind, str) or kind == "numpy.str":
        return f"{'numpy.' * isinstance(kind, np.dtype)}{kind}[{parts[0]}-d]"
    if kind == "()":
        return f"({', '.join(map(in_words, parts))})"
    if kind == "[]":
        return f"list of {' or '.join(sorted(map(in_words, parts[0])))}" if parts[0] else "list"
    return "{" + ", ".join(sorted(f"{key}: {in_words(part)}" for key, part in parts[0])) + "}"
