"""Batches that are pinned in place never change under a copy to the GPU, however late it runs."""

import collections
import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rollcage
from rollcage.transport import leases
from rollcage.transport.pinning import cuda, gpu_holds, in_place
from tests.datasets import Images, Passing, sigkill
from tests.support import START_METHODS, frozen, run_program
from tests.transport.test_batches import ALIASES, arena_mappings, values

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(not torch.cuda.device_count() or not torch.version.cuda, reason="needs a CUDA GPU"),
]

SHAPE = (1, 64, 256)
RESCUE_SECONDS = 60


@pytest.fixture(scope="module", autouse=True)
def started_cuda():
    """CUDA keeps the descriptors that it opens, so it starts before any leak check."""
    torch.ones(1).pin_memory().cuda()
    if in_place.InPlacePinner.if_possible(None) is None:
        pytest.skip("batches are copied on this machine")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")


@pytest.fixture(autouse=True)
def leftovers(store):
    """What a test left with a busy GPU goes at the next close of a loader. This stands for that."""
    yield
    gc.collect()
    torch.cuda.synchronize()
    leases.sweep()
    in_place._process_holds().drain(gpu_holds.LONGEST_WAIT)


def pinned(dataset, **options):
    return rollcage.DataLoader(dataset, **{"num_workers": 2, "pin_memory": True, **options})


def is_in_place(tensor):
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in arena_mappings()]
    return tensor.is_pinned() and any(start <= tensor.data_ptr() < end for start, end in ranges)


class HeldStream:
    """A side stream that runs nothing until `release`. Unlike a long kernel, it cannot end too soon."""

    def __init__(self):
        self.stream, self.count = torch.cuda.Stream(), 0
        self.copies = torch.full((64, *SHAPE), -1.0, device="cuda")
        self.flag = torch.zeros(1, dtype=torch.int32).pin_memory()
        torch.cuda.synchronize()
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait(ctypes.c_void_p(self.stream.cuda_stream), ctypes.c_uint64(self.flag.data_ptr()), 1, 0) == 0
        self.rescue = threading.Timer(RESCUE_SECONDS, self.flag.fill_, [1])
        self.rescue.start()

    def copy(self, batch):
        assert is_in_place(batch)
        with torch.cuda.stream(self.stream):
            self.copies[self.count].copy_(batch, non_blocking=True)
        self.count += 1

    def release(self):
        blocked = bool(self.flag)
        self.flag.fill_(1)
        self.stream.synchronize()
        assert not blocked, "the loader waited for the GPU without a limit"
        return [values(copy) for copy in self.copies[: self.count].cpu()]


@pytest.fixture
def held(leftovers):
    yield (stream := HeldStream())
    stream.rescue.cancel()
    stream.flag.fill_(1)


def each(numbers):
    return [[number] for number in numbers]


@pytest.mark.parametrize("method", START_METHODS)
def test_batches_are_pinned_in_a_few_slots_with_no_thread(method):
    addresses = set()
    for index, batch in enumerate(pinned(Images(100), multiprocessing_context=method)):
        assert is_in_place(batch)
        assert values(batch.to("cuda", non_blocking=True).cpu()) == [index]
        addresses.add(batch.data_ptr())
        assert not any("pin" in thread.name for thread in threading.enumerate())
    del batch
    assert len(addresses) <= 16


def test_slots_are_reused_on_a_thread_that_has_never_used_cuda():
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(lambda: [(is_in_place(one), one.data_ptr()) for one in pinned(Images(100))]).result()
    assert all(in_place for in_place, _ in seen)
    assert len(set(seen)) <= 16


def test_reuse_waits_for_copies_behind_a_long_kernel():
    stream, copies = torch.cuda.Stream(), torch.empty(300, *SHAPE, device="cuda")
    for index, batch in enumerate(pinned(Images(300))):
        assert batch.is_pinned()
        with torch.cuda.stream(stream):
            if index % 100 == 20:
                torch.cuda._sleep(2 * 10**8)
            copies[index].copy_(batch, non_blocking=True)
    stream.synchronize()
    assert list(map(values, copies.cpu())) == each(range(300))


def test_reuse_waits_for_a_side_stream_and_the_arena_stays_bounded(held):
    batches = iter(pinned(Images(400)))
    for _ in range(6):
        held.copy(next(batches))
    for index in range(6, 390):
        assert (values(batch := next(batches)), batch.is_pinned()) == ([index], True)
    assert len(arena_mappings()) < 50
    assert held.release() == each(range(6))
    assert is_in_place(next(batches))


