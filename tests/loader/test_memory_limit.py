"""Policy.max_worker_memory"""

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import rollcage
from rollcage import DataLoader, Policy
from rollcage.capture.resources import unshared_bytes
from tests.datasets import Augmented
from tests.support import epochs

pytestmark = pytest.mark.processes

LIMIT = 100 << 20


class Leaky(Augmented):
    def __init__(self, leak=8 << 20):
        super().__init__(size=64)
        self.leak = leak
        self.generator = np.random.default_rng(0)
        self.kept, self.most = [], LIMIT * 100

    def __getitem__(self, index):
        self.kept.append(np.ones(self.leak, np.uint8))
        assert unshared_bytes() < self.most
        return *super().__getitem__(index), self.generator.random()


class LeakyStream(IterableDataset):
    def __init__(self):
        self.samples, self.position = Leaky(4 << 20), 0

    def __iter__(self):
        while self.position < 48:
            self.position += 1
            yield self.samples[self.position]
        self.position = 0


class ResumableLeakyStream(LeakyStream):
    def state_dict(self):
        return {"position": self.position, "generator": self.samples.generator}

    def load_state_dict(self, state):
        self.position, self.samples.generator = state["position"], state["generator"]


@pytest.mark.parametrize(("kind", "persistent"), [(Leaky, False), (Leaky, True), (ResumableLeakyStream, True)])
def test_a_worker_is_replaced_within_a_batch_of_the_limit_and_the_batches_are_torchs(kind, persistent):
    dataset, options = kind(), {"batch_size": 2, "num_workers": 2, "persistent_workers": persistent}
    expected = epochs(torch.utils.data.DataLoader(dataset, **options), 2)
    getattr(dataset, "samples", dataset).most = LIMIT + (24 << 20)
    loader = DataLoader(dataset, **options, policy=Policy(max_worker_memory=LIMIT))
    assert epochs(loader, 2) == expected
    assert (loader.statistics().restarts >= 8, rollcage.incidents()) == (True, [])


@pytest.mark.parametrize(("kind", "limit"), [(LeakyStream, LIMIT), (Augmented, 1)])
def test_a_limit_that_replacing_cannot_keep_is_not_applied_and_says_so(kind, limit, caplog):
    loader = DataLoader(kind(), 4, num_workers=1, policy=Policy(max_worker_memory=limit))
    assert len(list(loader)) >= 6
    assert (loader.statistics().restarts, caplog.text.count("max_worker_memory is not applied")) == (0, 1)


class Touching(Augmented):
    """Writes to the parent's pages, which makes them private and adds nothing to the resident size."""

    def __init__(self):
        super().__init__(size=32)
        self.table = [bytearray(b"x") * (8 << 20) for _ in range(32)]

    def __getitem__(self, index):
        np.frombuffer(self.table[index], np.uint8)[::4096] = 0
        return unshared_bytes()


def test_pages_copied_from_the_parent_count_at_once():
    sizes = list(DataLoader(Touching(), None, num_workers=1, policy=Policy(max_worker_memory=LIMIT)))
    assert LIMIT < max(sizes) + (1 << 20) < LIMIT + (12 << 20)
