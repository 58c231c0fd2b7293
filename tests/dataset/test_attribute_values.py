import multiprocessing
import random
import types

import numpy as np
import pytest
import torch

from rollcage.dataset import reachable
from rollcage.dataset.attribute_values import AttributeValues


class Resize:
    def __init__(self, size):
        self.size = size

    def __call__(self, value):
        return value * self.size


class Rows:
    def __init__(self):
        self.epoch, self.unread, self.loads, self.handle = 0, 0, 0, None
        self.order, self.weights, self.options = list(range(1000)), np.ones(1000), {"scale": 1}
        self.transform, self.rng = Resize(1), random.Random(0)
        self.cache, self.counts = [None] * 1000, {"loads": 0}
        self.shared, self.counter = torch.zeros(()).share_memory_(), multiprocessing.RawValue("i")
        self.owner = types.SimpleNamespace(epoch=0)

    def __getitem__(self, index):
        self.loads += 1
        self.handle = self.handle or "open"
        self.counts["loads"] += 1
        self.cache[index] = self.transform(self.order[index] * self.weights[index] * self.options["scale"])
        return self.cache[index], self._offset(), self.rng.random()

    def _offset(self):
        return self.epoch + self.shared + self.counter.value


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("rows.epoch = 1", "dataset.epoch"),
        ("rows.order.reverse()", "dataset.order"),
        ("rows.weights *= 2", "dataset.weights"),
        ("rows.options['scale'] = 2", "dataset.options"),
        ("rows.transform.size = 2", "dataset.transform.size"),
        ("rows.transform = Resize(2)", "dataset.transform"),
        ("rows.rng = random.Random(1)", "dataset.rng"),
        ("rows.transform = Resize(1)", None),
        ("rows[0]", None),
        ("rows.unread = 1", None),
        ("rows.owner.epoch = 1", None),
        ("rows.shared += 1; rows.counter.value = 1", None),
    ],
)
def test_only_a_change_that_a_worker_would_miss_is_named(change, named):
    rows = Rows()
    values = AttributeValues(reachable.objects(dataset=rows))
    exec(change, globals(), {"rows": rows})
    assert values.changed() == ([named] if named else [])
