"""An iterable dataset is resumed exactly, or the loader says that it cannot be."""

import multiprocessing
import os
import random
import signal
import sys

import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, Policy, WorkerError
from rollcage.recovery import history
from tests.datasets import Passing, Stream, draws, segfault, sigkill, unreadable
from tests.loader.resume.cases import SkipsOnce
from tests.marks import thorough
from tests.support import epochs, frozen, keys_in, processes_of, seed_everything

pytestmark = pytest.mark.processes


def no_fault():
    pass


class Counted(stock.IterableDataset):
    """Yields 0 to 59, calls `fault` before `at`, and counts what all its copies load."""

    def __init__(self, fault=no_fault, at=41):
        self.fault, self.at, self.loads = fault, at, multiprocessing.Value("i", lock=False)

    def load(self, index):
        if index == self.at:
            self.fault()
        self.loads.value += 1
        return index, draws()

    def __iter__(self):
        return map(self.load, range(60))


class Stateful(Counted):
    next = 0

    def __iter__(self):
        while self.next < 60:
            self.next += 1
            yield self.load(self.next - 1)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Cursor:
    def __init__(self, dataset):
        self.dataset, self.next = dataset, 0

    def __next__(self):
        if self.next == 60:
            raise StopIteration
        self.next += 1
        return self.dataset.load(self.next - 1)

    def __iter__(self):
        return self

    state_dict, load_state_dict = Stateful.state_dict, Stateful.load_state_dict


class StatefulIterator(Counted):
    def __iter__(self):
        return Cursor(self)


class ForgetsItsOrder(Stateful):
    """Its state is enough only when the generators are seeded as at the start of the epoch."""

    def __iter__(self):
        order = random.sample(range(60), 60)
        return ((order[index], values) for index, values in super().__iter__())


class BrokenState(Stateful):
    def state_dict(self):
        raise NotImplementedError


class CountsEpochs(Counted):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return (self.load(100 * self.epoch + index) for index in range(12))


class Queue(Counted):
    """What one copy has taken, no other gets."""

    def __iter__(self):
        while self.loads.value < 60:
            yield self.load(self.loads.value)


@pytest.mark.parametrize("kind", [Counted, Stateful, StatefulIterator, ForgetsItsOrder, BrokenState])
@pytest.mark.parametrize("at", [0, thorough(2), 41, thorough(59)])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_a_stream_resumes_bit_for_bit(kind, at, batch_size, tmp_path):
    options = {"batch_size": batch_size, "num_workers": 1, "persistent_workers": True}
    survived = epochs(DataLoader(kind(Passing(segfault, tmp_path), at), **options), 2)
    assert survived == epochs(stock.DataLoader(kind(), **options), 2)
    assert [incident.action for incident in rollcage.incidents()] == ["retried"]


@pytest.mark.parametrize("kind", [Stateful, StatefulIterator])
def test_a_stream_with_state_is_not_replayed_from_its_start(kind, tmp_path):
    dataset = kind(Passing(segfault, tmp_path), at=58)
    list(DataLoader(dataset, 2, num_workers=1))
    assert dataset.loads.value < 60 + 58


class Unseeded(Stateful):
    def load(self, index):
        return super().load(index)[0], os.urandom(4)


def test_a_stream_that_ended_on_a_short_batch_is_not_started_again(tmp_path, monkeypatch):
    class DiesAtTheEnd(Unseeded):
        saves = 0

        def state_dict(self):
            self.saves += 1
            if self.saves == 9:  # It dies at the next task. This state of the last batch is that of a new epoch.
                sys.setprofile(lambda frame, *_: frame.f_code.co_name == "load" and Passing(sigkill, tmp_path)())
            return super().state_dict()

    monkeypatch.setattr("rollcage.worker.serve._CHEAP_SAVE", 100)
    assert [key for batch in keys_in(DataLoader(DiesAtTheEnd(), 7, num_workers=1)) for key in batch] == list(range(60))
    assert len(rollcage.incidents()) == 1


