"""The bookkeeping of pinned slots, with real workers and a model of the GPU. test_gpu.py has the real one."""

import ctypes
import gc
import os
from types import SimpleNamespace

import pytest
import torch

import rollcage
from rollcage.loader.iterator import MultiprocessIterator
from rollcage.transport.pinning import cuda_graphs, gpu_holds
from rollcage.transport.pinning.by_copy import chosen_device
from rollcage.transport.pinning.cuda import Refused
from rollcage.transport.pinning.in_place import InPlacePinner
from tests.datasets import Images, Passing, sigkill
from tests.transport.test_batches import arena_mappings


class SlowDevice:
    """Reads what it was asked to copy only when told to, and notes each call that would be wrong on a real one."""

    def __init__(self):
        self.pid = os.getpid()
        self.registered, self.queued, self.seen, self.faults = set(), [], [], []
        self.registrations, self.refuses, self.devices = 0, False, []

    def copy(self, tensor):
        assert tensor.data_ptr() in self.registered
        self.queued.append(tensor.data_ptr())

    def run(self):
        for address in self.queued[len(self.seen) :]:
            self.seen.append(ctypes.c_float.from_address(address).value if address in self.registered else None)
        return self.seen

    def register(self, device, address, size):
        if self.refuses:
            raise Refused
        if address in self.registered:
            self.faults.append("unmapped while registered")
        self.registered.add(address)
        self.registrations += 1

    def unregister(self, device, address):
        if len(self.seen) < len(self.queued):
            self.faults.append("blocked on a busy device")
        self.registered.remove(address)

    def record(self):
        if cuda_graphs.in_progress():
            self.faults.append("recorded during a capture")
        return len(self.queued)

    def have_completed(self, events):
        return len(self.seen) >= events

    def relax(self):
        if os.getpid() != self.pid:
            os._exit(99)

    def restore(self, mode): ...

    def recycle(self, events): ...

    def active_devices(self):
        return self.devices

    def in_private_context(self):
        return False


class SelfPinning:
    """Arrives as its tensor, even where torch has no pinned memory to copy it to."""

    def __init__(self, samples):
        (self.tensor,) = samples

    def pin_memory(self):
        try:
            return self.tensor.pin_memory()
        except RuntimeError:
            return self.tensor.clone()


class Pinning(MultiprocessIterator):
    _pin_memory = property(lambda self: True, lambda self, value: None)


def batches_of(dataset, collate_fn=SelfPinning):
    loader = rollcage.DataLoader(dataset, num_workers=1, collate_fn=collate_fn)
    return Pinning(loader, rollcage.Policy(), loader._rollcage)


@pytest.fixture
def device(monkeypatch):
    if torch.cuda.device_count():
        pytest.skip("the real GPU is tested instead")
    holds = gpu_holds.GpuHolds(device := SlowDevice())
    monkeypatch.setattr(InPlacePinner, "if_possible", lambda kind: InPlacePinner(holds, -1, kind))
    yield device
    gc.collect()
    device.run()
    holds.drain(0)
    assert (device.faults, device.registered) == ([], set())


@pytest.mark.processes
def test_slots_are_registered_once_and_reused(device):
    for batch in batches_of(Images(200)):
        device.copy(batch)
        device.run()
    del batch
    assert device.seen == list(range(200))
    assert device.registrations <= 5
    assert not arena_mappings()


@pytest.mark.processes
def test_a_stalled_device_keeps_its_slots_and_the_arena_stays_bounded(device):
    batches = batches_of(Images(300))
    for _ in range(3):
        device.copy(next(batches))
    assert [int(next(batches).max()) for _ in range(250)] == list(range(3, 253))
    assert len(arena_mappings()) < 45
    assert device.run() == [0, 1, 2]
    device.copy(next(batches))


@pytest.mark.processes
@pytest.mark.parametrize("kept", [False, True])
def test_a_slot_being_read_outlasts_its_loader(device, kept):
    batches = batches_of(Images(9))
    next(batches)
    device.copy(batch := next(batches))
    if not kept:
        batch = None
    del batches, batch
    assert device.run() == [1]


@pytest.mark.processes
def test_a_slot_being_read_outlasts_its_worker(device, tmp_path):
    class Dies(Images):
        def __getitem__(self, index):
            return (index == 9 and Passing(sigkill, tmp_path)()) or super().__getitem__(index)

    for batch in batches_of(Dies(20)):
        device.copy(batch)
    assert len(rollcage.incidents()) == 1
    assert device.run() == list(range(20))


@pytest.mark.processes
def test_a_forked_child_lets_go_of_slots_being_read_without_calling_the_device(device):
    batches = batches_of(Images(30))
    for index in range(30):
        device.copy(next(batches))
        if not (pid := os.fork()):
            os._exit(len(arena_mappings()))
        assert os.waitpid(pid, 0)[1] == 0
        if index % 10 == 9:
            assert device.run() == list(range(index + 1))


@pytest.mark.processes
def test_slots_that_are_refused_are_copied(device):
    device.refuses = True
    assert [int(batch.max()) for batch in list(batches_of(Images(20)))] == list(range(20))
    assert not arena_mappings()


@pytest.mark.processes
def test_batches_are_copied_once_a_second_device_is_in_use(device):
    batches = batches_of(Images(20))
    device.copy(next(batches))
    device.devices = [-1, 1]
    assert [(int(batch.max()), batch.data_ptr() in device.registered) for batch in batches] == [
        (index, False) for index in range(1, 20)
    ]
    assert device.run() == [0]


@pytest.mark.processes
def test_slots_given_up_are_not_unregistered_under_a_busy_device(device, monkeypatch):
    class Grows(Images):
        def __getitem__(self, index):
            return torch.full((20_000 if index < 10 else 200_000,), float(index))

    monkeypatch.setattr(gpu_holds, "_MOST_RETIRED", 0)
    batches = batches_of(Grows(99))
    for _ in range(20):
        device.copy(next(batches))
        device.run()
    device.copy(next(batches))
    assert [int(next(batches).max()) for _ in range(60)] == list(range(21, 81))
    assert device.run() == list(range(21))
    device.copy(next(batches))


@pytest.mark.processes
def test_a_pinned_tensor_shares_no_memory_with_the_one_it_was_made_from(device):
    ((pinned, other),) = batches_of(
        Images(1), lambda samples: [SelfPinning(samples), SimpleNamespace(tensor=samples[0])]
    )
    assert pinned.data_ptr() in device.registered
    assert (pinned.add_(1).unique().tolist(), other.tensor.unique().tolist()) == ([1], [0])


@pytest.mark.parametrize(("current", "in_use", "chosen"), [(0, [], 0), (2, [], 2), (0, [3], 3), (2, [1, 2], 2)])
def test_a_context_that_exists_is_preferred_to_a_new_one(current, in_use, chosen):
    assert chosen_device(current, in_use) == chosen


@pytest.mark.processes
def test_no_fence_is_recorded_during_a_capture(device):
    class Graph:
        def capture_begin(self): ...

        def capture_end(self): ...

    cuda_graphs.watch(Graph)
    batches, graph = batches_of(Images(200)), Graph()
    for _ in range(3):
        device.copy(next(batches))
    graph.capture_begin()
    assert [int(batch.max()) for batch in batches] == list(range(3, 200))
    assert len(arena_mappings()) < 45
    graph.capture_end()
    assert device.run() == [0, 1, 2]
