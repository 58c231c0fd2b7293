"""A stream that shuffles by chance is replayed with the seeds that it had."""

import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from tests.streams import Faults, actions, loader_of, resumed_rows, rows

pytestmark = pytest.mark.processes


def of_torch(seed):
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)
    return torch.randperm(40, generator=generator)


ORDERS = {
    "Random()": lambda: random.Random().sample(range(40), 40),
    "Random(time)": lambda: random.Random(time.time()).sample(range(40), 40),
    "Random(bytes)": lambda: random.Random(os.urandom(8)).sample(range(40), 40),
    "seed()": lambda: random.seed() or random.sample(range(40), 40),
    "default_rng()": lambda: np.random.default_rng().permutation(40),
    "default_rng(pid)": lambda: np.random.default_rng(os.getpid()).permutation(40),
    "RandomState()": lambda: np.random.RandomState().permutation(40),
    "RandomState(pid)": lambda: np.random.RandomState(os.getpid()).permutation(40),
    "np.random.seed()": lambda: np.random.seed() or np.random.permutation(40),
    "np.random.seed(pid)": lambda: np.random.seed(os.getpid()) or np.random.permutation(40),
    "torch seed()": lambda: of_torch(None),
    "torch manual_seed(pid)": lambda: of_torch(os.getpid()),
}


class Shuffled(IterableDataset):
    """Calls `faults` with each row's place, counted over this process's epochs."""

    def __init__(self, order, faults=None):
        self.order, self.faults = order, faults or Faults()

    def __iter__(self):
        for place, number in enumerate(self.order()):
            self.faults(place)
            yield int(number)


@pytest.mark.parametrize("order", ORDERS)
def test_deaths_cost_no_record_and_repeat_none(tmp_path, order):
    found = rows(loader_of(Shuffled(ORDERS[order], Faults(tmp_path, once=[2, 21])), workers=1))
    assert sorted(found) == list(range(40)) != found
    assert actions() == ["retried"] * 2


@pytest.mark.parametrize("order", ["Random()", "default_rng()"])
def test_workers_and_epochs_still_differ_under_one_seed(order):
    loader = loader_of(Shuffled(ORDERS[order]), options={"batch_size": 40, "persistent_workers": True})
    orders = [tuple(batch) for _ in range(2) for batch in loader]
    assert len({*orders, tuple(rows(loader_of(Shuffled(ORDERS[order]), workers=1)))}) == 5


def test_a_seeded_generator_is_left_as_it_is(tmp_path):
    def order():
        return np.random.default_rng(1 << 120).permutation(40)

    assert rows(loader_of(Shuffled(order, Faults(tmp_path, once=[21])), workers=1)) == order().tolist()


def test_a_generator_for_each_sample_and_one_from_worker_init_fn_are_repeated(tmp_path):
    class Noisy(IterableDataset):
        faults = Faults(tmp_path, once=[600])

        def __iter__(self):
            return ((self.faults(n), np.random.default_rng().random(), np.random.rand()) for n in range(640))

    options = {"batch_size": 64, "worker_init_fn": lambda _: np.random.seed()}
    assert [row[0] for row in rows(loader_of(Noisy(), workers=1, options=options))] == list(range(640))


@pytest.mark.parametrize("at", [0, 2, 21])
def test_a_persistent_worker_is_replaced_in_a_later_epoch(tmp_path, at):
    def die_in_the_second_epoch(place):
        if (tmp_path / "second").exists():
            Faults(tmp_path, once=[at])(place)

    loader = loader_of(
        Shuffled(ORDERS["Random(time)"], die_in_the_second_epoch), workers=1, options={"persistent_workers": True}
    )
    first = rows(loader)
    (tmp_path / "second").touch()
    epochs = [first, rows(loader), rows(loader)]
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    assert actions() == ["retried"]


def test_logged_seeds_do_not_hide_a_lost_count_of_epochs(tmp_path):
    class SeededByEpoch(IterableDataset):
        epoch = 0

        def __init__(self, faults):
            self.faults = faults

        def __iter__(self):
            self.epoch += 1
            for place, number in enumerate(random.Random(self.epoch).sample(range(40), 40)):
                self.faults(100 * self.epoch + place)
                yield number

    def three_epochs(faults):
        loader = loader_of(SeededByEpoch(faults), workers=1, options={"persistent_workers": True})
        return [rows(loader) for _ in range(3)]

    assert three_epochs(Faults(tmp_path, once=[221])) == three_epochs(Faults())
    assert actions() == ["retried"]


def test_a_saved_state_has_the_seeds():
    assert sorted(resumed_rows(lambda: Shuffled(ORDERS["Random()"]), 7)) == sorted([*range(40)] * 2)
