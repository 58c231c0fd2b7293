"""Checks a machine's limits and hardware. A default that most healthy machines have gets at most a note.

Each check yields findings, and a sentence for whatever it could not read.
"""

from __future__ import annotations

import glob
import os
import re
import resource
import shutil
from collections.abc import Iterator

from rollcage.machine import known
from rollcage.machine.kernel import text
from rollcage.records.profile import ERROR, NOTE, WARNING, CheckResult, Profile, Readings
from rollcage.records.words import counted, size

Results = Iterator[CheckResult | str]

_GIB = 1 << 30
_CAP_IPC_LOCK = 1 << 14
_TEST_MEMORY = "Find the module with `sudo ras-mc-ctl --error-count` or in `sudo dmesg`, and have it replaced."


def of(profile: Profile) -> Results:
    """Run every check on a profile of this machine."""
    for check in (_shared_memory, _open_files, _processes, _memory_limits, _cpu_quota, _oom_kills, _hardware):
        yield from check(profile)
    yield from known.faults(profile)


def amount(facts: Readings, name: str) -> float:
    """Return a numeric fact, or infinity if there is no limit or none is known."""
    value = facts.get(name)
    return value if isinstance(value, int | float) else float("inf")


def _shared_memory(profile: Profile) -> Results:
    try:
        total, _, free = shutil.disk_usage("/dev/shm")
    except OSError as error:
        yield f"/dev/shm: {error.strerror}."
        return
    who = "torch's own loader, NCCL and shared tensors use it; rollcage's loader does not."
    enlarge = "docker run --shm-size=8g; in Kubernetes an emptyDir with medium Memory; else "
    enlarge += "sudo mount -o remount,size=8g /dev/shm"
    if 0 < total < min(_GIB, amount(profile.memory, "total_bytes") / 4):
        yield CheckResult(WARNING, "shared-memory", f"/dev/shm holds only {size(total)}. {who}", enlarge)
    elif free < min(total / 10, _GIB):
        seen = f"/dev/shm has only {size(free)} free of {size(total)}. {who}"
        yield CheckResult(WARNING, "shared-memory", seen, "See what dead jobs have left there: ls -lS /dev/shm")


def _open_files(profile: Profile) -> Results:
    if (limit := amount(profile.limits, "open_files")) <= 1024:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        yield CheckResult(
            WARNING if limit < 1024 else NOTE,
            "file-descriptors",
            f"A process may have only {limit:,} open files. torch's own loader takes a descriptor for each tensor "
            "that is in flight or kept.",
            f"ulimit -n {min(hard, 65536)}"
            if hard >= 4096
            else f"The hard limit is {hard:,}, so raise it where the job starts: docker run --ulimit nofile=65536, "
            "or LimitNOFILE=65536 under systemd, or ulimit -n 65536 as root",
        )


def _processes(profile: Profile) -> Results:
    if (limit := amount(profile.limits, "processes")) < 1024:
        root = os.getuid() == 0
        seen = f"This user may have only {limit:,} processes and threads in all."
        seen += " The host's root is exempt, but a rootless container's is not." * root
        yield CheckResult(
            NOTE if root else WARNING, "processes", seen, "ulimit -u 16384, or docker run --ulimit nproc=16384"
        )
    if (limit := amount(profile.limits, "cgroup_processes")) < 1024:
        seen = f"The cgroup may have only {limit:,} processes and threads in all."
        yield CheckResult(WARNING, "processes", seen, "docker run --pids-limit=-1, or TasksMax=infinity under systemd")
    if "cgroup_processes" not in profile.limits:
        yield "The cgroup's limit on processes: its controller is not mounted here."


def _may_lock_any_amount() -> bool:
    """Return whether this process has CAP_IPC_LOCK, as Kubernetes pods that use InfiniBand usually do."""
    found = re.search(r"^CapEff:\s*([0-9a-f]+)$", text("/proc/self/status"), re.MULTILINE)
    return found is not None and bool(int(found[1], 16) & _CAP_IPC_LOCK)


