"""Works out how much of this host one rank of a job may use."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from rollcage.machine import cgroups
from rollcage.machine.kernel import text

_RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
)
"""These are set by torchrun, Ray Train and DeepSpeed, by Open MPI, by MPICH, and by Slurm's srun."""


def ranks_on_host(environment: Mapping[str, str], ranks_in_group: int, gpus: int) -> int:
    """Return how many ranks share this host. If no launcher says so, take it to be one for each GPU, or else all."""
    for name in _RANKS_ON_HOST:
        if (found := re.match(r"[1-9]\d*", environment.get(name, ""))) and int(found[0]) > 1:
            return int(found[0])
        if found and name == "LOCAL_WORLD_SIZE":
            return 1
    given = environment.get("WORLD_SIZE", "")
    ranks = max(1, ranks_in_group, int(given) if given.isdecimal() else 1)
    return min(ranks, gpus or ranks)


def cores(ranks: int) -> float:
    """Return this rank's share of the cores. One that is bound to fewer cores than its share gets those."""
    quota = cgroups.quotas().get("cgroup_cpus")
    own, of_host = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    of_job = min(of_host, quota) if isinstance(quota, float) else of_host
    # Ranks with an affinity may have those cores each, or all the same ones. Only the first fits into the host.
    return min(own if own * ranks <= of_host and _is_bound_alone() else own / ranks, of_job / ranks)


def _is_bound_alone() -> bool:
    """Return whether this process has fewer cores than the one that started it, as when a launcher binds each rank."""
    try:
        return os.sched_getaffinity(0) < os.sched_getaffinity(os.getppid())
    except OSError:
        return False


def seconds_queued(pid: int) -> float:
    """Return how long a process's main thread has waited for a core so far, or 0 if the kernel does not say."""
    fields = text(f"/proc/{pid}/schedstat").split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0
