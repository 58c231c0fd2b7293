"""`rollcage.statistics()`, and the thread that reports on loaders."""

import dataclasses
import gc
import os
import pickle
import threading
import time

import pytest
import torch

import rollcage
from tests.support import eventually


class Gated(torch.utils.data.Dataset):
    """Sample 2 waits until a file exists."""

    def __init__(self, gate):
        self.gate = gate

    def __len__(self):
        return 4

    def __getitem__(self, index):
        while index == 2 and not self.gate.exists():
            time.sleep(0.01)
        return index


def numbers_of_all():
    return [one.loader_number for one in rollcage.statistics()]


def test_there_is_one_record_of_plain_numbers_for_each_living_loader():
    first, second = rollcage.DataLoader(range(6), 2), rollcage.DataLoader(range(6), 3)
    list(first)
    assert rollcage.statistics()[-2:] == [first.statistics(), second.statistics()]
    used, unused = rollcage.statistics()[-2:]
    assert (used.batches, used.batches_per_second > 0, 0 < used.waiting_share <= 1) == (3, True, True)
    assert dataclasses.asdict(unused) == dict.fromkeys(vars(unused), 0) | {"loader_number": used.loader_number + 1}
    assert {type(value) for value in vars(used).values()} == {int, float}
    del first
    gc.collect()
    assert used.loader_number not in numbers_of_all() and unused.loader_number in numbers_of_all()


def test_an_unpickled_loader_is_another_loader_with_the_same_totals():
    list(loader := rollcage.DataLoader(range(6), 2))
    list(copy := pickle.loads(pickle.dumps(loader)))
    assert [one.batches for one in rollcage.statistics()[-2:]] == [3, 6]
    assert copy.statistics().loader_number > loader.statistics().loader_number


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_another_thread_sees_a_wait_that_has_not_ended(workers, tmp_path):
    loader = rollcage.DataLoader(Gated(tmp_path / "gate"), num_workers=workers)
    batches, seen = iter(loader), []

    def look():
        def is_stuck():
            seen[:] = [loader.statistics()]
            return seen[0].longest_sample_seconds > 0.5 and seen[0].workers_waiting == bool(workers)

        seen.append(eventually(is_stuck))
        (tmp_path / "gate").touch()

    (looker := threading.Thread(target=look)).start()
    assert len(list(batches)) == 4
    looker.join()
    during, was_stuck = seen
    assert (was_stuck, during.batches, during.workers, during.worker_memory_bytes > 0) == (
        True,
        2,
        workers,
        workers > 0,
    )
    assert (loader.statistics().workers, loader.statistics().longest_sample_seconds) == (0, 0)


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.02)
        return index


@pytest.mark.processes
def test_the_number_of_workers_is_the_live_one():
    loader = rollcage.DataLoader(Slow(), num_workers=1, policy=rollcage.Policy(max_workers=3))
    batches = iter(loader)
    assert loader.statistics().workers == 1
    deadline = time.monotonic() + 60
    while loader.statistics().workers == 1 and time.monotonic() < deadline:
        next(batches)
    assert 1 < loader.statistics().workers <= 3


class Nested(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        before, inner = len(os.listdir("/proc/self/task")), rollcage.DataLoader(range(2))
        list(inner)
        return len(os.listdir("/proc/self/task")) - before


@pytest.mark.processes
@pytest.mark.parametrize("outer", [rollcage.DataLoader, torch.utils.data.DataLoader])
def test_a_loader_inside_a_worker_starts_no_thread_there(outer):
    assert list(outer(Nested(), batch_size=None, num_workers=1)) == [0]
