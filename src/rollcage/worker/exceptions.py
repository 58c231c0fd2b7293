"""Describes an exception from a dataset or a collate_fn, with the sample that it points to.

Nothing is loaded again for this, so later batches and random draws are the same as without it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import pickle
import traceback
from collections.abc import Sequence
from types import CodeType
from typing import Any

from rollcage.capture import stacks
from rollcage.dataset import odd_sample, sample_names
from rollcage.records.exception_types import kind_of
from rollcage.records.failure import Failure
from rollcage.records.keys import identity, shown
from rollcage.transport.tasks import keys_in


def describe(
    error: BaseException,
    dataset: Any,
    keys: Sequence[Any],
    stage: str,
    position: int | None,
    samples: Sequence[Any] | None = None,
) -> Failure:
    """Return the Failure for an exception, with the name of its sample if there is one.

    `keys` are those of the batch, and are empty for an iterable dataset. `position` says which of them was being
    fetched. If collate_fn raised the exception, `samples` are what it was given, as `before_collation` returned them.
    """
    failure = stacks.failure_of(error, stage, position)
    with contextlib.suppress(Exception):  # A dataset can raise anything, and the job can do without a name.
        failure = dataclasses.replace(failure, exception_kind=kind_of(error))
        files = [] if stage in ("collate", "send") else sample_names.files_in(stacks.before_recursion(error))
        if stage == "collate":
            failure = _with_odd_sample(failure, keys, samples or ())
        elif position is None and stage != "send" and keys:
            failure = dataclasses.replace(failure, suspect=_position_in_traceback(error, dataset, keys))
        if not keys:
            return dataclasses.replace(failure, sample_name=sample_names.Name().text(files))
        if (row := failure.named_position) is not None:
            name = sample_names.look_up(dataset, keys[row])
            return dataclasses.replace(failure, sample_name=name.text(files), listed_name=name.text())
    return failure


def in_brief(error: BaseException, stage: str) -> Failure:
    """Return just enough of an exception to compare it with another."""
    return Failure(kind="exception", stage=stage, exception=type(error).__name__)


def keys_of(task: bytes, batched: bool) -> list[Any]:
    """Return the keys of a pickled task, or none if reading them is what has raised the exception."""
    try:
        return keys_in(pickle.loads(task), batched)
    except Exception:
        return []


def before_collation(samples: Any) -> Sequence[Any] | None:
    """Return a copy of a batch's list of samples, because a collate_fn may sort or shorten the list itself."""
    return samples[:] if type(samples) is list else None


def is_control_flow(error: BaseException, dataset: Any, keys: Sequence[Any]) -> bool:
    """Return whether the exception only says that the data has ended."""
    if isinstance(error, StopIteration):
        return True
    if not isinstance(error, IndexError) or not keys:
        return False
    try:
        size = len(dataset)
    except Exception:  # Such a dataset has no other way to say where it ends.
        return True
    return any(type(key) is int and key >= size for key in keys)


def _with_odd_sample(failure: Failure, keys: Sequence[Any], samples: Sequence[Any]) -> Failure:
    # A `__getitems__` that returns more or fewer samples than it was given keys leaves no way to match the two.
    if (keys and len(keys) != len(samples)) or (odd := odd_sample.find(samples, failure.message)) is None:
        return failure
    name = f"Sample {shown(keys[odd.position])}" if keys else f"The sample at position {odd.position}"
    return dataclasses.replace(
        failure, suspect=odd.position, difference=f"{name} differs from the rest of its batch: {odd.text}."
    )


def _position_in_traceback(error: BaseException, dataset: Any, keys: Sequence[Any]) -> int | None:
    """Return the position of the key that the dataset's `__getitems__` had passed on to its `__getitem__`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount >= 2 and not _assigns(code, code.co_varnames[1]):
            owner, argument = (frame.f_locals.get(name) for name in code.co_varnames[:2])
            for position, key in enumerate(keys):
                inner, inner_key = sample_names.beneath(dataset, key)
                if inner is owner and identity(inner_key) == identity(argument):
                    return position
        if code.co_name == "__getitem__":  # An inner call may be the dataset's own attempt at another sample.
            break
    return None


@functools.lru_cache(64)
def _assigns(code: CodeType, name: str) -> bool:
    """Return whether a function assigns to this variable, which then may no longer hold its argument."""
    stored = [step.argval for step in dis.get_instructions(code) if "STORE_" in step.opname]
    return any(name in (target if isinstance(target, tuple) else (target,)) for target in stored)
