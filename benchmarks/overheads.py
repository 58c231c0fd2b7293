"""Measures what rollcage costs besides loading: a process's start, the help, a bad sample, and listing a full store.

With the argument `convictions`, it measures only the time that a bad sample takes under each start method. With
`watching`, it measures only what `top`, `statistics()` and the summary on waiting cost a job that nobody looks at.
"""

import ctypes
import hashlib
import itertools
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from figures import spread

import rollcage
from rollcage.loader.record import LoaderRecord
from rollcage.records.store import Store

WATCHED_SECONDS = 120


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


class Decoded(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> int:
        return hashlib.pbkdf2_hmac("sha256", b"", b"", 5000)[0]


def watched_job() -> None:
    """Wait for two busy workers, and print the seconds of CPU of the monitor's thread and of py-spy."""

    def of_children() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    batches = iter(rollcage.DataLoader(Decoded(), 8, num_workers=2))
    began, before = time.monotonic(), of_children()
    while time.monotonic() - began < WATCHED_SECONDS:
        next(batches)
    (monitor,) = (thread for thread in threading.enumerate() if thread.name == "rollcage-monitor")
    print(time.clock_gettime(time.pthread_getcpuclockid(monitor.ident)), of_children() - before)


def watching() -> None:
    """Add up CPU time, because a difference of under 1% in a job's speed is lost in the noise."""
    job = [sys.executable, __file__, "watched-job"]
    for how, prefix in [("by itself", []), ("under `run`", [sys.executable, "-m", "rollcage", "run"])]:
        printed = subprocess.run([*prefix, *job], capture_output=True, text=True, check=True).stdout
        each_second = sum(map(float, printed.split())) / WATCHED_SECONDS
        row(f"CPU in each second for watching a job that waits, {how}", [each_second], "Under 10")

    class Unwatched(LoaderRecord):
        def count_call(self, seconds: float, batches: int) -> None:
            self.seconds_waited += seconds
            self.batches += batches

    def calls(record: LoaderRecord) -> float:
        record.pace.begin_epoch(0, 0.0)
        return timeit.timeit("count(0.0, 1)", number=10**6, globals={"count": record.count_call})

    row(
        "Added to a million batches for that",
        [calls(LoaderRecord("")) - calls(Unwatched("")) for _ in range(5)],
        "Under 200",
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["watched-job"]:
        watched_job()
        sys.exit()
    logging.getLogger("rollcage").setLevel(logging.ERROR)
    print("| Cost | Milliseconds, median (range) | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLCAGE_DIR"] = scratch
        if sys.argv[1:] in (["convictions"], ["watching"]):
            {"convictions": convictions, "watching": watching}[sys.argv[1]]()
            sys.exit()
        start_up()
        help_texts()
        convictions()
        listing(Path(scratch, "many"))
        watching()
