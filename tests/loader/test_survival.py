"""After a passing fault the stream is, bit for bit, the one that torch gives undisturbed."""

import ctypes
import errno
import json
import logging
import multiprocessing
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.utils.data as stock

import rollcage
from rollcage import Policy, WorkerError
from rollcage.supervisor.hangs import HangLimits
from rollcage.worker import status_page
from tests.datasets import (
    FAULTS,
    Augmented,
    Passing,
    Pids,
    Staged,
    StagedStream,
    double_free,
    hang,
    segfault,
    sigkill,
)
from tests.marks import thorough
from tests.support import (
    epochs,
    eventually,
    frozen,
    is_gone,
    keys_in,
    open_files_limited_to,
    processes_of,
    run_program,
    seed_everything,
)

pytestmark = pytest.mark.processes

STAGES = ["init", "fetch", "collate", "send", "idle"]
SMOKE = ("segfault", "fetch", [0, 1])
TABLE = [
    pytest.param(fault, stage, targets, kind, "fork", marks=[pytest.mark.smoke] * ((fault, stage, targets) == SMOKE))
    for fault in FAULTS
    for stage in STAGES
    for targets, kind in [([0, 1], Staged), ([0, 1], StagedStream)]
]
TABLE += [
    (pytest.param if fault == "segfault" or stage == "fetch" else thorough)(fault, stage, targets, Staged, method)
    for fault in FAULTS
    for stage in STAGES
    for targets, method in [([1], "fork"), ([0, 1], "forkserver")]
]
TABLE += [
    thorough("segfault", "fetch", [1], Staged, "spawn"),
    thorough("sigkill", "idle", [0, 1], StagedStream, "spawn"),
]


def wait_until_idle(worker, serial):
    assert eventually(lambda: worker._status_page.fields()[:2] == (status_page.IDLE, serial))


@pytest.mark.parametrize(
    ("fault", "stage", "targets", "kind", "method"), TABLE, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_any_fault_at_any_stage_leaves_the_stream_as_it_was(fault, stage, targets, kind, method, tmp_path):
    fail, expected_kind, expected_signal = FAULTS[fault]
    calm = kind(None, None, [], tmp_path)
    (expected,) = epochs(stock.DataLoader(calm, 2, num_workers=2, collate_fn=calm.collate, worker_init_fn=calm.init))

    dataset = kind(stage, Passing(fail, tmp_path), targets, tmp_path)
    loader = rollcage.DataLoader(
        dataset,
        2,
        num_workers=2,
        collate_fn=dataset.collate,
        worker_init_fn=dataset.init,
        multiprocessing_context=method,
        policy=Policy(hang_timeout=0.7 if fault == "hang" else None),
    )
    seed_everything(0)
    batches = iter(loader)
    dataset.offset = 1000  # The training process moves on; no worker may see it.
    seen = [frozen(next(batches)) for _ in range(2)]
    if stage == "idle":
        for target in targets:
            worker = processes_of(batches)[target]
            wait_until_idle(worker, serial=5 + target)
            # Again and again: Python puts off a handler whose signal comes just before a system call.
            while not eventually((tmp_path / f"{target}-0").exists, 0.05):
                os.kill(worker.pid, signal.SIGUSR1)
    seen += map(frozen, batches)

    assert seen == expected
    found = sorted((i.worker, i.kind, i.signal, i.stage, i.action, i.bad_samples) for i in rollcage.incidents())
    assert found == [(target, expected_kind, expected_signal, stage, "retried", []) for target in targets]
    assert loader.statistics().restarts == len(targets)
    assert loader.bad_samples == []


@pytest.mark.parametrize("in_order", [True, False])
def test_persistent_workers_carry_their_generators_through_deaths_in_later_epochs(in_order, tmp_path):
    class LaterEpoch(Augmented):
        loads = multiprocessing.Value("i", 0, lock=False)

        def __getitem__(self, index):
            self.loads.value += 1
            if self.fault and self.loads.value in (30, 61):
                self.fault()
            return super().__getitem__(index)

    options = {"batch_size": 3, "shuffle": True, "num_workers": 1, "persistent_workers": True}
    survived = epochs(rollcage.DataLoader(LaterEpoch(fault=sigkill), in_order=in_order, **options), 3)
    assert survived == epochs(stock.DataLoader(LaterEpoch(fault=None), **options), 3)
    assert [incident.epoch for incident in rollcage.incidents()] == [1, 2]


@pytest.mark.parametrize("taken", [2, 8], ids=["mid-epoch", "between epochs"])
def test_a_persistent_worker_killed_before_the_next_epoch_is_replaced(taken):
    def run(kind):
        seed_everything(0)
        loader = kind(Augmented(), 3, shuffle=True, num_workers=2, persistent_workers=True)
        batches = iter(loader)
        seen = [frozen(next(batches)) for _ in range(taken)]
        if kind is rollcage.DataLoader:
            os.kill(processes_of(batches)[1].pid, signal.SIGKILL)
        return seen, [frozen(batch) for batch in loader]

    assert run(rollcage.DataLoader) == run(stock.DataLoader)
    assert len(rollcage.incidents()) == 1


class Shared(Augmented):
    def __init__(self, fault, context):
        super().__init__(8, [5], fault)
        self.visits, self.lock, self.total = torch.zeros(8).share_memory_(), context.Lock(), context.Value("i")

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        with self.lock:
            self.visits[index] += 1
            self.total.value += 1
        return sample


@pytest.mark.parametrize("method", ["fork", "forkserver", thorough("spawn")])
def test_replacements_and_trials_share_the_datasets_tensors_and_locks(method, tmp_path):
    dataset = Shared(Passing(segfault, tmp_path), multiprocessing.get_context(method))
    loader = rollcage.DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method)
    assert keys_in(loader) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert dataset.visits.min() >= 1
    assert dataset.total.value == dataset.visits.sum() > 8


