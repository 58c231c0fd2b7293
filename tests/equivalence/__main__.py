"""Compares rollcage, disturbed, with torch's undisturbed loader on drawn cases, for as long as it is told to."""

import argparse
import faulthandler
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter

import torch  # noqa: F401  A case may name one of its dtypes.
from hypothesis import given, seed, settings

from rollcage.records import log
from tests.equivalence.cases import Case, cases  # noqa: F401
from tests.equivalence.comparison import compare
from tests.equivalence.data import KINDS
from tests.support import seeded

CASES_PER_SEED = 25
HUNG_AFTER = 300


def check(case, totals):
    log.forget()
    faulthandler.dump_traceback_later(HUNG_AFTER, exit=True)
    try:
        totals.update(compare(case))
    except Exception:
        totals["failures"] += 1
        print(f"FAILED: {case}\n{traceback.format_exc(limit=-3)}", flush=True)
    faulthandler.cancel_dump_traceback_later()


def main():
    parser = argparse.ArgumentParser("python -m tests.equivalence", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="(%(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="the first of a series (%(default)s)")
    parser.add_argument("--case", help="run only this one, as a failure printed it, and show the incidents")
    options, totals = parser.parse_args(), Counter()
    multiprocessing.set_forkserver_preload(["rollcage.supervisor.spawn_launcher", "tests.equivalence.data", "datasets"])
    warnings.simplefilter("ignore")
    if options.case:
        check(eval(options.case), totals)
        return totals["failures"]
    logging.disable()
    end = time.monotonic() + options.minutes * 60
    while time.monotonic() < end:

        @seed(options.seed)
        @settings(seeded(CASES_PER_SEED), derandomize=False)
        @given(cases(list(KINDS), ["fork"] * 5 + ["forkserver"]))
        def check_drawn(case):
            check(case, totals)

        check_drawn()
        print(f"Up to seed {options.seed}:", ", ".join(f"{n:,} {name}" for name, n in totals.items()), flush=True)
        options.seed += 1
    return totals["failures"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["ROLLCAGE_DIR"]:
        sys.exit(bool(main()))
