"""Measures rollcage's loader beside its peers and beside the limit, in alternating rounds.

It prints the tables as Markdown, and writes them and a chart to a folder.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chart
import msgspec
import tables
from figures import Request, Results, Round
from setups import BASELINE, SETUPS
from workloads import WORKLOADS

_OUT = Path(__file__).parents[1] / "build" / "benchmark"
_PROBED_ROUNDS = 3
"""Memory and recovery are measured in only this many rounds, to save time."""


class Host:
    """Starts a `host.py` process for one loader, and sends it requests."""

    def __init__(self, loader: str, scratch: str, verbose: bool) -> None:
        self._log = Path(scratch, f"{loader}.log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("host.py"), loader],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if verbose else log,
                env={**os.environ, "TMPDIR": scratch, "ROLLCAGE_DIR": str(Path(scratch, "incidents"))},
                start_new_session=True,  # Ctrl-C reaches only us, and we end each host in order.
            )

    def reply(self) -> Round:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"The process for {self._log.stem} ended.\n{self._log.read_text()[-2000:]}")
        return msgspec.json.decode(line, type=Round)

    def measure(self, request: Request) -> Round:
        self._process.stdin.write(msgspec.json.encode(request) + b"\n")
        self._process.stdin.flush()
        return self.reply()

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()


def compare(name: str, hosts: dict[str, Host], options: argparse.Namespace) -> dict[str, list[Round]]:
    try:
        if prepare := WORKLOADS[name].prepare:
            prepare()
    except ModuleNotFoundError as error:
        return {loader: [Round(problem=f"not installed: {error.name}")] for loader in hosts}
    found: dict[str, list[Round]] = {loader: [] for loader in hosts}
    for number in range(options.rounds):
        for loader in reversed(hosts) if number % 2 else hosts:
            if any(one.problem for one in found[loader]):
                continue
            probe = number < _PROBED_ROUNDS and not options.speed_only
            # Each kill of a loader that hangs would cost the whole time limit again.
            kill = probe and not any(one.no_recovery for one in found[loader])
            request = Request(name, options.workers, options.seconds, probe, kill, options.patience)
            found[loader].append(hosts[loader].measure(request))
    return found


def conditions(options: argparse.Namespace) -> str:
    versions = []
    for package in dict.fromkeys(SETUPS[loader].package for loader in options.loaders):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return (
        f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, {', '.join(versions)}.\n"
        f"Workers: {options.workers}. Rounds: {options.rounds}, of {options.seconds:g} s. "
        "Each figure is a median, with its range."
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, choices in (("--workloads", WORKLOADS), ("--loaders", SETUPS)):
        words = f"any of {', '.join(choices)}"
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices), metavar="NAME", help=words)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4, help="an even number gives both orders equal weight")
    parser.add_argument("--seconds", type=float, default=0.5, help="of counting batches, in each round")
    parser.add_argument("--patience", type=float, default=2, help="seconds that a loader has to recover from a kill")
    parser.add_argument("--speed-only", action="store_true", help="leave out memory and recovery")
    parser.add_argument("--out", type=Path, default=_OUT, metavar="FOLDER", help="for throughput.md and throughput.svg")
    parser.add_argument("--verbose", action="store_true", help="show what the loaders print")
    options = parser.parse_args()
    if min(options.workers, options.rounds, options.seconds, options.patience) <= 0:
        parser.error("--workers, --rounds, --seconds and --patience must be above zero")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")
    options.workloads = list(dict.fromkeys(options.workloads))
    options.loaders = [loader for loader in SETUPS if loader in options.loaders]
    return options


def write(results: Results, options: argparse.Namespace) -> None:
    print(text := f"{conditions(options)}\n\n{tables.markdown(results)}")
    (options.out / "throughput.md").write_text(text + "\n")
    picture = options.out / "throughput.svg"
    if BASELINE in options.loaders:
        picture.write_text(chart.svg(results, options.workers))
    else:
        picture.unlink(missing_ok=True)  # An earlier run's chart would be mistaken for this one's.
        print(f"No chart: it is in multiples of {BASELINE}'s rate, so add that to --loaders.", file=sys.stderr)
    print(f"Written to {options.out}", file=sys.stderr)


def main() -> None:
    options, began = parse(), time.monotonic()
    results: Results = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        tempfile.tempdir = scratch  # The workloads write their files here, and the hosts look for them here.
        hosts = {
            loader: stack.enter_context(contextlib.closing(Host(loader, scratch, options.verbose)))
            for loader in options.loaders
        }
        for host in hosts.values():
            host.reply()  # Nothing is timed while another host is still importing.
        for name in options.workloads:
            results[name] = compare(name, hosts, options)
            print(f"{name} done after {time.monotonic() - began:.0f} s", file=sys.stderr)
    write(results, options)
    if any(rounds[-1].failed for by_loader in results.values() for rounds in by_loader.values()):
        sys.exit("Some rounds failed: see 'Missing figures' above. --verbose shows what the loaders printed.")


if __name__ == "__main__":
    main()
