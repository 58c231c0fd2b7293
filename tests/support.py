import contextlib
import dataclasses
import io
import random
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch
from hypothesis import HealthCheck, Phase, settings

from rollcage.records.store import Store

START_METHODS = ["fork", "forkserver", "spawn"]
PROGRAMS = Path(__file__).with_name("programs")
ISOLATED = ["unshare", "-rnpf", "--mount-proc", "--kill-child", sys.executable, str(PROGRAMS / "loopback_only.py")]
"""A prefix that gives a command no network but loopback, and ends all its processes when it ends."""


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def eventually(condition, seconds=30):
    """Poll until the condition holds or the time is up, and return its last result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def generator_states():
    return random.getstate(), frozen(np.random.get_state()), frozen(torch.get_rng_state())


def frozen(thing):
    """A value that is equal for two batches only if their types, shapes, strides and bits are."""
    if isinstance(thing, torch.Tensor):
        if thing.layout is torch.sparse_coo:
            return "coo", thing.shape, thing.is_coalesced(), frozen(thing._indices()), frozen(thing._values())
        if thing.layout is not torch.strided:
            return str(thing.layout), frozen(thing.to_dense())
        if thing.is_nested:
            return "nested", frozen(thing.unbind())
        flat = torch.empty(thing.numel(), dtype=thing.dtype).copy_(thing.detach().reshape(-1))
        bits = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return type(thing), thing.dtype, thing.shape, thing.stride(), thing.storage_offset(), thing.requires_grad, bits
    if isinstance(thing, np.ndarray):
        bits = frozen(thing.tolist()) if thing.dtype.hasobject else thing.tobytes()
        return type(thing), thing.dtype, thing.shape, thing.strides, thing.flags.writeable, bits
    if dataclasses.is_dataclass(thing):
        return type(thing), frozen(vars(thing))
    if hasattr(thing, "to_dict"):  # PyG's
        return type(thing).__name__, frozen(thing.to_dict())
    if isinstance(thing, Mapping):
        return type(thing), [(key, frozen(value)) for key, value in thing.items()]
    if isinstance(thing, list | tuple):
        return type(thing), [frozen(item) for item in thing]
    return type(thing), thing


def epochs(loader, count=1, seed=0):
    seed_everything(seed)
    return [[frozen(batch) for batch in loader] for _ in range(count)]


def reloaded(state):
    """The state as it comes back from a checkpoint, under torch's safe loading."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def processes_of(batches):
    """The present process of each of an iterator's workers, or None for one that has none."""
    dispatcher = getattr(batches, "_dispatcher", None)
    return [dispatcher._processes.by_worker.get(worker) for worker in dispatcher.workers] if dispatcher else []


def keys_in(loader):
    """For a dataset whose samples start with their own index."""
    return [batch[0].tolist() for batch in loader]


@contextlib.contextmanager
def open_files_limited_to(limit):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def can_mount():
    return shutil.which("unshare") and subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0


def run_program(name, *arguments, prefix=(), **options):
    command = [*prefix, sys.executable, str(PROGRAMS / name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def run_rollcage(*arguments, **options):
    command = [sys.executable, "-m", "rollcage", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


ROLLCAGE = [sys.executable, "-m", "rollcage"]


def run_job(*command, flags=(), prefix=(), **options):
    """Under `rollcage run`. A command that starts with the name of one of our programs runs that."""
    if str(command[0]).endswith(".py"):
        command = sys.executable, PROGRAMS / command[0], *command[1:]
    words = [*prefix, *ROLLCAGE, "run", *flags, "--", *command]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=200, **options)


def stored(store):
    incidents, problems = Store(store).load()
    assert problems == []
    return incidents


def functions(stack):
    return [frame.function for frame in stack]
