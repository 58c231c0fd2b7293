"""Failures that time explains: no sample is blamed for them, or the blame is taken back."""

import itertools
import multiprocessing
import os
import time

import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import DataLoader, Policy, WorkerError
from tests.datasets import Augmented, InBulk, Passing, Stream, segfault, sigkill, unreadable
from tests.support import keys_in, seed_everything

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_pauses")]

FAULTS = pytest.mark.parametrize("fault", [segfault, unreadable])


def blamed():
    return [key for incident in rollcage.incidents() for key in incident.bad_samples]


def skipping(**fields):
    return Policy(**{"on_bad_sample": "skip", "skip_exceptions": (OSError,), **fields})


def timeout():
    raise TimeoutError("no answer from the storage")


class Mounted(stock.Dataset):
    """While the file `down` exists, some samples fail, unless they are cached and have loaded before."""

    def __init__(self, folder, affected, fault, is_cached=False, size=160):
        self.folder, self.affected, self.fault, self.is_cached, self.size = folder, affected, fault, is_cached, size
        self.down = folder / "down"

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        copy = self.folder / str(index)
        if index in self.affected and self.down.exists() and not (self.is_cached and copy.exists()):
            self.fault()
        copy.touch()
        return (index,)


class MountedInBulk(Mounted):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@FAULTS
@pytest.mark.parametrize(
    ("kind", "step", "is_cached"), [(Mounted, 4, False), (Mounted, 3, True), (MountedInBulk, 1, True)]
)
def test_an_outage_that_spares_the_controls_costs_no_sample(kind, step, is_cached, fault, tmp_path):
    dataset, seen = kind(tmp_path, range(0, 400, step), fault, is_cached, size=400), []
    seed_everything(0)
    policy = skipping(on_incident=lambda _: dataset.down.unlink(missing_ok=True))
    for number, (keys,) in enumerate(DataLoader(dataset, 8, shuffle=True, num_workers=2, policy=policy)):
        seen += keys.tolist()
        if number == 15:
            dataset.down.touch()
    assert (sorted(seen), blamed()) == (list(range(400)), [])
    assert "as in an outage" in rollcage.incidents()[0].explanation[0]


@pytest.mark.parametrize(("fault", "workers"), [(segfault, 2), (unreadable, 2), (unreadable, 0)])
@pytest.mark.parametrize("when", ["a while later", "at the end of the epoch", "in the next epoch"])
def test_the_blame_for_an_outage_of_one_sample_is_taken_back(when, fault, workers, tmp_path, monkeypatch, caplog):
    if when == "a while later":
        monkeypatch.setattr("rollcage.recovery.bad_samples.SETTLED_SECONDS", 3.0)
    (dataset := Mounted(tmp_path, [9], fault, size=100_000 if when == "a while later" else 40)).down.touch()
    loader = DataLoader(dataset, 4, num_workers=workers, policy=skipping())
    batches = iter(loader)
    assert keys_in(itertools.islice(batches, 3))[2] == [8, 10, 11]
    assert blamed() == loader.bad_samples == [9]
    if when == "in the next epoch":
        list(batches)
        batches = None
    dataset.down.unlink()
    for _ in batches or loader:
        if when == "a while later" and not loader.bad_samples:
            break
        time.sleep(0.01)
    (incident,) = rollcage.incidents()
    assert (loader.bad_samples, incident.samples, incident.bad_samples, incident.quarantine) == ([], [9], [], [])
    assert "had been blamed. It has loaded since" in caplog.text


@pytest.mark.parametrize(("fault", "workers"), [(segfault, 1), (unreadable, 1), (unreadable, 0)])
def test_a_job_that_has_run_for_long_waits_before_it_stops_for_a_sample(fault, workers, tmp_path, monkeypatch):
    monkeypatch.setattr("rollcage.recovery.retries.TASK_PAUSES", (0.0, 0.1, 600.0))
    (dataset := Mounted(tmp_path, [5], fault, size=8)).down.touch()
    loader = DataLoader(dataset, 4, num_workers=workers, policy=skipping(on_bad_sample="raise"))
    loader._rollcage.made_at -= 3600
    monkeypatch.setattr("rollcage.records.log.say", lambda text: "Before stopping" in text and dataset.down.unlink())
    assert (keys_in(loader), blamed()) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [])


def test_a_scan_takes_back_what_loads_at_its_end(tmp_path):
    class Recovers(Mounted):
        def __getitem__(self, index):
            if index == 299 and len(rollcage.records.store.Store(tmp_path / "store").load()[0]) == 2:
                self.down.unlink(missing_ok=True)
            return super().__getitem__(index)

    (dataset := Recovers(tmp_path, [3], unreadable, size=300)).down.touch()
    result = rollcage.scan(stock.ConcatDataset([Augmented(4, [1], unreadable), dataset]), workers=1)
    assert result.bad_samples == [1]
    assert [warning["key"] for warning in result.warnings if warning["kind"] == "unsteady"] == [7]


@FAULTS
def test_why_blames_no_sample_while_a_part_of_the_storage_is_away(fault, tmp_path):
    dataset = Mounted(tmp_path, range(0, 400, 3), fault, size=400)
    loader = DataLoader(dataset, 8, num_workers=2, policy=Policy(max_retries=0))
    with pytest.raises((WorkerError, OSError)):
        for number, _ in enumerate(loader):
            if number == 15:
                dataset.down.touch()
    verdict = rollcage.why(loader, budget=3)
    assert (verdict.cause, verdict.culprits) == ("unknown", [])
    assert "as in an outage" in str(verdict.evidence)


