"""Measures how soon a worker that a fork has deadlocked is ended, gets its verdict, and is cured by "auto"."""

import datetime
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import numpy as np
import torch
from figures import spread

import rollcage

ROUNDS = 3
LOCK = threading.Lock()


def openmp() -> None:
    torch.set_num_threads(2)
    torch.ones(1 << 20).add_(1)


def polars() -> None:
    import polars

    polars.DataFrame({"key": np.arange(1000) % 7}).group_by("key").len()


@functools.cache
def numba_kernel() -> Callable[[np.ndarray], np.ndarray]:
    import numba

    return numba.njit(parallel=True)(lambda counts: np.log1p(counts))


def numba() -> None:
    numba_kernel()(np.ones(64))


def lock() -> None:
    with LOCK:
        pass


USES = {"torch's OpenMP": openmp, "Numba's OpenMP": numba, "Polars": polars, "A held lock": lock}


class Samples(torch.utils.data.Dataset):
    def __init__(self, name: str) -> None:
        self.name = name

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> int:
        USES[self.name]()
        return index


def job(name: str) -> list[float]:
    """Return the seconds until the first worker has been ended, until the verdict, and until the first batch."""
    USES[name]()
    verdicts: list[float] = []
    policy = rollcage.Policy(start_method="auto", on_incident=lambda _: verdicts.append(time.time()))
    loader = rollcage.DataLoader(Samples(name), 8, shuffle=True, num_workers=2, policy=policy)
    began = time.time()
    with LOCK:
        batches = iter(loader)
    next(batches)
    cured, first = time.time(), rollcage.incidents()[0]
    found = {(one.verdict.cause, one.verdict.confidence) for one in rollcage.incidents() if one.verdict}
    assert found == {("fork-hazard", "proven")}
    return [moment - began for moment in (datetime.datetime.fromisoformat(first.time).timestamp(), verdicts[0], cured)]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(job(sys.argv[1])))
        sys.exit()
    print("| Deadlock | Seconds until the worker is ended | Until the verdict | Until a batch |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as store:
        variables = {**os.environ, "ROLLCAGE_DIR": store, "NUMBA_THREADING_LAYER": "omp", "NUMBA_NUM_THREADS": "2"}
        for name in USES:
            command = [sys.executable, __file__, name]
            outputs = [
                subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL) for _ in range(ROUNDS)
            ]
            cells = map(spread, zip(*map(json.loads, outputs), strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
