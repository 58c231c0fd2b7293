"""Looks at one round's processes from outside, to measure their memory, choose a worker to kill, and end them."""

import contextlib
import os
import time
from pathlib import Path

import psutil


def _fields(path: str) -> dict[str, int]:
    with contextlib.suppress(OSError):  # Workers come and go.
        rows = (line.split() for line in Path(path).read_text().splitlines())
        return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}
    return {}


def shared_memory() -> int:
    return _fields("/proc/meminfo")["Shmem"]


def memory(root: psutil.Process, shared_before: int) -> int:
    """Return the PSS of a round that this process forked, with three corrections.

    Pages that the round still shares with this process count in full, as they would had it been started afresh. Mapped
    files do not count, because they are the libraries, and their share depends on who else has them mapped. Shared
    memory that nobody maps, such as a batch on its way, is in no PSS but is in the machine's total.
    """
    rollups = [_fields(f"/proc/{process.pid}/smaps_rollup") for process in (root, *root.children(recursive=True))]
    private, mapped = (sum(rollup.get(name, 0) for rollup in rollups) for name in ("Pss_Anon", "Pss_Shmem"))
    own = _fields("/proc/self/smaps_rollup")
    lent = max(0, own["Pss_Anon"] - own["Private_Dirty"])
    return private + lent + max(mapped, shared_memory() - shared_before)


def _is_tracker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline())
    return False


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def workers() -> list[psutil.Process]:
    """Return this process's descendants that have no children. The busiest come first, so idle helpers come last."""
    found, parents = {}, set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if _is_running(process) and not _is_tracker(process):
                parents.add(process.ppid())
                found[process] = sum(process.cpu_times()[:2])
    return sorted((process for process in found if process.pid not in parents), key=found.get, reverse=True)


def end_descendants(seconds: float = 5) -> None:
    """Kill what is left of a round. This process must be a subreaper, so that it also finds the orphans."""
    deadline = time.monotonic() + seconds
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline + 1:
        for process in left:
            # multiprocessing's tracker removes the others' shared-memory files once they are gone, and then exits.
            if not _is_tracker(process) or time.monotonic() > deadline:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                remove_leftovers(pid)


def remove_leftovers(pid: int) -> None:
    """torch unlinks a tensor's file just after creating it, and a kill can come in between."""
    for path in Path("/dev/shm").glob(f"torch_{pid}_*"):
        path.unlink(missing_ok=True)
