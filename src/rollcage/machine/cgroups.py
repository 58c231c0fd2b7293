"""Reads this process's quotas under cgroup v1 or v2. A limit on any ancestor group applies to the process too."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from rollcage.machine.kernel import number, text
from rollcage.records.profile import Readings

_UNLIMITED = 1 << 62
"""Any limit from here on means none. Where v2 writes "max", v1 writes a number near 2**63."""


def _folders(controller: str, process: Path) -> list[Path]:
    """Return the folder of our cgroup, then those of its visible ancestors, or [] if the controller is not mounted."""
    return _mounted(controller, process, text(process / "cgroup"))


@functools.cache  # This is called whenever a worker starts, and a host may have thousands of mounts.
def _mounted(controller: str, process: Path, membership: str) -> list[Path]:
    groups = dict(re.findall(r"^\d+:([^:]*):(.*)$", membership, re.MULTILINE))
    v1 = next((path for names, path in groups.items() if controller in names.split(",")), None)
    ours = PurePosixPath(v1 or groups.get("", "/"))
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", text(process / "mountinfo"), re.M)
    for root, place, kind, options in reversed(mounts):
        if (kind == "cgroup" and controller in options.split(",")) if v1 else kind == "cgroup2":
            # A container may see the host's path, and have only its own group mounted.
            below = ours.relative_to(root) if ours.is_relative_to(root) and ".." not in ours.parts else PurePosixPath()
            if found := [Path(place, part) for part in (below, *below.parents) if Path(place, part).is_dir()]:
                return found
    return []


def _first(folder: Path, *names: str) -> str:
    return next(filter(None, (text(folder / name) for name in names)), "")


def _memory_limit(folder: Path) -> int | None:
    limit = number(_first(folder, "memory.max", "memory.limit_in_bytes"))
    # Under v1, this value also covers the ancestors that we cannot see.
    inherited = number(text(folder / "memory.stat"), "hierarchical_memory_limit")
    return min((each for each in (limit, inherited) if each is not None and each < _UNLIMITED), default=None)


def _memory_used(folder: Path) -> int | None:
    return number(_first(folder, "memory.current", "memory.usage_in_bytes"))


def _cpus(folder: Path) -> float | None:
    both = text(folder / "cpu.max") or f"{text(folder / 'cpu.cfs_quota_us')} {text(folder / 'cpu.cfs_period_us')}"
    found = re.fullmatch(r"(\d+) ([1-9]\d*)", both)
    return round(int(found[1]) / int(found[2]), 2) if found else None


def quotas(process: Path = Path("/proc/self")) -> Readings:
    """Return the lowest limits on memory, CPUs and processes among our cgroup and its ancestors."""
    found: Readings = {}
    for name, controller, read in (
        ("cgroup_memory_bytes", "memory", _memory_limit),
        ("cgroup_cpus", "cpu", _cpus),
        ("cgroup_processes", "pids", lambda folder: number(text(folder / "pids.max"))),
    ):
        if places := _folders(controller, process):
            found[name] = min((limit for limit in map(read, places) if limit is not None), default=None)
    return found


def usable_cores(process: Path = Path("/proc/self")) -> int:
    """Return how many cores this process can use, given its affinity and its CPU quota."""
    cores, quota = len(os.sched_getaffinity(0)), quotas(process).get("cgroup_cpus")
    return min(cores, max(1, math.ceil(quota))) if isinstance(quota, float) else cores


def memory(process: Path = Path("/proc/self")) -> tuple[int | None, int | None]:
    """Return the memory use and limit of the group with the lowest limit, or our group's use if none has a limit."""
    groups = [(_memory_used(folder), _memory_limit(folder)) for folder in _folders("memory", process)]
    if limited := [group for group in groups if group[1] is not None]:
        # Under v1 a group repeats its ancestor's limit, so the outermost group wins a tie.
        return min(reversed(limited), key=lambda group: group[1] or 0)
    return next((group for group in groups if group[0] is not None), (None, None))


def oom_kills(process: Path = Path("/proc/self")) -> int | None:
    places = _folders("memory", process)
    counts = (number(_first(folder, "memory.events", "memory.oom_control"), "oom_kill") for folder in places)
    return next((count for count in counts if count is not None), None)


class Room(NamedTuple):
    """Says how many more bytes can be used under one limit on memory."""

    spare: int
    limit: int
    owner: Literal["machine", "cgroup"]


def least_room(process: Path = Path("/proc/self")) -> Room | None:
    """Return the room under the limit that would be reached first: that of the machine or of one of our cgroups."""
    rooms, machine = [], text("/proc/meminfo")
    if (available := number(machine, "MemAvailable")) is not None:
        rooms.append(Room(available, number(machine, "MemTotal") or available, "machine"))
    for folder in _folders("memory", process):
        high = number(text(folder / "memory.high"))  # Past this limit, the kernel throttles everything in the group.
        if limits := [limit for limit in (_memory_limit(folder), high) if limit is not None]:
            # The kernel can reclaim the page cache. That includes the active list, which holds most of a dataset's
            # pages from the second epoch on.
            stat, lists = text(folder / "memory.stat"), ("inactive_file", "active_file")
            cache = sum(number(stat, f"total_{name}") or number(stat, name) or 0 for name in lists)
            # It can also reclaim its records of files, which take GiBs after a pass over millions of them.
            cache += number(stat, "slab_reclaimable") or 0
            used = max(0, (_memory_used(folder) or 0) - cache)
            rooms.append(Room(max(0, min(limits) - used), min(limits), "cgroup"))
    return min(rooms, default=None)


def spare_bytes(process: Path = Path("/proc/self")) -> int | None:
    """Return how much more memory can be used before the machine or any of our cgroups runs out."""
    return None if (room := least_room(process)) is None else room.spare
