"""`state_dict` is called only where it means a position, and a loaded position holds for one epoch."""

import itertools
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, StatefulDataLoader
from rollcage.dataset.parts import has_position
from tests.datasets import Augmented, Passing, sigkill, unreadable
from tests.equivalence.data import STREAMS
from tests.support import epochs, frozen, seed_everything


def deaths():
    return sum(incident.kind != "exception" for incident in rollcage.incidents())


class Counting(Augmented):
    """Each sample tells how many this worker has loaded."""

    count = 0

    def __getitem__(self, index):
        self.count += 1
        return *super().__getitem__(index), self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Untouchable(Augmented):
    def state_dict(self, *arguments, **options):
        os._exit(99)

    load_state_dict = state_dict


class Weights(Untouchable, torch.nn.Module):
    pass


def test_methods_that_are_modelled_on_a_modules_do_not_mean_a_position():
    class Overrides(torch.nn.Module):
        def state_dict(self): ...

    things = [Counting(), Overrides(), torch.nn.Linear(1, 1), Weights(), Augmented()]
    assert list(map(has_position, things)) == [True, True, False, False, False]


@pytest.mark.processes
@pytest.mark.parametrize(("kind", "data"), [(DataLoader, Untouchable), (StatefulDataLoader, Weights)])
def test_a_state_dict_that_is_not_known_to_be_a_position_is_never_called(kind, data, tmp_path):
    loader = kind(data(bad=[13], fault=Passing(sigkill, tmp_path)), 3, num_workers=2)
    assert epochs(loader) == epochs(stock.DataLoader(Augmented(), 3, num_workers=2))
    assert [incident.signal for incident in rollcage.incidents()] == ["SIGKILL"]


@pytest.mark.processes
def test_the_incident_says_that_a_map_style_datasets_state_starts_afresh(tmp_path):
    list(DataLoader(Counting(bad=[13], fault=Passing(sigkill, tmp_path)), 3, num_workers=2))
    (incident,) = rollcage.incidents()
    assert "What Counting.state_dict() holds starts afresh" in " ".join(incident.explanation)


WRAPPERS = {
    "bare": lambda dataset: dataset,
    "subset": lambda dataset: stock.Subset(dataset, range(20)),
    "concatenated": lambda dataset: stock.ConcatDataset([Counting(3), dataset]),
    "stacked": lambda dataset: stock.StackDataset(dataset, Counting()),
}


@pytest.mark.processes
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_stateful_loader_carries_a_map_style_datasets_state_through_a_death(wrapper, tmp_path):
    wrap = WRAPPERS[wrapper]
    loader = StatefulDataLoader(wrap(Counting(bad=[13], fault=Passing(sigkill, tmp_path))), 3, num_workers=2)
    assert epochs(loader) == epochs(stock.DataLoader(wrap(Counting()), 3, num_workers=2))
    assert len(rollcage.incidents()) == 1


WITH_POSITIONS = ["with position", "keeps loaded position", "resets at its end", "omits its buffer"]


@pytest.mark.processes
@pytest.mark.parametrize("stream", WITH_POSITIONS)
def test_the_epochs_after_a_death_are_whole(stream, tmp_path):
    options = {"batch_size": 2, "num_workers": 1, "persistent_workers": True}
    samples = Augmented(bad=[13], fault=Passing(sigkill, tmp_path))
    expected = epochs(stock.DataLoader(STREAMS[stream](Augmented().__getitem__, 20), **options), 3)
    assert epochs(DataLoader(STREAMS[stream](samples.__getitem__, 20), **options), 3) == expected
    assert len(rollcage.incidents()) == 1


@pytest.mark.processes
@pytest.mark.parametrize("stream", WITH_POSITIONS)
@pytest.mark.parametrize("workers", [0, 1])
def test_the_epochs_after_a_resume_are_whole(stream, workers):
    options = {"batch_size": 2, "num_workers": workers, "persistent_workers": bool(workers)}
    first, second = (StatefulDataLoader(STREAMS[stream](Augmented().__getitem__, 20), **options) for _ in range(2))
    seed_everything(0)
    list(itertools.islice(batches := iter(first), 6))
    state, expected = first.state_dict(), list(map(frozen, [*batches, *first, *first]))
    second.load_state_dict(state)
    assert list(map(frozen, [*second, *second, *second])) == expected


@pytest.mark.processes
def test_a_replay_that_finds_the_end_where_there_was_an_exception_is_not_taken_for_the_same(tmp_path):
    loads, dying = multiprocessing.Value("i", lock=False), Passing(sigkill, tmp_path)

    def collate(samples):
        loads.value += 1
        if loads.value == 5:
            dying()
        return unreadable() if samples == [0] and loads.value > 1 else samples

    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 1, "collate_fn": collate}
    loader = DataLoader(STREAMS["with position"](int, 3), **options)
    assert list(loader) == [[0], [1], [2]]
    with pytest.raises(OSError, match="truncated"):
        next(batches := iter(loader))
    assert (list(batches), deaths()) == ([[1], [2]], 1)


@pytest.mark.parametrize("stream", WITH_POSITIONS)
def test_a_state_from_the_first_batch_of_a_later_epoch_resumes_without_workers(stream):
    first, second = (StatefulDataLoader(STREAMS[stream](int, 8), None) for _ in range(2))
    list(first)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert [*second, *second] == [*range(1, 8), *range(8)]