def test_replacements_work_under_the_file_system_sharing_strategy(tmp_path):
    result = run_program("file_system_strategy.py", tmp_path)
    assert (result.returncode, result.stdout) == (0, "8 samples, 3 restarts\n"), result.stderr


def test_start_method_overrides_the_context_and_carries_lambdas(tmp_path):
    result = run_program("lambdas_under_spawn.py")
    assert (result.returncode, result.stdout) == (0, "Row(forked=False, values=[10, 11])\n"), result.stderr


def test_an_unguarded_script_under_spawn_is_told_so_at_once():
    result = run_program("unguarded.py")
    assert result.returncode == 1
    assert "WorkerError" in result.stderr
    assert "must keep its work under `if __name__ == '__main__':`" in result.stderr
    assert result.stdout.count("top level") == 2


def test_a_death_is_stored_while_the_loop_is_busy_elsewhere(store):
    batches = iter(rollcage.DataLoader(Pids(), num_workers=1))
    os.kill(next(batches)[1].item(), signal.SIGABRT)
    (file,) = eventually(lambda: list(store.glob("incidents/*.json")))
    assert json.loads(file.read_text())["action"] == "died"
    assert len(list(batches)) == 39
    assert [path.name for path in store.glob("incidents/*")] == [file.name]
    assert json.loads(file.read_text())["action"] == "retried"


def test_a_death_that_the_loop_never_comes_to_is_reported_at_the_close(caplog):
    batches = iter(rollcage.DataLoader(Pids(), num_workers=1))
    os.kill(next(batches)[1].item(), signal.SIGABRT)
    assert eventually(rollcage.incidents)
    del batches
    assert "worker 0 crashed (SIGABRT)" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_terminated_worker_is_replaced_only_when_its_batch_is_needed(number):
    loader = rollcage.DataLoader(Pids(), num_workers=2)
    batches = iter(loader)
    next(batches)
    worker = processes_of(batches)[1]
    wait_until_idle(worker, serial=4)
    os.kill(worker.pid, number)
    assert eventually(lambda: worker.failure)
    assert [next(batches)[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert (loader.statistics().restarts, rollcage.incidents()) == (0, [])
    assert [batch[0].item() for batch in batches] == list(range(5, 40))
    assert [(incident.kind, incident.signal) for incident in rollcage.incidents()] == [("killed", number.name)]


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSEGV])
@pytest.mark.parametrize("kind", [rollcage.DataLoader, rollcage.StatefulDataLoader])
@pytest.mark.parametrize("dataset", [range(4), Counting()], ids=["map", "stream"])
def test_a_persistent_workers_death_between_epochs_can_be_investigated(dataset, kind, number, no_snapshots, caplog):
    loader = kind(dataset, None, num_workers=1, persistent_workers=True, policy=Policy(investigate="always"))
    assert list(loader) == [0, 1, 2, 3]
    (worker,) = processes_of(loader._iterator)
    os.kill(worker.pid, number)
    assert eventually(lambda: worker.failure)
    assert list(loader) == list(loader) == [0, 1, 2, 3]
    assert [(incident.signal, incident.action) for incident in rollcage.incidents()] == [(number.name, "retried")]
    assert "Error" not in caplog.text


