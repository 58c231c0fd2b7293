"""Jobs with two faults at once. `python -m tests.quality.mixtures NAME FOLDER` runs one and prints its grade."""

import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import Dataset

import rollcage
from tests.datasets import Passing, segfault, unreadable

SIZE, EPOCHS, OUTAGE_SECONDS = 480, 2, 4
CRASHES, RAISES, SLOW, KILLED = {37, 301}, {90, 91, 350}, 200, {20, 150, 420}
CAUSES = {
    "crashing-samples": {"bad-sample"},
    "raising-samples": {"bad-sample"},
    "random-crashes": {"flaky"},
    "kills": {"external-kill"},
    "slow-sample": set(),
    "whole-outage": set(),
    "partial-outage": set(),
    "outage-of-exceptions": set(),
}
"""The causes that a verdict may name for each fault, besides `unknown`."""
MIXTURES = [
    "+".join(pair) for pair in itertools.combinations(CAUSES, 2) if not all("outage" in fault for fault in pair)
]


class Faulty(Dataset):
    def __init__(self, faults, folder):
        self.faults, self.began = faults, folder / "outage"
        self.kill = Passing(lambda: os.system(f"kill -{signal.SIGKILL:d} {os.getpid()}"), folder)
        self.stall = Passing(lambda: time.sleep(60), folder)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        time.sleep(0.001)
        if self.began.exists() and time.time() < self.began.stat().st_mtime + OUTAGE_SECONDS:
            self._during_the_outage(index)
        if "crashing-samples" in self.faults and index in CRASHES:
            segfault()
        if "raising-samples" in self.faults and index in RAISES:
            unreadable()
        if "random-crashes" in self.faults and random.SystemRandom().random() < 0.005:
            os.abort()
        if "kills" in self.faults and index in KILLED:
            self.kill(f"kill-{index}")
        if "slow-sample" in self.faults and index == SLOW:
            self.stall("stall")
            time.sleep(1)
        return index

    def _during_the_outage(self, index):
        if "whole-outage" in self.faults or ("partial-outage" in self.faults and index % 5 == 0):
            segfault()
        if "outage-of-exceptions" in self.faults and index % 2:
            unreadable()


def main(name, folder):
    faults = name.split("+")
    bad = (CRASHES if "crashing-samples" in faults else set()) | (RAISES if "raising-samples" in faults else set())
    dataset, seen, has_finished = Faulty(faults, folder), set(), True
    torch.manual_seed(0)
    policy = rollcage.Policy(skip_exceptions=(OSError,), max_bad_samples=50, hang_timeout=3)
    loader = rollcage.DataLoader(dataset, 8, shuffle=True, num_workers=2, policy=policy)
    try:
        for number, batch in enumerate(itertools.chain.from_iterable([loader] * EPOCHS)):
            seen.update(batch.tolist())
            if number == 20:
                dataset.began.touch()
    except (rollcage.WorkerError, OSError):
        has_finished = False
    incidents = rollcage.incidents()
    verdicts = [incident.verdict for incident in incidents if incident.verdict]
    blamed = {key for one in incidents for key in one.bad_samples} | {key for one in verdicts for key in one.culprits}
    causes = {verdict.cause for verdict in verdicts}
    is_wrong = blamed - bad or causes - {"unknown"}.union(*map(CAUSES.get, faults))
    is_right = has_finished and blamed == bad and seen == set(range(SIZE)) - bad
    grade = "wrong" if is_wrong else "right" if is_right else "unknown"
    print(json.dumps({"grade": grade, "blamed": sorted(blamed), "causes": sorted(causes), "incidents": len(incidents)}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
