"""Nothing is left behind, and without waiting for the garbage collector where torch would not."""

import contextlib
import gc
import os
import signal
import subprocess
import sys

import psutil
import pytest

import rollcage
from tests.conftest import holdings
from tests.datasets import Augmented, Images, Stream, hang_holding_the_gil, unreadable
from tests.marks import thorough
from tests.support import PROGRAMS, START_METHODS, eventually, is_gone, run_program

pytestmark = pytest.mark.processes


def exhaust(build):
    for _ in build(Images(8)):
        pass


def break_out(build):
    for _ in build(Images(80)):
        break


def raise_in_the_loop(build):
    with contextlib.suppress(ZeroDivisionError):
        for _ in build(Images(80)):
            raise ZeroDivisionError


def raise_in_a_worker(build):
    with contextlib.suppress(OSError):
        list(build(Augmented(bad=[3], fault=unreadable)))


def drop_unused(build):
    iter(build(Images(80)))


def drop_persistent(build):
    exhaust(lambda dataset: build(dataset, persistent_workers=True))


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize(
    "end", [exhaust, break_out, raise_in_the_loop, raise_in_a_worker, drop_unused, drop_persistent]
)
def test_everything_is_gone_as_soon_as_the_loop_ends(end, method):
    before = holdings()
    gc.disable()
    try:
        end(
            lambda dataset, **more: rollcage.DataLoader(
                dataset, 2, num_workers=2, multiprocessing_context=method, **more
            )
        )
        assert holdings() - before == set()
    finally:
        gc.enable()


def test_a_loader_in_a_cycle_through_its_own_collate_fn_is_collected():
    class OwnCollate(rollcage.DataLoader):
        def __init__(self):
            super().__init__(Images(80), num_workers=2, persistent_workers=True, collate_fn=self.collate)

        def collate(self, samples):
            return samples

    before = holdings()
    next(iter(OwnCollate()))
    gc.collect()
    assert eventually(lambda: holdings() <= before)


def test_a_worker_stuck_in_native_code_does_not_hold_up_the_close(monkeypatch, tmp_path):
    monkeypatch.setattr("rollcage.supervisor.pool.GRACE_SECONDS", 0.2)
    before = holdings()
    batches = iter(
        rollcage.DataLoader(
            Augmented(8, [0], lambda: (tmp_path / "in").touch() or hang_holding_the_gil()), num_workers=1
        )
    )
    assert eventually((tmp_path / "in").exists)
    del batches
    assert holdings() <= before


def test_a_streams_own_clean_up_runs_in_the_worker(tmp_path):
    class Tidy(Stream):
        def __iter__(self):
            try:
                yield from range(1000)
            finally:
                (tmp_path / "tidied").touch()

    next(iter(rollcage.DataLoader(Tidy(), num_workers=1)))
    assert (tmp_path / "tidied").exists()


@pytest.mark.parametrize(
    ("end", "method"),
    [
        thorough(end, method) if method != "fork" and end != "sigkill" else (end, method)
        for end in ("ctrl-c", "sigkill", "sigterm to all", "exit")
        for method in START_METHODS
    ],
)
def test_no_process_outlives_the_job(end, method, store, ordinary_interpreters):
    command = [sys.executable, PROGRAMS / "stuck_job.py", method, end]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            family = psutil.Process(job.pid).children(recursive=True)
            assert len(family) >= 4
            if end == "sigkill":
                job.kill()
            elif end != "exit":
                os.killpg(job.pid, signal.SIGINT if end == "ctrl-c" else signal.SIGTERM)
            errors = job.communicate(timeout=60)[1]
            assert eventually(lambda: all(is_gone(process.pid) for process in family), 10)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert errors.count("Traceback") == (end == "ctrl-c"), errors
    assert not store.exists()


def test_a_job_that_ends_with_live_workers_says_nothing(ordinary_interpreters):
    result = run_program("ends_with_workers.py")
    assert (result.returncode, result.stdout, result.stderr) == (0, "8 0\n", "")