def test_a_suspended_worker_is_not_hung():
    batches = iter(rollcage.DataLoader(Pids(), num_workers=1, policy=Policy(hang_timeout=0.3)))
    pid = next(batches)[1].item()
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(1.5, os.kill, (pid, signal.SIGCONT)).start()
    assert len(list(batches)) == 39
    assert rollcage.incidents() == []


def test_a_worker_that_waits_for_a_slow_loop_is_not_hung():
    batches = iter(rollcage.DataLoader(Pids(), num_workers=1, policy=Policy(hang_timeout=0.3)))
    next(batches)
    time.sleep(1.2)  # The slow training step itself.
    assert len(list(batches)) == 39
    assert rollcage.incidents() == []


def test_a_slow_sample_gets_a_warning_with_its_stack_and_is_delivered(monkeypatch, caplog):
    monkeypatch.setattr(HangLimits, "of", lambda *_: HangLimits(warn=0.3))
    read_end, write_end = os.pipe()
    monkeypatch.setattr(logging.getLogger("rollcage"), "filters", [lambda record: os.write(write_end, b"!")])

    def wait_uninterrupted():
        # Unlike Python's own calls, this one is not restarted after a signal.
        assert ctypes.CDLL(None).poll(struct.pack("ihh", read_end, select.POLLIN, 0), 1, -1) == 1

    assert keys_in(rollcage.DataLoader(Augmented(4, [2], wait_uninterrupted), 2, num_workers=1)) == [[0, 1], [2, 3]]
    os.close(read_end)
    os.close(write_end)
    assert "s on sample 2\n  from  test_survival.py:" in caplog.text
    assert "in wait_uninterrupted" in caplog.text
    assert rollcage.incidents() == []


def test_a_hang_that_a_signal_would_end_is_still_a_hang():
    dataset = Augmented(4, [2], lambda: ctypes.CDLL(None).pause())
    loader = rollcage.DataLoader(dataset, 4, num_workers=1, policy=Policy(hang_timeout=0.4, on_bad_sample="skip"))
    assert keys_in(loader) == [[0, 1, 3]]
    assert [(i.kind, i.python_stack[-1].function) for i in rollcage.incidents()] == [("hang", "<lambda>")]


def test_what_a_hung_worker_started_is_ended_with_it(tmp_path):
    def stuck_in_a_subprocess():
        child = subprocess.Popen(["sleep", "600"])
        (tmp_path / "child").write_text(str(child.pid))
        child.wait()

    dataset = Augmented(4, [2], Passing(stuck_in_a_subprocess, tmp_path))
    assert len(list(rollcage.DataLoader(dataset, num_workers=1, policy=Policy(hang_timeout=0.5)))) == 4
    assert eventually(lambda: is_gone(int((tmp_path / "child").read_text())))


def test_a_death_is_seen_although_a_child_of_the_worker_holds_its_socket(tmp_path):
    def fork_then_crash():
        if not (pid := os.fork()):
            signal.pause()
        (tmp_path / "child").write_text(str(pid))
        segfault()

    try:
        assert len(list(rollcage.DataLoader(Augmented(4, [2], Passing(fork_then_crash, tmp_path)), num_workers=1))) == 4
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_a_lock_held_at_the_fork_is_escaped_with_a_new_template():
    lock = threading.Lock()
    with lock:
        loader = rollcage.DataLoader(
            Augmented(4), num_workers=1, worker_init_fn=lambda _: lock.acquire(), policy=Policy(hang_timeout=0.4)
        )
        batches = iter(loader)
    assert len(list(batches)) == 4
    assert "forked afresh" in " ".join(rollcage.incidents()[-1].explanation)


def test_a_worker_that_cannot_be_started_is_retried_and_then_explained(no_pauses, monkeypatch):
    # Without a descriptor to spare, the loader cannot see that its template has ended, and waits this long twice.
    monkeypatch.setattr("rollcage.supervisor.template._EXIT_SECONDS", 0.5)
    batches = iter(rollcage.DataLoader(Augmented(40, [20], sigkill), num_workers=1))
    assert eventually(lambda: processes_of(batches)[0]._status_page.fields()[1] == 2)
    with open_files_limited_to(3), pytest.raises(WorkerError) as raised:
        list(batches)
    assert f"a new worker could not be started: [Errno {errno.EMFILE}]" in str(raised.value)


