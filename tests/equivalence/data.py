"""The kinds of dataset. Each is built around a function from a key to its sample."""

import contextlib
import os
import random

import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, get_worker_info

from tests.batch_types import Built
from tests.datasets import FAULTS, draws
from tests.generators import Noise


class Samples:
    """Makes samples and batches. A worker dies when it finds a file in `folder` that is named after its stage."""

    def __init__(self, plan, generators, folder, collate):
        self.built, self.noise, self.folder = Built(plan), Noise(generators), folder
        self.noise.collate.inner = collate

    def reach(self, stage):
        for fault in ("sigkill", "segfault", "exit") if get_worker_info() else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/{stage}-{fault}")
                FAULTS[fault][0]()

    def __call__(self, key):
        sample = key, draws(), self.noise(), self.built[key]
        self.reach("fetch")
        return sample

    def collate(self, samples):
        batch = self.noise.collate(samples)
        self.reach("collate")
        return batch

    def set_up(self, worker):
        self.noise.set_up(worker)
        self.reach("init")


class Indexed(Dataset):
    def __init__(self, samples, size):
        self.samples, self.size = samples, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.samples(index)


class InBulk(Indexed):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class WithWeights(torch.nn.Module, Indexed):
    def __init__(self, samples, size):
        super().__init__()
        self.samples, self.size = samples, size

    def state_dict(self, *arguments, **options):
        os._exit(99)


class FromOneFile(Indexed):
    """Seeks in a file that was opened before the fork. Under torch that is a race, so the reference uses pread."""

    is_reference = False

    def __init__(self, samples, size):
        super().__init__(samples, size)
        (path := samples.folder / "keys").write_bytes(bytes(range(size)))
        self.file = path.open("rb", buffering=0)

    def __getitem__(self, index):
        self.file.seek(index)
        sample = self.samples(index)
        return sample, os.pread(self.file.fileno(), 1, index) if self.is_reference else self.file.read(1)

    def __del__(self):
        self.file.close()


class Stream(IterableDataset):
    def __init__(self, samples, size):
        self.samples, self.size = samples, size

    def share(self):
        """The workers' shares are of uneven length."""
        info = get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return list(range(first, max(0, self.size - 3 * first), step))

    def __iter__(self):
        return map(self.samples, self.share())


class Shuffles(Stream):
    """Counts its epochs, and shuffles with a generator that only the running iterator holds."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        keys, generator = self.share(), random.Random(self.epoch)
        while keys:
            yield self.samples(keys.pop(generator.randrange(len(keys))))


class WithPosition(Stream):
    """Applies a loaded position once, as torchdata asks."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        return self.rest()

    def rest(self):
        for key in self.share()[self.position :]:
            self.position += 1
            yield self.samples(key)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class KeepsLoadedPosition(WithPosition):
    """Starts from a loaded position in every epoch, as Hugging Face's streams do."""

    def __iter__(self):
        self.position = self.start
        return self.rest()


class ResetsAtItsEnd(WithPosition):
    def __iter__(self):
        yield from self.rest()
        self.position = 0

    def load_state_dict(self, state):
        self.position = state["position"]


class OmitsItsBuffer(WithPosition):
    """Its state leaves out the sample that it has read ahead."""

    def rest(self):
        held = []
        for sample in super().rest():
            yield from held
            held = [sample]
        yield from held


def hugging_face(samples, size, shuffles=False):
    import datasets

    stream = datasets.Dataset.from_dict({"key": range(size + 3)}).to_iterable_dataset(num_shards=3)
    return FromRows(stream.shuffle(seed=1, buffer_size=4) if shuffles else stream, samples)


class FromRows(IterableDataset):
    def __init__(self, rows, samples):
        self.rows, self.samples = rows, samples

    def __iter__(self):
        return (self.samples(row["key"]) for row in self.rows)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


MAPS = {
    "indexed": Indexed,
    "in bulk": InBulk,
    "subset": lambda samples, size: Subset(InBulk(samples, size), list(range(size))[::-1]),
    "concatenated": lambda samples, size: ConcatDataset([Indexed(samples, size), Indexed(samples, 2)]),
    "module": WithWeights,
    "one file": FromOneFile,
}
STREAMS = {
    "stream": Stream,
    "shuffles": Shuffles,
    "with position": WithPosition,
    "keeps loaded position": KeepsLoadedPosition,
    "resets at its end": ResetsAtItsEnd,
    "omits its buffer": OmitsItsBuffer,
}
FROM_LIBRARIES = {
    "hugging face": hugging_face,
    "hugging face, shuffled": lambda samples, size: hugging_face(samples, size, shuffles=True),
}
"""Streams that take seconds to import, so only the long run draws them."""
KINDS = MAPS | STREAMS | FROM_LIBRARIES
