"""Generators other than the three global ones go on where they were. `tests/equivalence` draws further cases."""

import itertools
import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader
from tests.datasets import Passing, segfault, sigkill
from tests.equivalence.data import WithPosition
from tests.generators import KINDS, PLACES, Noise, can_be_pickled, draw
from tests.support import epochs, frozen, reloaded, seed_everything

EVERYWHERE = list(itertools.product(KINDS, PLACES))
SAMPLE = Path(__file__).parents[1] / "samples" / "loader-state-with-generators-v1.pt"


class Noisy(stock.Dataset):
    def __init__(self, pairs, fault=None):
        self.noise, self.fault = Noise(pairs), fault

    def __len__(self):
        return 16

    def __getitem__(self, index):
        values = self.noise()
        if self.fault and index == 11:
            self.fault()
        return index, torch.tensor(values, dtype=torch.float64)


class NoisyStream(stock.IterableDataset):
    def __init__(self, pairs, fault=None):
        self.samples = Noisy(pairs, fault)
        self.noise = self.samples.noise

    def __iter__(self):
        return map(self.samples.__getitem__, range(16))


def build(kind, dataset, **options):
    return kind(dataset, 2, collate_fn=dataset.noise.collate, worker_init_fn=dataset.noise.set_up, **options)


@pytest.mark.processes
@pytest.mark.parametrize(("data", "method"), [(Noisy, "fork"), (NoisyStream, "fork"), (Noisy, "forkserver")])
def test_every_kind_in_every_place_goes_on_after_a_death(data, method, tmp_path):
    pairs = [pair for pair in EVERYWHERE if method == "fork" or can_be_pickled(*pair)]
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    expected = epochs(build(stock.DataLoader, data(pairs), **options), 2)
    assert epochs(build(DataLoader, data(pairs, Passing(sigkill, tmp_path)), **options), 2) == expected
    (incident,) = rollcage.incidents()
    assert "may repeat" not in " ".join(incident.explanation)


@pytest.mark.processes
@pytest.mark.parametrize("data", [Noisy, NoisyStream])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_in_every_place_goes_on_after_a_resume(data, workers):
    seed_everything(0)
    first = build(StatefulDataLoader, data(EVERYWHERE), num_workers=workers)
    list(first)
    next(batches := iter(first)), next(batches), next(batches)
    state = reloaded(first.state_dict())
    expected = list(map(frozen, [*batches, *first]))
    second = build(StatefulDataLoader, data(EVERYWHERE), num_workers=workers)
    second.load_state_dict(state)
    assert list(map(frozen, [*second, *second])) == expected


@pytest.mark.processes
def test_the_saved_sample_with_generators_still_resumes():
    sample = torch.load(SAMPLE, weights_only=True)
    loader = build(StatefulDataLoader, Noisy(sample["pairs"]), num_workers=1)
    loader.load_state_dict(sample["state"])
    torch.testing.assert_close([values for (_, values), _ in loader], sample["values"])


class OwnState(random.Random):
    """A generator as Python's documentation says to write one."""

    def seed(self, value):
        self.value = value

    def random(self):
        self.value = (self.value * 1103515245 + 12345) % 2**31
        return self.value / 2**31

    def getstate(self):
        return self.value

    setstate = seed


def seed_the_next(held):
    held[0] = random.Random(held[0].random())
    return held[0].random()


IDIOMS = {
    "random.seed": (lambda: None, lambda _: random.seed(5), lambda _: random.random()),
    "np.random.seed": (lambda: None, lambda _: np.random.seed(5), lambda _: np.random.rand()),
    "torch.manual_seed": (lambda: None, lambda _: torch.manual_seed(5), lambda _: torch.rand(1)),
    "Random.seed": (random.Random, lambda one: one.seed(5), lambda one: one.random()),
    "Generator.manual_seed": (torch.Generator, lambda one: one.manual_seed(5), draw),
    "seed sequence": (lambda: np.random.SeedSequence(5), id, lambda one: draw(np.random.default_rng(one.spawn(1)[0]))),
    "chain": (lambda: [random.Random(5)], id, seed_the_next),
    "own state": (lambda: OwnState(5), id, lambda one: one.random()),
    "array of objects": (lambda: np.array([random.Random(5)]), id, lambda array: array[0].random()),
}