class OmitsItsShuffleBuffer(STREAMS["with position"]):
    """With so few different values, the one sample after a lost buffer is often the right one by chance."""

    def rest(self):
        held = []
        for key in super().rest():
            held.append(key)
            if len(held) > 2:
                yield held.pop(key % 2) % 5 // 3
        yield from held


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_one_right_sample_does_not_prove_a_state_complete(workers):
    def build():
        return StatefulDataLoader(OmitsItsShuffleBuffer(int, 30), None, num_workers=workers)

    first, expected = build(), list(OmitsItsShuffleBuffer(int, 30))
    for taken, _ in enumerate(itertools.islice(first, 20), 1):
        if taken > 12:
            (second := build()).load_state_dict(first.state_dict())
            assert list(second) == expected[taken:]


class SeedsAsItStarts(STREAMS["with position"]):
    """Its draws seldom show, so redoing one batch would not tell that they have begun again."""

    def __iter__(self):
        random.seed(3)
        for key in super().__iter__():
            yield key, random.random() < 0.15


@pytest.mark.processes
@pytest.mark.parametrize("at", [9, 12, 15])
def test_a_stream_that_seeds_as_it_starts_goes_on_with_its_draws(at, tmp_path):
    dying = Passing(sigkill, tmp_path)
    loader = DataLoader(SeedsAsItStarts(lambda key: (key == at and dying()) or key, 60), num_workers=1)
    assert epochs(loader) == epochs(stock.DataLoader(SeedsAsItStarts(int, 60), num_workers=1))


class KeepsItsCursor(stock.IterableDataset):
    def __init__(self, kind):
        self.kind, self.start, self.cursor = kind, kind(0), kind(0)

    def __iter__(self):
        for key in range(int(self.start), 16):
            self.cursor = self.kind(key + 1)
            yield key

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.start = self.cursor = state["cursor"]


@pytest.mark.processes
@pytest.mark.parametrize("kind", [str, float, torch.tensor, np.int64])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_position_of_any_kind_holds_for_one_epoch(kind, workers):
    options = {"batch_size": None, "num_workers": workers, "persistent_workers": bool(workers)}
    first, second = (StatefulDataLoader(KeepsItsCursor(kind), **options) for _ in range(2))
    list(itertools.islice(first, 11))
    second.load_state_dict(first.state_dict())
    assert [*second, *second] == [*range(11, 16), *range(16)]


class HidesItsStart(stock.IterableDataset):
    """Keeps a loaded position in a place where it cannot be told from other data, and starts from it every time."""

    def __init__(self, samples):
        self.samples, self.start, self.position = samples, [0], 0

    def __iter__(self):
        for self.position in range(self.start[0] + 1, 21):  # noqa: B020
            yield self.samples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start[0] = state["position"]


@pytest.mark.processes
def test_a_worker_that_begins_an_epoch_at_the_loaded_position_is_replaced_by_a_replay(tmp_path):
    options = {"batch_size": 2, "num_workers": 1, "persistent_workers": True}
    loader = DataLoader(HidesItsStart(Augmented(bad=[13], fault=Passing(sigkill, tmp_path))), **options)
    assert epochs(loader, 3) == epochs(stock.DataLoader(HidesItsStart(Augmented()), **options), 3)


def test_without_workers_such_a_stream_raises_rather_than_lose_rows():
    first, second = (StatefulDataLoader(HidesItsStart(Augmented()), 2) for _ in range(2))
    list(itertools.islice(first, 6))
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 4
    with pytest.raises(ValueError, match="has begun a new epoch at the position that was loaded"):
        list(second)


def unless_first(key):
    return key // key * key


def outcomes(batches, most=None):
    """Each batch, or None where it raised."""
    seen = []
    while len(seen) != most:
        try:
            seen.append(next(batches))
        except ZeroDivisionError:
            seen.append(None)
        except StopIteration:
            break
    return seen


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_whose_first_batch_raises_is_not_taken_for_one_that_begins_at_the_loaded_position(workers, caplog):
    options = {"num_workers": workers, "persistent_workers": bool(workers), "collate_fn": unless_first}
    first, second = (StatefulDataLoader(STREAMS["with position"](int, 20), None, **options) for _ in range(2))
    outcomes(iter(first), 9)  # The resume redoes 8 samples, so it loads the position after the one that raises.
    second.load_state_dict(first.state_dict())
    assert (outcomes(iter(second)), outcomes(iter(second))) == ([*range(9, 20)], [None, *range(1, 20)])
    assert (deaths(), ["raised ZeroDivisionError" in line for line in caplog.messages]) == (0, [True] * 2)


class CountsItsEpochs(stock.IterableDataset):
    """Each epoch begins with 0, and goes on with keys that depend on how many epochs there have been."""

    epoch = 0

    def __init__(self, fault=lambda: None):
        self.fault = fault

    def __iter__(self):
        self.epoch += 1
        yield 0
        if self.epoch == 2:
            self.fault()
        yield from [self.epoch] * 2


@pytest.mark.processes
@pytest.mark.parametrize(("collate", "opening"), [(unless_first, None), (int, 0)])
def test_an_exception_or_one_sample_does_not_prove_that_a_replay_is_in_the_right_epoch(collate, opening, tmp_path):
    options = {"batch_size": None, "num_workers": 1, "persistent_workers": True, "collate_fn": collate}
    first, second = (StatefulDataLoader(CountsItsEpochs(), **options) for _ in range(2))
    outcomes(iter(first)), outcomes(iter(first), 1)
    second.load_state_dict(first.state_dict())
    assert outcomes(iter(second)) == [2, 2]
    dying = DataLoader(CountsItsEpochs(Passing(sigkill, tmp_path)), **options)
    assert [outcomes(iter(dying)) for _ in range(3)] == [[opening, epoch, epoch] for epoch in (1, 2, 3)]
    assert deaths() == 1
