"""Measures how long a stream takes to recover from a death early and late, and what being able to do so costs.

usage: streams.py [recovery | cost] [PIPELINE...]
"""

import contextlib
import io
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import rollcage

EARLY, LATE, SIZE, SHARDS = 1_000, 100_000, 120_000, 12
ROUNDS, COST_ROUNDS, COST_SECONDS = 7, 7, 3.0
BATCH, TURN = 32, 40
Hook = Callable[[], None]

RECOVERY = {
    "rollcage.worker.standby.StandbyMaker.after_batch": lambda *arguments: None,
    "rollcage.worker.logged_seeds.LoggedSeeds.begin": lambda *arguments: None,
}
GUARDS = {"rollcage._libraries.LIBRARIES": (), "rollcage.samples": iter}
SETUPS = [
    (rollcage.DataLoader, {}),
    (rollcage.DataLoader, RECOVERY),
    (rollcage.DataLoader, RECOVERY | GUARDS),
    (torch.utils.data.DataLoader, {}),
]


def jpeg() -> bytes:
    Image.effect_noise((64, 64), 40).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def decode(data: bytes, hook: Hook) -> Any:
    hook()
    return np.array(Image.open(io.BytesIO(data)))


def write_shards(folder: Path) -> None:
    picture = jpeg()
    for shard in range(SHARDS):
        with open(folder / f"{shard}.tar", "wb") as file, wds.TarWriter(file) as writer:
            for number in range(shard, SIZE, SHARDS):
                writer.write({"__key__": f"{number:06}", "jpg": picture})


def web(folder: Path, hook: Hook, prefix: str = "", decodes: bool = True) -> Any:
    source = wds.WebDataset(f"{prefix}{folder}/{{0..{SHARDS - 1}}}.tar", shardshuffle=SHARDS).shuffle(1000)
    return source.map(lambda sample: decode(sample["jpg"], hook) if decodes else hook() or len(sample["jpg"]))


class Generator(torch.utils.data.IterableDataset):
    def __init__(self, folder: Path, hook: Hook) -> None:
        self.picture, self.hook = jpeg(), hook

    def __iter__(self) -> Iterator[Any]:
        for _ in rollcage.samples(random.Random().sample(range(SIZE), SIZE)):
            yield decode(self.picture, self.hook)


def hugging_face(folder: Path, hook: Hook, shuffles: bool = False, decodes: bool = True) -> Any:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    files, picture = [folder / f"{shard}.parquet" for shard in range(SHARDS)], jpeg()
    for shard, file in enumerate(files):
        if not file.exists():
            ids = range(shard, SIZE, SHARDS)
            datasets.Dataset.from_dict({"id": ids, "jpg": [picture] * len(ids)}).to_parquet(file, batch_size=1000)
    rows = datasets.load_dataset("parquet", data_files=list(map(str, files)), streaming=True, cache_dir=folder)["train"]
    rows = rows.shuffle(0) if shuffles else rows
    return rows.map(lambda row: {"jpg": decode(row["jpg"], hook) if decodes else hook() or len(row["jpg"])})


PIPELINES: dict[str, Callable[[Path, Hook], Any]] = {
    "generator": Generator,
    "webdataset": web,
    "webdataset-undecoded": lambda folder, hook: web(folder, hook, decodes=False),
    "webdataset-pipe": lambda folder, hook: web(folder, hook, "pipe:cat "),
    "huggingface": hugging_face,
    "huggingface-undecoded": lambda folder, hook: hugging_face(folder, hook, decodes=False),
    "huggingface-shuffled": lambda folder, hook: hugging_face(folder, hook, shuffles=True),
}


def seconds_to_recover(name: str, folder: Path, at: int) -> float:
    """Return how long the loop waits for the batch in which the only worker is killed, at its `at`-th record."""
    calls, armed = iter(range(sys.maxsize)), folder / "armed"

    def kill_once() -> None:
        if next(calls) == at and armed.exists():
            armed.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    armed.touch()
    batches = iter(loader := rollcage.DataLoader(PIPELINES[name](folder, kill_once), BATCH, num_workers=1))
    for _ in range(at // BATCH):
        next(batches)
    began = time.perf_counter()
    next(batches)
    seconds = time.perf_counter() - began
    assert loader.statistics().restarts >= 1
    return seconds


def opened(name: str, folder: Path, kind: Any, turned_off: dict[str, Any]) -> Iterator[Any]:
    """Return the batches of one worker, in which some parts of rollcage are replaced by ones that do nothing."""
    with contextlib.ExitStack() as stack:
        for target, replacement in turned_off.items():
            stack.enter_context(mock.patch(target, replacement))
        next(batches := iter(kind(PIPELINES[name](folder, lambda: None), BATCH, num_workers=1)))
    return batches


def rates(name: str, folder: Path) -> list[float]:
    """Return the records per second of each of `SETUPS`. They take short turns, so that drift cancels."""
    loaders, seconds, turns = [opened(name, folder, *setup) for setup in SETUPS], [0.0] * len(SETUPS), 0
    while seconds[0] < COST_SECONDS and (turns + 2) * TURN * BATCH < SIZE:
        for which in random.sample(range(len(SETUPS)), len(SETUPS)):
            began = time.perf_counter()
            for _ in range(TURN):
                next(loaders[which])
            seconds[which] += time.perf_counter() - began
        turns += 1
    return [turns * TURN * BATCH / one for one in seconds]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def recovery(names: list[str], folder: Path) -> None:
    print("| Pipeline | Seconds after 1,000 | After 100,000 | Ratio of the medians |\n|---|---|---|--:|")
    for name in names:
        early, late = [], []
        for _ in range(2 if name.endswith(("pipe", "shuffled")) else ROUNDS):
            early.append(seconds_to_recover(name, folder, EARLY))
            late.append(seconds_to_recover(name, folder, LATE + random.randrange(5_000)))
        ratio = statistics.median(late) / statistics.median(early)
        print(f"| {name} | {spread(early)} | {spread(late)} | {ratio:.1f} |", flush=True)


def cost(names: list[str], folder: Path) -> None:
    print("| Pipeline | Records per second | Against no copies or seeds | Against no guards either | Against torch |")
    print("|---|--:|---|---|---|")
    for name in names:
        rounds = [rates(name, folder) for _ in range(COST_ROUNDS)]
        own = statistics.median(one[0] for one in rounds)
        shares = (spread([one[0] / one[other] for one in rounds]) for other in range(1, len(SETUPS)))
        print(f"| {name} | {own:,.0f} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("rollcage").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLCAGE_DIR"] = f"{scratch}/store"
        write_shards(Path(scratch))
        for part in (recovery, cost):
            if sys.argv[1:2] in ([], [part.__name__]):
                part(sys.argv[2:] or list(PIPELINES), Path(scratch))