def _memory_limits(profile: Profile) -> Results:
    if (limit := amount(profile.limits, "locked_memory_bytes")) < _GIB:
        rdma = bool(glob.glob("/dev/infiniband/uverbs*"))
        if rdma or limit <= 1 << 16:
            seen = f"A process may lock only {size(limit)} of memory. NCCL needs more over InfiniBand, which this "
            seen += "machine has." if rdma else "machine does not have."
            exempt = _may_lock_any_amount()
            seen += " CAP_IPC_LOCK exempts this process, unless its container is rootless." * exempt
            fix = "ulimit -l unlimited, or docker run --ulimit memlock=-1"
            yield CheckResult(WARNING if rdma and not exempt else NOTE, "locked-memory", seen, fix)
    if (limit := amount(profile.limits, "address_space_bytes")) < 1 << 40:
        seen = f"A process may map only {size(limit)}, and threads and CUDA map far more than they use."
        yield CheckResult(WARNING, "address-space", seen, "ulimit -v unlimited")
    total = amount(profile.memory, "total_bytes")
    if (limit := amount(profile.limits, "cgroup_memory_bytes")) < 0.9 * total:
        seen = f"The cgroup may use {size(limit)} of memory, though `free` shows the machine's {size(total)}."
        fix = "If workers are killed, ask for more: docker run --memory, sbatch --mem, or the pod's limits.memory"
        yield CheckResult(WARNING if limit < 2 * _GIB else NOTE, "memory-limit", seen, fix)
    if "cgroup_memory_bytes" not in profile.limits:
        yield "The cgroup's limit on memory: its controller is not mounted here."


def _cpu_quota(profile: Profile) -> Results:
    if (quota := amount(profile.limits, "cgroup_cpus")) < (allowed := amount(profile.cpu, "allowed")):
        seen = (
            f"The cgroup gets the time of {quota:g} CPUs, but libraries see {allowed} and may start a thread for each."
        )
        fix = f"export OMP_NUM_THREADS={max(1, int(quota))}, and keep num_workers near that"
        yield CheckResult(NOTE, "cpu-quota", seen, fix)
    if "cgroup_cpus" not in profile.limits:
        yield "The cgroup's CPU quota: its controller is not mounted here."


def _oom_kills(profile: Profile) -> Results:
    ours, anywhere = (profile.counters.get(f"{place}_oom_kills") for place in ("cgroup", "machine"))
    fix = "See which with `sudo dmesg -T | grep -i 'killed process'`. If yours, use fewer workers or more memory."
    if count := ours or anywhere:
        where = "in this cgroup" if ours else "somewhere on this machine since it started"
        seen = f"The kernel has killed {counted(count, 'process', 'processes')} for lack of memory {where}."
        yield CheckResult(WARNING if ours else NOTE, "oom-kills", seen, fix)
    elif ours is None and anywhere is None:
        yield "Past out-of-memory kills: the kernel does not show their count."


def _hardware(profile: Profile) -> Results:
    counts = profile.counters
    if count := counts.get("uncorrected_memory_errors"):
        yield CheckResult(
            ERROR, "hardware", f"EDAC has counted {counted(count, 'uncorrected memory error')}.", _TEST_MEMORY
        )
    if count := counts.get("corrected_memory_errors"):
        seen = f"EDAC has counted {counted(count, 'corrected memory error')}. Those harm no data, but a module that "
        yield CheckResult(WARNING, "hardware", seen + "keeps having them may be failing.", _TEST_MEMORY)
    if count := counts.get("corrupted_memory_bytes"):
        yield CheckResult(
            WARNING, "hardware", f"The kernel has marked {size(count)} of memory as corrupted.", _TEST_MEMORY
        )
    if count := counts.get("machine_checks"):
        seen = f"The CPUs have taken {counted(count, 'machine check exception')} since the machine started."
        yield CheckResult(WARNING, "hardware", seen, "Read them with `sudo journalctl -k | grep -i 'hardware error'`.")
    if "corrected_memory_errors" not in counts:
        yield "Memory errors: the kernel shows no EDAC counters, as in a virtual machine or without ECC memory."
    if "hypervisor" in str(profile.cpu.get("flags")).split() and not counts.get("machine_checks"):
        yield "Machine checks: this is a virtual machine, and its host may keep them to itself."
    elif "machine_checks" not in counts:
        yield "Machine checks: the kernel does not show their count."