def test_without_fences_a_held_copy_reads_a_later_batch(held, monkeypatch):
    """The control: on this machine, the other tests can see the corruption that they rule out."""
    monkeypatch.setattr(cuda.Driver, "record", lambda driver: [])
    batches = iter(pinned(Images(99)))
    held.copy(next(batches))
    for _ in range(40):
        next(batches)
    assert held.release() != each([0])


def test_reuse_waits_for_copies_from_the_users_own_thread(held):
    batches = iter(pinned(Images(60)))
    with ThreadPoolExecutor(1) as thread:
        for _ in range(4):
            thread.submit(held.copy, next(batches)).result()
            thread.submit(lambda: held.copy(next(batches))).result()
        assert thread.submit(lambda: sum(1 for _ in batches)).result() == 52
    assert held.release() == each(range(8))


@pytest.mark.parametrize("name", ["detach", "numpy", "parameter", "dlpack"])
def test_reuse_waits_for_a_copy_from_the_last_alias(held, name):
    batches = iter(pinned(Images(40)))
    next(batches)  # Its values are zeros, as those of an emptied slot are.
    alias = ALIASES[name](next(batches))
    for _ in range(9):
        next(batches)
    held.copy(torch.as_tensor(alias).detach())
    del alias
    assert sum(1 for _ in batches) == 29
    assert held.release() == each([1])


def test_copies_outlast_a_worker_that_is_killed_and_replaced(held, tmp_path):
    class Dies(Images):
        def __getitem__(self, index):
            return (index == 9 and Passing(sigkill, tmp_path)()) or super().__getitem__(index)

    for batch in pinned(Dies(24)):
        held.copy(batch)
    assert len(rollcage.incidents()) == 1
    assert held.release() == each(range(24))


@pytest.mark.parametrize("kept", [False, True])
def test_copies_outlast_a_loop_that_is_left(held, kept):
    batches = iter(pinned(Images(99)))
    taken = [next(batches) for _ in range(4)]
    for batch in taken:
        held.copy(batch)
    del batch
    if not kept:
        taken.clear()
    del batches
    taken.clear()
    assert held.release() == each(range(4))


@pytest.mark.parametrize("persistent", [False, True])
def test_copies_outlast_their_epoch(held, persistent):
    loader = pinned(Images(8), persistent_workers=persistent)
    for _ in range(3):
        for batch in loader:
            held.copy(batch)
    assert held.release() == each(range(8)) * 3


def test_copies_outlast_forks_and_the_renewal_of_the_arena(held):
    files = set()
    for batch in pinned(Images(24), num_workers=1):
        held.copy(batch)
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    assert held.release() == each(range(24))
    for index, batch in enumerate(pinned(Images(100), num_workers=1)):
        assert is_in_place(batch)
        assert values(batch.to("cuda", non_blocking=True).cpu()) == [index]
        if not (pid := os.fork()):
            os._exit(values(batch) != [index])
        assert os.waitpid(pid, 0)[1] == 0
        files.update(line.split()[4] for line in arena_mappings())
    assert len(files) > 5


