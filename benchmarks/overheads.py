"""Measures what rollcage costs besides loading: a process's start, the help, a bad sample, and listing a full store.

With the argument `convictions`, it measures only the time that a bad sample takes under each start method.
"""

import ctypes
import itertools
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from figures import spread

import rollcage
from rollcage.records.store import Store


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def row(what: str, seconds: list[float], target: str) -> None:
    print(f"| {what} | {spread(seconds, 1000)} | {target} |", flush=True)


def start_up() -> None:
    def start(environment: dict[str, str]) -> float:
        return timed(lambda: subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True))

    plain = dict(os.environ)
    added = [start({**plain, "ROLLCAGE_RUN": "{}"}) - start(plain) for _ in range(50)]
    row("Added to the start of a Python process under `run`", added, "Under 20")


def help_texts() -> None:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def cost(words: str) -> tuple[float, float]:
        before = used()
        wall = timed(lambda: subprocess.check_output([sys.executable, "-m", "rollcage", *words.split()]))
        return wall, used() - before

    commands = [f"{name} --help" for name in ("run", "show", "why", "scan", "doctor", "compare")]
    costs = {
        words: list(zip(*(cost(words) for _ in range(9)), strict=True)) for words in ["--version", "--help", *commands]
    }
    slowest = max(commands, key=lambda words: statistics.median(costs[words][0]))
    for words in ("--version", "--help", slowest):
        wall, cpu = costs[words]
        row(f"`rollcage {words}`, with {1000 * statistics.median(cpu):.0f} ms of CPU", list(wall), "Under 300")


class Rows(torch.utils.data.Dataset):
    def __init__(self, bad: range) -> None:
        self.bad = bad

    def __len__(self) -> int:
        return 2000

    def __getitem__(self, index: int) -> torch.Tensor:
        if index in self.bad:
            ctypes.string_at(8)
        return torch.zeros(128)


def convictions() -> None:
    """Time the `next()` calls that wait for a bad sample, with nothing but quick batches between two of them."""
    for method in ("fork", "forkserver", "spawn"):
        first, later = [], []
        for _ in range(3):
            bad = range(170, 1200, 170)
            policy = rollcage.Policy(on_bad_sample="replace")
            loader = rollcage.DataLoader(Rows(bad), 32, num_workers=2, multiprocessing_context=method, policy=policy)
            batches = iter(loader)
            waits = [timed(batches.__next__) for _ in range(len(loader))]
            # A worker runs ahead of the loop, so the wait may come some batches before the bad one.
            ends = [2, *(index // 32 + 1 for index in bad)]
            seconds = [sum(waits[start:end]) for start, end in itertools.pairwise(ends)]
            assert sorted(loader.bad_samples) == list(bad)
            first.append(seconds[0])
            later.append(statistics.mean(seconds[1:]))
            del batches
        row(f"The first conviction under {method}", first, "None")
        row(f"Each later one under {method}", later, "Under 3,000")


def listing(folder: Path) -> None:
    store, fullest = Store(folder), next(incident for incident in rollcage.incidents() if not incident.missing)
    for number in range(10_000):
        store.save(msgspec.structs.replace(fullest, id=f"{number:08x}", samples=[number], bad_samples=[number]))
    command, environment = [sys.executable, "-m", "rollcage", "show"], {**os.environ, "ROLLCAGE_DIR": str(folder)}
    seconds = [timed(lambda: subprocess.check_output(command, env=environment)) for _ in range(5)]
    row("`rollcage show` on 10,000 incidents, each with a snapshot", seconds, "About 1,000")


if __name__ == "__main__":
    logging.getLogger("rollcage").setLevel(logging.ERROR)
    print("| Cost | Milliseconds, median (range) | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLCAGE_DIR"] = scratch
        if sys.argv[1:] == ["convictions"]:
            convictions()
            sys.exit()
        start_up()
        help_texts()
        convictions()
        listing(Path(scratch, "many"))