class Idiomatic(stock.Dataset):
    """Holds something, sets it up on first use, and draws from it."""

    is_set_up = False

    def __init__(self, idiom, fault=None):
        make, self.set_up, self.draw = IDIOMS[idiom]
        self.held, self.fault = make(), fault

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if not self.is_set_up:
            self.set_up(self.held)
            self.is_set_up = True
        if self.fault and index == 7:
            self.fault()
        return self.draw(self.held)


@pytest.mark.processes
@pytest.mark.parametrize("idiom", IDIOMS)
def test_other_ways_to_hold_or_seed_a_generator_go_on_too(idiom, tmp_path):
    (expected,) = epochs(stock.DataLoader(Idiomatic(idiom), 2, num_workers=1))
    assert epochs(DataLoader(Idiomatic(idiom, Passing(sigkill, tmp_path)), 2, num_workers=1)) == [expected]
    first, second = (StatefulDataLoader(Idiomatic(idiom), 2, num_workers=1) for _ in range(2))
    next(batches := iter(first)), next(batches)
    second.load_state_dict(first.state_dict())
    assert list(map(frozen, second)) == expected[2:]


class SeedsEachSample(stock.Dataset):
    def __init__(self, fault):
        self.fault, self.first_loads = fault, multiprocessing.Value("i", lock=False)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        np.random.seed(index)
        self.first_loads.value += index < 3
        return self.fault() if index == 6 else index


@pytest.mark.processes
def test_a_dataset_that_seeds_for_each_sample_has_none_loaded_again(tmp_path):
    dataset = SeedsEachSample(Passing(sigkill, tmp_path))
    list(DataLoader(dataset, None, num_workers=1, collate_fn=str))
    assert (dataset.first_loads.value, len(rollcage.incidents())) == (3, 1)


class SeedsEachEpoch(stock.Dataset):
    """Persistent workers learn the epoch from shared memory."""

    def __init__(self, fault=None, at=None):
        self.epoch, self.seen, self.fault, self.at = multiprocessing.Value("i", lock=False), None, fault, at

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if (self.epoch.value, index) == self.at:
            self.fault()
        if self.seen != self.epoch.value:
            self.seen, self.generator = self.epoch.value, np.random.default_rng(self.epoch.value)
        return self.generator.random()


def with_epochs_set(kind, dataset, first=0, state=None):
    loader = kind(dataset, None, num_workers=1, persistent_workers=True)
    if state:
        loader.load_state_dict(state)
    for dataset.epoch.value in range(first, 3):
        yield list(loader), loader


@pytest.mark.processes
@pytest.mark.parametrize("at", [(1, 0), (1, 2)])
def test_a_generator_that_is_made_for_each_epoch_does_not_get_the_last_epochs_state(at, tmp_path):
    expected = [draws for draws, _ in with_epochs_set(stock.DataLoader, SeedsEachEpoch())]
    dying = SeedsEachEpoch(Passing(sigkill, tmp_path), at)
    assert [draws for draws, _ in with_epochs_set(DataLoader, dying)] == expected
    state = next(with_epochs_set(StatefulDataLoader, SeedsEachEpoch()))[1].state_dict()
    assert [draws for draws, _ in with_epochs_set(StatefulDataLoader, SeedsEachEpoch(), 1, state)] == expected[1:]


class SeedsOnFirstUse(stock.Dataset):
    def __init__(self, each_epoch):
        self.each_epoch, self.epoch, self.seed = each_epoch, 0, None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.seed != (seed := self.epoch * self.each_epoch):
            self.seed, self.generator = seed, random.Random(seed)
        return self.generator.random()


