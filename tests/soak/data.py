"""What the job loads. Every value depends on all the random draws that its worker has made before."""

import os
import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

from tests.datasets import draws
from tests.soak import traps

SIZE = 150


class Samples(Dataset):
    """`folder` holds the traps. Without one, nothing dies and nothing waits."""

    def __init__(self, folder):
        self.folder, self.epoch = folder, 0

    def __len__(self):
        return SIZE

    def init(self, worker):
        draws()
        traps.pass_by(self.folder, "init")

    def __getitem__(self, index):
        values = draws()
        traps.pass_by(self.folder, "fetch")
        if self.folder:
            time.sleep(0.002)
        # The image is large enough to go through the arena.
        return {"key": index + SIZE * self.epoch, "draws": values, "image": torch.rand(8192), "name": f"{index}.png"}

    def collate(self, samples):
        traps.pass_by(self.folder, "collate")
        return default_collate(samples) | {"more": draws()}


class Long(Samples):
    """With an epoch that lasts long enough for workers to be added, and with generators of its own."""

    def __init__(self, folder):
        super().__init__(folder)
        self.unseeded, self.lazy = np.random.default_rng(), None

    def __len__(self):
        return 12 * SIZE

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random(os.getpid())
        if self.folder:
            time.sleep(0.2 if index % 100 == 0 else 0.01)
        return super().__getitem__(index) | {"own": torch.tensor([self.unseeded.random(), self.lazy.random()])}


class Stream(IterableDataset):
    """Of another length in each worker."""

    def __init__(self, folder):
        self.samples = Samples(folder)

    def share(self):
        info = get_worker_info()
        return range(info.id, SIZE - 21 * info.id, info.num_workers)

    def __iter__(self):
        return (self.samples[index] for index in self.share())


class Stateful(Stream):
    """With a generator of its own, which only its state can bring back."""

    def __init__(self, folder):
        super().__init__(folder)
        self.done, self.generator = 0, torch.Generator().manual_seed(1)

    def __iter__(self):
        for index in self.share()[self.done :]:
            self.done += 1
            yield self.samples[index] | {"own": torch.rand(1, generator=self.generator)}
        self.done = 0

    def state_dict(self):
        traps.pass_by(self.samples.folder, "state_dict")
        return {"done": self.done, "generator": self.generator.get_state().numpy()}

    def load_state_dict(self, state):
        self.done = state["done"]
        self.generator.set_state(torch.from_numpy(state["generator"]))


KINDS = {"map": Samples, "long": Long, "stream": Stream, "stateful": Stateful}
