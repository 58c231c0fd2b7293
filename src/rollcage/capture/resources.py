"""Reads a process's memory use, limits and settings at the time of a failure."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import re
import shutil
import time

from rollcage.machine import cgroups
from rollcage.machine.kernel import number, text

ALLOWED_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_JOB_ID", "SLURM_PROCID"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM"),
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("LD_PRELOAD", "MALLOC_ARENA_MAX", "PYTHONMALLOC"),
)
_LONGEST_VALUE = 200
_MOST_POINTS = 48
_REST_PER_WALK = 500
"""After measuring unshared memory, which is slow, wait this many times as long before doing so again."""
_ASSUMED_SPARE = 4 << 30
_KILL_WINDOW = 5.0
"""An out-of-memory kill is attributed to a worker if it was counted at most twice this long before its death."""

_STATUS = {"VmRSS": "resident_bytes", "VmHWM": "peak_resident_bytes", "RssAnon": "private_bytes", "Threads": "threads"}
_MAPPED = {"VmSize": "address_space_bytes", "VmPeak": "peak_address_space_bytes", "VmData": "data_bytes"}
_LIMITS = {
    "open files": "open_files_limit",
    "processes": "processes_limit",
    "stack size": "stack_limit_bytes",
    "address space": "address_space_limit_bytes",
    "data size": "data_limit_bytes",
}


class MemoryHistory:
    """Records a process's anonymous memory against its age in seconds, and drops points as it grows older."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._interval = 0.0
        self._kept: list[tuple[float, int]] = []
        self._latest: list[tuple[float, int]] = []
        self._unshared: int | None = None
        self._unshared_due = 0.0
        self._baseline: tuple[int, int] | None = None
        """This has the anonymous and the unshared memory soon after the first batch."""
        self._kills = (cgroups.oom_kills(),) * 2
        self._kills_due = self._started + _KILL_WINDOW

    def sample(self, pid: int, resting: bool = False, has_made_a_batch: bool = False) -> None:
        """Record the process's memory. Unshared memory is slow to measure, so that is skipped while it is `resting`."""
        if not (amount := anonymous_bytes(pid)):
            return
        if (now := time.monotonic()) >= self._kills_due:
            self._kills, self._kills_due = (self._kills[-1], cgroups.oom_kills()), now + _KILL_WINDOW
        is_baseline = has_made_a_batch and self._baseline is None
        if is_baseline or (now >= self._unshared_due and not resting):
            began = time.thread_time()
            self._unshared = unshared_bytes(pid) or self._unshared
            self._unshared_due = now + (time.thread_time() - began) * _REST_PER_WALK
        if is_baseline:
            self._baseline = amount, self._unshared or 0
        point = round(now - self._started, 2), amount
        self._latest = [point]
        if not self._kept or point[0] - self._kept[-1][0] >= self._interval:
            self._kept.append(self._latest.pop())
        if len(self._kept) > _MOST_POINTS:
            self._kept, self._interval = self._kept[::2], 2 * point[0] / _MOST_POINTS

    def growth(self, pid: int) -> int:
        """Measure how much the process has grown since soon after its first batch.

        Pages copied from the parent show only as unshared memory, and those that a stream's worker shares with its
        standby copies only as anonymous memory.
        """
        if self._baseline is None:
            return 0
        return max(0, anonymous_bytes(pid) - self._baseline[0], unshared_bytes(pid) - self._baseline[1])

    def latest_unshared(self, pid: int) -> int:
        """Return the unshared memory as it was last measured, and measure it only if it never was."""
        return unshared_bytes(pid) if self._unshared is None else self._unshared

    @property
    def points(self) -> list[tuple[float, int]]:
        return self._kept + self._latest

    def at_death(self) -> dict[str, int]:
        """Return the last unshared size and the number of recent out-of-memory kills, for an incident's resources."""
        found = {} if self._unshared is None else {"unshared_bytes": self._unshared}
        if (before := self._kills[0]) is not None and (now := cgroups.oom_kills()) is not None:
            found["recent_oom_kills"] = now - before
        return found


def anonymous_bytes(pid: int | str = "self") -> int:
    """Return the resident memory that no file backs, including what is still shared with the parent."""
    pages = text(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if len(pages) > 2 else 0


def unshared_bytes(pid: int | str = "self") -> int:
    """Return the memory that the process's end would free. Unlike the resident size, it grows as pages are copied.

    The kernel walks the page tables for this, which takes milliseconds for each GiB. Before Linux 4.14 it is the
    resident size after all.
    """
    rollup = text(f"/proc/{pid}/smaps_rollup")
    private, anonymous = number(rollup, "Private_Dirty"), number(rollup, "Anonymous")
    return anonymous_bytes(pid) if private is None or anonymous is None else min(private, anonymous)


def mapped_bytes() -> dict[str, int]:
    """Return how much this process has mapped, whether or not it has touched that memory."""
    status = text("/proc/self/status")
    return {name: number(status, field) or 0 for field, name in _MAPPED.items()}


def give_back_free_memory() -> None:
    """Have malloc return its free pages to the kernel, so that they no longer count as used. Only glibc's can."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def open_files() -> int:
    try:
        return len(os.listdir("/proc/self/fd")) - 1
    except OSError:  # No descriptor is left even for the listing.
        return os.sysconf("SC_OPEN_MAX")


def available_bytes() -> int:
    """Return how much memory can still be taken before the machine or the cgroup runs out."""
    return _ASSUMED_SPARE if (spare := cgroups.spare_bytes()) is None else spare


def of_this_process() -> dict[str, int]:
    return gather(text("/proc/self/status"), "") | {"open_files": open_files()}


def environment() -> dict[str, str]:
    allowed = {name: os.environ[name][:_LONGEST_VALUE] for name in ALLOWED_VARIABLES if name in os.environ}
    return {"python": platform.python_version(), "kernel": platform.release(), **allowed}


def gather(status: str, limits: str) -> dict[str, int]:
    """Return the figures in a failed process's /proc files, and those of the cgroup and machine that we share.

    What is unlimited or cannot be read is left out.
    """
    found = {name: number(status, field) for field, name in (_STATUS | _MAPPED).items()}
    limits = limits or text("/proc/self/limits")
    for title, name in _LIMITS.items():
        if soft := re.search(rf"^Max {title} +(\d{{1,20}}) ", limits, re.MULTILINE):
            found[name] = int(soft[1])
    if mask := re.search(r"^Cpus_allowed:\t([0-9a-f][0-9a-f,]*)$", status, re.MULTILINE):
        # The mask may include CPUs that could be plugged in and are not.
        found["allowed_cpus"] = min(int(mask[1].replace(",", ""), 16).bit_count(), os.cpu_count() or 1)
    found["machine_available_bytes"] = number(text("/proc/meminfo"), "MemAvailable")
    with contextlib.suppress(OSError):
        found["dev_shm_size_bytes"], _, found["dev_shm_free_bytes"] = shutil.disk_usage("/dev/shm")
    found["cgroup_used_bytes"], found["cgroup_limit_bytes"] = cgroups.memory()
    found["cgroup_oom_kills"] = cgroups.oom_kills()
    return {name: amount for name, amount in found.items() if amount is not None}
