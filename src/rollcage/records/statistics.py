"""Defines the totals that `DataLoader.statistics()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Holds the totals over every epoch of one loader.

    Attributes:
        batches: Batches handed to the loop.
        restarts: Workers started in place of one that died or outgrew `Policy.max_worker_memory`.
        samples_left_out: Rows that were replaced or skipped in those batches.
        seconds_waited: Time that the loop spent inside `next()`.
    """

    batches: int
    restarts: int
    samples_left_out: int
    seconds_waited: float