@pytest.mark.parametrize("each_epoch", [False, True])
@pytest.mark.parametrize("empty_epochs", [0, 2])
def test_without_workers_a_lazy_generator_is_resumed_before_an_epochs_first_batch(each_epoch, empty_epochs, caplog):
    first, second, third = (StatefulDataLoader(SeedsOnFirstUse(each_epoch), None) for _ in range(3))
    list(first)
    for first.dataset.epoch in range(1, empty_epochs + 2):
        batches = iter(first)
    second.load_state_dict(reloaded(first.state_dict()))
    iter(second)
    third.load_state_dict(reloaded(second.state_dict()))
    assert (list(third), caplog.text) == (list(batches), "")


def test_the_saved_sample_from_before_an_epochs_first_batch_still_resumes():
    loader, undisturbed = StatefulDataLoader(SeedsOnFirstUse(False), None), random.Random(0)
    loader.load_state_dict(torch.load(SAMPLE.with_name("loader-state-with-earlier-batch-v1.pt"), weights_only=True))
    assert list(loader) == [undisturbed.random() for _ in range(8)][4:]


class RaisesAtFirst(SeedsOnFirstUse):
    def __getitem__(self, index):
        return super().__getitem__(index) / index


def test_without_workers_a_generator_that_a_raising_batch_has_made_is_resumed(caplog):
    first, second = (StatefulDataLoader(RaisesAtFirst(False), None) for _ in range(2))
    with pytest.raises(ZeroDivisionError):
        next(batches := iter(first))
    caplog.clear()
    second.load_state_dict(reloaded(first.state_dict()))
    assert (list(second), caplog.text) == (list(batches), "")


def test_without_workers_a_stream_with_a_lazy_generator_is_resumed_again_and_again():
    def stream():
        return StatefulDataLoader(WithPosition(SeedsOnFirstUse(False).__getitem__, 30), None)

    seen, loader = [], stream()
    for count in (2, 12, 1, 15):
        seen += itertools.islice(loader, count)
        state, loader = reloaded(loader.state_dict()), stream()
        loader.load_state_dict(state)
    assert seen == list(stream())


class Unseeded(Noisy):
    def __getitem__(self, index):
        if not hasattr(self, "generators"):
            self.generators = np.random.default_rng(), random.Random(), np.random.RandomState()
        return list(map(draw, self.generators))


@pytest.mark.processes
def test_a_generator_that_the_system_has_seeded_goes_on_without_a_warning(caplog):
    first, second = (StatefulDataLoader(Unseeded([]), None, num_workers=1) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert (list(second), caplog.text) == (list(batches), "")


class Hoarding(Noisy):
    """Keeps a generator for each sample."""

    def __len__(self):
        return 90

    def __getitem__(self, index):
        vars(self).setdefault("generators", []).append(random.Random(index))
        if index == 80:
            self.fault()
        return index


class Crowded(Hoarding):
    def __init__(self, pairs, fault):
        super().__init__(pairs, fault)
        self.crowd = [random.Random(number) for number in range(1001)]

    def __getitem__(self, index):
        return self.fault() or index if index == 3 else index


@pytest.mark.processes
@pytest.mark.parametrize(
    ("data", "why"),
    [(Hoarding, "more than 64 batches have made new ones"), (Crowded, "more than 1,000 of them")],
)
def test_a_recovery_that_cannot_be_exact_says_so_and_why(data, why, tmp_path, caplog):
    assert list(DataLoader(data([], Passing(sigkill, tmp_path)), None, num_workers=1)) == list(range(90))
    (incident,) = rollcage.incidents()
    assert ["Random draws may repeat" in line for line in incident.explanation if why in line] == [True]
    assert why in " ".join(caplog.text.split())


class PicksAPartner(stock.Dataset):
    def __init__(self):
        self.generator = random.Random(0)
        self.damaged = random.Random(0).random()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if self.generator.random() == self.damaged:
            segfault()
        return index


@pytest.mark.processes
def test_a_private_draw_that_is_fatal_is_drawn_otherwise_and_no_sample_is_blamed(no_snapshots, no_pauses):
    loader = DataLoader(PicksAPartner(), None, num_workers=1, policy=Policy(investigate="never"))
    assert (list(loader), list(loader.bad_samples)) == ([0, 1, 2], [])
