"""Defines the numbers that `DataLoader.statistics()` and `rollcage.statistics()` return."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Holds one loader's totals over every epoch, its recent speed, and what its workers are doing now.

    Every field is a plain number, so that all of them can be logged alike.

    Attributes:
        batches: Batches handed to the loop.
        restarts: Workers started in place of one that died or outgrew `Policy.max_worker_memory`.
        samples_left_out: Rows that were replaced or skipped in those batches.
        seconds_waited: Time that the loop spent inside `next()`.
        batches_per_second: The rate over the last 10 s of the loader's use. Time between epochs does not count.
        waiting_share: The share of the same time, from 0 to 1, that the loop waited for batches or for new workers.
        workers: Workers that are alive.
        workers_computing: Those that are making a batch, and are using a core or are ready to.
        workers_waiting: Those that are making a batch, and are waiting for storage, the network or a lock.
        worker_memory_bytes: The memory that the workers do not share with any other process, added up.
        longest_sample_seconds: The longest time that any worker has been on its present sample.
        loader_number: Which of this process's loaders this is, counted from 0 in the order in which they were built.
    """

    batches: int
    restarts: int
    samples_left_out: int
    seconds_waited: float
    batches_per_second: float = 0.0
    waiting_share: float = 0.0
    workers: int = 0
    workers_computing: int = 0
    workers_waiting: int = 0
    worker_memory_bytes: int = 0
    longest_sample_seconds: float = 0.0
    loader_number: int = 0
