"""Runs one round of one loader: it counts batches, pauses while its memory is measured, and kills a worker."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import tree
from consumer import check, consume, take
from figures import Request, Round
from setups import LIMIT, SETUPS
from workloads import WORKLOADS, Workload

_WARM_SECONDS = 0.15
_WEIGH_SECONDS = 0.15
_AFTER_KILL_SECONDS = 0.2
_AHEAD = 4
"""This many batches per worker are more than a prefetch queue of the usual depth holds."""

_kept: list[Iterator[Any]] = []
"""Iterators are kept so that none is shut down in mid-epoch, which takes some loaders a minute. The host kills what
is left."""


def count(batches: Iterator[Any], stride: int, seconds: float) -> tuple[float, float]:
    """Return the wall and CPU seconds per batch, measured over at least one whole stride."""
    taken, began, cpu = 0, time.perf_counter(), time.process_time()
    while not taken or time.perf_counter() - began < seconds:
        take(batches, stride)
        taken += stride
    return (time.perf_counter() - began) / taken, (time.process_time() - cpu) / taken


def _recover(batches: Iterator[Any], workers: int) -> Round:
    """Kill a worker, and measure the longest wait for a batch until there is a new one and the queue has refilled."""
    before = tree.workers()
    if not before:
        return Round(no_recovery="no worker to kill")
    longest = 0.0
    try:
        before[0].kill()
        tree_changed = False
        while not tree_changed:
            taken, began = 0, time.perf_counter()
            last = began
            while taken < _AHEAD * workers or last - began < _AFTER_KILL_SECONDS:
                consume(next(batches))
                now = time.perf_counter()
                taken, longest, last = taken + 1, max(longest, now - last), now
            tree_changed = bool(set(tree.workers()) - set(before))
    except Exception as error:
        return Round(no_recovery=f"raises {type(error).__name__}")
    finally:
        tree.remove_leftovers(before[0].pid)
    return Round(recovery=longest)


def _stride(workload: Workload, workers: int) -> int:
    """Return how many batches to count at a time.

    Workers finish in step, so a part of a turn would skew the count, as would a part of a short epoch.
    """
    return workload.epoch_batches or workers * (1 if workload.batch_size else 50)


def run(loader: str, request: Request, report: Callable[[Round | str], None]) -> None:
    """Run the round, reporting each phase that the host acts on, and each figure at once so that a hang loses none."""
    workload, setup, workers = WORKLOADS[request.workload], SETUPS[loader], request.workers
    torch.manual_seed(0)
    if loader == LIMIT:
        report(Round(rate=setup.load()(workload, workers, request.seconds)))
        return
    epoch = setup.load()(workload, workers)
    epochs = 0

    def next_epoch() -> Any:
        nonlocal epochs
        epochs += 1
        return epoch()

    began = time.perf_counter()
    batches = itertools.chain.from_iterable(iter(next_epoch, None))
    _kept.append(batches)
    consume(batch := next(batches))
    first = time.perf_counter() - began
    check(batch, workload.layout)
    del batch

    stride = _stride(workload, workers)
    take(batches, (workload.epoch_batches or _AHEAD * workers) - 1)
    if not workload.epoch_batches:
        count(batches, stride, _WARM_SECONDS)
    wall, cpu = count(batches, stride, request.seconds)
    report(Round(rate=1 / wall, cpu=cpu, first=first))

    if workload.epoch_batches and (request.memory or request.kill):
        take(batches, 1)  # Between epochs there are no workers.
    if request.memory:
        report("weigh")
        if not workload.epoch_batches:
            count(batches, stride, _WEIGH_SECONDS)
        # Pause as a slow training step does. Every queue then fills, which is when most loaders use the most memory.
        time.sleep(_WEIGH_SECONDS if workload.epoch_batches else max(_WEIGH_SECONDS, _AHEAD * workers * wall))
        report("weighed")
    if request.kill and not setup.has_processes:
        report(Round(no_recovery="no worker process"))
    elif request.kill:
        report("kill")
        epochs_before, outcome = epochs, _recover(batches, workers)
        if epochs > epochs_before and not workload.epoch_batches and outcome.recovery:
            outcome = Round(no_recovery="ends the epoch early")
        report(outcome)
