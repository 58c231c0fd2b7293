"""`rollcage.DataLoader` gets the whole picture of its workers with no launcher."""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollcage
from rollcage import DataLoader, Policy
from rollcage.capture import handler
from rollcage.capture.blocking import file_awaited
from rollcage.capture.resources import MemoryHistory
from tests.datasets import Augmented, Passing, bus_error, segfault, sigkill
from tests.support import eventually, functions, stored

pytestmark = pytest.mark.processes


def call(library, function, in_thread=False):
    target = getattr(ctypes.CDLL(library), function)
    if in_thread:
        (thread := threading.Thread(target=lambda: target())).start()
        thread.join()
    else:
        target()


def load(fault, bad=(5,), **options):
    policy = Policy(on_bad_sample="skip", hang_timeout=options.pop("hang_timeout", None))
    # Forked from a new thread, a worker has none of pytest's frames, whose locals can use up a snapshot's time.
    with ThreadPoolExecutor() as thread:
        thread.submit(list, DataLoader(Augmented(16, bad, fault), 4, num_workers=1, policy=policy, **options)).result()
    return rollcage.incidents()


@pytest.mark.parametrize(
    ("function", "in_thread", "culprit", "method"),
    [
        ("null_read", False, "codec::read_header(int*)", "fork"),
        ("null_read", False, "codec::read_header(int*)", "forkserver"),
        ("native_thread", False, "codec::read_header(int*)", "fork"),
        ("overflow", False, "overflow", "forkserver"),  # On the stack of a main thread.
        ("overflow", True, "overflow", "fork"),
    ],
)
def test_a_workers_crash_has_its_library_its_stacks_and_its_sample(function, in_thread, culprit, method, native):
    library = str(native / "libcrashes.so")
    (incident,) = load(functools.partial(call, library, function, in_thread), multiprocessing_context=method)
    assert (incident.library, incident.library_function, incident.bad_samples) == (library, culprit, [5])
    assert functions(incident.stack)[-1] == culprit
    if not in_thread:
        assert functions(incident.python_stack) == ["__getitem__", "call"]
        assert incident.python_stack[0].locals["index"] == "5"


def test_an_uncaught_exceptions_text_is_in_the_incidents_message(native):
    (incident,) = load(functools.partial(call, str(native / "libcrashes.so"), "uncaught"))
    assert "no such codec" in incident.message


def test_a_bus_error_names_the_mapped_file():
    (incident,) = load(bus_error)
    assert " at offset 0 (rw-s)" in incident.fault_region


def test_a_hung_worker_is_snapshotted_before_it_is_replaced(native, tmp_path):
    def hang_beside_a_jvm():
        signal.signal(signal.SIGRTMAX - 2, lambda *_: None)  # As one does once it has a file or socket channel.
        call(str(native / "libcrashes.so"), "deadlock")

    (incident,) = load(Passing(hang_beside_a_jvm, tmp_path), hang_timeout=0.5)
    assert (incident.kind, incident.library_function) == ("hang", "deadlock")
    assert incident.python_stack[0].locals["index"] == "5"


def test_a_worker_held_for_its_snapshot_is_not_taken_for_hung(native, tmp_path):
    fault = Passing(functools.partial(call, str(native / "libcrashes.so"), "null_read"), tmp_path)
    # On a busy machine, other samples may pass so short a limit too.
    assert ("crash", None) in [(incident.kind, incident.missing) for incident in load(fault, hang_timeout=0.1)]


def test_a_repeat_skips_the_snapshot_and_still_has_both_stacks(native):
    first, repeat = load(functools.partial(call, str(native / "libcrashes.so"), "null_read"), bad=(5, 10))
    assert (first.missing, "repeats another incident" in repeat.missing) == (None, True)
    assert functions(repeat.native_stack)[-5:] == functions(first.native_stack)[-5:]
    assert functions(repeat.python_stack) == functions(first.python_stack)


def test_a_killed_worker_leaves_the_history_of_its_memory(tmp_path, monkeypatch):
    grown, sample = multiprocessing.Event(), MemoryHistory.sample

    def sample_and_tell(history, *arguments):
        sample(history, *arguments)
        if history.points[-1][1] > history.points[0][1] + (90 << 20):
            grown.set()

    def leak():
        hoard = []
        while not grown.wait(0.02):
            hoard.append(b"x" * (2 << 20))
        sigkill()

    monkeypatch.setattr(MemoryHistory, "sample", sample_and_tell)
    (incident,) = load(Passing(leak, tmp_path))
    assert incident.memory_history[-1][1] - incident.memory_history[0][1] > 90 << 20


def test_only_listed_variables_are_stored_and_they_are_cut_short(monkeypatch, store):
    monkeypatch.setenv("HF_TOKEN", "hf_" + "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0," * 500)
    (incident,) = load(sigkill)
    assert len(incident.environment["CUDA_VISIBLE_DEVICES"]) == 200
    assert "hf_" + "secret" not in next(store.glob("incidents/*")).read_text()


def test_a_crash_in_a_child_of_a_worker_is_not_charged_to_the_worker(tmp_path, store):
    def lose_a_child_then_be_killed():
        os.wait() if os.fork() else segfault()
        sigkill()

    (incident,) = load(Passing(lose_a_child_then_be_killed, tmp_path))
    assert (incident.signal, incident.python_stack, incident.fault_address) == ("SIGKILL", [], None)
    assert [(other.worker, other.signal) for other in stored(store)] == [(None, "SIGSEGV"), (0, "SIGKILL")]


@pytest.mark.parametrize("code", ["os.open('pipe', 0, dir_fd=os.open(folder, 0))", "os.chdir(folder); open('pipe')"])
def test_the_file_that_a_process_waits_for_is_named_whatever_it_is_relative_to(code, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen([sys.executable, "-c", f"import os; folder = '{tmp_path}'; {code}"]) as stuck:
        named = eventually(lambda: (path := file_awaited(stuck.pid)) and path.endswith("pipe") and path)
        stuck.kill()
    assert named == str(tmp_path / "pipe")


def test_the_signal_that_asks_for_a_report_ends_a_worker_if_another_process_sends_it(tmp_path):
    (incident,) = load(Passing(lambda: os.kill(os.getpid(), handler.REPORT_SIGNAL), tmp_path))
    assert (incident.kind, incident.signal) == ("killed", f"signal {handler.REPORT_SIGNAL}")
