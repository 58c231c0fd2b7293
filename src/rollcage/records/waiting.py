"""Defines what a process under `rollcage run` has measured about the time that it waited for one loader."""

from __future__ import annotations

import msgspec

FORMAT_VERSION = 1
NOTABLE_SHARE = 0.1
"""The summary reports on a process that has waited for more than this share of its time."""


class Waits(msgspec.Struct, kw_only=True):
    """Adds up the seconds that the training loop has spent in `iter()` and `next()`."""

    total: float = 0.0
    first_start: float = 0.0
    """This part went into starting and ending the workers of the first epoch."""
    later_starts: float = 0.0
    """This part went into doing so again for later epochs."""
    first_batches: float = 0.0
    """This part went into loading the first batch of each epoch, which no worker can do ahead of time."""
    unused_batches: float = 0.0
    """This part went into letting persistent workers finish the batches of epochs that were left early."""
    batches: int = 0
    starts: int = 0
    loaders: int = 0
    """Loaders that are built alike count as one, and this says how many there were."""
    keeps_workers: bool = False
    on_other_thread: bool = False


class Looks(msgspec.Struct, kw_only=True):
    """Adds up what the workers were doing at the moments when the loop was seen to wait for them."""

    count: int = 0
    seconds: float = 0.0
    """This is the time that those moments stand for. Each of the next three is a part of it, averaged over workers."""
    loading: float = 0.0
    held_up: float = 0.0
    """Workers had no task, because the loop was waiting for another's slow batch."""
    ended: float = 0.0
    """Workers had come to the end of their streams."""
    computing: int = 0
    """This counts the loading workers that were found computing, and the next those that were found waiting."""
    blocked: int = 0
    most_workers: int = 0


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the settings of a loader that decide which changes are open to it."""

    num_workers: int = 0
    iterable: bool = False
    seeds_batches: bool = False
    can_seed_batches: bool = False
    """This says whether `seeding="batch"` and `max_workers` apply to the loader, as far as is known."""
    max_workers: int | str | None = None


class WaitReport(msgspec.Struct, frozen=True, kw_only=True):
    """Holds all that the summary needs in order to say why a process waited for a loader."""

    version: int = FORMAT_VERSION
    loader: str
    rank: int | None = None
    seconds: float
    """This is the time since the process began to iterate its first loader."""
    seconds_lost: float = 0.0
    """This is the time that the process has spent on recovery, whichever loader needed it."""
    seconds_stopped: float = 0.0
    """For this long the process could not be looked at, because it was suspended or native code held the GIL."""
    setup: Setup
    waits: Waits
    looks: Looks
    cores: float
    """This is the process's share of the host's cores."""
    free_cores: float | None
    """This says how many of those were unused while it waited, if that could be measured."""
    lines: dict[str, int] = {}
    """This says how many stacks were at the commonest lines. "" stands for rollcage's code and the sampler."""
    stacks: int = 0
    unread_stacks: int = 0
    slowest: dict[str, float] = {}
    """This has the seconds that the slowest samples took at least, by their names."""
