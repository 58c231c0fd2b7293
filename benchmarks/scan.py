"""Measures `rollcage scan`: against bare processes on video files, with guard pages, and on many cheap samples."""

import argparse
import ctypes
import io
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time

import numpy as np
import torch
from arrays import ClipArrays, write_clips
from figures import spread, table
from PIL import Image
from torch.utils.data import Subset

import rollcage


class Cheap:
    def __init__(self, size: int, crashing: int) -> None:
        self.size, self.step = size, size // crashing

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[int, float]:
        if index % self.step == 77:
            ctypes.string_at(8)
        return index, index / 2


class Photos:
    """Decodes a JPEG and normalises it with torch, which allocates several large blocks for each sample."""

    def __init__(self) -> None:
        noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG")
        self.encoded = file.getvalue()

    def __len__(self) -> int:
        return 3000

    def __getitem__(self, index: int) -> torch.Tensor:
        image = np.array(Image.open(io.BytesIO(self.encoded)).resize((224, 224)))
        return (torch.from_numpy(image).permute(2, 0, 1) / 255 - 0.45) / 0.22


class Tokens:
    """Makes only small objects and tensors, which is where guard pages cost most."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens = torch.tensor([len(word) for word in f"sample number {index} of a made-up corpus".split()])
        return {"tokens": tokens, "mask": tokens > 2}


def _decode(clips: Subset, first: int, step: int) -> None:
    for index in range(first, len(clips), step):
        clips[index]


def bare_seconds(clips: Subset, workers: int) -> float:
    began = time.perf_counter()
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=_decode, args=(clips, first, workers)) for first in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return time.perf_counter() - began


def scan_seconds(dataset: object, workers: int, expected: list[int], guard: bool = False) -> float:
    began = time.perf_counter()
    result = rollcage.scan(dataset, workers=workers, guard=guard)
    seconds = time.perf_counter() - began
    if result.bad_samples != expected or result.scanned != len(dataset):
        raise SystemExit(f"the scan is wrong:\n{result}")
    return seconds


def guard_row(name: str, dataset: object, workers: int, rounds: int) -> list[str]:
    ratios = []
    for number in range(rounds):
        seconds = {guard: scan_seconds(dataset, workers, [], guard) for guard in (number % 2 == 1, number % 2 == 0)}
        ratios.append(seconds[True] / seconds[False])
    return [name, spread(ratios), "met" if statistics.median(ratios) <= 3 else "MISSED"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--clips", type=int, default=1200)
    parser.add_argument("--samples", type=int, default=1_600_000)
    options = parser.parse_args()
    logging.getLogger("rollcage").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as os.environ["ROLLCAGE_DIR"]:
        write_clips()
        clips, ratios = Subset(ClipArrays(), range(options.clips)), []
        arms = [lambda: bare_seconds(clips, options.workers), lambda: scan_seconds(clips, options.workers, [])]
        for number in range(options.rounds):
            order = -1 if number % 2 else 1
            bare, scanned = [arm() for arm in arms[::order]][::order]
            ratios.append(bare / scanned)
        verdict = "met" if statistics.median(ratios) >= 0.9 else "MISSED"
        print(f"{options.clips:,} videos, against bare processes: {spread(ratios)}. Target 0.9, {verdict}.\n")
        datasets = {"Videos, PyAV": clips, "JPEG, Pillow and torch": Photos(), "Small tensors": Tokens()}
        rows = [guard_row(name, dataset, options.workers, options.rounds) for name, dataset in datasets.items()]
        print(table(["Samples", "Time with --guard, against a plain scan", "Target 3"], rows), end="\n\n")
        rows = []
        for scale in (1, 10):
            dataset = Cheap(options.samples * scale, 100 * scale)
            seconds = scan_seconds(dataset, options.workers, list(range(77, len(dataset), dataset.step)))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            rows.append([f"{len(dataset):,}", f"{100 * scale:,}", f"{seconds:.1f}", f"{peak:,}"])
        print(table(["Samples", "Crashing, all found", "Seconds", "The parent's peak memory, MiB"], rows))


if __name__ == "__main__":
    main()
