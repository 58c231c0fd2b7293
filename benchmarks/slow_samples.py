"""Measures `max_workers` where the samples are the limit: slow storage, a heavy tail of slow samples, and decoding.

rollcage starts from 2 workers, and its rate is counted from 10 s after `iter(loader)`. The other loaders run both as
typed and with the best number of workers or threads that a search finds. Each measurement has a process of its own.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import psutil
import storage
from arrays import JpegArrays
from figures import number, spread, table

_SETTLING_SECONDS = 10.0
_MIB = 1 << 20


class Workload(NamedTuple):
    dataset: Callable[[int], Any]
    """It takes the server's port."""
    batch_size: int
    max_workers: int | str
    typed: dict[str, int | None]
    """This has each other loader's number of workers or threads as typed. None stands for its default."""
    searched: dict[str, tuple[int, ...]]
    length: float = 1
    """Batches are counted for this many times as long as usual, so that enough slow ones are among them."""


_TAIL = functools.partial(storage.Remote, milliseconds=10, has_tail=True)
"""A request and its decoding take 1 to 2 ms besides. With a shorter delay, the tail would be far less than 100-fold."""
_MANY = (32, 64, 128, 192, 256)
WORKLOADS = {
    "slow-storage": Workload(
        functools.partial(storage.Remote, milliseconds=50),
        32,
        "auto",
        {"torch": 2, "spdl": None, "grain": None},
        {"torch": _MANY, "spdl": _MANY, "grain": _MANY},
    ),
    "heavy-tail": Workload(_TAIL, 8, 8, {"torch": 8}, {}, length=2),
    "heavy-tail-32": Workload(_TAIL, 32, 8, {"torch": 8}, {}, length=2),
    "decoding": Workload(
        lambda _: JpegArrays(), 32, "auto", {"torch": 2}, {"torch": (1, 2, 3, 4), "fixed": (1, 2, 3, 4)}
    ),
}


def batches_of(loader: str, count: int | None, workload: Workload, dataset: Any) -> Iterator[Any]:
    """Start a loader. The threads of SPDL and Grain each read one sample at a time, as their documentation has it."""
    if loader == "spdl":
        import numpy as np
        from spdl.dataloader import DataLoader

        threads = {} if count is None else {"num_threads": count}
        options = {"batch_size": workload.batch_size, "aggregator": np.stack, "output_order": "input", **threads}
        return iter(DataLoader(range(len(dataset)), preprocessor=dataset.__getitem__, **options))
    if loader == "grain":
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        reading = grain.ReadOptions(**({} if count is None else {"num_threads": count}))
        return iter(grain.MapDataset.source(dataset).to_iter_dataset(reading).batch(workload.batch_size))
    if loader == "torch":
        import torch

        return iter(torch.utils.data.DataLoader(dataset, workload.batch_size, num_workers=count))
    import rollcage

    policy = rollcage.Policy(max_workers=workload.max_workers if loader == "rollcage" else None)
    return iter(rollcage.DataLoader(dataset, workload.batch_size, num_workers=count, policy=policy))


def workers() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if process.name() == "pt_data_worker" else []
    return found


def memory() -> int:
    """Return the proportional set size of this process and its descendants, which counts each shared page once."""
    return sum(one.memory_full_info().pss for one in (psutil.Process(), *psutil.Process().children(recursive=True)))


def measure(name: str, loader: str, count: int | None, port: int, seconds: float) -> dict[str, float]:
    """Return the batches per second and, for rollcage, its workers and the memory of each added one."""
    warnings.simplefilter("ignore")
    workload = WORKLOADS[name]
    batches = batches_of(loader, count, workload, workload.dataset(port))
    began = time.perf_counter()
    next(batches)
    at_first = (memory(), len(workers())) if loader == "rollcage" else None
    list(map(type, itertools.islice(batches, 2 * (count or 1) if loader in ("torch", "fixed") else 0)))
    while time.perf_counter() - began < (_SETTLING_SECONDS if loader == "rollcage" else 2):
        next(batches)
    # Workers finish in step, so whole turns are counted. The first lets the loop catch up after counting them.
    turn, taken = max(1, len(workers())), 0
    list(map(type, itertools.islice(batches, turn)))
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        taken += len(list(map(type, itertools.islice(batches, turn))))
    found = {"rate": taken / (time.perf_counter() - began), "workers": len(workers())}
    if at_first is not None and found["workers"] > at_first[1]:
        found["memory"] = (memory() - at_first[0]) / (found["workers"] - at_first[1])
    return found


def in_new_process(*arguments: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, __file__, "--one", json.dumps(arguments)]
        options = {"env": {**os.environ, "ROLLCAGE_DIR": store}, "start_new_session": True}
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
            try:
                return json.loads(process.stdout.readline())
            finally:
                os.killpg(process.pid, signal.SIGKILL)  # Some loaders take a minute to stop in mid-epoch.


def compare(name: str, port: int, options: argparse.Namespace) -> str:
    workload = WORKLOADS[name]

    def run(loader: str, count: int | None, seconds: float = options.seconds) -> dict[str, float]:
        return in_new_process(name, loader, count, port, seconds * workload.length)

    entrants = {"rollcage": ("rollcage", 2)}
    entrants |= {
        f"{loader}, {count or 'default'}, as typed": (loader, count) for loader, count in workload.typed.items()
    }
    for loader, counts in workload.searched.items():
        rates = {count: run(loader, count, options.seconds / 2)["rate"] for count in counts}
        print(
            f"{name}, {loader}: {', '.join(f'{key}: {number(rate)}' for key, rate in rates.items())}", file=sys.stderr
        )
        best = max(rates, key=rates.get)
        entrants[f"{'rollcage without max_workers' if loader == 'fixed' else loader}, {best}, its best"] = loader, best
    rounds: dict[str, list[dict[str, float]]] = {label: [] for label in entrants}
    for turn in range(options.rounds):
        for label in reversed(entrants) if turn % 2 else entrants:
            rounds[label].append(run(*entrants[label]))
    ours = rounds["rollcage"]
    rows = [
        [
            label,
            spread([one["rate"] for one in theirs]),
            spread([one["rate"] / other["rate"] for one, other in zip(ours, theirs, strict=True)]),
        ]
        for label, theirs in rounds.items()
    ]
    lines = [f"rollcage's workers: {spread([one['workers'] for one in ours], form='.0f')}."]
    if sizes := [one["memory"] for one in ours if "memory" in one]:
        lines.append(f"MiB for each added one: {number(statistics.median(sizes) / _MIB)}.")
    header = ["Loader, and its workers or threads", "Batches per second", "rollcage's multiple of that"]
    return f"## {name}\n\n{table(header, rows)}\n\n{' '.join(lines)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of counting batches, in each round")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one)), flush=True)
        return
    with storage.running() as port:
        for name in options.workloads:
            print(compare(name, port, options), flush=True)


if __name__ == "__main__":
    main()
