"""Finds the one sample of a batch that differs from all the others, after collate_fn has raised an exception.

Samples may differ in many ways that collate_fn copes with, such as a length that it pads or a field that is optional.
So a difference counts only if the exception's text speaks of it, and a sample is named only if no other has such a
difference.
"""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_DEEPEST = 6
_MOST_ITEMS = 16
"""Of a longer list, only the length is compared."""
_MOST_KEYS = 256
_ABOUT_SHAPES = re.compile(r"size|shape|dim|length|broadcast", re.IGNORECASE)
_UNEQUAL_TENSORS = "each tensor to be equal size"
_UNEQUAL_LISTS = "each element in list of batch should be of equal size"
_UNEQUAL_ARRAYS = re.compile(r"same shape|inhomogeneous|not resizable")
"""Like the message about lists, and unlike that about tensors, these do not say which shapes were met."""
_ABOUT_DIMENSIONS = re.compile(r"(number of|same|many|few) (dim|indices)|\d-?D\b|dimension out of range", re.IGNORECASE)
_ABOUT_DTYPES = re.compile(r"dtype|\bcast\b|(scalar|input|output) type", re.IGNORECASE)


class Difference(NamedTuple):
    """Says which sample of a batch is the odd one, and how it differs."""

    position: int
    text: str
    """This is a clause such as "sample[0] has shape (1, 8, 8), where the others have (3, 8, 8)"."""


_SEVERAL = Difference(-1, "")
"""This stands for a difference among several samples, which may just as well have caused the exception."""


def find(samples: Sequence[Any], error_text: str) -> Difference | None:
    """Return the sample that alone differs in a way that the exception speaks of, or None if that is not clear."""
    if len(samples) < 3:
        return None
    found = list(_differences(samples, error_text, "sample", _DEEPEST))
    return found[0] if len({difference.position for difference in found}) == 1 and _SEVERAL not in found else None


def _lone(values: Sequence[Hashable]) -> int | None:
    """Return the position of the only value that differs, if all the others are equal."""
    counts = Counter(values).most_common()
    return values.index(counts[1][0]) if len(counts) == 2 and counts[1][1] == 1 else None


def _differences(values: Sequence[Any], said: str, path: str, depth: int) -> Iterator[Difference]:
    """Compare the parts that lie at one path in each of the samples."""
    kinds, first = list(map(_kind, values)), values[0]
    if len(set(kinds)) > 1:
        yield from _of_types(values, kinds, said, path)
    elif isinstance(first, torch.Tensor | np.ndarray) and kinds[0] != "number":
        yield from _of_shapes([tuple(value.shape) for value in values], said, path)
        dtypes = ["str" if getattr(value.dtype, "kind", "") in ("U", "S") else str(value.dtype) for value in values]
        if (odd := _lone(dtypes)) is not None and (_ABOUT_DTYPES.search(said) or _mentions(said, dtypes[odd])):
            yield Difference(odd, f"{path} has dtype {dtypes[odd]}, where the others have {dtypes[odd - 1]}")
    elif depth and kinds[0] == "list":
        lengths = list(map(len, values))
        yield from _of_lengths(lengths, said, path)
        for at in range(lengths[0] if len(set(lengths)) == 1 and lengths[0] <= _MOST_ITEMS else 0):
            yield from _differences([value[at] for value in values], said, f"{path}[{at}]", depth - 1)
    elif depth and kinds[0] == "dict":
        yield from _of_mappings(values, said, path, depth)
    elif depth and dataclasses.is_dataclass(first):
        for field in dataclasses.fields(first):
            parts = [getattr(value, field.name, None) for value in values]
            yield from _differences(parts, said, f"{path}.{field.name}", depth - 1)


def _kind(value: Any) -> str:
    """Return a name that is equal for the types that a collate_fn usually treats alike."""
    if isinstance(value, numbers.Number | np.bool_):
        return "number"
    if isinstance(value, torch.Tensor):
        return "Tensor"
    return "list" if isinstance(value, list | tuple) else "dict" if isinstance(value, Mapping) else type(value).__name__


