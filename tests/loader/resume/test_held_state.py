"""State that lies elsewhere than in a worker's dataset or the global generators."""

import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

import rollcage
from rollcage import StatefulDataLoader
from rollcage.loader.resume import safe_values
from tests.support import reloaded


class Levelled:
    level = 0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Curriculum(Levelled, Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return 10 * self.level + index


class Lessons(Levelled, IterableDataset):
    def __iter__(self):
        return iter([self.level])


@pytest.mark.processes
@pytest.mark.parametrize("mid_epoch", [False, True])
def test_later_workers_start_from_the_dataset_as_the_loop_had_changed_it(mid_epoch):
    first, second = (StatefulDataLoader(Curriculum(), batch_size=None, num_workers=1) for _ in range(2))
    list(first)
    first.dataset.level = 3
    if mid_epoch:
        next(iter(first))
    second.load_state_dict(reloaded(first.state_dict()))
    assert [*second, *second] == [30, 31, 30, 31][mid_epoch:]


@pytest.mark.processes
@pytest.mark.parametrize(("workers", "level"), [(0, 0), (1, 0), (1, 3)])
def test_a_change_to_a_stream_that_is_not_restored_is_named(workers, level, caplog):
    first, second = (StatefulDataLoader(Lessons(), num_workers=workers) for _ in range(2))
    list(first)
    first.dataset.level = level
    second.load_state_dict(first.state_dict())
    assert ("make the same changes" in caplog.text) == bool(level)


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, value):
        return value, int(self.generator.integers(10**9))


class Transformed(Dataset):
    def __init__(self):
        self.transform = Jitter()

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(index)


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
def test_the_generators_of_a_transform_and_a_collator_are_restored(workers, caplog):
    first, second = (StatefulDataLoader(Transformed(), collate_fn=Jitter(), num_workers=workers) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(reloaded(first.state_dict()))
    assert list(second) == list(batches)
    assert [message for message in caplog.messages if "makes the same random draws" not in message] == []


def test_generators_pass_torchs_safe_loading():
    """A state of format 1 has them, if a worker was replaced for its size."""

    def draw(python, legacy, modern, torchs):
        return python.gauss(0, 1), legacy.randn(), modern.random(), torch.rand(1, generator=torchs).item()

    generators = [random.Random(1), np.random.RandomState(2), np.random.default_rng(3), torch.Generator()]
    draw(*generators)
    assert draw(*safe_values.decode(reloaded(safe_values.encode(generators)))) == draw(*generators)


class Unrepeatable(IterableDataset):
    def __iter__(self):
        while True:
            yield os.urandom(8)


@pytest.mark.processes
def test_workers_whose_replay_differs_are_not_reported_as_deaths():
    first, second = (StatefulDataLoader(Unrepeatable(), num_workers=2) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    known, batches = len(rollcage.incidents()), iter(second)
    time.sleep(0.5)
    with pytest.raises(ValueError, match="gave other results"):
        next(batches)
    assert rollcage.incidents()[known:] == []


class FirstIsStuck(Dataset):
    def __init__(self, seconds):
        self.seconds, self.gate = seconds, torch.multiprocessing.Event()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if not index:
            self.gate.wait(30)
        time.sleep(self.seconds)
        return index, random.random()


@pytest.mark.processes
def test_no_draw_is_repeated_after_a_batch_was_moved_from_a_slow_worker():
    slow, quick = FirstIsStuck(0.05), FirstIsStuck(0)
    first, second = (StatefulDataLoader(one, None, num_workers=2, in_order=False) for one in (slow, quick))
    batches, seen = iter(first), []
    while batches._dispatcher.workers[0].stuck_on is None:
        seen.append(next(batches))
    time.sleep(0.3)  # The moved batch and the one before it are both done, and are taken the other way round.
    seen += [next(batches), next(batches)]
    second.load_state_dict(first.state_dict())
    slow.gate.set(), quick.gate.set()
    keys, draws = zip(*seen, *second, strict=True)
    assert (sorted(keys), len(set(draws))) == (list(range(100)), 100)
