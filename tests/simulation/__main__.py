"""`make simulation`: runs seeded worlds under the rules, and prints how often the blame is right, unknown and wrong."""

import argparse
import multiprocessing
import sys
from collections import Counter

from tests.simulation.job import outcome_of
from tests.simulation.world import KINDS, World


def run(seed):
    return (world := World(seed)).kind, seed, *outcome_of(world)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    counts, wrong = {kind: Counter() for kind in KINDS}, []
    with multiprocessing.Pool() as pool:
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.worlds)
        for kind, seed, grade, taken_back in pool.imap(run, seeds, 100):
            counts[kind].update(["worlds", grade, *["taken back"] * bool(taken_back)])
            wrong += [seed] * (grade == "wrong")
    print(
        "| Faults | Worlds | Right | Unknown | Wrong, with a warning | Wrong | Took blame back |",
        "|---" + "|--:" * 6 + "|",
        sep="\n",
    )
    for kind, row in counts.items():
        cells = [
            f"{row[name]:,}" for name in ("worlds", "right", "unknown", "wrong, with a warning", "wrong", "taken back")
        ]
        print(f"| {kind.capitalize()} | {' | '.join(cells)} |")
    if wrong:
        print("The first seeds with a wrong result:", *wrong[:40])
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
