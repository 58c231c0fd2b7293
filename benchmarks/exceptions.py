"""Measures what `skip_exceptions` costs where one JPEG in a hundred is cut short, as a ratio within each round."""

import io
import logging
import os
import random
import tempfile
import time
from typing import Any

import numpy as np
import torch
from figures import spread
from PIL import Image

import rollcage

ROUNDS = 5


class Photos(torch.utils.data.Dataset):
    def __init__(self, size: int, side: int, share_of_bad: float) -> None:
        Image.effect_noise((side, side), 40).convert("RGB").save(file := io.BytesIO(), "JPEG")
        self.whole, self.size = file.getvalue(), size
        self.bad = set(random.Random(0).sample(range(size), int(size * share_of_bad)))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        data = self.whole[: len(self.whole) * 9 // 10] if index in self.bad else self.whole
        return np.array(Image.open(io.BytesIO(data)).convert("RGB").crop((0, 0, 64, 64)))


class PhotosInBulk(Photos):
    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]


def seconds_of_an_epoch(dataset: Photos, listed: tuple[type[Exception], ...], options: dict[str, Any]) -> float:
    policy = rollcage.Policy(skip_exceptions=listed, max_bad_samples=len(dataset))
    loader, began = rollcage.DataLoader(dataset, shuffle=True, policy=policy, **options), time.perf_counter()
    for _ in loader:
        pass
    seconds = time.perf_counter() - began
    assert set(loader.bad_samples) == dataset.bad
    return seconds


def row(what: str, kind: type[Photos], size: int, side: int, **options: Any) -> None:
    options = {"batch_size": 32, "num_workers": 2, **options}
    runs, ratios, clean = [(kind(size, side, 0), ()), (kind(size, side, 0.01), (OSError,))], [], []
    for number in range(ROUNDS):
        step = -1 if number % 2 else 1
        sound, damaged = [seconds_of_an_epoch(*run, options) for run in runs[::step]][::step]
        ratios.append(sound / damaged)
        clean.append(size / sound)
    print(f"| {what} | {spread(clean)} | {spread(ratios)} |", flush=True)


if __name__ == "__main__":
    logging.getLogger("rollcage").setLevel(logging.ERROR)
    print("| A first epoch of | Samples per second with none bad | Share of that rate with 1% bad |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLCAGE_DIR"] = scratch
        row("10,000 JPEGs of 400 pixels a side", Photos, 10_000, 400)
        row("The same in batches of 256", Photos, 10_000, 400, batch_size=256)
        row("5,000 of them without workers", Photos, 5_000, 400, num_workers=0)
        row("60,000 JPEGs of 64 pixels a side", Photos, 60_000, 64)
        row("10,000 of 400 pixels, through `__getitems__`", PhotosInBulk, 10_000, 400)
