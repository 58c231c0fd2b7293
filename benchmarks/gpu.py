"""Measures the batches per second that reach the GPU with `pin_memory=True`, for rollcage, torch and the limit.

Rounds alternate. Each starts new workers, lets them warm up, and then counts batches for a fixed time. Every tensor is
sent with `non_blocking=True`, and the clock stops only once the GPU has it all. The limit sends batches that are pinned
already, with no loader.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from figures import spread, table
from torch.utils.data import Dataset, default_collate

import rollcage

WORKLOADS = {
    "image-batches": (lambda: torch.randn(3, 224, 224), 64),
    "token-dicts": (lambda: {name: torch.randint(30_000, (512,)) for name in ("input_ids", "mask", "labels")}, 32),
    "small-tensors": (lambda: torch.randn(128), 32),
}
LOADERS = {"torch": torch.utils.data.DataLoader, "rollcage": rollcage.DataLoader}
WARM_TURNS = 8


class Round(NamedTuple):
    rate: float
    fixed_seconds: float


class Rows(Dataset):
    """Gives samples that cost next to nothing to make, so that moving the batches is the limit."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.samples = [make() for _ in range(64)]

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> object:
        return self.samples[index % 64]


def tensors_in(batch: object) -> list[torch.Tensor]:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


def send(batches: Iterator[object], count: int) -> None:
    for batch in itertools.islice(batches, count):
        for tensor in tensors_in(batch):
            tensor.to("cuda", non_blocking=True)


def rate(batches: Iterator[object], turn: int, seconds: float) -> float:
    count, began = 0, time.perf_counter()
    behind = torch.cuda.Event()
    while time.perf_counter() - began < seconds:
        send(batches, turn)  # Workers finish in step, so a part of a turn would skew the count.
        count += turn
        behind.synchronize()  # Stay at most two turns ahead of the GPU, or the limit would queue minutes of work.
        behind.record()
    torch.cuda.synchronize()
    return count / (time.perf_counter() - began)


def measure(kind: str, dataset: Rows, batch_size: int, workers: int, seconds: float) -> Round:
    began = time.perf_counter()
    if kind == "limit":
        ready = [default_collate(dataset.samples[:batch_size]) for _ in range(workers)]
        batches = itertools.cycle([dict(enumerate(map(torch.Tensor.pin_memory, tensors_in(one)))) for one in ready])
    else:
        batches = iter(LOADERS[kind](dataset, batch_size, num_workers=workers, pin_memory=True))
    send(batches, WARM_TURNS * workers)
    torch.cuda.synchronize()
    warming = time.perf_counter() - began
    result = rate(batches, workers, seconds)
    began = time.perf_counter()
    del batches
    return Round(result, warming + time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.workers} workers; median (range)\n")
    kinds = [*LOADERS, "limit"]
    speeds, fixed_costs = [], []
    for name in options.names or WORKLOADS:
        make, batch_size = WORKLOADS[name]
        dataset = Rows(make)
        rounds: dict[str, list[Round]] = {kind: [] for kind in kinds}
        for number in range(options.rounds):
            for kind in reversed(kinds) if number % 2 else kinds:
                rounds[kind].append(measure(kind, dataset, batch_size, options.workers, options.seconds))
        rates = {kind: [one.rate for one in rounds[kind]] for kind in kinds}
        cells = [spread(rates[kind], form=",.0f") for kind in kinds]
        for kind, form in ("torch", ".1f"), ("limit", ".0%"):
            cells.append(spread([a / b for a, b in zip(rates["rollcage"], rates[kind], strict=True)], form=form))
        speeds.append([name, *cells])
        fixed_costs.append([name, *(spread([one.fixed_seconds for one in rounds[kind]]) for kind in LOADERS)])
    print(table(["Batches per second", *kinds, "rollcage / torch", "rollcage / limit"], speeds), end="\n\n")
    print(table([f"Seconds to start, deliver {WARM_TURNS * options.workers} batches and close", *LOADERS], fixed_costs))


if __name__ == "__main__":
    main()
