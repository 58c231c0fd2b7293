"""A worker that waits for a lock which died with its holder is ended, and one that waits for good reason is not."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollcage.capture import blocking
from rollcage.records.protocol import Trial, WorkerConfig
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.lost_locks import LostLocks
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.trials import run_trials
from tests.marks import thorough
from tests.support import eventually

pytestmark = pytest.mark.processes

STREAM = HangLimits(quiet=1e6, lost_lock=0.1)


class Steps:
    """Each key names the method that loads it."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        self.lock, self.event, self.queue = context.Lock(), context.Event(), context.Queue()

    def __getitem__(self, key):
        getattr(self, key)()
        return 0

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_holding(self):
        self.lock.acquire()
        self.die()

    def take(self):
        with self.lock:
            pass

    def take_in_a_thread(self):
        ThreadPoolExecutor().submit(self.take).result()

    def take_with_a_limit(self):
        self.lock.acquire(timeout=600)

    def take_a_python_lock(self):
        threading.Event().wait()

    def wait(self):
        self.event.wait()

    def get(self):
        self.queue.get()


@contextlib.contextmanager
def pool_of(steps, limits):
    config = WorkerConfig(
        dataset=steps, collate_fn=int, worker_init_fn=None, iterable=False, batched=False, num_workers=2
    )
    with contextlib.closing(Pool(config, multiprocessing.get_context("fork"), False, limits, [])) as pool:
        yield pool


def failures(pool, *keys, **options):
    return [one.failure for one in run_trials(pool, [Trial.of(pickle.dumps(key)) for key in keys], None, **options)]


@pytest.fixture
def after_checks(monkeypatch):
    """Make an `on_wait` that acts once, after the pool has had twice the chances that it needs to end a process."""
    checks, overdue = [], LostLocks.overdue
    monkeypatch.setattr(LostLocks, "overdue", lambda *arguments: checks.append(None) or overdue(*arguments))

    def make(action, count=5):
        actions, due = [action], len(checks) + count
        return lambda: actions and len(checks) >= due and actions.pop()()

    return make


@pytest.mark.parametrize("kind", ["Lock", thorough("Semaphore")])
def test_all_that_wait_for_a_lost_lock_are_ended(kind):
    (steps := Steps()).lock = getattr(multiprocessing.get_context("fork"), kind)()
    with pool_of(steps, STREAM) as pool:
        failures(pool, "die_holding")
        found = failures(pool, "take", "take_in_a_thread" if kind == "Lock" else "take")
    assert [(failure.kind, failure.awaits_shared_lock) for failure in found] == [("hang", True)] * 2


def test_an_ordinary_hang_says_whether_it_waited_for_a_shared_lock_without_a_limit():
    (steps := Steps()).lock.acquire()
    with pool_of(steps, HangLimits.of(0.5, False, None)) as pool:
        found = failures(pool, "take", "take_with_a_limit", "take_a_python_lock")
    assert [failure.awaits_shared_lock for failure in found] == [True, False, False]


def test_a_wait_goes_on_if_no_process_has_died(after_checks):
    (steps := Steps()).lock.acquire()
    with pool_of(steps, STREAM) as pool:
        assert failures(pool, "take", on_wait=after_checks(steps.lock.release)) == [None]


def test_a_wait_goes_on_if_the_lock_was_free_after_the_death(after_checks):
    with pool_of(steps := Steps(), STREAM) as pool:
        failures(pool, "die")
        assert eventually(lambda: pool._lost_locks._cleared)
        steps.lock.acquire()
        assert failures(pool, "take", on_wait=after_checks(steps.lock.release)) == [None]


def test_a_wait_for_an_event_goes_on():
    def set_once_recognised():
        if any(blocking.shared_lock_awaited(one.pid) in pool._lost_locks._cleared for one in pool._workers):
            steps.event.set()

    with pool_of(steps := Steps(), STREAM) as pool:
        failures(pool, "die")
        assert failures(pool, "wait", on_wait=set_once_recognised) == [None]


def test_a_wait_for_a_queue_goes_on_while_a_live_process_holds_its_lock(after_checks):
    def feed():
        steps.queue.put(0)
        steps.queue.put(0)

    with pool_of(steps := Steps(), STREAM) as pool:
        assert failures(pool, "get", "get", "die", on_wait=after_checks(feed))[:2] == [None, None]
    steps.queue.close()
    steps.queue.join_thread()


def test_only_none_turns_the_limit_off():
    limits = [HangLimits.of(timeout, True, None).lost_lock for timeout in ("auto", 300, None)]
    assert limits == [20, 20, float("inf")]


def test_a_process_that_is_gone_waits_for_nothing():
    assert blocking.shared_lock_awaited(0) is None