@pytest.mark.parametrize("where", ["init", "fetch"])
def test_when_everything_fails_no_sample_is_blamed(where, no_pauses):
    loader = rollcage.DataLoader(
        Augmented(24, range(24) if where == "fetch" else ()),
        4,
        shuffle=True,
        num_workers=2,
        worker_init_fn=(lambda _: segfault()) if where == "init" else None,
        policy=Policy(max_retries=2),
    )
    with pytest.raises(
        WorkerError, match=r"(?s)crashed \(SIGSEGV\).*3 workers died on this batch.*start_method"
    ) as raised:
        list(loader)
    assert (raised.value.incident.stage, raised.value.incident.action) == (where, "raised")
    assert loader.bad_samples == []
    assert not any(incident.bad_samples for incident in rollcage.incidents())
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.incident) == (str(raised.value), raised.value.incident)


def test_a_short_outage_passes_and_no_sample_is_blamed(tmp_path):
    outage = tmp_path / "outage"

    class Flaky(Augmented):
        def __getitem__(self, index):
            if index == 10:
                Passing(outage.touch, tmp_path)()
            if outage.exists():
                segfault()
            return super().__getitem__(index)

    def end_outage(incident):
        if "retry 2 of" in incident.explanation[-1]:
            outage.unlink()

    loader = rollcage.DataLoader(Flaky(), 4, num_workers=1, policy=Policy(on_bad_sample="skip", on_incident=end_outage))
    assert epochs(loader) == epochs(stock.DataLoader(Augmented(), 4, num_workers=1))
    assert [incident.action for incident in rollcage.incidents()] == ["retried"] * 2


def test_random_crashes_get_no_sample_blamed(no_pauses):
    def one_in_fifty():
        if int.from_bytes(os.urandom(4), "big") % 50 == 0:
            segfault()

    options = {"batch_size": 4, "shuffle": True, "num_workers": 2}
    loader = rollcage.DataLoader(Augmented(1600, range(1600), one_in_fifty), policy=Policy(max_retries=9), **options)
    assert epochs(loader) == epochs(stock.DataLoader(Augmented(1600), **options))
    assert len(rollcage.incidents()) > 5


def test_an_iterator_that_gave_up_never_looks_finished_and_the_loader_starts_afresh(tmp_path):
    dataset = Augmented(8, [3], Passing(hang, tmp_path, times=1))
    policy = Policy(max_retries=0, hang_timeout=0.4)
    loader = rollcage.DataLoader(dataset, num_workers=2, persistent_workers=True, policy=policy)
    batches = iter(loader)
    assert [next(batches)[0].item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(WorkerError, match="worker 1 hung on sample 3"):
        next(batches)
    with pytest.raises(WorkerError, match=r"Call iter\(loader\) again"):
        next(batches)
    assert keys_in(loader) == [[key] for key in range(8)]


def test_an_incident_has_the_stack_the_end_of_standard_error_and_a_warning_about_the_heap(tmp_path, capfd):
    list(rollcage.DataLoader(Augmented(16, [9], Passing(double_free, tmp_path)), 2, num_workers=2))
    (incident,) = rollcage.incidents()
    assert (incident.signal, incident.samples, incident.batch, incident.epoch) == ("SIGABRT", [9], 4, 0)
    assert [frame.function for frame in incident.python_stack] == ["__getitem__", "__call__", "double_free"]
    assert incident.python_stack[-1].source == "libc.free(block)"
    assert "double free" in incident.message
    assert "double free" in capfd.readouterr().err
    assert "it had made 2 batches, from batch 0 of epoch 0 on, which may be affected" in incident.explanation[0]
    assert incident.loader.startswith("Augmented of 16 samples, built at test_survival.py:")


def test_sys_exit_in_the_dataset_is_a_death_with_a_stack(tmp_path):
    list(rollcage.DataLoader(Augmented(4, [2], Passing(lambda: sys.exit(4), tmp_path)), num_workers=1))
    (incident,) = rollcage.incidents()
    assert (incident.kind, incident.exit_code, incident.python_stack[-1].function) == ("exit", 4, "<lambda>")


def test_a_loader_works_from_a_thread_that_then_ends(tmp_path):
    made = []
    loader = rollcage.DataLoader(Augmented(24, [20], Passing(segfault, tmp_path)), num_workers=2)
    thread = threading.Thread(target=lambda: made.append(iter(loader)))
    thread.start()
    thread.join()
    assert keys_in(made.pop()) == [[key] for key in range(24)]
    assert len(rollcage.incidents()) == 1
