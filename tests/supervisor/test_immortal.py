"""Which of a dataset's objects a template makes immortal. The choice is tested on every Python."""

import collections
import dataclasses
import io
import pathlib
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

import rollcage
from rollcage.capture.resources import unshared_bytes
from rollcage.dataset import tables
from rollcage.supervisor import immortal

needs_immortals = pytest.mark.skipif(not immortal.is_possible(), reason="Objects can be immortal from Python 3.12 on.")
NAMES = [f"{number}.jpg" for number in range(100)]
Pair = collections.namedtuple("Pair", "path label")


@dataclasses.dataclass
class Record:
    part: object


class Finalised:
    def __del__(self):
        pass


class Holds(Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return len(str(self.table[index]))


class UsesGlobal(Dataset):
    def __getitem__(self, index):
        return NAMES[index]


def would_mark(table, only_immutable=False):
    found = tables.tables_of(Holds(table))
    levels = list(found.walk(next(tables.parts_of(found.tables[0], 1000))))
    return {id(thing) for objects in immortal.safe_to_mark(levels, only_immutable) for thing in objects}


def test_tables_are_found_within_other_datasets_and_in_globals():
    parts = [Holds(list(NAMES)) for _ in range(300)]
    subset = Subset(ConcatDataset(parts), list(range(50)))
    wanted = [subset.indices, subset.dataset.cumulative_sizes, *(part.table for part in parts)]
    assert set(map(id, tables.tables_of(subset).tables)) == set(map(id, wanted))
    assert tables.tables_of(UsesGlobal()).tables == [NAMES]


@pytest.mark.parametrize("container", [list, tuple, lambda items: dict(enumerate(items)), tables._array_of])
def test_every_plain_part_of_a_record_is_marked(container):
    def parts(number):
        return [f"k{number}", np.zeros(3)[1:], pathlib.Path(str(number)), Pair("a", number + 0.5), np.int64(number)]

    rows = [parts(number) for number in range(40)]
    records = [Record({row[0]: row}) for row in rows]
    wanted = [*records, *(record.part for record in records), *rows, *(part for row in rows for part in row)]
    assert set(map(id, wanted)) <= would_mark(container(records))


def watched():
    weakref.finalize(record := Record(None), int)
    return record


@pytest.mark.parametrize(
    "make",
    [Finalised, io.BytesIO, watched, lambda: torch.zeros(1), lambda: np.frombuffer(bytearray(8)), lambda: iter("a")],
)
def test_nothing_is_marked_that_has_a_finalizer_or_leads_to_one(make):
    records = [(f"name {number}", [make() if number == 7 else None]) for number in range(40)]
    marked = would_mark(records)
    assert marked.isdisjoint(map(id, [records[7], records[7][1], records[7][1][0]]))
    assert id(records[7][0]) in marked


def test_a_way_back_up_to_a_finalizer_is_noticed():
    records = [[Finalised(), [[]]] for _ in range(40)]
    records[3][1][0].append(records[3])
    assert id(records[3][1][0]) not in would_mark(records)


def test_a_stream_keeps_the_records_mortal_that_it_could_add_to():
    records = [{"pair": (f"name {number}", number)} for number in range(40)]
    marked = would_mark(records, only_immutable=True)
    assert (id(records[0]) in marked, id(records[0]["pair"]) in marked) == (False, True)


@pytest.mark.parametrize("size", [500, 200_000])
def test_the_estimate_leaves_out_what_all_records_share(size):
    shared = [str(number) for number in range(size)]
    records = [(f"name {number}", [number + 0.5], shared) for number in range(10_000)]
    assert tables.tables_of(Holds(records)).estimate_objects() == 40_000


@pytest.mark.parametrize(
    ("objects", "workers", "samples", "pays"),
    [
        (3_000_000, 2, 3_000_000, True),
        (3_000_000, 8, None, True),
        (3_000_000, 1, 3_000_000, False),
        (3_000_000, 8, 5_000, False),
        (50_000, 8, 50_000, False),
    ],
)
def test_it_is_done_only_where_several_workers_would_each_copy_much(objects, workers, samples, pays):
    assert immortal.pays(objects, objects, workers, lambda: samples) is pays


def size_of_worker(batch):
    return sum(batch), unshared_bytes()


@needs_immortals
@pytest.mark.processes
def test_workers_do_not_copy_the_records_that_they_read_and_the_training_process_is_untouched():
    dataset = Holds([{"path": f"{number:040}.jpg", "box": [number + 0.5]} for number in range(200_000)])
    growths, sums = [], []
    for kind in (torch.utils.data.DataLoader, rollcage.DataLoader):
        torch.manual_seed(0)
        values, sizes = zip(*kind(dataset, 1000, shuffle=True, num_workers=2, collate_fn=size_of_worker), strict=True)
        growths.append(max(sizes) - min(sizes))
        sums.append(values)
    assert sums[0] == sums[1] and growths[1] < growths[0] / 20
    assert sys.getrefcount(dataset.table[0]) < 10
