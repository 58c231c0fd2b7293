"""Uses a library with a thread pool, and then loads with it in forked workers. Prints what came of that.

Its arguments are the library, "auto" or "none" as the `start_method`, "map" or "stream", and perhaps the
words "persistent" and "raising".
"""

import json
import random
import sys

import numpy as np
import torch

import rollcage

SCALE = 1
VOCABULARY = {}
READER = None


def is_open():
    return READER is not None


def openmp(size):
    torch.set_num_threads(2)
    return float(torch.ones(size).add_(1).sum())


def polars(size):
    import polars

    return polars.DataFrame({"key": np.arange(size) % 7}).group_by("key").len().height


class Words:
    @staticmethod
    def number_of(index):
        return VOCABULARY.get(index, 0)


class Samples(torch.utils.data.Dataset):
    """Only the later samples are large enough for torch to use its thread pool."""

    def __init__(self, work):
        self.work, self.offset = work, 0
        self.epoch, self.generator = torch.zeros(1).share_memory_(), np.random.default_rng(0)
        self.view = self.epoch.numpy()[:1]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 20 and "raising" in sys.argv:
            raise LookupError
        size = 1 << 20 if index >= 10 else 8
        draws = random.random(), torch.rand(1).item(), self.generator.random()
        return [
            Words.number_of(index) + self.offset + float(self.view[0]),
            self.work(size) * SCALE,
            self.epoch.item(),
            *draws,
        ]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(torch.utils.data.get_worker_info().id, 20, 2))


def load(samples, start_method, kind, persistent):
    torch.manual_seed(0)
    policy = rollcage.Policy(start_method=start_method, skip_exceptions=(LookupError,), on_bad_sample="skip")
    dataset = Stream(samples) if kind == "stream" else samples
    loader = rollcage.DataLoader(
        dataset, 2, num_workers=2, collate_fn=list, persistent_workers=persistent, policy=policy
    )
    epochs = []
    for epoch in range(2):
        samples.epoch[0] = epoch
        batches = iter(loader)
        samples.offset = 1000  # The workers have the dataset as it was at iter(loader).
        epochs.append(list(batches))
        samples.offset = 0
    return epochs


if __name__ == "__main__":
    library, start_method, kind, persistent = *sys.argv[1:4], "persistent" in sys.argv
    SCALE, samples = 3, Samples(globals()[library])
    READER = (number for number in range(3))  # A generator does not pickle.
    VOCABULARY.update({index: 7 * index for index in range(500)})
    expected = load(samples, None, kind, persistent)
    samples.work(1 << 20)
    known = len(rollcage.incidents())
    try:
        is_same = load(samples, None if start_method == "none" else start_method, kind, persistent) == expected
    except rollcage.WorkerError:
        is_same = None
    deaths = [incident for incident in rollcage.incidents()[known:] if incident.kind != "exception"]
    verdicts = sorted({(one.verdict.cause, one.verdict.confidence) for one in deaths if one.verdict})
    found = {"is_same": is_same, "verdicts": verdicts, "deaths": len(deaths), "library": deaths[0].deadlock.library}
    print(json.dumps(found | {"blamed": [key for one in deaths for key in one.bad_samples]}))
