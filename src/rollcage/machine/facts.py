"""Reads the part of a machine's profile that takes milliseconds. It starts no process and reads no library."""

from __future__ import annotations

import contextlib
import datetime
import os
import platform
import re
import resource
import shutil
import socket
from pathlib import Path

from rollcage.machine import cgroups, installed
from rollcage.machine.kernel import number, text
from rollcage.records.profile import Profile, Readings

VARIABLES = (
    *("LD_PRELOAD", "LD_LIBRARY_PATH", "GLIBC_TUNABLES", "MALLOC_ARENA_MAX", "MALLOC_CHECK_", "PYTHONMALLOC"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE", "MKL_THREADING_LAYER"),
    *("KMP_DUPLICATE_LIB_OK", "ATEN_CPU_CAPABILITY", "TOKENIZERS_PARALLELISM", "PYTORCH_CUDA_ALLOC_CONF"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SHM_DISABLE"),
    "PYTORCH_ALLOC_CONF",
)
_LONGEST_VALUE = 500
_CPU = {
    "model name": "model",
    "vendor_id": "vendor",
    "stepping": "stepping",
    "microcode": "microcode",
    "flags": "flags",
    "CPU implementer": "vendor",
    "CPU part": "model",
    "Features": "flags",
}
_LIMITS = {
    "open_files": resource.RLIMIT_NOFILE,
    "processes": resource.RLIMIT_NPROC,
    "locked_memory_bytes": resource.RLIMIT_MEMLOCK,
    "stack_bytes": resource.RLIMIT_STACK,
    "address_space_bytes": resource.RLIMIT_AS,
}


def read() -> Profile:
    memory = text("/proc/meminfo")
    return Profile(
        time=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        host=socket.gethostname(),
        cpu=_cpu(),
        memory=_known({"total_bytes": number(memory, "MemTotal"), "swap_bytes": number(memory, "SwapTotal")}),
        system=_system(),
        limits=_limits(),
        counters=counters(),
        environment={name: os.environ[name][:_LONGEST_VALUE] for name in VARIABLES if name in os.environ},
        packages=installed.versions(),
    )


def _known(facts: Readings) -> Readings:
    return {name: value for name, value in facts.items() if value not in (None, "")}


def _cpu() -> Readings:
    found: Readings = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as file:
        for line in file:  # Only the first CPU's entry is read, because the kernel may ask each CPU for its frequency.
            name, colon, value = line.partition(":")
            if not colon:
                break
            if name.strip() in _CPU:
                found[_CPU[name.strip()]] = value.strip()
    return _known(found | {"count": os.cpu_count(), "allowed": len(os.sched_getaffinity(0))})


def _system() -> Readings:
    def matched(pattern: str, path: str) -> str | None:
        found = re.search(pattern, text(path), re.MULTILINE)
        return found[1] if found else None

    glibc = None
    with contextlib.suppress(OSError, ValueError):  # Other C libraries, such as musl, do not have this value.
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ")
    return _known(
        {
            "python": platform.python_version(),
            "kernel": platform.release(),
            "architecture": platform.machine(),
            "distribution": matched(r'^PRETTY_NAME="?([^"\n]*)', "/etc/os-release"),
            "glibc": glibc,
            "nvidia_driver": matched(r"^NVRM version:.*?\s(\d+\.\d+[.\d]*)\s", "/proc/driver/nvidia/version"),
            "overcommit": number(text("/proc/sys/vm/overcommit_memory")),
            "huge_pages": matched(r"\[(\w+)\]", "/sys/kernel/mm/transparent_hugepage/enabled"),
        }
    )


def _limits() -> Readings:
    soft = {name: resource.getrlimit(which)[0] for name, which in _LIMITS.items()}
    found: Readings = {name: None if limit == resource.RLIM_INFINITY else limit for name, limit in soft.items()}
    with contextlib.suppress(OSError):
        found["dev_shm_bytes"] = shutil.disk_usage("/dev/shm").total or None  # A tmpfs of size 0 has no limit.
    return found | _known({"mappings": number(text("/proc/sys/vm/max_map_count"))}) | cgroups.quotas()


def counters() -> dict[str, int]:
    """Count the out-of-memory kills and hardware errors since the machine, or the cgroup, started."""
    found = {
        "cgroup_oom_kills": cgroups.oom_kills(),
        "machine_oom_kills": number(text("/proc/vmstat"), "oom_kill"),
        "corrupted_memory_bytes": number(text("/proc/meminfo"), "HardwareCorrupted"),
    }
    for name, file in (("corrected_memory_errors", "ce_count"), ("uncorrected_memory_errors", "ue_count")):
        counts = [number(text(path)) for path in Path("/sys/devices/system/edac/mc").glob(f"mc*/{file}")]
        found[name] = sum(filter(None, counts)) if set(counts) - {None} else None
    if row := re.search(r"^ *MCE:([ \d]+)", text("/proc/interrupts"), re.MULTILINE):
        found["machine_checks"] = sum(map(int, row[1].split()))
    return {name: count for name, count in found.items() if count is not None}
