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


class Padding:
    @classmethod
    def of(cls, rows):
        return rows.border


class Rows:
    def __init__(self):
        self.epoch, self.unread, self.loads, self.handle = 0, 0, 0, None
        self.order, self.weights, self.options = list(range(1000)), np.ones(1000), {"scale": 1, "step": 0}
        self.transform, self.rng = Resize(1), random.Random(0)
        self.cache, self.counts = [None] * 1000, {"loads": 0}
        self.shared, self.counter = torch.zeros(()).share_memory_(), multiprocessing.RawValue("i")
        self.owner = types.SimpleNamespace(epoch=0)
        self.by_source, self.by_split, self.split = {"web": 1}, {"train": 1, "test": 1}, "train"
        self.margin, self.border = 0, 0

    def __getitem__(self, index):
        self.loads += 1
        self.handle = self.handle or "open"
        self.counts["loads"] += 1
        self.cache[index] = self.transform(self.order[index] * self.weights[index] * self.options["scale"])
        return self.cache[index], self._offset(), self.rng.random()

    def _offset(self):
        return self.epoch + self.shared + self.counter.value + self._weight(self) + Padding.of(self)

    @staticmethod
    def _weight(rows):
        return sum(rows.by_source.values()) + rows.by_split[rows.split] + rows.margin


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("rows.epoch = 1", "dataset.epoch"),
        ("rows.order.reverse()", "dataset.order"),
        ("rows.weights *= 2", "dataset.weights"),
        ("rows.options['scale'] = 2", "dataset.options['scale']"),
        ("rows.options['step'] = 2", None),
        ("rows.by_source['web'] = 2", "dataset.by_source['web']"),
        ("rows.by_split['train'] = 2", "dataset.by_split['train']"),
        ("rows.by_split['test'] = 2", None),
        ("rows.margin = 2", "dataset.margin"),
        ("rows.border = 2", "dataset.border"),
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
