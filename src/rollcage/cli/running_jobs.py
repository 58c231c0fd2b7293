"""Finds the processes on this host that have loaders and use a store, and asks each what its loaders are doing."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollcage.machine import kernel, processes
from rollcage.records import activity, nesting
from rollcage.records.activity import Activity, LoaderActivity

_ANSWER_SECONDS = 3.0
_MOST_BYTES = 16 << 20
_READINGS, _READING_SECONDS = 5, 0.02


def _names() -> set[str]:
    listed = re.findall(rf" @({activity.PREFIX}\w+-\d{{1,9}}-\w+)$", kernel.text("/proc/net/unix"), re.M | re.ASCII)
    return set(listed)


def count_elsewhere(store: Path) -> int:
    """Return how many processes on this host have loaders and use another store."""
    prefix = activity.prefix_for(store)
    return sum(not name.startswith(prefix) for name in _names())


def ask(store: Path) -> Activity:
    """Return what the loaders of the store's jobs are doing, in the order of job, rank and construction."""
    prefix = activity.prefix_for(store)
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(_ask, [name for name in _names() if name.startswith(prefix)]))
    loaders = [loader for answer in answers for loader in answer.loaders]
    loaders.sort(key=lambda one: (one.job, one.rank or 0, one.pid, one.statistics.loader_number))
    return Activity(loaders=loaders, unanswered=sorted(pid for answer in answers for pid in answer.unanswered))


def _ask(name: str) -> Activity:
    pid = int(name.split("-")[-2])
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        try:
            connection.connect(f"\0{name}")
            pid, user = activity.peer_of(connection)
            if os.geteuid() not in (0, user):
                return Activity()
            with connection.makefile("rb") as file:
                line = file.readline(_MOST_BYTES)
        except (TimeoutError, BlockingIOError):  # The second means that earlier requests have filled its queue.
            return Activity(unanswered=[] if processes.ExitWatch(pid).is_over() else [pid])
        except OSError:
            return Activity()
    with contextlib.suppress(ValueError, msgspec.ValidationError):
        nesting.check_json(text := line.decode("ascii"))
        if (answer := msgspec.convert(json.loads(text), Activity)).version <= activity.FORMAT_VERSION:
            # The pids of a process in another namespace would be those of other processes here.
            return Activity(loaders=[_with_states(one) if one.pid == pid else one for one in answer.loaders])
    return Activity(unanswered=[pid] if line else [])


def _with_states(loader: LoaderActivity) -> LoaderActivity:
    """Find out whether each loading worker computes or waits. That is done here, so that it costs the job nothing."""
    loading, computing = [one.pid for one in loader.workers if one.state == "loading"], Counter[int]()
    for _ in range(_READINGS if loading else 0):
        time.sleep(_READING_SECONDS)
        computing.update(filter(processes.is_computing, loading))
    states = {pid: "computing" if computing[pid] > _READINGS / 2 else "waiting" for pid in loading}
    workers = [replace(one, state=states.get(one.pid, one.state)) for one in loader.workers]
    counts = Counter(one.state for one in workers if one.worker is not None)
    numbers = dataclasses.replace(
        loader.statistics, workers_computing=counts["computing"], workers_waiting=counts["waiting"]
    )
    return replace(loader, workers=workers, statistics=numbers)
