"""The loaders whose pickles are in tests/samples, where `save` has put them under each release."""

import gzip
import os
import pickle
import signal

import torch
from torch.utils.data import IterableDataset, get_worker_info

import rollcage


class Noisy:
    """In a worker, sample 5 crashes. Anywhere, sample 9 raises."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 5 and get_worker_info():
            os.kill(os.getpid(), signal.SIGSEGV)
        if index == 9:
            raise OSError("unreadable")
        return index, torch.rand(1).item()


class Nested(IterableDataset):
    def __iter__(self):
        for index in range(get_worker_info().id, 24, 2):
            yield {"index": index, "parts": [torch.full((2,), index), {"noise": torch.rand(1)}]}


def _policy(investigate="never"):
    return rollcage.Policy(on_bad_sample="replace", skip_exceptions=(OSError,), investigate=investigate)


BUILDERS = {
    "map": lambda: rollcage.StatefulDataLoader(Noisy(), 2, num_workers=2, policy=_policy()),
    "no workers": lambda: rollcage.StatefulDataLoader(Noisy(), 2, shuffle=True, policy=_policy()),
    "stream": lambda: rollcage.StatefulDataLoader(Nested(), 2, num_workers=2),
}
TAKEN = 4


def save(path):
    """Each stateful loader is pickled in the middle of an epoch, and again just after it was given that state."""
    crashed = rollcage.DataLoader(Noisy(), 2, num_workers=1, policy=_policy("always"))
    list(crashed)
    saved = {"after a crash": pickle.dumps(crashed)}
    for name, build in BUILDERS.items():
        torch.manual_seed(0)
        batches = iter(loader := build())
        for _ in range(TAKEN):
            next(batches)
        saved[name], state = pickle.dumps(loader), loader.state_dict()
        del batches
        (loader := build()).load_state_dict(state)
        saved[f"{name}, loaded"] = pickle.dumps(loader)
    with open(path, "wb") as file:
        file.write(gzip.compress(pickle.dumps(saved), mtime=0))