def test_a_fork_leaves_registered_slots_shared_with_their_worker_and_the_gpu():
    batches = iter(pinned(Images(200)))
    kept = next(batches)
    for index in range(1, 200):
        if index % 50 == 0:
            other = rollcage.DataLoader([0], num_workers=1, collate_fn=lambda _: (values(kept), len(arena_mappings())))
            assert list(other) == [([index // 50 - 1], 1)]
            assert values(kept.add_(1).to("cuda", non_blocking=True).cpu()) == [index // 50]
        assert values(next(batches).to("cuda", non_blocking=True).cpu()) == [index]


def test_slots_that_come_and_go_are_never_taken_for_one_another():
    class Growing(Images):
        def __getitem__(self, index):
            return torch.full((20_000 * 3 ** (index // 40 % 6),), float(index))

    for index, batch in enumerate(pinned(Growing(720), num_workers=1)):
        on_device = batch.to("cuda", non_blocking=True)
        assert (is_in_place(batch), on_device.min().item(), on_device.max().item()) == (True, index, index)
    assert len(arena_mappings()) == 1


def test_copies_outlast_the_loader_at_exit():
    result = run_program("gpu_cases.py", "exits")
    assert (result.returncode, result.stdout, result.stderr) == (0, "[[1.0], [2.0], [3.0], [0.0]]\n", "")


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
@pytest.mark.parametrize("elsewhere", [False, True], ids=["this-thread", "another-thread"])
def test_a_graph_capture_survives_loading_and_closing(mode, elsewhere):
    batches = iter(pinned(torch.utils.data.StackDataset(Images(100), range(100))))
    assert is_in_place(next(batches)[0])

    def load():
        return [(values(image), image.is_pinned() and label.is_pinned()) for image, label in batches]

    graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph, capture_error_mode=mode):
        total += 1
        loaded = thread.submit(load).result() if elsewhere else load()
        total += 2
    graph.replay()
    assert total.item() == 3
    assert loaded == [([index], True) for index in range(1, 100)]


Pair = collections.namedtuple("Pair", ["large", "small"])


class Own:
    def __init__(self, tensor):
        self.tensor, self.calls = tensor, 0

    def pin_memory(self):
        if self.tensor.max() == 3:
            raise MemoryError("no pinned memory left")
        self.tensor, self.calls = self.tensor.pin_memory(), self.calls + 1
        return self


def tensors_in(thing):
    if isinstance(thing, dict | list | tuple):
        return [
            tensor for part in (thing.values() if isinstance(thing, dict) else thing) for tensor in tensors_in(part)
        ]
    return [thing] if isinstance(thing, torch.Tensor) else []


def mixed(samples):
    large = samples[0] + torch.arange(256)
    shared, twice = large * 2, large * 3
    return {
        "plain": (large, "text", 3, None, torch.arange(3), torch.empty(0)),
        "named": Pair(large.t().contiguous().t().half().repeat(2, 1), large[0, :4].clone()),
        "ordered": collections.OrderedDict(many=[large + number for number in range(20)]),
        "views": [shared[:, :-1], shared[:, 1:]],
        "offset": (large * 4)[1:],
        "twice": [twice, twice],
        "array": np.full(50_000, 1.5),
    }


def test_batches_equal_torchs_and_share_no_memory_that_torchs_do_not():
    theirs = torch.utils.data.DataLoader(Images(20), num_workers=1, pin_memory=True, collate_fn=mixed)
    for ours, expected in zip(pinned(Images(20), collate_fn=mixed), list(theirs), strict=True):
        assert all(tensor.is_pinned() for tensor in tensors_in(ours) if tensor.numel())
        assert is_in_place(ours["plain"][0])
        assert frozen(ours) == frozen(expected)
        for tensor in tensors_in([ours, expected]):
            tensor.add_(1)
        assert frozen(ours) == frozen(expected)


def test_a_batchs_own_method_runs_once_and_its_error_arrives_as_in_torch():
    batches = iter(pinned(Images(8), collate_fn=lambda samples: Own(samples[0])))
    seen = [next(batches) for _ in range(3)]
    with pytest.raises(MemoryError, match="Caught MemoryError in pin memory thread for device 0"):
        next(batches)
    seen += batches
    assert [(values(own.tensor), own.calls, is_in_place(own.tensor)) for own in seen] == [
        ([index], 1, True) for index in (0, 1, 2, 4, 5, 6, 7)
    ]


@pytest.mark.parametrize(("module", "limit"), [(gpu_holds, "MOST_PINNED"), (leases, "MOST_BUFFERS")])
def test_past_a_limit_on_kept_batches_they_are_copied(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 5)
    kept = list(pinned(Images(30)))
    assert [(values(batch.cuda().cpu()), batch.is_pinned()) for batch in kept] == [([i], True) for i in range(30)]
    assert sum(map(is_in_place, kept)) == 5


class InTheWay(Own):
    def pin_memory(self):
        """Part of the slot is registered already, which makes the driver refuse the whole."""
        runtime = torch.cuda.cudart()
        page = self.tensor.data_ptr() + 8192
        assert int(runtime.cudaHostRegister(page, 4096, 0)) == 0
        try:
            return self.tensor.pin_memory()
        finally:
            runtime.cudaHostUnregister(page)


def test_a_slot_that_the_driver_refuses_is_copied():
    loader = pinned(Images(10), collate_fn=lambda samples: InTheWay(samples[0]))
    for index, batch in enumerate(loader):
        assert (values(batch.cuda().cpu()), batch.is_pinned(), is_in_place(batch)) == ([index], True, False)


def test_batches_are_copied_on_a_thread_in_a_context_of_the_users_own():
    assert run_program("gpu_cases.py", "own-context").stdout == "[0, 1, 2, 3] True ['rollcage-pin_0']\n"