def test_a_state_is_trusted_with_a_warning_when_batches_cannot_be_reproduced(tmp_path, caplog):
    assert keys_in(DataLoader(Unseeded(Passing(segfault, tmp_path)), 30, num_workers=1)) == [
        list(range(30)),
        list(range(30, 60)),
    ]
    assert "state_dict was taken on trust" in caplog.text


@pytest.mark.parametrize("at", [200, 207, 300], ids=["first sample", "mid-epoch", "third epoch"])
def test_a_dataset_that_counts_its_epochs_is_replayed_through_them(at, tmp_path):
    options = {"batch_size": 3, "num_workers": 1, "persistent_workers": True}
    survived = epochs(DataLoader(CountsEpochs(Passing(segfault, tmp_path), at), **options), 3)
    assert survived == epochs(stock.DataLoader(CountsEpochs(), **options), 3)


@pytest.mark.parametrize("kind", [CountsEpochs, Stateful])
def test_a_worker_killed_between_epochs_is_replaced(kind):
    seed_everything(0)
    loader = DataLoader(kind(), 7, num_workers=1, persistent_workers=True)
    survived = [list(map(frozen, loader))]
    os.kill(processes_of(loader._iterator)[0].pid, signal.SIGKILL)
    survived.append(list(map(frozen, loader)))
    assert survived == epochs(stock.DataLoader(kind(), 7, num_workers=1, persistent_workers=True), 2)


@pytest.mark.filterwarnings("ignore:Local function")
def test_a_shuffled_datapipe_resumes_in_a_later_epoch(tmp_path):
    from torch.utils.data.datapipes.iter import IterableWrapper

    def build(kind, fault):
        loads = multiprocessing.Value("i", lock=False)

        def load(value):
            loads.value += 1
            return (loads.value == 45 and fault()) or value

        pipe = IterableWrapper(range(30)).shuffle().map(load)
        return kind(pipe, batch_size=4, shuffle=True, num_workers=1, persistent_workers=True)

    assert epochs(build(DataLoader, sigkill), 2) == epochs(build(stock.DataLoader, no_fault), 2)
    assert [incident.epoch for incident in rollcage.incidents()] == [1]


@pytest.mark.parametrize("at", [2, 41], ids=["before its first batch", "later"])
def test_a_stream_that_cannot_be_replayed_raises_after_the_batches_it_had_made(at, tmp_path):
    seen = []
    with pytest.raises(WorkerError, match=r"(?s)cannot be resumed: replaying it gave other.*state_dict.*'restart'"):
        for batch in DataLoader(Queue(Passing(segfault, tmp_path), at), 4, num_workers=1):
            seen += batch[0].tolist()
    assert seen == list(range(at - at % 4))
    assert [incident.action for incident in rollcage.incidents()] == ["raised"]


def test_a_difference_after_the_last_power_of_two_is_noticed(tmp_path):
    class LateDifference(Counted):
        def load(self, index):
            return super().load(index)[0] + (os.getpid() if index == 37 else 0)

    with pytest.raises(WorkerError, match="replaying it gave other batches"):
        list(DataLoader(LateDifference(Passing(segfault, tmp_path)), None, num_workers=1))


def test_restart_takes_a_fresh_iterator_and_says_so(tmp_path, caplog):
    loader = DataLoader(Queue(Passing(segfault, tmp_path)), 4, num_workers=1, policy=Policy(on_broken_stream="restart"))
    keys = [key for batch in keys_in(loader) for key in batch]
    assert keys[:40] == list(range(40))
    assert keys[-1] == 59
    assert "Restarted it, so samples may be repeated or missed" in caplog.text


def test_the_same_crash_at_the_same_place_is_a_broken_stream():
    with pytest.raises(WorkerError, match="failed twice at the same place"):
        list(DataLoader(Stream(bad=[9]), 2, num_workers=1, policy=Policy(on_bad_sample="skip")))
    assert [incident.action for incident in rollcage.incidents()] == ["retried", "raised"]


