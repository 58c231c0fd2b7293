"""A sample is named from another thread without running any of the user's code that could have an effect."""

import os
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Dataset, Subset

from rollcage.dataset.sample_names import look_up

PATHS = ["a.jpg", "b.jpg", "c.jpg"]
calls = []


class Listed(Dataset):
    def __init__(self, rows=PATHS):
        self.rows, self.size, self.root = rows, 3, None

    def __len__(self):
        return len(self.rows)


class Shaped(Listed):
    def __len__(self):
        return self.rows.shape[0]


class Sized(Listed):
    def __len__(self):
        return self.size


class Doubled(Listed):
    def __len__(self):
        return 2 * len(self.rows)


class Measuring(Listed):
    def __len__(self):
        calls.append("len")
        return 3


class Shrinking(Listed):
    def __len__(self):
        self.size -= 1
        return len(self.rows)


class ThroughAProperty(Listed):
    @property
    def length(self):
        return calls.append("property") or 3

    def __len__(self):
        return self.length


class WatchedList(list):
    def __getitem__(self, index):
        return calls.append("getitem") or super().__getitem__(index)

    def __len__(self):
        return calls.append("len") or super().__len__()


class LazyRow(os.PathLike):
    def __getattr__(self, name):
        calls.append(name)
        raise AttributeError(name)

    def __fspath__(self):
        return calls.append("fspath") or "b.jpg"


NAMED = {
    "a list": lambda: Listed(),
    "paths with labels": lambda: Sized([(Path(path), 0) for path in PATHS]),
    "dicts": lambda: Listed([{"file": path} for path in PATHS]),
    "an array": lambda: Shaped(np.array(PATHS)),
    "wrappers": lambda: Subset(ConcatDataset([Measuring(), Listed()]), [0, 4]),
}
UNNAMED = {
    "another length": Doubled,
    "a length that is measured": Measuring,
    "a length that changes the dataset": Shrinking,
    "a property": ThroughAProperty,
    "a list of the user's": lambda: Sized(WatchedList(PATHS)),
    "indices of the user's": lambda: Subset(Listed(), WatchedList([0, 1])),
    "rows of the user's": lambda: Listed([LazyRow()] * 3),
    "cells of the user's": lambda: Listed([(LazyRow(), 0)] * 3),
}


@pytest.mark.parametrize("case", NAMED | UNNAMED)
def test_a_file_is_named_only_where_that_takes_none_of_the_users_code(case):
    dataset = (NAMED | UNNAMED)[case]()
    calls.clear()
    assert look_up(dataset, 1, plain_only=True).paths == (("b.jpg",) if case in NAMED else ())
    assert not calls and getattr(dataset, "size", 3) == 3
