"""Measures the limit, in forked processes that make the batches and drop them. Nothing is sent and nothing is read."""

import ctypes
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any

from consumer import check
from workloads import Workload

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_WARM_SECONDS = 0.1
_WARM_BATCHES = 12
"""The heap grows for the first several large batches, and those take five times as long."""
_fork = multiprocessing.get_context("fork")


def _share(workload: Workload, dataset: Any, worker: int, workers: int) -> Iterator[Any]:
    if (size := workload.batch_size) is None:
        return iter(dataset)
    firsts = range(worker * size, len(dataset), workers * size)
    return (workload.load(dataset, range(first, first + size)) for first in firsts)


def _in_processes(work: Callable[[int], None], workers: int) -> None:
    processes = [_fork.Process(target=work, args=(worker,)) for worker in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"a bare process ended with status {process.exitcode}")


def _steady(workload: Workload, dataset: Any, workers: int, seconds: float) -> float:
    rates, warm = _fork.RawArray("d", workers), _fork.Barrier(workers)
    stride = 1 if workload.batch_size else 1000  # Reading the clock costs more than a tiny item.

    def timed(batches: Iterator[Any], seconds: float) -> float:
        count, began = 0, time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds:
            for _ in range(stride):
                next(batches)
            count += stride
        return count / spent

    def work(worker: int) -> None:
        batches = itertools.chain.from_iterable(_share(workload, dataset, worker, workers) for _ in itertools.count())
        for _ in range(_WARM_BATCHES):
            next(batches)
        timed(batches, _WARM_SECONDS)
        warm.wait()
        rates[worker] = timed(batches, seconds)

    _in_processes(work, workers)
    return sum(rates)


def _by_epoch(workload: Workload, dataset: Any, workers: int, seconds: float) -> float:
    def work(worker: int) -> None:
        for _ in _share(workload, dataset, worker, workers):
            pass

    epochs, began = 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < seconds:
        _in_processes(work, workers)
        epochs += 1
    return epochs * workload.epoch_batches / spent


def rate(workload: Workload, workers: int, seconds: float) -> float:
    # glibc maps each large batch afresh, and faulting it in costs more than filling it. A loader that reuses its
    # memory would beat such a limit, so have malloc keep what is freed.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    dataset = workload.dataset()
    check(next(_share(workload, dataset, 0, workers)), workload.layout)
    return (_by_epoch if workload.epoch_batches else _steady)(workload, dataset, workers, seconds)
