"""Seeded chaos against an undisturbed run of torch. docs/reliability.md has the method and the figures."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from rollcage.records.words import signal_name
from tests.soak import one_round
from tests.soak.chaos import FATAL, MOVES
from tests.soak.plan import ROUNDS, scaled


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--deaths", type=int, default=sum(one.deaths for one in ROUNDS), help="at least this many in all (%(default)s)"
    )
    parser.add_argument("--jobs", type=int, default=3, help="rounds side by side (%(default)s)")
    parser.add_argument("--only", nargs="+", metavar="ROUND", choices=[one.name for one in ROUNDS])
    options = parser.parse_args()
    chosen = [one for one in ROUNDS if not options.only or one.name in options.only]

    def play(plan):
        result = one_round.run(plan)
        growth = [f"{result.growth[name]:+,}" if result.growth else "too short" for name in ("KiB", "descriptors")]
        counts = [f"{count:,.0f}" for count in (sum(result.deaths.values()), result.batches, result.seconds)]
        cells = [plan.name, *counts, *growth, "FAILED" if result.problems else "passed"]
        print("\n".join([f"| {' | '.join(cells)} |", *result.problems]), flush=True)
        return result

    print("| Round | Deaths | Batches | Seconds | Memory, KiB | Descriptors | |\n|---|--:|--:|--:|--:|--:|---|")
    pool = ThreadPoolExecutor(options.jobs)
    try:
        results = list(pool.map(play, scaled(chosen, options.deaths, options.seed)))
    finally:
        pool.shutdown(cancel_futures=True)
    deaths, stages, landed = (
        sum((Counter(getattr(result, field)) for result in results), Counter())
        for field in ("deaths", "stages", "landed")
    )
    unseen = [name for name in map(signal_name, FATAL) if name not in deaths]
    print(f"\n{deaths.total():,} deaths and {sum(result.batches for result in results):,} batches.")
    print(f"Signals: {len(FATAL) - len(unseen)} of {len(FATAL)}.", *(["Not seen:", *unseen] if unseen else []))
    print(f"Workers added: {sum(one.added for one in results):,}. Removed: {sum(one.removed for one in results):,}.")
    print("Stages:", ", ".join(f"{stage} {count:,}" for stage, count in stages.most_common()))
    print("Moves that landed:", ", ".join(f"{move} {landed[move]:,}" for move in MOVES))
    # A whole run that has left out a signal or a move has not shown what it claims to.
    whole = not options.only and options.deaths >= parser.get_default("deaths")
    return any(result.problems for result in results) or (whole and bool(unseen or set(MOVES) - set(landed)))


sys.exit(main())
