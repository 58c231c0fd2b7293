"""Policy.max_worker_memory"""

import os
import re
import resource

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import rollcage
from rollcage import DataLoader, Policy
from rollcage.capture.resources import mapped_bytes, unshared_bytes
from rollcage.machine.cgroups import Room
from tests.datasets import Augmented
from tests.support import epochs, eventually, processes_of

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


def limit_of(kind, field, room):
    """Return a worker_init_fn that leaves the worker so much room under a `ulimit`."""

    def set_limit(_):
        limit = mapped_bytes()[field] + room
        resource.setrlimit(kind, (limit, limit))

    return set_limit


ULIMIT_V = limit_of(resource.RLIMIT_AS, "address_space_bytes", 160 << 20)
ULIMIT_D = limit_of(resource.RLIMIT_DATA, "data_bytes", 160 << 20)


@pytest.mark.parametrize(
    ("kind", "set_limit", "name"),
    [(Leaky, ULIMIT_V, "ulimit -v"), (Leaky, ULIMIT_D, "ulimit -d"), (ResumableLeakyStream, ULIMIT_V, "ulimit -v")],
)
def test_by_default_a_worker_is_replaced_before_its_ulimit_with_the_same_batches(kind, set_limit, name, caplog):
    expected = epochs(torch.utils.data.DataLoader(kind(), 2, num_workers=2))
    loader = DataLoader(kind(), 2, num_workers=2, worker_init_fn=set_limit)
    assert epochs(loader) == expected
    assert (loader.statistics().restarts > 0, rollcage.incidents(), caplog.text.count(f"({name})")) == (True, [], 1)


def test_with_no_limit_in_the_policy_the_same_job_runs_out_of_memory():
    with pytest.raises(RuntimeError, match="MemoryError"):
        list(DataLoader(Leaky(), 2, num_workers=1, worker_init_fn=ULIMIT_V, policy=Policy(max_worker_memory=None)))


def test_a_stream_that_cannot_be_replaced_warns_before_it_runs_out(caplog):
    (dataset := LeakyStream()).samples.leak = 16 << 20
    with pytest.raises(RuntimeError, match="MemoryError"):
        list(DataLoader(dataset, None, num_workers=1, worker_init_fn=ULIMIT_V))
    assert caplog.text.count("may run out of memory") == 1


def test_with_memory_to_spare_no_worker_is_replaced(caplog):
    loader = DataLoader(Leaky(), 2, num_workers=2)
    assert (len(list(loader)), loader.statistics().restarts, "grown" in caplog.text) == (32, 0, False)


class OneLeaks(Augmented):
    def __init__(self):
        super().__init__(size=100_000)
        self.kept = []

    def __getitem__(self, index):
        if get_worker_info().id == 1 and len(self.kept) < 48:
            self.kept.append(np.ones(1 << 20, np.uint8))
        return super().__getitem__(index), os.getpid()


def test_near_a_shared_limit_the_worker_that_has_grown_is_replaced_and_no_other(monkeypatch, caplog):
    """No test may fill the machine or make a cgroup, so the reading of the limit is given."""
    monkeypatch.setattr("rollcage.machine.cgroups.least_room", lambda: Room(32 << 20, 1 << 30, "cgroup"))
    batches = iter(loader := DataLoader(OneLeaks(), None, num_workers=2))
    pids = [set(), set()]

    def take_a_round():
        for of_worker in pids:
            of_worker.add(next(batches)[1])
        return loader.statistics().restarts and len(pids[1]) > 1

    take_a_round()
    assert eventually(lambda: all(process._memory._baseline for process in processes_of(batches)))
    assert eventually(take_a_round) and len(pids[0]) == 1
    assert re.search(r"worker 1 has grown by [\d.]+ MiB, and only 32 MiB of the cgroup's 1 GiB are left", caplog.text)
