"""A worker that cannot wake is ended without waiting for a time limit, and no other is."""

import ctypes
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import threading
import time

import pytest
import torch

import rollcage
from rollcage import DataLoader, Policy, WorkerError
from tests.datasets import Augmented, Passing
from tests.marks import thorough
from tests.support import epochs

pytestmark = pytest.mark.processes

WAIT = 2.5
"""This is well past the time that a proof takes."""
LIBC = ctypes.CDLL(None)


def without_alarm(_):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # pytest-timeout has a handler, which rules out a proof.


def loader_of(dataset, workers=1, **policy):
    return DataLoader(dataset, None, num_workers=workers, worker_init_fn=without_alarm, policy=Policy(**policy))


def take_a_lock_twice():
    lock = threading.Lock()
    with lock, lock:
        pass


def join_a_thread_that_waits():
    thread = threading.Thread(target=queue.Queue().get)
    thread.start()
    thread.join()


@pytest.mark.parametrize(("deadlock", "threads"), [(take_a_lock_twice, 1), (join_a_thread_that_waits, 2)])
def test_a_deadlock_costs_no_batch_under_the_default_limits(deadlock, threads, tmp_path, no_snapshots):
    expected = epochs(torch.utils.data.DataLoader(Augmented(6), None, num_workers=1))
    assert epochs(loader_of(Augmented(6, [3], Passing(deadlock, tmp_path)))) == expected
    (incident,) = rollcage.incidents()
    assert (incident.kind, incident.samples, incident.deadlock.threads) == ("hang", [3], threads)
    assert (incident.deadlock.holder, incident.verdict) == (None, None)


class Waiting:
    """Each worker waits in another way, for something that does come."""

    def __init__(self):
        self.event, (self.near, self.far) = multiprocessing.Event(), socket.socketpair()
        self.pid = multiprocessing.Value("i")
        self.ways = [getattr(self, name) for name in dir(self) if name.startswith("for_")]

    def __len__(self):
        return len(self.ways)

    def __getitem__(self, index):
        self.ways[index](threading.Event())
        return index

    def release(self):
        self.event.set()
        self.far.send(b"!")
        os.kill(self.pid.value, signal.SIGUSR1)

    def for_a_timeout(self, woken):
        woken.wait(WAIT)

    def for_a_timer_thread(self, woken):
        threading.Timer(WAIT, woken.set).start()
        woken.wait()

    def for_an_alarm(self, woken):
        signal.signal(signal.SIGALRM, lambda *_: woken.set())
        signal.setitimer(signal.ITIMER_REAL, WAIT)
        woken.wait()

    def for_a_child(self, woken):
        subprocess.run(["sleep", str(WAIT)], check=True)

    def for_the_signal_of_a_child(self, woken):
        signal.signal(signal.SIGTERM, lambda *_: woken.set())
        with subprocess.Popen(["sh", "-c", f"sleep {WAIT}; kill $PPID"]):
            woken.wait()

    def for_a_thread_on_the_network(self, woken):
        threading.Thread(target=lambda: self.near.recv(1) and woken.set()).start()
        woken.wait()

    def for_another_process(self, woken):
        self.event.wait()

    def for_the_signal_of_another_process(self, woken):
        signal.signal(signal.SIGUSR1, lambda *_: woken.set())
        self.pid.value = os.getpid()
        woken.wait()

    def for_threads_that_take_turns(self, woken):
        ping, pong, until = queue.SimpleQueue(), queue.SimpleQueue(), time.monotonic() + WAIT
        threading.Thread(target=lambda: [pong.put(item) for item in iter(ping.get, None)], daemon=True).start()
        while time.monotonic() < until:
            ping.put(1)
            pong.get()


def test_a_worker_that_waits_for_something_outside_is_never_taken_for_deadlocked():
    dataset = Waiting()
    with dataset.near, dataset.far:
        batches = iter(loader_of(dataset, len(dataset), max_retries=0, investigate="never"))
        first = next(batches)
        dataset.release()
        assert ([first, *batches], rollcage.incidents()) == (list(range(len(dataset))), [])


class Locked:
    """Only samples from `first` on take the lock."""

    def __init__(self, first=0):
        self.first, self.lock, self.mutex = first, threading.Lock(), ctypes.create_string_buffer(64)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index >= self.first:
            self.take(lambda: None)
        return index

    def take(self, meanwhile):
        with self.lock:
            meanwhile()


class AcquiredByHand(Locked):
    def take(self, meanwhile):
        self.lock.acquire()
        try:
            meanwhile()
        finally:
            self.lock.release()


class NativelyLocked(Locked):
    def take(self, meanwhile):
        LIBC.pthread_mutex_lock(self.mutex)
        meanwhile()
        LIBC.pthread_mutex_unlock(self.mutex)


def forked_while_held(dataset, **policy):
    held, forked = threading.Event(), threading.Event()
    holder = threading.Thread(target=dataset.take, args=[lambda: held.set() or forked.wait()], name="uploader")
    bystander = threading.Thread(target=forked.wait, name="bystander")
    for thread in (holder, bystander):
        thread.start()
    held.wait()
    try:
        return iter(loader_of(dataset, **policy))
    finally:
        forked.set()
        holder.join()
        bystander.join()


@pytest.mark.parametrize("kind", [thorough(Locked), AcquiredByHand, NativelyLocked])
def test_the_thread_that_held_the_lock_at_the_fork_is_named(kind, no_snapshots):
    batches = forked_while_held(kind(), max_retries=0, investigate="never")
    with pytest.raises(WorkerError, match=r"deadlocked on sample 0(?s:.*)thread 'uploader' \(test_deadlocks.py:\d+"):
        next(batches)


def test_a_lock_that_was_held_at_the_fork_is_the_verdict_and_a_new_template_escapes_it(no_snapshots):
    assert list(forked_while_held(Locked())) == [0, 1, 2, 3]
    (incident,) = rollcage.incidents()
    assert (incident.verdict.cause, incident.verdict.confidence) == ("fork-hazard", "proven")
    assert "uploader" in incident.verdict.evidence[0] and incident.deadlock.library == __file__


@pytest.mark.thorough
def test_a_sample_is_not_blamed_for_a_lock_that_only_it_takes(no_snapshots):
    with pytest.raises(WorkerError) as raised:
        list(forked_while_held(Locked(first=3), on_bad_sample="skip"))
    incident = raised.value.incident
    assert (incident.verdict.cause, incident.verdict.culprits, incident.bad_samples) == ("fork-hazard", [], [])


@pytest.mark.thorough
def test_a_sample_that_deadlocks_in_any_process_is_a_bad_sample(no_snapshots):
    assert len(list(loader_of(Augmented(8, [5], take_a_lock_twice), on_bad_sample="skip"))) == 7
    (incident,) = rollcage.incidents()
    assert (incident.action, incident.bad_samples) == ("skipped", [5])


@pytest.mark.thorough
def test_a_deadlock_in_worker_init_fn_is_ended_too(no_snapshots):
    def start(worker):
        without_alarm(worker)
        take_a_lock_twice()

    with pytest.raises(WorkerError, match="deadlocked while starting"):
        list(
            DataLoader(range(4), num_workers=1, worker_init_fn=start, policy=Policy(max_retries=0, investigate="never"))
        )
