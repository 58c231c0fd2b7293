"""One round: the job under chaos, then torch undisturbed, then the comparison. It prints its result as JSON."""

import os
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec

from tests.soak import family
from tests.soak.chaos import Chaos
from tests.soak.plan import Round
from tests.soak.watch import STUCK_SECONDS, Stuck, Watch

_NOBODY = 65534
_MOST_GROWTH = {"descriptors": 12, "mappings": 24, "threads": 1, "template's descriptors": 4, "template's KiB": 1024}
"""From the second quarter of a round's epochs to the last. The counts swing by this much with the workers alive."""
_KIB_PER_DEATH, _KIB_BESIDES = 1, 4096
"""For the incidents that are kept, and for what malloc holds free for each thread."""
_EXPECTED = ("No space left on device", "Resource temporarily unavailable", "can't start new thread")


class Result(msgspec.Struct):
    problems: list[str] = []
    batches: int = 0
    epochs: int = 0
    deaths: dict[str, int] = {}
    stages: dict[str, int] = {}
    landed: dict[str, int] = {}
    growth: dict[str, int] = {}
    added: int = 0
    removed: int = 0
    seconds: float = 0.0


def run(plan):
    """In a process of its own, with a small disk and without root's freedom from limits, where that can be had."""
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        os.chmod(folder, 0o777)
        (disk := Path(folder, "disk")).mkdir()
        disk.chmod(0o777)
        mount = ["sh", "-c", 'mount -t tmpfs -o size=96m soak "$0" && exec "$@"', disk]
        prefix = _if_possible(["unshare", "-rm" if os.getuid() else "-m", *mount]) + unprivileged()
        command = [*prefix, sys.executable, "-m", __name__, msgspec.json.encode(plan), folder]
        ended = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], check=True)
    return msgspec.json.decode(ended.stdout, type=Result)


def unprivileged():
    """Before a command: as a user whom limits bind. It may read all that root may, as Python may lie in root's home."""
    reads_all = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [] if os.getuid() else _if_possible(["setpriv", f"--reuid={_NOBODY}", *reads_all])


def _if_possible(prefix):
    works = shutil.which(prefix[0]) and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return prefix if works else []


def _forks_can_fail():
    """Not for root, whom the limit on processes does not bind."""
    usual = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (0, usual[1]))
    try:
        return bool(subprocess.run(["true"]).returncode)
    except BlockingIOError:
        return True
    finally:
        resource.setrlimit(resource.RLIMIT_NPROC, usual)


def _play(plan, folder):
    result, disk, began = Result(), folder / "disk", time.monotonic()
    variables = {**os.environ, "ROLLCAGE_DIR": f"{disk}/store", "TMPDIR": str(disk), "HOME": str(disk)}
    can_fail = _forks_can_fail()
    with open(disk / "log", "w") as log:
        job = Watch(plan, folder, folder=folder, stderr=log, env=variables)
    chaos = Chaos(plan, job, folder, disk if disk.is_mount() else None, can_fail)
    try:
        job.await_batches(1)
        # Every move is tried, and `landed` says how often each took effect.
        while job.is_running() and (len(job.events["death"]) < plan.deaths or len(chaos.landed) < len(chaos.moves)):
            chaos.move()
        (folder / "stop").touch()
        if status := job.finish():
            result.problems.append(f"The job ended with status {status}: {_error(job) or _tail(disk)}")
        elif left := _survivors(job):
            result.problems.append(f"These outlived the job: {left}")
    except Stuck:
        os.kill(job.pid, signal.SIGABRT)  # For its stacks.
        time.sleep(5)
        result.problems.append(f"No batch came for {STUCK_SECONDS} s. {_tail(disk)}")
    finally:
        job.close()
    result.problems += _differences(plan, job) + _unsound(job)
    # With scaling, memory goes up and down by 10 MiB from epoch to epoch. A leak would raise the lowest reading too.
    result.growth = _growth(job.resource_use, min if plan.scales else statistics.median)
    most = _MOST_GROWTH | {"KiB": _KIB_BESIDES + _KIB_PER_DEATH * result.growth.get("deaths", 0)}
    if plan.scales and plan.persistent:  # An epoch may end with up to 10 more workers than another.
        most |= {"descriptors": 60, "mappings": 200, "template's descriptors": 30, "KiB": most["KiB"] + 4096}
    result.problems += [
        f"{name} grew by {result.growth[name]}. At each epoch's end: {[use[name] for use in job.resource_use]}"
        for name in most
        if result.growth.get(name, 0) > most[name]
    ]
    result.batches, result.epochs = sum(map(len, job.batches.values())), len(job.resource_use)
    result.deaths, result.stages = (Counter(death[field] for death in job.events["death"]) for field in (0, 1))
    result.added, result.removed = (sum(max(0, sign * by) for (by,) in job.events["scaled"]) for sign in (1, -1))
    if plan.scales and not (result.added and result.removed):
        result.problems.append(f"It added {result.added} workers and removed {result.removed}.")
    result.landed, result.seconds = chaos.landed, time.monotonic() - began
    return result


def _error(job):
    return "".join(text for (text,) in job.events["error"])


def _tail(disk):
    return "The end of its log:\n" + (disk / "log").read_text(errors="replace")[-6000:]


def _survivors(job):
    deadline = time.monotonic() + 10
    while (left := family.members(job.pid)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def _differences(plan, job):
    calm = Watch(plan, "--torch", str(len(job.resource_use)))
    status = calm.finish()
    calm.close()
    problems = [f"torch's run failed: {_error(calm)}"] if status else []
    for loader in range(len(plan.datasets)):
        expected, seen = calm.batches[loader], [one for one in job.batches[loader] if one[0] < len(job.resource_use)]
        if seen != expected:
            at = next((at for at, pair in enumerate(zip(seen, expected, strict=False)) if pair[0] != pair[1]), "end")
            problems.append(f"Loader {loader} gave {len(seen)} batches and torch {len(expected)}; they part at {at}.")
    return problems


def _unsound(job):
    problems = [text for (text,) in job.events["complaint"] if not any(cause in text for cause in _EXPECTED)]
    # No sample and no library is at fault here.
    causes = {verdict[0] for *_, verdict in job.events["death"] if verdict}
    problems += [f"A verdict names {cause}." for cause in causes - {"external-kill", "flaky", "unknown"}]
    if len(job.events["at rest"]) == 2:
        (before,), (after,) = job.events["at rest"]
        kept = {name: after[name] - before[name] for name in before if name != "KiB" and after[name] != before[name]}
        problems += [f"With its loaders gone, the job still holds {kept}."] * bool(kept)
    return problems


def _growth(resource_use, typical):
    """Nothing for a round that is too short to tell."""
    if (quarter := len(resource_use) // 4) < 2:
        return {}
    early, late = resource_use[quarter : 2 * quarter], resource_use[-quarter:]
    return {
        name: round(typical(one[name] for one in late) - typical(one[name] for one in early))
        for name in resource_use[0]
    }


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):  # In the background they start out ignored.
        signal.signal(number, signal.default_int_handler)
    print(msgspec.json.encode(_play(msgspec.json.decode(sys.argv[1], type=Round), Path(sys.argv[2]))).decode())
