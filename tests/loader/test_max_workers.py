"""Workers come and go under `max_workers`. The samples sleep, so that no test depends on the machine's speed."""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import signal
import time

import pytest
import torch
from torch.utils.data import get_worker_info

import rollcage
from rollcage import DataLoader, Policy, StatefulDataLoader
from rollcage.capture import resources
from rollcage.machine import cgroups
from tests.datasets import Augmented, segfault
from tests.marks import thorough
from tests.support import eventually, frozen, is_gone, open_files_limited_to, processes_of, reloaded, seed_everything

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture(autouse=True)
def short_periods(monkeypatch):
    monkeypatch.setattr("rollcage.loader.scaler.SHORTEST_PERIOD", 0.1)
    monkeypatch.setattr("rollcage.recovery.scaling._IDLE_SECONDS", 0.3)
    monkeypatch.setattr("rollcage.recovery.scaling._FIRST_PAUSE", 0.2)


class Slow(Augmented):
    """Each worker locks a file with its id for as long as it lives."""

    def __init__(self, folder=None, size=100_000, bad=()):
        super().__init__(size, bad)
        self.folder, self.seconds = folder, 0.04

    def init(self, worker):
        assert worker == get_worker_info().id < get_worker_info().num_workers
        fcntl.flock(os.open(self.folder / f"{worker}.lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)

    def __getitem__(self, index):
        time.sleep(self.seconds if self.folder else 0)
        return *super().__getitem__(index), torch.rand(20_000)


def loader_of(folder, most=6, kind=DataLoader, dataset=None, **options):
    dataset = dataset or Slow(folder)
    options = {"num_workers": 2, "worker_init_fn": dataset.init, "policy": Policy(max_workers=most), **options}
    seed_everything(0)
    return kind(dataset, 2, **options)


def expected(count, **options):
    seed_everything(0)
    return list(map(frozen, itertools.islice(DataLoader(Slow(), 2, policy=Policy(seeding="batch"), **options), count)))


def take_until(batches, condition, step=0.0):
    """Return the batches that come until the number of workers meets the condition."""
    taken, deadline = [], time.monotonic() + 100
    while not condition(len(processes_of(batches))):
        assert time.monotonic() < deadline, f"there are {len(processes_of(batches))} workers"
        taken.append(next(batches))
        time.sleep(step)
    return taken


@pytest.mark.parametrize("method", ["fork", thorough("forkserver"), thorough("spawn")])
def test_workers_are_added_while_the_loop_waits_and_removed_when_it_does_not(method, tmp_path):
    loader = loader_of(tmp_path, shuffle=True, multiprocessing_context=method)
    taken = take_until(batches := iter(loader), lambda workers: workers == 6)
    taken += itertools.islice(batches, 24)
    pids = [process.pid for process in processes_of(batches)]
    taken += take_until(batches, lambda workers: workers == 2, step=0.15)
    taken += take_until(batches, lambda _: all(map(is_gone, pids[2:])), step=0.15)
    taken += take_until(batches, lambda workers: workers > 2)
    taken += itertools.islice(batches, 24)
    assert list(map(frozen, taken)) == expected(len(taken), shuffle=True)  # They have outlasted their workers.
    assert rollcage.incidents() == [] and loader.statistics().restarts == 0


def test_added_workers_that_die_or_meet_a_bad_sample_change_no_other_batch(tmp_path):
    policy = Policy(max_workers=6, on_bad_sample="skip")
    batches = iter(loader_of(tmp_path, dataset=Slow(tmp_path, bad={301}), policy=policy))
    taken = take_until(batches, lambda workers: workers > 2)
    for process in processes_of(batches)[1:]:
        os.kill(process.pid, signal.SIGKILL)
    taken += itertools.islice(batches, max(10, 170 - len(taken)))
    wanted = expected(len(taken))
    assert taken[150][0].tolist() == [300]
    assert [frozen(batch) for batch in taken[:150] + taken[151:]] == wanted[:150] + wanted[151:]


@pytest.mark.parametrize("persistent", [False, True])
def test_the_next_epoch_begins_with_the_workers_that_have_helped(persistent, tmp_path):
    loader = loader_of(tmp_path, persistent_workers=persistent)
    take_until(batches := iter(loader), lambda workers: workers == 6)
    del batches
    loader._rollcage.scaling.choose = lambda period, room: period.workers  # No new choice can account for them.
    take_until(iter(loader), lambda workers: workers == 6)


def test_a_state_taken_while_scaling_resumes_without_workers(tmp_path):
    loader = loader_of(tmp_path, kind=StatefulDataLoader, shuffle=True)
    taken = take_until(iter(loader), lambda workers: workers > 2)
    resumed = StatefulDataLoader(Slow(), 2, True, policy=Policy(seeding="batch"))
    resumed.load_state_dict(reloaded(loader.state_dict()))
    taken += itertools.islice(resumed, 100)
    assert list(map(frozen, taken)) == expected(len(taken), shuffle=True)


@pytest.mark.parametrize(
    ("fault", "said"), [(lambda: [][0], "IndexError: list index out of range"), (segfault, "SIGSEGV")]
)
def test_an_added_worker_that_cannot_start_costs_no_batch(fault, said, tmp_path, caplog):
    batches = iter(loader_of(tmp_path, worker_init_fn=lambda worker: worker < 3 or fault()))
    taken = take_until(batches, lambda _: "could not add a worker" in caplog.text)
    taken += itertools.islice(batches, 20)
    assert list(map(frozen, taken)) == expected(len(taken)) and len(processes_of(batches)) == 3
    assert f"worker 3 failed as it started ({said}). The loader goes on with 3." in caplog.text


def most_workers_in(batches, count=40):
    return max(len(processes_of(batches)) for _ in itertools.islice(batches, count))


def test_fewer_than_num_workers_is_a_limit_too(tmp_path):
    assert most_workers_in(iter(loader_of(tmp_path, most=1)), 10) == 1


def test_none_is_added_past_the_limit_on_open_files(tmp_path):
    with open_files_limited_to(resources.open_files() + 300):
        take_until(batches := iter(loader_of(tmp_path, most="auto")), lambda workers: workers > 2)
        assert most_workers_in(batches, 100) < 10


class SlowNumbers(Slow):
    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def test_the_loader_goes_on_when_the_job_can_open_no_further_file(tmp_path):
    batches = iter(loader_of(tmp_path, dataset=SlowNumbers(tmp_path, 60)))
    taken = [next(batches)]
    with open_files_limited_to(10), contextlib.ExitStack() as files:
        with contextlib.suppress(OSError):
            while True:
                files.enter_context(open(os.devnull))
        taken += itertools.islice(batches, 20)
    assert torch.cat([*taken, *batches]).tolist() == list(range(60))


def test_a_rank_adds_none_beyond_its_share_of_the_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(cgroups.least_room().spare >> 20))
    monkeypatch.setattr("rollcage.loader.headroom.Headroom.cores", 64)
    assert most_workers_in(iter(loader_of(tmp_path, most="auto"))) == 2


class Computes(Slow):
    def __getitem__(self, index):
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        return index


def test_a_rank_adds_none_beyond_its_share_of_the_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(4 * cgroups.usable_cores()))
    monkeypatch.setattr("rollcage.loader.headroom.Headroom.added_workers", lambda *_: 100)
    assert most_workers_in(iter(loader_of(tmp_path, "auto", dataset=Computes(tmp_path))), 80) == 2


class BehindOneLock(Slow):
    lock = multiprocessing.get_context("fork").Lock()

    def __getitem__(self, index):
        with self.lock:
            return super().__getitem__(index)


def test_workers_that_do_not_help_are_taken_back(tmp_path):
    batches = iter(loader_of(tmp_path, 8, dataset=BehindOneLock(tmp_path)))
    take_until(batches, lambda workers: workers > 6)
    pid = processes_of(batches)[-1].pid
    take_until(batches, lambda workers: workers <= 4)
    assert eventually(lambda: is_gone(pid))


def test_without_workers_it_says_that_none_is_added(caplog):
    assert len(list(DataLoader(Augmented(), 2, policy=Policy(max_workers="auto")))) == 12
    assert "To have them added, start from num_workers=1" in caplog.text
