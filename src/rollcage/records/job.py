"""Tells which job this process belongs to, and schedules work for when the process ends."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import re
import secrets
from collections.abc import Callable

_registered: set[tuple[int, Callable[[], None]]] = set()


def name_from_environment() -> str | None:
    """Return the job's name that all of its ranks share, if there is one, in a form that is safe in a file name."""
    for variable in ("ROLLCAGE_JOB", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"):
        value = os.environ.get(variable, "")
        if value not in ("", "none"):  # "none" is torchrun's default, the same for every job.
            return re.sub(r"[^A-Za-z0-9_]", "_", value)[:64]
    return None


@functools.cache
def job_id() -> str:
    return name_from_environment() or secrets.token_hex(4)


def rank_from_environment() -> int | None:
    value = os.environ.get("RANK", "")
    return int(value) if value.isdecimal() else None


def at_exit(function: Callable[[], None], priority: int) -> None:
    """Call `function` once as this process ends, higher priorities first.

    Unlike `atexit`, this also runs in ranks started by `multiprocessing`, never in a forked child,
    and before `multiprocessing` terminates its daemon processes.
    """
    if (entry := (os.getpid(), function)) not in _registered:
        _registered.add(entry)
        multiprocessing.util.Finalize(None, function, exitpriority=priority)
