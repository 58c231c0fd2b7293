"""When a loader has to keep torch's own iterator: better unprotected than wrong."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from rollcage import _torch

NEEDS_LINUX = "rollcage needs Linux."
_OPTIONS = frozenset(
    "batch_size shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last timeout worker_init_fn "  # noqa: SIM905
    "multiprocessing_context generator prefetch_factor persistent_workers pin_memory_device in_order".split()
)
"""Those of torch's loader that our iterators honour."""
_WARNED = "ROLLCAGE_WARNED"
"""In the environment, so that the processes that this one starts do not repeat the warning."""


def reason(loader: Any = None) -> str | None:
    """What stands in the way of our iterator, for this loader or for any, with the remedy."""
    if sys.platform != "linux":
        return NEEDS_LINUX
    if why := _torch.unrecognised():
        return why
    if loader is not None and (option := _torch.unknown_option(loader, _OPTIONS)):
        return f"rollcage does not know the loader's argument `{option}`. Upgrade rollcage, or leave that out."
    return None


def applies(loader: Any = None) -> bool:
    """Warns the first time that it does."""
    if (why := reason(loader)) and os.environ.get(_WARNED) != why:
        os.environ[_WARNED] = why
        effect = "The iterator is torch's own: a crash ends the job, and Policy has no effect."
        warnings.warn(f"{why} {effect}", stacklevel=2)
    return why is not None


def no_state(why: str) -> RuntimeError:
    return RuntimeError(f"{why} As it is, StatefulDataLoader has no state; torchdata's may serve instead.")
