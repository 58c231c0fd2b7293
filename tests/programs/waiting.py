"""A job whose loop waits for its loader. Its arguments are the kind of dataset, the workers and the start method."""

import ctypes
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch

import rollcage


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


class Photos(torch.utils.data.Dataset):
    def __init__(self, kind, size):
        self.kind, self.paths = kind, [f"photos/{number:04}\x1b[2J.jpg" for number in range(size)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if self.kind == "stuck" and index == 5:
            await_file("go on")
        while self.kind == "stuck" and index == 6 and not os.path.exists("go on"):
            sum(range(100_000))
        if self.kind == "slow":
            assert not ctypes.CDLL(None).usleep(1_500_000 if index == 21 else 50_000), "a sleep was interrupted"
        time.sleep(0.5 if self.kind == "left early" and index >= 2 else 0)
        return index


class OneFile(torch.utils.data.Dataset):
    def __init__(self):
        Path("numbers").write_bytes(bytes(range(8)))
        self.file, self.classes = open("numbers", "rb"), ["cat", "dog"]  # noqa: SIM115

    def __len__(self):
        return self.file.seek(0, os.SEEK_END)

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.4)
        assert self.file.read(1) == bytes([index]), "the file's position has moved"
        return index


class Records(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in rollcage.samples(range(16), key="shard/{}.jpg".format):
            if number == 5:
                await_file("go on")
            yield number


def start_slowly(_):
    time.sleep(0.8)


if __name__ == "__main__":
    kind, workers, method = sys.argv[1], int(sys.argv[2]), sys.argv[3] if len(sys.argv) > 3 else None
    if "HANDLES_SIGCHLD" in os.environ:
        signal.signal(signal.SIGCHLD, lambda *_: None)
    if "UNREADABLE" in os.environ:
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    dataset = Records() if kind == "stream" else Photos(kind, 64 * max(1, workers) if kind == "slow" else 16)
    dataset = OneFile() if kind == "one file" else dataset
    options = {"starts": {"worker_init_fn": start_slowly}, "left early": {"persistent_workers": True}}.get(kind, {})
    loader = rollcage.DataLoader(dataset, 2, num_workers=workers, multiprocessing_context=method, **options)
    for _ in range({"starts": 5, "left early": 3}.get(kind, 1)):
        list(itertools.islice(loader, 1 if kind == "left early" else None))
    if kind in ("stuck", "stream"):
        Path("done").touch()
        await_file("end")