class Locked(stock.Dataset):
    def __init__(self, folder):
        self.lock, self.kill = multiprocessing.Lock(), Passing(sigkill, folder)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index % 10 == 2:
            with self.lock:
                if index == 22:
                    self.kill()
        return index


def test_no_sample_is_blamed_for_a_lock_that_died_with_its_holder(tmp_path):
    with pytest.raises(WorkerError, match="has probably held that lock"):
        list(DataLoader(Locked(tmp_path), 4, num_workers=1, policy=skipping(hang_timeout=1)))
    assert blamed() == []


@pytest.mark.parametrize("workers", [0, 2])
class TestRetryExceptions:
    @pytest.mark.parametrize("kind", [Augmented, InBulk])
    def test_a_timeout_changes_no_batch(self, workers, kind, tmp_path):
        seed_everything(0)
        expected = list(stock.DataLoader(kind(), 8, num_workers=workers))
        seed_everything(0)
        policy = Policy(retry_exceptions=(TimeoutError,))
        loader = DataLoader(kind(bad=[13], fault=Passing(timeout, tmp_path, 5)), 8, num_workers=workers, policy=policy)
        torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
        assert [(one.action, one.samples[0] if kind is Augmented else 13) for one in rollcage.incidents()] == [
            ("retried", 13)
        ] * 5
        assert (loader.statistics().restarts, loader.bad_samples) == (0, [])

    def test_each_sample_has_retries_of_its_own_and_the_others_are_loaded_once(self, workers, tmp_path):
        class Slow(stock.Dataset):
            def __getitem__(self, index):
                Passing(timeout, tmp_path, 2)(index)
                (tmp_path / f"loaded-{index}").touch(exist_ok=False)
                return (index,)

        policy = Policy(retry_exceptions=(TimeoutError,), max_retries=2)
        assert keys_in(DataLoader(Slow(), 4, sampler=range(4), num_workers=workers, policy=policy)) == [[0, 1, 2, 3]]

    def test_one_that_does_not_pass_reaches_the_loop_after_the_retries(self, workers, tmp_path):
        dataset = Augmented(8, [5], Passing(timeout, tmp_path, 4))
        batches = iter(
            DataLoader(dataset, 2, num_workers=workers, policy=Policy(retry_exceptions=(OSError,), max_retries=3))
        )
        assert keys_in(itertools.islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(TimeoutError, match="no answer"):
            next(batches)
        assert keys_in(batches) == [[6, 7]]
        assert [incident.action for incident in rollcage.incidents()] == ["retried"] * 3 + ["raised"]

    def test_it_is_left_out_after_the_retries_if_it_is_skipped_too_and_at_once_in_later_epochs(self, workers):
        policy = skipping(retry_exceptions=(OSError,), max_retries=2)
        loader = DataLoader(Augmented(8, [5], timeout), 4, num_workers=workers, policy=policy)
        assert keys_in(loader) == keys_in(loader) == [[0, 1, 2, 3], [4, 6, 7]]
        assert [incident.action for incident in rollcage.incidents()] == ["retried", "retried", "skipped"]


@pytest.mark.parametrize("also_in_the_replay", [False, True])
def test_a_stream_is_replayed_after_a_timeout(also_in_the_replay, tmp_path):
    class Remote(Stream):
        def __iter__(self):
            for index, sample in enumerate(super().__iter__()):
                if index == 9 or (index == 1 and also_in_the_replay and (tmp_path / "9-0").exists()):
                    Passing(timeout, tmp_path)(index)
                yield sample

    seed_everything(0)
    expected = list(stock.DataLoader(Stream(), 4, num_workers=1))
    seed_everything(0)
    loader = DataLoader(Remote(), 4, num_workers=1, policy=Policy(retry_exceptions=(TimeoutError,)))
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
    assert [incident.action for incident in rollcage.incidents()] == ["retried"] * (1 + also_in_the_replay)


def test_a_streams_timeout_that_does_not_pass_reaches_the_loop():
    policy = Policy(retry_exceptions=(TimeoutError,), max_retries=2)
    with pytest.raises(TimeoutError, match="no answer"):
        list(DataLoader(Stream(bad=[9], fault=timeout), 4, num_workers=1, policy=policy))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_trial_has_the_id_of_a_worker_and_never_runs_beside_that(persistent, tmp_path):
    class WithScratchFiles(Augmented):
        def __getitem__(self, index):
            info = stock.get_worker_info()
            if info.num_workers != 2 or (tmp_path / str(info.id)).read_text() != str(os.getpid()):
                (tmp_path / "disturbed").touch()
            return super().__getitem__(index)

    def claim(worker):
        (tmp_path / str(worker)).write_text(str(os.getpid()))

    options = {"num_workers": 2, "worker_init_fn": claim, "persistent_workers": persistent, "policy": skipping()}
    loader = DataLoader(WithScratchFiles(40, [21, 30]), 4, **options)
    assert keys_in(loader) == keys_in(loader)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "store"]
    assert (len(rollcage.incidents()), loader.statistics().restarts) == (2, 2)


def test_a_resumed_worker_that_makes_room_for_a_trial_goes_on_from_where_it_is():
    def epoch(stop=None, state=None):
        seed_everything(0)
        loader = rollcage.StatefulDataLoader(Augmented(40, [30], unreadable), 4, num_workers=1, policy=skipping())
        if state is not None:
            loader.load_state_dict(state)
        return list(itertools.islice(loader, stop)), loader.state_dict()

    torch.testing.assert_close(epoch(state=epoch(stop=2)[1])[0], epoch()[0][2:], rtol=0, atol=0)
