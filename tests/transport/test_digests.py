"""A stream's checksum tells batches apart by their values, and not by the order in which a set lists them."""

import collections
import types

import msgspec
import numpy as np
import pytest
import torch

import rollcage
from rollcage.loader.resume import state_format
from rollcage.transport import digests
from rollcage.transport.encoding import Packer
from tests.datasets import unreadable
from tests.support import run_program
from tests.transport.test_special_tensors import Labelled


def digest_of(batch, previous=0):
    return Packer().pack(batch).digest(previous, whole=True)


class Tags(set):
    pass


def cycle(keys):
    batch = dict.fromkeys(keys)
    batch[0] = batch
    return batch


UNORDERED = {
    "set": set,
    "frozenset": lambda keys: [frozenset(keys)],
    "mixed set": lambda keys: {*keys, None},
    "records": lambda keys: [{str(key): (np.float32(key), np.full(2, key), torch.tensor(key)) for key in keys}],
    "subclass of set": Tags,
    "dict": lambda keys: {key: [key] for key in keys},
    "tensors": lambda keys: {str(key): torch.full((2,), key) for key in keys},
    "nested": lambda keys: [{str(key): np.full(20_000, key) for key in keys}, "text"],
    "defaultdict": lambda keys: collections.defaultdict(list, {key: torch.tensor(key) for key in keys}),
    "attributes": lambda keys: types.SimpleNamespace(**{f"n{key}": {key} for key in keys}),
    "cycle": cycle,
}


@pytest.mark.parametrize("name", UNORDERED)
def test_the_order_in_a_set_or_mapping_does_not_count(name):
    make = UNORDERED[name]  # These numbers collide in a small set, which then lists them as they were added.
    assert digest_of(make([0, 8, 16])) == digest_of(make([16, 8, 0])) != digest_of(make([0, 8, 24]))


def test_the_order_in_a_set_of_frozensets_does_not_count():
    members = [frozenset({number}) for number in range(40)]
    one, other = set(members), set(members[20:] + members[:20])
    assert list(one) != list(other)
    assert digest_of(one) == digest_of(other) != digest_of(set(members[1:]))


def test_every_other_difference_counts():
    one, two, table = torch.ones(2), torch.zeros(2), torch.arange(6)
    batches = [
        *([1, 2], [2, 1], [1 << 70], [1 << 71], [[1], 2], [1.0, 2], {1: 2}, {2: 1}, "a", b"a", None),
        *([one, two], [two, one], {"a": one, "b": two}, {"a": two, "b": one}, [[one], two], [[two], one]),
        *(table[:3], table[3:], table.view(2, 3), np.arange(3), np.arange(1, 4), np.int64(1), np.int64(2)),
        *(np.zeros(2), np.zeros((2, 1)), np.zeros(2, int), np.array([{1}]), np.array([{2}]), np.complex64(1)),
        *(collections.deque([1, 2]), collections.deque([2, 1]), bytearray(b"b"), bytearray(b"c")),
        *(collections.OrderedDict(a=1), collections.OrderedDict(a=2), torch.float32, torch.int32, int, str),
    ]
    assert len({digest_of(batch, previous) for batch in batches for previous in (0, digest_of(0))}) == 2 * len(batches)


def test_both_kinds_of_digest_are_those_that_saved_states_hold():
    batches = [7, [torch.arange(3)], {"b": torch.ones(9000), "a": torch.ones(2)}, {"x": [torch.arange(3), "text"]}]
    batches.append({1: {2.5}})
    old, present = digests.to_compare_with(1, 0), 0
    for batch in batches:
        old, present = digest_of(batch, old), digest_of(batch, present)
    assert (old, present) == (1499984174, 7134729944)


def test_an_old_digest_covers_the_whole_storage_of_a_subclass():
    table = torch.zeros(100, 1000).as_subclass(Labelled)
    before = digest_of(table[0], 1), digest_of(table[0])
    table[99] = 1
    assert (digest_of(table[0], 1) == before[0], digest_of(table[0]) == before[1]) == (False, True)


class Keys(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.mark.processes
def test_an_old_state_from_a_stream_that_had_only_raised_goes_on():
    def collate(key):
        return key if key > 1 else unreadable()

    first, second = (rollcage.StatefulDataLoader(Keys(), None, num_workers=1, collate_fn=collate) for _ in range(2))
    with pytest.raises(OSError, match="truncated"):
        next(iter(first))
    saved = state_format.read(first.state_dict())
    stream = saved.epoch.workers[0].stream
    msgspec.structs.force_setattr(stream, "digest", 0)  # The old kind took no note of exceptions.
    stream.digests[1] = 0
    second.load_state_dict(state_format.write(saved))
    with pytest.raises(OSError, match="truncated"):
        next(batches := iter(second))
    assert (list(batches), {incident.kind for incident in rollcage.incidents()}) == ([2, 3], {"exception"})


@pytest.mark.processes
def test_a_stream_of_sets_resumes_under_another_hash_seed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    first = run_program("sets_in_a_stream.py", tmp_path / "state")
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    second = run_program("sets_in_a_stream.py", tmp_path / "state")
    assert (first.stdout, second.stdout) == ("[0, 1, 2]\n", "[3, 4, 5]\n"), first.stderr + second.stderr
