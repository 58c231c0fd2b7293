"""What cannot be resumed exactly is refused with the reason."""

import copy
import os
import pickle
import random
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset

import rollcage
from rollcage import StatefulDataLoader
from rollcage.loader.resume import safe_values
from tests.datasets import Augmented, InBulk
from tests.loader.resume.cases import CountsItsPasses, DrawsAsItGoes, OwnGenerator, seeded
from tests.support import frozen, keys_in

USUAL = {"dataset": Augmented(12), "batch_size": 3, "shuffle": True}


def state_after(batches, loader):
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return loader.state_dict()


def test_the_plain_loader_has_no_state():
    assert not hasattr(rollcage.DataLoader, "state_dict")
    assert not hasattr(rollcage.DataLoader, "load_state_dict")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dataset": Augmented(13)}, "the dataset's length was 12 and is 13"),
        ({"dataset": InBulk(12)}, "the dataset was Augmented and is InBulk"),
        ({"batch_size": 4}, "batch_size was 3 and is 4"),
        ({"drop_last": True}, "drop_last was False and is True"),
        ({"num_workers": 2}, "num_workers was 0 and is 2"),
        ({"shuffle": False}, "RandomSampler and is BatchSampler over SequentialSampler"),
        ({"generator": seeded()}, "generator was None and is given"),
    ],
)
def test_a_state_of_another_loader_is_refused(change, reason):
    state = state_after(1, StatefulDataLoader(**USUAL))
    with pytest.raises(ValueError, match=reason):
        StatefulDataLoader(**USUAL | change).load_state_dict(state)


def test_a_state_of_another_shard_is_refused():
    first, second = (StatefulDataLoader(range(12), sampler=DistributedSampler(range(12), 2, rank)) for rank in (0, 1))
    with pytest.raises(ValueError, match=r"DistributedSampler\.rank was 0 and is 1"):
        second.load_state_dict(state_after(1, first))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda state: {"model": {}, "loader": state}, "not made by rollcage"),
        (lambda state: None, "not made by rollcage"),
        (lambda state: state | {"rollcage_loader_state": 2}, "format 2.*Upgrade"),
        (lambda state: state | {"epoch": {"number": 0}}, "damaged"),
        (lambda state: state | {"dice": []}, "damaged"),
        (lambda state: state | {"dice": [safe_values.encode({"random": b"p" + pickle.dumps(1)})]}, "damaged"),
        (lambda state: [state, state], "list of 2 states, and this job has 1 rank"),
    ],
)
def test_something_else_than_a_whole_state_is_refused(spoil, reason):
    loader = StatefulDataLoader(**USUAL)
    with pytest.raises(ValueError, match=reason):
        loader.load_state_dict(spoil(state_after(1, loader)))


def test_an_empty_state_begins_a_new_epoch():
    loader = StatefulDataLoader(**USUAL)
    loader.load_state_dict(state_after(1, loader))
    loader.load_state_dict({})
    assert len(list(loader)) == 4


class Entropy(IterableDataset):
    def __iter__(self):
        return (random.SystemRandom().randrange(1 << 40) for _ in range(40))


class Shuffles:
    def __iter__(self):
        return iter(random.Random(os.urandom(8)).sample(range(100), 100))


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("options", "culprit"),
    [({"dataset": Entropy()}, "dataset"), ({"dataset": range(100), "sampler": Shuffles()}, "sampler")],
)
def test_what_replays_differently_gives_no_batch(options, culprit, workers):
    first, second = (StatefulDataLoader(**options, batch_size=4, num_workers=workers) for _ in range(2))
    second.load_state_dict(state_after(3, first))
    with pytest.raises(ValueError, match=f"replaying the {culprit}.* gave other results"):
        next(iter(second))


def test_a_count_that_a_stream_keeps_to_itself_is_noticed_between_epochs():
    loader = StatefulDataLoader(CountsItsPasses(6), 3)
    list(loader), list(loader)
    with pytest.raises(ValueError, match="replaying the dataset gave other results"):
        StatefulDataLoader(CountsItsPasses(6), 3).load_state_dict(loader.state_dict())


class NoState(OwnGenerator):
    def state_dict(self):
        raise NotImplementedError


@pytest.mark.processes
@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_state_dict_warns_at_once_and_is_refused_later(workers, caplog):
    loader = StatefulDataLoader(NoState(12), 3, num_workers=workers)
    state = state_after(1, loader)
    assert "will be refused when it is loaded" in caplog.text
    with pytest.raises(ValueError, match=r"the dataset's state_dict\(\) failed"):
        loader.load_state_dict(state)


def test_a_sampler_that_shares_its_generator_for_too_long_is_refused():
    class Endless(DrawsAsItGoes):
        def __iter__(self):
            return (int(torch.randint(20, ())) for _ in range(300))

    loader = StatefulDataLoader(range(20), sampler=Endless())
    for _ in loader:
        torch.rand(1)
    with pytest.raises(ValueError, match="taken turns at one random generator"):
        loader.load_state_dict(loader.state_dict())


@pytest.mark.last
def test_batches_taken_through_accelerates_copy_are_not_passed_off_as_unseen():
    from accelerate.data_loader import prepare_data_loader

    loader = StatefulDataLoader(**USUAL)
    next(iter(prepare_data_loader(loader, num_processes=1, process_index=0)))
    with pytest.raises(ValueError, match="a copy of this loader that a library made"):
        loader.load_state_dict(loader.state_dict())


def test_a_copy_of_the_loader_keeps_a_loaded_state():
    loader = StatefulDataLoader(**USUAL)
    loader.load_state_dict(state_after(1, loader))
    expected = keys_in(copy.deepcopy(loader))
    assert (len(expected), keys_in(pickle.loads(pickle.dumps(loader)))) == (3, expected)


def test_what_datasets_commonly_keep_passes_torchs_safe_loading(tmp_path):
    value = {
        "numpy": [
            np.arange(6, dtype=np.int16).reshape(2, 3),
            np.float32(0.5),
            np.random.default_rng(0).bit_generator.state,
        ],
        "containers": ({1}, frozenset("a"), deque([b"", b"x"], 4), OrderedDict(b=1), {(1, 2): 3}),
        "rollcage type": torch.ones(2),
    }
    torch.save(safe_values.encode(value), tmp_path / "state.pt")
    assert frozen(safe_values.decode(torch.load(tmp_path / "state.pt", weights_only=True))) == frozen(value)
