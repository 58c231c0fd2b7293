"""Measures how much each worker grows while it reads a dataset of 3 million Python objects. Needs Python 3.12."""

import os
import sys
import time

import torch
from figures import spread

import rollcage
from rollcage.capture.resources import unshared_bytes

ROUNDS = 3
TABLES = {
    "3,000,000 paths": lambda: [f"/data/images/train/{number:09}.jpg" for number in range(3_000_000)],
    "500,000 dicts of 6 objects": lambda: [
        {"path": f"/data/{number}.jpg", "box": [number + 0.25, number + 0.5], "label": number + 1000}
        for number in range(500_000)
    ],
}


class Records(torch.utils.data.Dataset):
    def __init__(self, table: list[object]) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> int:
        return len(str(self.table[index]))


def epoch(kind: type, dataset: Records) -> tuple[float, float, float]:
    """Return the private bytes of the larger worker at the end, and the seconds to the first and the last batch."""
    began = time.perf_counter()
    batches = iter(kind(dataset, 1000, shuffle=True, num_workers=2, collate_fn=pid_of_worker))
    pids = {next(batches), next(batches)}
    first = time.perf_counter() - began
    for _ in range(len(batches) - 3):
        next(batches)
    return max(map(unshared_bytes, pids)), first, time.perf_counter() - began


def pid_of_worker(_: object) -> int:
    return os.getpid()


if __name__ == "__main__":
    if sys.version_info < (3, 12):
        print("Copy-on-read is not measured, because its cure needs Python 3.12.")
        sys.exit()
    columns = "MiB of a worker under torch | Under rollcage | Seconds more to start | Multiple of torch's time"
    print(f"| Dataset | {columns} |\n|---|---|---|---|---|")
    for name, make in TABLES.items():
        dataset = Records(make())
        rounds = [
            [epoch(kind, dataset) for kind in (torch.utils.data.DataLoader, rollcage.DataLoader)] for _ in range(ROUNDS)
        ]
        cells = [
            spread([theirs[0] / 2**20 for theirs, _ in rounds]),
            spread([ours[0] / 2**20 for _, ours in rounds]),
            spread([ours[1] - theirs[1] for theirs, ours in rounds]),
            spread([ours[2] / theirs[2] for theirs, ours in rounds]),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
