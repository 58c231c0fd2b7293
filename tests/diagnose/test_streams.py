"""A trial that reads other records than the job did proves nothing about a stream with one bad record."""

import itertools

import pytest
from torch.utils.data import IterableDataset, get_worker_info

from rollcage import DataLoader, Policy, WorkerError, why
from tests.datasets import segfault

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_snapshots", "no_pauses")]


class Rotating(IterableDataset):
    """The shards change hands with every `iter()`."""

    epoch = -1

    def __iter__(self):
        self.epoch += 1
        worker = get_worker_info()
        return self.read((worker.id + self.epoch) % worker.num_workers)

    def read(self, shard):
        for record in itertools.cycle(range(100 * shard, 100 * shard + 100)):
            if record == 50:
                segfault()
            yield record


def test_an_epoch_counter_is_taken_neither_for_a_fork_hazard_nor_for_concurrency():
    policy = Policy(investigate="never")
    loader = DataLoader(Rotating(), 8, num_workers=2, persistent_workers=True, policy=policy)
    next(iter(loader))
    with pytest.raises(WorkerError):
        list(loader)
    verdict = why(loader)
    assert verdict.cause == "unknown"
    assert "Not fork-hazard: it fails after one sample was loaded, with or without a fork." in verdict.evidence
    assert "Not concurrency: one worker on its own fails too." in verdict.evidence
