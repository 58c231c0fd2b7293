"""Chooses the one change that would shorten a training loop's waiting, from what was measured. It has no effects."""

from __future__ import annotations

import enum
from typing import NamedTuple

from rollcage.records.policy import MOST_WORKERS
from rollcage.records.waiting import WaitReport

_FEWEST_BATCHES, _FEWEST_LOOKS, _FEWEST_STATES = 8, 12, 6
_MOSTLY = 0.65
"""Workers are said to compute, or to wait, if they were found so at least this share of the time."""
_IDLE = 0.3
"""If workers spend this share of the loop's waiting with nothing to do, more of them would not be the cure."""
_FREE_CORES = 0.6


class Reason(enum.Enum):
    """Says what the loop was waiting for."""

    UNKNOWN = enum.auto()
    RECOVERY = enum.auto()
    STARTS = enum.auto()
    FIRST_BATCHES = enum.auto()
    UNUSED_BATCHES = enum.auto()
    TRAINING_PROCESS = enum.auto()
    STREAMS_ENDED = enum.auto()
    SLOW_BATCHES = enum.auto()
    NO_WORKERS = enum.auto()
    BLOCKED = enum.auto()
    """The workers were mostly waiting, as for storage."""
    CORES_FREE = enum.auto()
    """The workers were loading, and cores were left."""
    CORES_BUSY = enum.auto()


class Change(enum.Enum):
    """Names what the user could do."""

    PERSISTENT_WORKERS = enum.auto()
    ONE_LOADER = enum.auto()
    SHORTER_SAMPLER = enum.auto()
    USE_WORKERS = enum.auto()
    SCALE_WORKERS = enum.auto()
    MORE_WORKERS = enum.auto()
    RAISE_MAX_WORKERS = enum.auto()
    SEED_BY_BATCH = enum.auto()
    PREFETCH_MORE = enum.auto()
    SPLIT_STREAM = enum.auto()
    WAIT_LESS = enum.auto()
    COMPUTE_LESS = enum.auto()
    COMPUTE_LESS_OR_ADD_CORES = enum.auto()


class Advice(NamedTuple):
    """Holds a reason and the change that follows from it, which is None if the measurements support none."""

    reason: Reason
    change: Change | None = None


def recurring_seconds(report: WaitReport) -> float:
    """Return the waiting that a longer run would have more of. That leaves out recovery and the first start."""
    return max(0.0, report.waits.total - report.waits.first_start - report.seconds_lost)


def advise(report: WaitReport) -> Advice:
    """Return why the loop waited for this loader, and what would help."""
    waits, looks, recurring = report.waits, report.looks, recurring_seconds(report)
    if report.seconds_lost > recurring:
        return Advice(Reason.RECOVERY)
    # Recovery may have fallen into any part of the waiting, so a part counts only by what it has beyond that.
    if waits.later_starts - report.seconds_lost > recurring / 2:
        if waits.loaders > 1 + waits.starts // 2:
            return Advice(Reason.STARTS, Change.ONE_LOADER)
        return Advice(Reason.STARTS, None if waits.keeps_workers else Change.PERSISTENT_WORKERS)
    if waits.first_batches - report.seconds_lost > recurring / 2:
        return Advice(Reason.FIRST_BATCHES)
    if waits.unused_batches - report.seconds_lost > recurring / 2:
        return Advice(Reason.UNUSED_BATCHES, Change.SHORTER_SAMPLER)
    rest = recurring - waits.later_starts - waits.first_batches - waits.unused_batches
    if waits.batches < _FEWEST_BATCHES or looks.count < _FEWEST_LOOKS or min(rest, looks.seconds) < recurring / 3:
        return Advice(Reason.UNKNOWN)
    return _from_looks(report)


def _from_looks(report: WaitReport) -> Advice:
    looks, setup, states = report.looks, report.setup, report.looks.computing + report.looks.blocked
    if looks.loading + looks.held_up + looks.ended < _MOSTLY * looks.seconds:
        return Advice(Reason.TRAINING_PROCESS)
    is_blocked, is_computing = looks.blocked >= _MOSTLY * states, looks.computing >= _MOSTLY * states
    # No worker would shorten a slow sampler, or rollcage's own pauses before it tries a sample again.
    is_elsewhere = report.lines.get("", 0) > report.stacks / 2 and (is_blocked or not setup.num_workers)
    if states < _FEWEST_STATES or is_elsewhere:
        return Advice(Reason.UNKNOWN)
    if not setup.num_workers and (report.cores > 1 or not is_computing):
        return Advice(Reason.NO_WORKERS, Change.USE_WORKERS)
    if not is_blocked and (report.free_cores is None or report.free_cores < _FREE_CORES):
        is_certain = report.free_cores is not None and is_computing
        return Advice(Reason.CORES_BUSY, Change.COMPUTE_LESS_OR_ADD_CORES) if is_certain else Advice(Reason.UNKNOWN)
    if looks.ended + looks.held_up >= _IDLE * looks.seconds:
        if looks.ended > looks.held_up:
            return Advice(Reason.STREAMS_ENDED, Change.SPLIT_STREAM)
        can_seed = setup.can_seed_batches and not setup.seeds_batches
        return Advice(Reason.SLOW_BATCHES, Change.SEED_BY_BATCH if can_seed else Change.PREFETCH_MORE)
    return Advice(Reason.BLOCKED if is_blocked else Reason.CORES_FREE, _for_busy_workers(report, is_blocked))


def _for_busy_workers(report: WaitReport, is_blocked: bool) -> Change:
    """Return the change for workers that were all at work, where the cores were not the limit."""
    setup = report.setup
    if not setup.can_seed_batches:
        return Change.MORE_WORKERS
    if setup.max_workers is None:
        return Change.SCALE_WORKERS
    if isinstance(setup.max_workers, int) and setup.max_workers <= report.looks.most_workers < MOST_WORKERS:
        return Change.RAISE_MAX_WORKERS
    return Change.WAIT_LESS if is_blocked else Change.COMPUTE_LESS
