"""A stream of tiny items is read hundreds ahead, where that can change nothing."""

import itertools
import mmap
import multiprocessing
import os
import random
import time

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader
from tests.datasets import Passing, segfault, sigkill
from tests.support import epochs, eventually, seed_everything

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture(autouse=True)
def any_speed(monkeypatch):
    """Count a stream as quick after a few batches, however busy the machine is."""
    monkeypatch.setattr("rollcage.worker.quick_stream._BATCHES_JUDGED", 10)
    monkeypatch.setattr("rollcage.worker.quick_stream._MOST_SECONDS_EACH", 10.0)
    monkeypatch.setattr("rollcage.worker.standby._LEAST_SECONDS", 5.0)


class Tiny(IterableDataset):
    """Each worker has its own length. `at` maps places in the last worker's stream to functions that give the item."""

    def __init__(self, lengths=(1500, 900), at=None):
        self.lengths, self.at = lengths, at or {}

    def __iter__(self):
        info = get_worker_info()
        for number in range(self.lengths[info.id]):
            item = info.id, number, random.random()
            is_special = number in self.at and info.id == info.num_workers - 1
            yield (self.at[number]() or item) if is_special else item


def torchs(dataset, **options):
    options = {"batch_size": None, "num_workers": len(dataset.lengths), **options}
    return epochs(torch.utils.data.DataLoader(dataset, **options))


def reads_far_ahead(batches, count=300):
    for _ in range(count):
        next(batches)
    return batches._dispatcher.bulk.is_deep


@pytest.mark.parametrize("lengths", [(700,), (1500, 900), (0, 5, 1200), (400, 401, 402, 403, 30, 900)])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_the_batches_are_torchs_wherever_each_stream_ends(lengths, batch_size):
    options = {"batch_size": batch_size, "collate_fn": repr}
    loader = DataLoader(Tiny(lengths), num_workers=len(lengths), **options)
    assert epochs(loader) == torchs(Tiny(lengths), **options)
    assert reads_far_ahead(iter(loader), 200)


@pytest.mark.parametrize("fault", [segfault, sigkill])
def test_a_death_far_ahead_of_the_loop_changes_no_batch(fault, tmp_path):
    dies = {number: lambda number=number: Passing(fault, tmp_path)(number) for number in (300, 301, 640)}
    loader = DataLoader(Tiny(at=dies), None, num_workers=2)
    assert epochs(loader) == torchs(Tiny())
    assert loader.statistics().restarts == 3 and loader.statistics().batches == 2400


def test_an_exception_comes_at_its_turn_and_the_other_stream_goes_on():
    def outcomes(kind):
        seed_everything(0)
        batches, found = iter(kind(Tiny(at={500: lambda: 1 / 0}), None, num_workers=2)), []
        while True:
            try:
                found.append(next(batches))
            except ZeroDivisionError:
                found.append("raised")
            except StopIteration:
                return found

    assert (found := outcomes(DataLoader)) == outcomes(torch.utils.data.DataLoader)
    assert found.index("raised") == 1001


def test_a_record_that_is_left_out_far_ahead_is_counted():
    class Marked(IterableDataset):
        def __iter__(self):
            for number in rollcage.samples(range(2000), key=str):
                yield number if number != 1234 else segfault()

    loader = DataLoader(Marked(), None, num_workers=1, policy=Policy(on_bad_sample="skip"))
    assert list(loader) == [number for number in range(2000) if number != 1234]
    assert loader.statistics().samples_left_out == 1


def test_an_item_is_delivered_while_the_next_one_waits_for_the_loop(tmp_path):
    waits = {700: lambda: eventually((tmp_path / "seen").exists) and "released"}
    for item in DataLoader(Tiny((800,), waits), None, num_workers=1):
        if item[1] == 699:
            (tmp_path / "seen").touch()
        if item == "released":
            return
    pytest.fail("The item before was held back.")


@pytest.mark.parametrize("lengths", [(900,), (3, 600, 600, 600, 900)])
def test_batches_that_turn_large_are_not_read_far_ahead(lengths, tmp_path):
    def large(number):
        (tmp_path / str(number)).touch()
        return number, torch.zeros(30_000)

    dataset = Tiny(lengths, {number: lambda number=number: large(number) for number in range(500, 900)})
    taken = 0
    for item in DataLoader(dataset, None, num_workers=len(lengths)):
        taken += 1
        if len(item) == 2 and item[0] % 50 == 0:
            time.sleep(0.05)  # The worker would get further ahead meanwhile, if it could.
            assert len(os.listdir(tmp_path)) <= item[0] - 500 + 4
    assert taken == sum(lengths)


class FromQueue(IterableDataset):
    def __init__(self):
        self.queue = multiprocessing.get_context("fork").SimpleQueue()
        for number in range(1000):
            self.queue.put(number)

    def __iter__(self):
        return iter(self.queue.get, None)


class Steered(IterableDataset):
    def __init__(self, setting):
        self.settings = {"first": setting}

    def __iter__(self):
        return (float(self.settings["first"][0]) for _ in itertools.count())


class FromPipe(IterableDataset):
    def __iter__(self):
        read_end, write_end = os.pipe()
        os.write(write_end, bytes(1000))
        while True:
            yield os.read(read_end, 1)


@pytest.mark.parametrize(
    "make",
    [
        FromQueue,
        FromPipe,
        lambda: Steered(multiprocessing.Array("i", 1)),
        lambda: Steered(torch.ones(1).share_memory_()),
        lambda: Steered(torch.ones(1 << 20).share_memory_().numpy()),
        lambda: Steered(torch.nn.Linear(1, 1).requires_grad_(False).share_memory().bias),
        lambda: Steered(mmap.mmap(-1, 1 << 20)),
    ],
)
def test_a_stream_that_others_feed_or_steer_is_read_as_far_as_torch_reads_it(make):
    assert not reads_far_ahead(iter(DataLoader(make(), None, num_workers=1)))


def test_shared_memory_that_the_stream_does_not_use_makes_no_difference():
    unused = multiprocessing.Value("i"), torch.ones(1 << 20).share_memory_()
    assert reads_far_ahead(iter(DataLoader(Steered([1]), None, num_workers=1))) and unused


@pytest.mark.parametrize("options", [{"persistent_workers": True}, {"prefetch_factor": 1}, {"in_order": False}])
def test_so_is_one_whose_loader_would_show_the_difference(options):
    assert not reads_far_ahead(iter(DataLoader(Tiny(), None, num_workers=2, **options)))
    assert not reads_far_ahead(iter(StatefulDataLoader(Tiny(), None, num_workers=2)))


def test_batches_that_were_taken_together_are_not_given_after_a_shutdown():
    batches = iter(DataLoader(Tiny((100_000,)), None, num_workers=1))
    assert eventually(lambda: next(batches) and batches._ready)
    batches._shutdown_workers()
    with pytest.raises(rollcage.WorkerError, match="were shut down"):
        next(batches)