def _of_types(values: Sequence[Any], kinds: list[str], said: str, path: str) -> Iterator[Difference]:
    if (odd := _lone(kinds)) is None:
        return
    own, usual = type(values[odd]).__name__, type(values[odd - 1]).__name__
    # The first sample decides how a batch is collated, so if that is the odd one, the exception is about the others.
    if _mentions(said, own) or (not odd and values[odd] is not None and _mentions(said, usual)):
        what = "is None" if values[odd] is None else f"has type {own}"
        yield Difference(odd, f"{path} {what}, where the others have type {usual}")


def _of_lengths(lengths: list[int], said: str, path: str) -> Iterator[Difference]:
    if (odd := _lone(lengths)) is None:
        yield from [_SEVERAL] * (_UNEQUAL_LISTS in said and len(set(lengths)) > 1)
    elif _UNEQUAL_LISTS in said or "values to unpack" in said or _is_about(said, [lengths[odd]]):
        yield Difference(odd, f"{path} has length {lengths[odd]:,}, where the others have {lengths[odd - 1]:,}")


def _of_shapes(shapes: list[tuple[int, ...]], said: str, path: str) -> Iterator[Difference]:
    ranks = list(map(len, shapes))
    if (odd := _lone(shapes)) is not None:
        if _is_about_shape(said, shapes[odd], shapes[odd - 1]):
            yield Difference(odd, f"{path} has shape {shapes[odd]}, where the others have {shapes[odd - 1]}")
    elif _UNEQUAL_TENSORS in said:  # Where shapes vary, the batch would fail without any one of its samples too.
        yield from [_SEVERAL] * (sum(str(list(shape)) in said for shape in set(shapes)) > 1)
    elif _UNEQUAL_ARRAYS.search(said):
        yield from [_SEVERAL] * (len(set(shapes)) > 1)
    elif (odd := _lone(ranks)) is not None:
        if _is_about_dimensions(said, shapes[odd]):
            yield Difference(odd, f"{path} has shape {shapes[odd]}, where the others are {ranks[odd - 1]}-dimensional")
    elif len(set(ranks)) == 1:
        for axis, column in enumerate(zip(*shapes, strict=True)):
            odd = _lone(column)
            if odd is not None and _is_about(said, [column[odd]]) and _mentions(said, column[odd - 1]):
                text = f"{path} has shape {shapes[odd]}, where the others have {column[odd - 1]} in dimension {axis}"
                yield Difference(odd, text)


def _of_mappings(values: Sequence[Mapping[Any, Any]], said: str, path: str, depth: int) -> Iterator[Difference]:
    for key in list(dict.fromkeys(key for value in values for key in value))[:_MOST_KEYS]:
        present = [key in value for value in values]
        if all(present):
            yield from _differences([value[key] for value in values], said, f"{path}[{key!r}]", depth - 1)
        elif (odd := _lone(present)) is not None and repr(key) in said:
            if not present[odd]:
                yield Difference(odd, f"{path} lacks the key {key!r}, which the others have")
            elif not odd:  # Only the first sample's keys are looked for. Elsewhere, collate_fn has removed the rest.
                yield Difference(odd, f"{path} has the key {key!r}, which the others lack")


def _is_about(said: str, sizes: Sequence[int]) -> bool:
    """Return whether the exception is about shapes, and has one of these sizes."""
    return bool(_ABOUT_SHAPES.search(said)) and any(_mentions(said, size) for size in sizes)


def _is_about_shape(said: str, own: tuple[int, ...], usual: tuple[int, ...]) -> bool:
    if _UNEQUAL_TENSORS in said:
        return str(list(own)) in said and str(list(usual)) in said
    if _UNEQUAL_ARRAYS.search(said):
        return True
    if len(own) != len(usual):
        return _is_about_dimensions(said, own)
    return _is_about(said, [size for size, other in zip(own, usual, strict=True) if size != other])


def _is_about_dimensions(said: str, shape: tuple[int, ...]) -> bool:
    return bool(_ABOUT_DIMENSIONS.search(said)) or _is_about(said, shape)


def _mentions(said: str, word: object) -> bool:
    """Return whether the text has this word or number, other than as the number of a dimension or of an entry."""
    return bool(re.search(rf"(?<!dimension )(?<!entry )(?<!number )(?<!index )\b{re.escape(str(word))}\b", said))
