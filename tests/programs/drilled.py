import contextlib
import os
import types

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from tests.datasets import Augmented, Stream
from tests.support import epochs


class OwnGenerator(Augmented):
    def __init__(self):
        super().__init__()
        self.transforms = [types.SimpleNamespace(rng=np.random.default_rng(0))]

    def __getitem__(self, index):
        return {"index": index, "noise": self.transforms[0].rng.random()}


class Counter(Augmented):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return {"index": index, "calls": self.calls}


class Noise(IterableDataset):
    def __iter__(self):
        return (os.urandom(4) for _ in range(20))


# Each loader is drilled once, so its second run is undisturbed.
loaders = [DataLoader(dataset, 2, num_workers=2) for dataset in (Augmented(), Stream())]
print("same as undisturbed:", *(epochs(loader) == epochs(loader) for loader in loaders))
list(DataLoader(OwnGenerator(), 2, num_workers=2))
list(DataLoader(Counter(), 2, num_workers=2))
with contextlib.suppress(RuntimeError):
    list(DataLoader(Noise(), 2, num_workers=1))
list(DataLoader(range(3)))
