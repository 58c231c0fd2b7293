"""Generators other than the three global ones go on where they were. `tests/equivalence` draws further cases."""

import io
import itertools
import random
from pathlib import Path

import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader
from tests.datasets import Passing, segfault, sigkill
from tests.generators import KINDS, PLACES, Noise, can_be_pickled
from tests.support import epochs, frozen, seed_everything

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


@pytest.mark.parametrize(("data", "method"), [(Noisy, "fork"), (NoisyStream, "fork"), (Noisy, "forkserver")])
def test_every_kind_in_every_place_goes_on_after_a_death(data, method, tmp_path):
    pairs = [pair for pair in EVERYWHERE if method == "fork" or can_be_pickled(*pair)]
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    expected = epochs(build(stock.DataLoader, data(pairs), **options), 2)
    assert epochs(build(DataLoader, data(pairs, Passing(sigkill, tmp_path)), **options), 2) == expected
    (incident,) = rollcage.incidents()
    assert "may repeat" not in " ".join(incident.explanation)


@pytest.mark.parametrize("data", [Noisy, NoisyStream])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_kind_in_every_place_goes_on_after_a_resume(data, workers):
    seed_everything(0)
    first = build(StatefulDataLoader, data(EVERYWHERE), num_workers=workers)
    list(first)
    next(batches := iter(first)), next(batches), next(batches)
    torch.save(first.state_dict(), file := io.BytesIO())
    expected = list(map(frozen, [*batches, *first]))
    second = build(StatefulDataLoader, data(EVERYWHERE), num_workers=workers)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert list(map(frozen, [*second, *second])) == expected


def test_the_saved_sample_with_generators_still_resumes():
    sample = torch.load(SAMPLE, weights_only=True)
    loader = build(StatefulDataLoader, Noisy(sample["pairs"]), num_workers=1)
    loader.load_state_dict(sample["state"])
    torch.testing.assert_close([values for (_, values), _ in loader], sample["values"])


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


def test_a_private_draw_that_is_fatal_is_drawn_otherwise_and_no_sample_is_blamed(no_snapshots, no_pauses):
    loader = DataLoader(PicksAPartner(), None, num_workers=1, policy=Policy(investigate="never"))
    assert (list(loader), list(loader.bad_samples)) == ([0, 1, 2], [])