def test_restarting_into_the_same_crash_does_not_go_on_for_ever(no_pauses):
    policy = Policy(on_broken_stream="restart", max_retries=2)
    seen = []
    with pytest.raises(WorkerError, match="restarted 2 times and failed here each time"):
        for batch in DataLoader(Stream(bad=[5]), 2, num_workers=1, policy=policy):
            seen += batch[0].tolist()
    assert seen == [0, 1, 2, 3] * 3


def test_a_replay_that_would_take_too_long_is_not_begun(tmp_path, monkeypatch):
    monkeypatch.setattr("rollcage.recovery.stream_rules.LONGEST_REPLAY", 1e-9)
    dataset = Counted(Passing(segfault, tmp_path))
    with pytest.raises(WorkerError, match="replaying it would take too long"):
        list(DataLoader(dataset, 4, num_workers=1))
    assert dataset.loads.value == 41


def test_earlier_epochs_too_long_to_replay_are_given_up_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(history, "_LONGEST_PRECAUTION", 0)
    loader = DataLoader(CountsEpochs(Passing(segfault, tmp_path), 200), 12, num_workers=1, persistent_workers=True)
    assert [len(keys_in(loader)) for _ in range(2)] == [1, 1]
    assert "has the dataset as it was before the first" in caplog.text


def test_skip_exceptions_does_not_apply_to_a_stream():
    with pytest.raises(OSError, match="truncated"):
        list(DataLoader(Stream(bad=[3], fault=unreadable), num_workers=1, policy=Policy(skip_exceptions=(OSError,))))


def test_a_difference_hidden_among_padding_is_noticed(tmp_path):
    class Padded(ForgetsItsOrder):
        def __iter__(self):
            return (torch.nn.functional.pad(torch.tensor([index]), (0, 4095)) for index, _ in super().__iter__())

    survived = epochs(DataLoader(Padded(Passing(segfault, tmp_path), at=49), 8, num_workers=1))
    assert survived == epochs(stock.DataLoader(Padded(), 8, num_workers=1))


def test_a_second_death_while_earlier_epochs_are_replayed_does_not_break_the_stream(tmp_path, no_pauses):
    class DiesTwice(CountsEpochs):
        def load(self, index):
            if index == 200 or (index == 105 and (tmp_path / "200-0").exists()):
                Passing(sigkill, tmp_path)(index)
            return super().load(index)

    options = {"batch_size": 3, "num_workers": 1, "persistent_workers": True}
    assert epochs(DataLoader(DiesTwice(), **options), 2) == epochs(stock.DataLoader(CountsEpochs(), **options), 2)
    assert len(rollcage.incidents()) == 2


def test_restarts_of_a_stream_that_fails_at_changing_places_are_limited(monkeypatch, no_pauses):
    class Shuffled(Counted):
        def __iter__(self):
            return map(self.load, random.sample(range(60), 60))

    monkeypatch.setattr("rollcage.recovery.stream_rules._MOST_RESTARTS", 3)
    seed_everything(0)
    with pytest.raises(WorkerError, match="restarted 3 times in this epoch"):
        list(DataLoader(Shuffled(segfault), None, num_workers=1, policy=Policy(on_broken_stream="restart")))


def test_a_stream_that_never_repeats_survives_a_death_between_epochs(caplog):
    class Noise(Counted):
        def load(self, index):
            return index, os.urandom(4)

    loader = DataLoader(Noise(), 30, num_workers=1, persistent_workers=True)
    first = keys_in(loader)
    os.kill(processes_of(loader._iterator)[0].pid, signal.SIGKILL)
    assert keys_in(loader) == first
    assert "Its epoch was over" in caplog.text


def test_a_worker_killed_between_epochs_does_not_carry_its_finished_state_into_the_next():
    def two_epochs(kill):
        loader = rollcage.DataLoader(SkipsOnce(31), 3, num_workers=1, persistent_workers=True)
        seed_everything(0)
        first = [frozen(batch) for batch in loader]
        if kill:
            os.kill(processes_of(loader._iterator)[0].pid, signal.SIGKILL)
        return first, [frozen(batch) for batch in loader]

    assert two_epochs(kill=True) == two_epochs(kill=False)
    assert len(rollcage.incidents()) == 1
