"""The search for a dataset's generators and files. It needs no process."""

import random
import types

import numpy as np
import pytest
import torch

from rollcage.dataset import reachable
from tests.generators import KINDS, Noise


@pytest.mark.parametrize("place", ["attribute", "nested", "closure", "class", "module", "collate"])
def test_each_kind_is_found_in_each_place_under_a_name_that_does_not_change(place):
    first, second = (reachable.find(dataset=Noise([(kind, place) for kind in KINDS])) for _ in range(2))
    assert {type(one) for one in first.generators.values()} == {type(make(0)) for make in KINDS.values()}
    assert (list(first.generators), first.incomplete_because) == (list(second.generators), None)


def test_the_global_generators_and_those_without_a_state_are_not_private():
    shared = [random.random, np.random.rand, np.random.mtrand._rand, torch.default_generator, random.SystemRandom()]
    assert reachable.find(dataset=shared).generators == {}


@pytest.mark.parametrize("container", [list, tuple, lambda records: dict(enumerate(records))])
def test_the_work_does_not_grow_with_the_number_of_records(container):
    def visited(count):
        records = container({"path": f"{number}.jpg", "boxes": [[number]]} for number in range(count))
        search = reachable._Search()
        search.run({"dataset": types.SimpleNamespace(records=records, generator=random.Random(0))})
        assert list(search.found.generators) == ["Random at dataset.generator"]
        return len(search._seen)

    assert visited(100_000) == visited(1000) < 1000


def test_a_long_list_is_followed_for_as_long_as_it_has_generators():
    parts = [types.SimpleNamespace(generator=random.Random(number)) for number in range(700)]
    assert len(reachable.find(dataset=parts).generators) == 700


def test_none_of_the_users_code_is_run():
    called = []

    class Proxy(list):
        __getattr__ = __iter__ = __eq__ = __repr__ = __len__ = lambda *_: called.append(1)
        __class__ = __dict__ = lazy = property(lambda _: called.append(1))

    found = reachable.find(dataset=Proxy([random.Random(0)]))
    assert (list(found.generators), called) == (["Random at dataset[0]"], [])


def test_a_search_that_ends_early_says_where():
    found = reachable.find(dataset=[random.Random(number) for number in range(reachable.MOST_GENERATORS + 1)])
    assert found.incomplete_because == "there are more than 1,000 of them, such as dataset[1000]"
    assert found.generators == {}
