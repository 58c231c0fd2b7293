"""Naming what leaks, and above all naming nothing that does not."""

import collections
import contextlib
import copyreg
import multiprocessing
import os
import pickle
import signal
import sys

import numpy as np
import pytest
import torch

from rollcage.diagnose import leaks
from rollcage.records.protocol import TaskRun, Trial, WorkerConfig
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.trials import run_trials
from tests.marks import thorough
from tests.quality.cases import Calls, Native
from tests.quality.suite import build_faults

pytestmark = pytest.mark.processes
MIB = 1 << 20
KEPT = []


def leak_of(dataset, most_growth=200 * MIB):
    iterable = not hasattr(dataset, "__getitem__")
    config = WorkerConfig(
        dataset=dataset, collate_fn=len, worker_init_fn=None, iterable=iterable, batched=True, num_workers=1
    )
    trial = Trial(task_runs=(TaskRun(tuple(pickle.dumps([2 * at, 2 * at + 1]) for at in range(40))),))
    with contextlib.closing(Pool(config, multiprocessing.get_context("fork"), False, HangLimits(), [])) as pool:
        return leaks.find(lambda watched: run_trials(pool, [watched], None)[0], trial, most_growth, 60)


def frame():
    return np.ones(MIB, np.uint8)


class InSlots:
    def __init__(self):
        self.slots, self.log = [None] * 80, []

    def __getitem__(self, index):
        self.log.append(f"loaded {index}")
        loaded = frame()
        self.slots[index] = loaded


class ByClass:
    def __init__(self):
        self.by_class = collections.defaultdict(list)

    def __getitem__(self, index):
        self.by_class[index % 5].append(frame())


class InAGlobal:
    def __getitem__(self, index):
        KEPT.append(bytes(frame()))


class InAGenerator:
    def __iter__(self):
        earlier = collections.deque()
        while True:
            earlier.append(frame())
            yield 0


@pytest.mark.parametrize(
    ("kind", "container", "source"),
    [
        (InSlots, "dataset.slots", "self.slots[index] = loaded"),
        (ByClass, "dataset.by_class[...]", "self.by_class[index % 5].append(frame())"),
        thorough(InAGlobal, f"{__name__}.KEPT", "KEPT.append(bytes(frame()))"),
        thorough(InAGenerator, "InAGenerator.__iter__().earlier", "earlier.append(frame())"),
    ],
)
def test_the_container_and_the_line_that_adds_to_it_are_named(kind, container, source):
    leak = leak_of(kind())
    assert (leak.container, leak.line.source, leak.native_stack) == (container, source, [])


@pytest.mark.thorough
def test_a_container_in_an_installed_module_is_named_with_the_users_line():
    leak = leak_of(Calls(lambda index: copyreg.pickle(type("Kind", (), {}), frame().tobytes)), 400 * MIB)
    assert leak.container.endswith("dispatch_table") and "copyreg.pickle(" in leak.line.source


def test_a_library_that_leaks_is_named_beside_a_list_that_grows_harmlessly(tmp_path):
    build_faults(tmp_path)
    native = Native(tmp_path, "leak_heap")
    leak = leak_of(Calls(lambda index, log: log.append(f"loaded {native[index]}"), []))
    assert (leak.container, leaks.library(leak)) == (None, str(tmp_path / "libfaults.so"))
    assert leaks.stack(leak)[0] == "libfaults.so  leak_heap"


class Linked:
    """It keeps every image in a chain, which is no container."""

    def __init__(self, make):
        self.make, self.chain = make, None

    def __getitem__(self, index):
        self.chain = self.make(), self.chain


def image():
    return pytest.importorskip("PIL.Image").new("L", (1024, 1024), 1)


@pytest.mark.parametrize("make", [image, thorough(lambda: torch.ones(MIB // 4))])
def test_a_library_whose_objects_the_user_keeps_is_not_named(make):
    make()
    leak = leak_of(Linked(make))
    assert (leak.container, leak.native_stack, leaks.library(leak)) == (None, [], None)
    assert "what keeps it was not found" in leaks.summary(leak)


def test_a_cache_with_a_bound_is_not_named_for_memory_that_something_else_fills(tmp_path):
    build_faults(tmp_path)
    native, table = Native(tmp_path, "keep_recent"), np.empty((80, MIB), np.uint8)

    def load(index, recent):
        recent.append(frame())
        table[native[index]] = 1

    assert leaks.summary(leak_of(Calls(load, collections.deque(maxlen=8)))) is None


def test_a_buffer_that_is_emptied_now_and_then_is_not_named():
    def load(index, buffer):
        buffer.clear() if index == 40 else buffer.append(frame())

    assert leaks.summary(leak_of(Calls(load, []))) is None


def test_without_memray_the_evidence_says_what_is_missing(tmp_path, monkeypatch):
    build_faults(tmp_path)
    monkeypatch.setitem(sys.modules, "memray", None)
    leak = leak_of(Native(tmp_path, "leak_heap"))
    assert leaks.summary(leak) is None and "pip install memray" in leaks.evidence(leak)[0]


def test_a_search_that_is_killed_says_so_and_names_nothing():
    leak = leak_of(Calls(lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 9 else None))
    assert leaks.summary(leak) is None
    assert "failed too" in " ".join(leaks.evidence(leak))
