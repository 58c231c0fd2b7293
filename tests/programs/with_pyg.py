import functools
import itertools
import sys

import torch
from comparing import ARMED, die_if_armed, run_cases, two_epochs, with_rollcage
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader, NeighborLoader

import rollcage
from tests.datasets import Augmented, segfault
from tests.support import seed_everything


class Graphs(Augmented):
    def __getitem__(self, index):
        key, draws = super().__getitem__(index)
        return Data(x=draws[None], edge_index=torch.zeros(2, 1, dtype=torch.long), input_id=torch.tensor([key]))


def graphs(bad, fault):
    return DataLoader(Graphs(48, bad, fault), 4, shuffle=True, num_workers=2)


def neighbors(bad, fault, filter_per_worker=True):
    class Loader(NeighborLoader):
        def collate_fn(self, index):
            sampled = super().collate_fn(index)
            fault() if set(bad) & set(index) else None
            return sampled

    graph = Data(x=torch.rand(48, 4), edge_index=torch.randint(48, (2, 1000)))
    return Loader(graph, [3, 2], batch_size=4, shuffle=True, num_workers=2, filter_per_worker=filter_per_worker)


LOADERS = {
    "graphs": graphs,
    "neighbors": neighbors,
    "neighbors-filtered-late": functools.partial(neighbors, filter_per_worker=False),
}
calls = itertools.count(1)


def die_after_some_draws():
    if next(calls) == 5:
        die_if_armed()


def survives(kind):
    def epochs():
        seed_everything(0)
        loader = LOADERS[kind](range(48), die_after_some_draws)
        assert not hasattr(loader, "state_dict")
        return two_epochs(loader)

    assert epochs() == with_rollcage(lambda: ARMED.touch() or epochs())
    assert not ARMED.exists()


def replaces(kind):
    def check():
        rows = torch.cat([batch.input_id for batch in LOADERS[kind]([9], segfault)]).tolist()
        assert (len(rows), 9 in rows, rollcage.incidents()[-1].bad_samples) == (48, False, [9])

    with_rollcage(check)


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
