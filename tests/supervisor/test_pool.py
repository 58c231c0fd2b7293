"""What the thread that watches the workers does, and does not do, while the training loop is elsewhere."""

import multiprocessing
import os
import signal
import threading

import psutil
import pytest
from torch.utils.data import get_worker_info

import rollcage
from rollcage import DataLoader, Policy
from rollcage.capture import inspector
from rollcage.supervisor.pool import Pool
from tests.datasets import hang, hard_exit
from tests.support import eventually

pytestmark = pytest.mark.processes


class Pids:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid()


def test_resting_workers_are_seldom_looked_at_and_a_death_among_them_is_noticed(monkeypatch):
    counts, check, status = {"checks": 0, "looks": 0}, Pool._check, psutil.Process.status

    def counted(name, function):
        def call(*arguments):
            counts[name] += 1
            return function(*arguments)

        return call

    monkeypatch.setattr(Pool, "_check", counted("checks", check))
    monkeypatch.setattr(psutil.Process, "status", counted("looks", status))
    batches = iter(DataLoader(Pids(), None, num_workers=2, policy=Policy(hang_timeout=0.8)))
    pid, _ = next(batches), next(batches)
    assert eventually(lambda: counts["checks"] >= 3)
    counts.update(checks=0, looks=0)
    assert eventually(lambda: counts["checks"] >= 10)
    assert counts["looks"] < counts["checks"]
    os.kill(pid, signal.SIGKILL)
    assert eventually(rollcage.incidents)


def test_other_workers_are_served_while_a_hung_one_is_snapshotted(monkeypatch):
    begun, released = multiprocessing.Event(), threading.Event()

    def slow_snapshot(*_):
        begun.set()
        released.wait(60)

    class Troubled(Pids):
        def __getitem__(self, index):
            if get_worker_info().id == 0:
                hang()
            if begun.wait(0.05):  # Each wait is short, so that this worker is not taken for hung before then.
                os.write(2, b"x" * 200_000)  # More than the pipe holds.
                hard_exit()
            return index

    monkeypatch.setattr(inspector, "inspect_worker", slow_snapshot)
    loader = DataLoader(Troubled(), 1000, sampler=range(2000), num_workers=2, policy=Policy(hang_timeout=1))
    batches = iter(loader)
    try:
        assert [incident.kind for incident in eventually(rollcage.incidents)] == ["exit"]
    finally:
        released.set()
    assert eventually(lambda: [incident.kind for incident in rollcage.incidents()] == ["exit", "hang"])
    del batches
