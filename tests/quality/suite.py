"""`make quality`: runs every case, or those named, and prints how often the verdict is right, unknown and wrong."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import rollcage
from tests.quality import silent_faults
from tests.quality.cases import CASES, names_the_right_code
from tests.quality.mixtures import MIXTURES
from tests.quality.silent_faults import PIPELINES
from tests.support import can_mount

ROOT = Path(__file__).parents[2]
SMALL_SHM = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$@"', "sh"]


def can_run(name):
    needs = CASES[name]["needs"]
    return needs is None or (platform.machine() == "x86_64" if needs == "x86" else can_mount())


def build_faults(folder):
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", "-pthread", "-o", folder / "libfaults.so", source], check=True)


def verdict_of(name, folder):
    build_faults(folder)
    prefix = SMALL_SHM if CASES[name]["needs"] == "small /dev/shm" else []
    return printed_by([*prefix, sys.executable, "-m", "tests.quality.cases", name, folder], folder)


def outcome_of_mixture(name, folder):
    return printed_by([sys.executable, "-m", "tests.quality.mixtures", name, folder], folder)


def printed_by(command, folder):
    environment = {**os.environ, "ROLLCAGE_DIR": str(folder / "store")}
    return json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def grade(name, verdict):
    truth = CASES[name]
    if verdict["cause"] == truth["cause"] and sorted(verdict["culprits"]) == truth["culprits"]:
        return "right" if names_the_right_code(name, verdict) else "wrong"
    return (
        "unknown" if verdict["cause"] == "unknown" and set(verdict["culprits"]) <= set(truth["culprits"]) else "wrong"
    )


def run_mixtures(names):
    """Print a line for each and then the totals, and return whether any was wrong."""
    counts = Counter()
    for name in names:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            outcome = outcome_of_mixture(name, Path(folder))
        counts[outcome["grade"]] += 1
        print(f"{name:48} {time.monotonic() - began:4.0f} s  {outcome}", flush=True)
    print(f"\nMixtures of two faults: {counts['right']} right, {counts['unknown']} unknown, {counts['wrong']} wrong.")
    return bool(counts["wrong"])


def run_checks(names):
    """Print a line for each pipeline and then a table, and return whether any result was wrong."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    counts, times = {}, {}
    for name in names:
        began, pipeline = time.monotonic(), PIPELINES[name]
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            result = rollcage.check(pipeline.make)
            os.chdir(ROOT)
        times.setdefault(pipeline.about, []).append(seconds := time.monotonic() - began)
        outcome = silent_faults.grade(name, result)
        counts.setdefault(pipeline.about, Counter()).update([outcome, "faulty" if pipeline.kinds else "sound"])
        found = [finding.kind for finding in result.findings]
        print(f"{name:52} {seconds:4.0f} s  {outcome}: {found + result.untested}", flush=True)
    print("\n| Kind | Faulty | Sound | Right | Not tested | Wrong | Most seconds |", "|---" * 7 + "|", sep="\n")
    for kind, count in counts.items():
        cells = [count[key] for key in ("faulty", "sound", "right", "untested", "wrong")]
        print(f"| `{kind}` | {' | '.join(map(str, cells))} | {max(times[kind]):.0f} |")
    return any(count["wrong"] for count in counts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*CASES, *MIXTURES, *PIPELINES]
    parser.add_argument("names", nargs="*", default=everything, help="programs, or the words 'mixtures' and 'checks'")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    grades, times = {}, {}
    mixtures = [name for name in MIXTURES if {name, "mixtures"} & set(arguments.names)]
    checks = [name for name in PIPELINES if {name, "checks"} & set(arguments.names)]
    arguments.names = [name for name in arguments.names if name not in (*MIXTURES, "mixtures", *PIPELINES, "checks")]
    for name in filter(can_run, arguments.names * arguments.rounds):
        began, cause = time.monotonic(), CASES[name]["cause"]
        with tempfile.TemporaryDirectory() as folder:
            verdict = verdict_of(name, Path(folder))
        times.setdefault(cause, []).append(seconds := time.monotonic() - began)
        counts = grades.setdefault(cause, Counter())
        counts.update(
            [result := grade(name, verdict)] + ["proven"] * (result == "right" and verdict["confidence"] == "proven")
        )
        print(f"{name:48} {seconds:4.0f} s  {result}: {verdict['cause']} ({verdict['confidence']})", flush=True)
    print(
        "\n| True cause | Programs | Right | Of those, proven | Unknown | Wrong | Median seconds |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for cause, counts in grades.items():
        programs = sum(CASES[name]["cause"] == cause for name in filter(can_run, arguments.names))
        cells = [programs, *(counts[key] for key in ("right", "proven", "unknown", "wrong"))]
        print(f"| `{cause}` | {' | '.join(map(str, cells))} | {statistics.median(times[cause]):.0f} |")
    has_wrong_mixture = run_mixtures(mixtures * arguments.rounds)
    has_wrong_check = run_checks(checks * arguments.rounds)
    return has_wrong_mixture or has_wrong_check or any(counts["wrong"] for counts in grades.values())


if __name__ == "__main__":
    sys.exit(main())
