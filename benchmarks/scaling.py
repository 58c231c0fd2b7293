"""Measures whether the cost per batch stays flat as the dataset and the number of workers grow, beside torch's.

Batches are small and shuffled, so that the loader's own bookkeeping is most of the cost. Workers persist, and each
epoch's first batch is left out, because it pays for the shuffle, which is the sampler's and grows with the dataset. A
last table says how many other batches one slow sample holds up with `in_order=False`.
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict

import torch
from arrays import Rows
from consumer import consume, take
from figures import spread, table

import rollcage

LOADERS = {"rollcage": rollcage.DataLoader, "torch": torch.utils.data.DataLoader}
BATCH_SIZE = 4
"""Batches are small so that even the smallest dataset has many more of them than are prefetched."""
SLOW_EPOCH = 100
"""The epoch has few enough batches that all the others are done long before the slow one."""
SERIES = {
    "Samples": {samples: (samples, 2) for samples in (10**3, 10**5, 10**7)},
    "Workers": {workers: (10**5, workers) for workers in (2, 8, 32, 64)},
}


def cost(kind: type[torch.utils.data.DataLoader], samples: int, workers: int, seconds: float) -> tuple[float, float]:
    """Return the main process's CPU seconds and the wall seconds per batch."""
    dataset = Rows(lambda: torch.randn(128), samples)
    loader = kind(dataset, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True)
    count, cpu, wall, warm_up = 0, 0.0, 0.0, 4 * workers
    while wall < seconds:
        take(batches := iter(loader), warm_up)
        began, cpu_began, warm_up = time.perf_counter(), time.process_time(), 1
        for batch in batches:
            consume(batch)
            count += 1
            if count % workers == 0 and wall + time.perf_counter() - began >= seconds:
                break
        cpu, wall = cpu + time.process_time() - cpu_began, wall + time.perf_counter() - began
    return cpu / count, wall / count


class OneSlow(Rows):
    def __init__(self, slow: int, seconds: float) -> None:
        super().__init__(lambda: torch.randn(128), BATCH_SIZE * SLOW_EPOCH)
        self.slow, self.seconds = slow, seconds

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if index == self.slow:
            time.sleep(self.seconds)
        return super().__getitem__(index), index


def held_up(kind: type[torch.utils.data.DataLoader], workers: int, seconds: float) -> int:
    """Count the batches that arrive only once the slow sample has loaded, apart from its own."""
    dataset = OneSlow(BATCH_SIZE * SLOW_EPOCH // 4, seconds)
    loader = kind(dataset, BATCH_SIZE, num_workers=workers, in_order=False)
    arrivals = [dataset.slow in keys.tolist() for _, keys in loader]
    return SLOW_EPOCH - 1 - arrivals.index(True)


def slow_sample_table(rounds: int, seconds: float) -> str:
    rows = []
    for workers in (2, 8):
        found = {name: [held_up(kind, workers, seconds) for _ in range(rounds)] for name, kind in LOADERS.items()}
        cells = [f"{statistics.median(counts):g} ({min(counts)} to {max(counts)})" for counts in found.values()]
        rows.append([str(workers), *cells, f"None, {'MISSED' if any(found['rollcage']) else 'met'}"])
    title = f"With in_order=False, batches out of {SLOW_EPOCH} that wait behind one sample of {seconds:g} s."
    return f"{title}\n\n{table(['Workers', *LOADERS, 'Target'], rows)}"


def growth(costs: list[float], first: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(costs, first, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7)
    parser.add_argument("--tolerance", type=float, default=1.25, help="the most growth that still counts as flat")
    parser.add_argument("--slow", type=float, default=1, help="seconds that the slow sample takes")
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.slow) <= 0:
        parser.error("--rounds, --seconds and --slow must be above zero")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")

    cases = list(dict.fromkeys(case for series in SERIES.values() for case in series.values()))
    runs = [(name, case) for case in cases for name in LOADERS]
    cpu, wall = defaultdict(list), defaultdict(list)
    for number in range(options.rounds):
        for name, case in reversed(runs) if number % 2 else runs:
            for costs, one in zip((cpu, wall), cost(LOADERS[name], *case, options.seconds), strict=True):
                costs[name, case].append(one)

    print("Microseconds per batch, median (range). CPU is the main process's. Growth is over the first row.")
    columns = [f"{name}, {what}" for name in LOADERS for what in ("CPU", "wall")]
    for title, series in SERIES.items():
        rows, first = [], next(iter(series.values()))
        for size, case in series.items():
            cells = [spread(costs[name, case], 1e6) for name in LOADERS for costs in (cpu, wall)]
            grown = [growth(costs["rollcage", case], costs["rollcage", first]) for costs in (cpu, wall)]
            verdict = f"At most {options.tolerance:g}, {'met' if max(grown) <= options.tolerance else 'MISSED'}"
            rows.append([f"{size:,}", *cells, f"{grown[0]:.2f}, {grown[1]:.2f}", verdict if case != first else ""])
        print("\n" + table([title, *columns, "rollcage's growth (CPU, wall)", "Target"], rows))
    print("\n" + slow_sample_table(options.rounds, options.slow))


if __name__ == "__main__":
    main()
