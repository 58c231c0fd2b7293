"""Decides when a loader must keep torch's own iterator, because ours could give wrong batches or fail to start."""

from __future__ import annotations

import multiprocessing.context
import os
import sys
import warnings
from typing import Any

import torch

from rollcage import _stdlib, _torch

NEEDS_LINUX = "rollcage needs Linux."
_NEEDS_GIL = "rollcage does not support a free-threaded build of Python. Use the ordinary build."
_OPTIONS = frozenset(
    "batch_size shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last timeout worker_init_fn "  # noqa: SIM905
    "multiprocessing_context generator prefetch_factor persistent_workers pin_memory_device in_order".split()
)
"""Our iterators honour these arguments of torch's loader."""
_WARNED = "ROLLCAGE_WARNED"
"""This environment variable lists the reasons already warned of, one a line, so that child processes do not repeat
them.
"""


def reason(loader: Any = None) -> str | None:
    """Return why this loader, or with None any loader, cannot use our iterator, and the remedy.

    Return None if it can.
    """
    if sys.platform != "linux":
        return NEEDS_LINUX
    # The reuse of shared memory relies on the GIL, and on objects being freed as soon as their last reference goes.
    if "t" in sys.abiflags:
        return _NEEDS_GIL
    if why := _torch.unrecognised() or _stdlib.unrecognised():
        return why
    if loader is None:
        return None
    if option := _torch.unknown_option(loader, _OPTIONS):
        return f"rollcage does not know the loader's argument `{option}`. Upgrade rollcage, or leave that out."
    if loader.num_workers and (part := _custom_part(loader.multiprocessing_context or torch.multiprocessing)):
        return (
            f"rollcage cannot start workers from a multiprocessing context that has its own {part}. "
            "Pass 'fork', 'spawn' or 'forkserver' as multiprocessing_context, and prepare workers in worker_init_fn."
        )
    return None


def _custom_part(context: Any) -> str | None:
    """Name the first thing that torch's iterator takes from this context and that is not the standard library's."""
    for name in ("Process", "Queue", "Event"):
        if getattr(getattr(context, name, None), "__module__", None) != multiprocessing.context.__name__:
            return name
    return None


def applies(loader: Any = None) -> bool:
    """Return whether the loader has to keep torch's iterator, and warn once of each reason."""
    if (why := reason(loader)) and why not in (given := os.environ.get(_WARNED, "")):
        os.environ[_WARNED] = f"{given}{why}\n"
        effect = "The iterator is torch's own: a crash ends the job, and Policy has no effect."
        warnings.warn(f"{why} {effect}", stacklevel=2)
    return why is not None


def no_state(why: str) -> RuntimeError:
    """Return the error that a StatefulDataLoader raises when it is asked for a state and has torch's iterator."""
    return RuntimeError(f"{why} As it is, StatefulDataLoader has no state; torchdata's may serve instead.")
