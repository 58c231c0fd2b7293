"""Datasets that really crash. They live in a module of their own so that spawned workers can import them."""

import ctypes
import mmap
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info


def segfault():
    ctypes.string_at(8)


def bus_error():
    with tempfile.TemporaryFile() as file:
        file.truncate(mmap.PAGESIZE)
        mapped = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        file.truncate(0)
        mapped[0]


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def hard_exit():
    os._exit(3)


def hang():
    threading.Event().wait()


def hang_holding_the_gil():
    while True:
        ctypes.PyDLL(None).pause()


def double_free():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.malloc(40))
    libc.free(block)
    libc.free(block)


def unreadable():
    raise OSError("truncated image")


FAULTS = {
    "segfault": (segfault, "crash", "SIGSEGV"),
    "abort": (os.abort, "crash", "SIGABRT"),
    "bus-error": (bus_error, "crash", "SIGBUS"),
    "sigkill": (sigkill, "killed", "SIGKILL"),
    "exit": (hard_exit, "exit", None),
    "hang": (hang, "hang", None),
}


class Passing:
    """Calls `fault` only the first few times for each name, counted over all processes."""

    def __init__(self, fault, folder, times=1):
        self.fault, self.folder, self.times = fault, Path(folder), times

    def __call__(self, name="fault"):
        for number in range(self.times):
            try:
                (self.folder / f"{name}-{number}").touch(exist_ok=False)
            except FileExistsError:
                continue
            self.fault()


def draws():
    """From all three generators, including the normal deviates that they keep in reserve."""
    values = [random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn(), torch.randn(1).item()]
    return torch.tensor(values, dtype=torch.float64)


class Augmented(Dataset):
    """Samples are (index, random draws). Those in `bad` call `fault` first."""

    def __init__(self, size=24, bad=(), fault=segfault):
        self.size, self.bad, self.fault, self.offset = size, set(bad), fault, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        values = draws()
        if index in self.bad:
            self.fault()
        return index + self.offset, values


class InBulk(Augmented):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(IterableDataset):
    """Each worker's share of `Augmented`, of uneven length."""

    def __init__(self, size=24, bad=(), fault=segfault):
        self.samples = Augmented(size, bad, fault)

    def share(self):
        info = get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return range(first, max(0, len(self.samples) - 5 * first), step)

    def __iter__(self):
        return (self.samples[index] for index in self.share())


class Images(Dataset):
    """Large enough to be leased, with every value telling the index."""

    def __init__(self, size, shape=(64, 256)):
        self.size, self.shape = size, shape

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full(self.shape, float(index))


class Pids(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, os.getpid(), torch.zeros(20_000)


class FailsToCollate:
    """Fails on a batch that holds all of `together`."""

    def __init__(self, together, fault=segfault):
        self.together, self.fault = set(together), fault

    def __call__(self, samples):
        if self.together <= {sample[0] for sample in samples}:
            self.fault()
        return default_collate(samples)


class FailsToSend:
    """Part of a batch that calls `fault` as it is pickled, and arrives as a plain int."""

    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        self.fault()
        return int, ()


class Staged(Augmented):
    """Calls `fault(worker id)` at one stage, in the third batch of each of `targets`. Batches are of 2."""

    def __init__(self, stage, fault, targets, folder):
        super().__init__(size=40)
        self.stage, self.passing, self.targets, self.folder = stage, fault, targets, Path(folder)

    def reach(self, stage):
        if stage == self.stage and (worker := get_worker_info().id) in self.targets:
            self.passing(worker)

    def init(self, worker):
        draws()
        signal.signal(signal.SIGUSR1, lambda *_: self.reach("idle"))
        (self.folder / f"pid-{worker}").write_text(str(os.getpid()))
        self.reach("init")

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index in (9, 11):
            self.reach("fetch")
        return sample

    def collate(self, samples):
        third = samples[-1][0] in (9, 11)
        if third:
            self.reach("collate")
        return default_collate(samples), draws(), FailsToSend(lambda: third and self.reach("send"))


class StagedStream(Staged, IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(self.size) if index // 2 % 2 == get_worker_info().id)
