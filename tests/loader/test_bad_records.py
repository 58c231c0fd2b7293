"""A mapping step of a stream leaves out a record that raises, and no other."""

import multiprocessing
import os
import random
import signal

import pytest
import torch.utils.data as stock
import webdataset as wds

from rollcage import DataLoader, Policy, StatefulDataLoader, WorkerError
from tests.support import reloaded, seed_everything, stored

pytestmark = pytest.mark.processes

SKIP = {"skip_exceptions": (OSError,), "on_bad_sample": "skip"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("rollcage.recovery.retries.TASK_PAUSES", (0.0, 0.01))


class Mapped(stock.IterableDataset):
    """Maps 0 to 39 to pairs with a random draw. `fault` is called on each."""

    def __init__(self, bad=(), fault=lambda index: None):
        self.bad, self.fault = bad, fault

    def load(self, index):
        draw = random.random()
        self.fault(index)
        if index in self.bad:
            raise OSError("damaged")
        return index, draw

    def __iter__(self):
        return map(self.load, range(40))


class Positioned(Mapped):
    next = 0

    def records(self):
        while self.next < 40:
            self.next += 1
            yield self.next - 1

    def __iter__(self):
        return map(self.load, self.records())

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Outage:
    """Begins at record 20, and lasts for so many failed loads. It spares the records that are not in `records`."""

    def __init__(self, loads, records=range(40)):
        self.left, self.records, self.has_begun = multiprocessing.Value("i", loads, lock=False), records, False

    def __call__(self, index):
        self.has_begun |= index == 20
        if self.has_begun and index in self.records and self.left.value:
            self.left.value -= 1
            raise OSError("the storage is away")


def loader_of(dataset, kind=DataLoader, **policy):
    seed_everything(0)
    return kind(dataset, batch_size=4, num_workers=1, collate_fn=list, policy=Policy(**SKIP | policy))


def rows(batches):
    return [row for batch in batches for row in batch]


def actions(store):
    return sorted(incident.action for incident in stored(store))


def test_bad_records_are_left_out_and_use_no_draws(store):
    bad = (0, 17, 18, 39)
    found = rows(loader := loader_of(Mapped(bad)))
    assert [index for index, _ in found] == [index for index in range(40) if index not in bad]
    assert [draw for _, draw in found] == [draw for _, draw in rows(loader_of(Mapped()))][:36]
    assert actions(store) == ["skipped"] * 4 and loader.statistics().samples_left_out == 4


@pytest.mark.parametrize(("loads", "records"), [(9, range(40)), (60, range(20, 40)), (25, range(20, 26)), (4, [20])])
def test_an_outage_drops_nothing_and_changes_no_draw(store, loads, records):
    assert rows(loader_of(Mapped(fault=(outage := Outage(loads, records))))) == rows(loader_of(Mapped()))
    assert actions(store) == [] and not outage.left.value


def test_an_outage_that_lasts_lets_the_exception_through(store):
    with pytest.raises(OSError, match="away"):
        rows(loader_of(Mapped(fault=Outage(10**6, range(20, 40)))))
    assert actions(store) == ["raised"]


@pytest.mark.parametrize("kind", [Mapped, Positioned])
def test_a_kill_after_a_skipped_record_gives_the_same_batches(store, kind):
    is_due = multiprocessing.Value("b", True, lock=False)

    def kill_once(index):
        if index == 22 and is_due.value:
            is_due.value = False
            os.kill(os.getpid(), signal.SIGKILL)

    found = list(loader := loader_of(kind([9, 21], kill_once), max_bad_samples=2))
    assert actions(store) == ["retried", "skipped", "skipped"] and loader.statistics().samples_left_out == 2
    assert found == list(loader_of(kind([9, 21])))


@pytest.mark.parametrize("kind", [Mapped, Positioned])
def test_a_resumed_loader_gives_the_same_batches_and_counts_each_record_once(store, kind):
    batches = iter(first := loader_of(kind([5, 13]), StatefulDataLoader, max_bad_samples=2))
    found = [next(batches) for _ in range(3)]
    state = reloaded(first.state_dict())
    del batches, first
    second = loader_of(kind([5, 13]), StatefulDataLoader, max_bad_samples=2)
    second.load_state_dict(state)
    found += second
    assert actions(store) == ["skipped"] * 2
    assert found == list(loader_of(kind([5, 13])))


def test_the_budget_stops_the_job_at_that_batch():
    found = []
    with pytest.raises(WorkerError, match="than the 1 allowed"):
        found.extend(loader_of(Mapped([2, 14]), max_bad_samples=1))
    assert len(found) == 3


def test_the_advice_says_why_nothing_was_left_out(store):
    with pytest.raises(OSError, match="damaged"):
        rows(loader_of(Mapped([5]), on_bad_sample="auto"))
    assert "--skip-exceptions OSError --on-bad-sample skip" in stored(store)[0].explanation[-1]


def test_a_type_in_both_lists_outlasts_the_retries_before_its_record_is_left_out(store):
    stream = Mapped([30], fault=(outage := Outage(2, [20])))
    assert [index for index, _ in rows(loader_of(stream, retry_exceptions=(OSError,)))] == [*range(30), *range(31, 40)]
    assert actions(store) == ["skipped"] and not outage.left.value


def test_a_record_that_crashes_the_function_is_left_out(store, no_snapshots):
    stream = Mapped([18], fault=lambda index: index == 21 and os.abort())
    found = [index for index, _ in rows(loader_of(stream, investigate="never"))]
    assert found == [index for index in range(40) if index not in (18, 21)]


def number(data):
    if int(data) == 7:
        raise OSError("damaged")
    return int(data)


@pytest.fixture
def shard(tmp_path):
    with open(path := tmp_path / "shard.tar", "wb") as file, wds.TarWriter(file) as writer:
        for index in range(20):
            writer.write({"__key__": f"k{index}", "n": b"%d" % index})
    return wds.WebDataset(str(path), shardshuffle=False)


@pytest.mark.parametrize(
    ("stages", "name"),
    [
        (lambda shard: shard.map(lambda sample: (number(sample.pop("n")),)), "shard.tar', key='k7'"),
        (lambda shard: shard.decode(lambda key, data: number(data)).to_tuple("n"), "key='k7'"),
        (lambda shard: shard.map_dict(n=number).to_tuple("n"), "key='k7'"),
        (lambda shard: shard.to_tuple("n").map_tuple(number), "key='k7'"),
    ],
)
def test_a_webdataset_stage_leaves_out_its_bad_sample(store, shard, stages, name):
    before = list((dataset := stages(shard)).pipeline)
    assert rows(loader_of(dataset)) == [(index,) for index in range(20) if index != 7]
    (incident,) = stored(store)
    assert name in incident.sample_name and incident.message.startswith("OSError") and dataset.pipeline == before


def test_a_stage_that_maps_whole_batches_drops_none(shard):
    with pytest.raises(OSError, match="damaged"):
        rows(loader_of(shard.to_tuple("n").batched(2).map(lambda batch: list(map(number, batch[0])))))
