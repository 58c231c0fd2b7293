"""Loaders to resume, and a training loop. A module of its own, so that a new process can build the same."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DistributedSampler, IterableDataset, Sampler, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from rollcage import Policy
from tests.datasets import Augmented, Passing, Stream, draws, sigkill, unreadable
from tests.support import frozen

EPOCHS = 2


def share(size):
    info = get_worker_info()
    first, step = (info.id, info.num_workers) if info else (0, 1)
    return range(first, size - 5 * first, step)


class Noted(Augmented):
    """Appends each index that it loads to a file."""

    def __init__(self, size, log):
        super().__init__(size)
        self.log = Path(log)

    def __getitem__(self, index):
        with self.log.open("a") as file:
            print(index, file=file)
        return super().__getitem__(index)


class OwnGenerator(Augmented):
    def __init__(self, size):
        super().__init__(size)
        self.generator = np.random.RandomState(7)

    def __getitem__(self, index):
        return index, self.generator.rand()

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class ByEpoch(Augmented):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index + 100 * self.epoch)


class Counted(IterableDataset):
    """A stream with a complete state, in the manner of torchdata's tutorial."""

    def __init__(self, samples):
        self.samples, self.done, self.passes = samples, 0, 0

    def __iter__(self):
        for index in share(len(self.samples))[self.done :]:
            self.done += 1
            yield *self.samples[index], self.passes
        self.done, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        self.done, self.passes = state["done"], state["passes"]


class Buffered(Counted):
    """Its state leaves out the shuffle buffer."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) > 4:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class SkipsOnce(IterableDataset):
    """A loaded state applies to the next `iter()` alone, as in Hugging Face's datasets."""

    def __init__(self, size):
        self.size, self.done, self.skip = size, 0, 0

    def __iter__(self):
        self.done, self.skip = self.skip, 0
        for index in share(self.size)[self.done :]:
            self.done += 1
            yield index, draws()

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.skip = state["done"]


class Cursor:
    """An iterator with a state, whose seed cannot be had in any other way."""

    def __init__(self, keys, seed):
        self.keys, self.seed, self.done = list(keys), seed, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.keys):
            raise StopIteration
        self.done += 1
        return random.Random(self.seed).sample(self.keys, len(self.keys))[self.done - 1]

    def state_dict(self):
        return {"seed": self.seed, "done": self.done}

    def load_state_dict(self, state):
        self.seed, self.done = state["seed"], state["done"]


class Cursors(IterableDataset):
    def __iter__(self):
        return Cursor(share(20), random.getrandbits(32))


class Unrepeatable(Sampler):
    def __iter__(self):
        return Cursor(range(40), os.urandom(8))


class CountsItsPasses(Stream):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return ((*sample, self.passes) for sample in super().__iter__())


class DrawsAsItGoes(Sampler):
    """From the generator that the training loop uses too."""

    def __iter__(self):
        return (int(torch.randint(20, ())) for _ in range(20))


class SeedsItself:
    """A batch sampler that shuffles as `iter()` is called, and counts those calls."""

    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(np.random.default_rng(self.calls).permutation(21).reshape(7, 3))


def torchdatas(name, *arguments, **options):
    from torchdata.stateful_dataloader import sampler

    return getattr(sampler, name)(*arguments, **options)


def sharded_pipe():
    return IterableWrapper(range(20)).shuffle(buffer_size=6).sharding_filter()


def seeded(seed=3):
    return torch.Generator().manual_seed(seed)


SHUFFLED = {"dataset": Augmented(20), "shuffle": True}
SKIPS = Policy(on_bad_sample="skip", skip_exceptions=OSError)
REPLACES = Policy(on_bad_sample="replace", skip_exceptions=OSError)
DATA = {
    "shuffled": lambda folder: SHUFFLED,
    "generator": lambda folder: {**SHUFFLED, "generator": seeded()},
    "unbatched": lambda folder: {"dataset": Augmented(7), "shuffle": True, "batch_size": None},
    "distributed": lambda folder: {"dataset": ByEpoch(40), "sampler": DistributedSampler(range(40), 2, 1)},
    "stateful-dataset": lambda folder: {"dataset": OwnGenerator(20), "shuffle": True, "drop_last": True},
    "lazy-sampler": lambda folder: {"dataset": Augmented(20), "sampler": DrawsAsItGoes()},
    "eager-sampler": lambda folder: {"dataset": Augmented(21), "batch_sampler": SeedsItself(), "batch_size": 1},
    "torchdata-random": lambda folder: {"dataset": Augmented(20), "sampler": torchdatas("RandomSampler", range(20))},
    "torchdata-distributed": lambda folder: {
        "dataset": Augmented(40),
        "sampler": torchdatas("StatefulDistributedSampler", range(40), 2, 0),
    },
    "stream": lambda folder: {"dataset": Stream(22)},
    "counting-stream": lambda folder: {"dataset": CountsItsPasses(22)},
    "stateful-stream": lambda folder: {"dataset": Counted(Augmented(22))},
    "incomplete-state": lambda folder: {"dataset": Buffered(Augmented(22))},
    "skips-once": lambda folder: {"dataset": SkipsOnce(22)},
    "stateful-iterator": lambda folder: {"dataset": Cursors()},
    "datapipe": lambda folder: {"dataset": sharded_pipe()},
    "skipped": lambda folder: {"dataset": Augmented(20, [3, 4, 5, 13], unreadable), "policy": SKIPS},
    "borrowed": lambda folder: {"dataset": Augmented(7, [2, 5], unreadable), "policy": REPLACES, "batch_size": 1},
    "blamed": lambda folder: {"dataset": Augmented(20, [11], sigkill), "shuffle": True},
    "stream-death": lambda folder: {"dataset": Counted(Augmented(22, [7], Passing(sigkill, folder)))},
}
MODES = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def build(kind, case, folder):
    data, mode = case.split(":")
    return kind(**{"batch_size": 3, **MODES[mode], **DATA[data](folder)})


def train(loader, first_epoch=0, checkpoint=lambda epoch, count: None):
    """Everything that the loop sees. `checkpoint` gets the epoch to start from, and how much it has seen."""
    seen = []
    for epoch in range(first_epoch, EPOCHS):
        for part in (loader.sampler, loader.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        for batch in loader:
            seen.append((epoch, frozen(batch), frozen(draws())))  # As dropout does, the loop draws too.
            checkpoint(epoch, len(seen))
        checkpoint(epoch + 1, len(seen))
    return seen
