"""A loader that was pickled keeps loading, whichever release pickled it."""

import copy
import functools
import gzip
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import rollcage
from tests.loader.pickled_loaders import BUILDERS, TAKEN
from tests.support import frozen, reloaded

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(params=["pickled-loaders-first-release.gz", "pickled-loaders-v1.gz"])
def pickles(request):
    return pickle.loads(gzip.decompress((SAMPLES / request.param).read_bytes()))


@functools.cache
def rest_of_the_epoch(name):
    torch.manual_seed(0)
    return list(map(frozen, BUILDERS[name]()))[TAKEN:]


@pytest.mark.processes
def test_a_loader_pickled_after_a_crash_remembers_its_bad_samples(pickles):
    loader = pickle.loads(pickles["after a crash"])
    assert loader.bad_samples == [5, 9]
    assert (loader.statistics().batches, loader.statistics().samples_left_out) == (12, 2)
    keys = [key for batch in loader for key in batch[0].tolist()]
    assert (len(keys), {5, 9} & set(keys), rollcage.incidents()) == (24, set(), [])


@pytest.mark.processes
@pytest.mark.parametrize("name", BUILDERS)
def test_a_stateful_loader_pickled_in_an_epoch_still_gives_its_state(pickles, name):
    loader = pickle.loads(pickles[name])
    expected = rest_of_the_epoch(name)
    for one in (loader, copy.deepcopy(loader)):
        (resumed := BUILDERS[name]()).load_state_dict(reloaded(one.state_dict()))
        rest = list(map(frozen, resumed))
        if name == "no workers":  # Its draws come from this process's generators, which no pickle holds.
            assert [batch[1][0] for batch in rest] == [batch[1][0] for batch in expected]
        else:
            assert rest == expected


@pytest.mark.processes
@pytest.mark.parametrize("name", BUILDERS)
def test_a_stateful_loader_pickled_with_a_loaded_state_goes_on_from_there(pickles, name):
    expected = rest_of_the_epoch(name)
    assert list(map(frozen, pickle.loads(pickles[f"{name}, loaded"]))) == expected


class CyclicState:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index

    def state_dict(self):
        (state := {"all": []})["all"].append(state)
        return state

    def load_state_dict(self, state):
        pass


@pytest.mark.processes
def test_pickling_does_not_look_into_the_datasets_state():
    batches = iter(loader := rollcage.StatefulDataLoader(CyclicState(), 2, num_workers=1))
    next(batches)
    assert len(list(pickle.loads(pickle.dumps(loader)))) == 4


def test_a_shallow_copy_follows_the_originals_iterator():
    batches = iter(loader := rollcage.StatefulDataLoader(range(8), 2))
    other = copy.copy(loader)
    next(batches)
    (resumed := rollcage.StatefulDataLoader(range(8), 2)).load_state_dict(other.state_dict())
    assert next(iter(resumed)).tolist() == [2, 3]


def test_a_pickle_names_only_the_classes_that_later_releases_will_keep(pickles):
    loader = pickle.loads(pickles["map"])
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(loader)) if isinstance(text, str)}
    modules = {text.removeprefix("rollcage.") for text in texts if text.startswith("rollcage.")}
    records = {f"records.{name}" for name in ("failure", "incident", "policy", "verdict")}
    assert "loader.record" in modules
    assert modules <= {"loader.stateful", "loader.record", "loader.resume.safe_values", *records}
