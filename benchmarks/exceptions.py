"""Measures what `skip_exceptions` costs where one JPEG in a hundred is cut short, as a ratio within each round."""

import io
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import rollcage

ROUNDS = 5
EPOCHS = 2


class Photos(torch.utils.data.Dataset):
    def __init__(self, size: int, side: int, share_of_bad: float) -> None:
        Image.effect_noise((side, side), 40).convert("RGB").save(file := io.BytesIO(), "JPEG")
        self.whole, self.size = file.getvalue(), size
        self.bad = set(random.Random(0).sample(range(size), int(size * share_of_bad)))
        self.cpu_seconds = multiprocessing.RawArray("d", size)
        """The processor time of each good sample's latest load."""

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        began = time.thread_time()
        data = self.whole[: len(self.whole) * 9 // 10] if index in self.bad else self.whole
        sample = np.array(Image.open(io.BytesIO(data)).convert("RGB").crop((0, 0, 64, 64)))
        self.cpu_seconds[index] = time.thread_time() - began
        return sample


class PhotosInBulk(Photos):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]


class Timing(NamedTuple):
    seconds: float
    in_loads: float
    """The epoch's length in units of one good sample's load in that same epoch, which cancels the machine's drift."""


def time_epochs(dataset: Photos, listed: tuple[type[Exception], ...], options: dict[str, Any]) -> list[Timing]:
    policy = rollcage.Policy(skip_exceptions=listed, max_bad_samples=len(dataset))
    loader, timings = rollcage.DataLoader(dataset, shuffle=True, policy=policy, **options), []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for _ in loader:
            pass
        seconds = time.perf_counter() - began
        timings.append(Timing(seconds, seconds / statistics.fmean(filter(None, dataset.cpu_seconds))))
        assert set(loader.bad_samples) == dataset.bad
    return timings


def row(what: str, kind: type[Photos], size: int, side: int, **options: Any) -> None:
    options = {"batch_size": 32, "num_workers": 2, **options}
    runs, ratios, clean = [(kind(size, side, 0), ()), (kind(size, side, 0.01), (OSError,))], [], []
    for number in range(ROUNDS):
        step = -1 if number % 2 else 1
        sound, damaged = [time_epochs(*run, options) for run in runs[::step]][::step]
        ratios.append((np.array(sound) / np.array(damaged)).flatten())
        clean.append(size / sound[0].seconds)
    shares = (f"{np.median(one):.2f} ({min(one):.2f} to {max(one):.2f})" for one in np.transpose(ratios))
    print(f"| {what} | {statistics.median(clean):,.0f} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("rollcage").setLevel(logging.ERROR)
    print("| Data | Samples per second with none bad | First epoch | Without drift | Second epoch | Without drift |")
    print("|---|--:|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLCAGE_DIR"] = scratch
        row("30,000 JPEGs of 400 pixels a side", Photos, 30_000, 400)
        row("10,000 of them", Photos, 10_000, 400)
        row("10,000 in batches of 256", Photos, 10_000, 400, batch_size=256)
        row("5,000 without workers", Photos, 5_000, 400, num_workers=0)
        row("10,000 through `__getitems__`", PhotosInBulk, 10_000, 400)
        row("60,000 JPEGs of 64 pixels a side", Photos, 60_000, 64)
