"""A batch that the user keeps never changes, and one that is dropped costs nothing."""

import gc
import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

import rollcage
from rollcage.loader.iterator import MultiprocessIterator
from rollcage.transport import leases
from tests.datasets import Images, Passing, sigkill
from tests.marks import thorough
from tests.support import can_mount, run_program

pytestmark = pytest.mark.processes


def after_share_memory(tensor):
    array = tensor.numpy()
    tensor.share_memory_()
    return array


def after_set(tensor):
    alias = tensor.detach()
    tensor.set_()
    return alias


def through_autograd(tensor):
    weight = torch.ones_like(tensor, requires_grad=True)
    loss = (weight * tensor).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


ALIASES = {
    "itself": lambda tensor: tensor,
    "detach": torch.Tensor.detach,
    "data": lambda tensor: tensor.data,
    "slice": lambda tensor: tensor[0, 3:5],
    "numpy": torch.Tensor.numpy,
    "memoryview": lambda tensor: memoryview(tensor.numpy()),
    "parameter": torch.nn.Parameter,
    "storage": lambda tensor: lambda storage=tensor.untyped_storage(): torch.empty(0).set_(storage),  # noqa: B008
    "dlpack": lambda tensor: np.from_dlpack(tensor),
    "share_memory_": after_share_memory,
    "set_": after_set,
    "autograd": through_autograd,
}


def values(alias):
    alias = alias() if callable(alias) else alias
    return np.unique(alias.detach() if isinstance(alias, torch.Tensor) else np.asarray(alias)).tolist()


def arena_bytes():
    """What the arena files that this process holds really occupy."""
    links = [
        link for link in Path("/proc/self/fd").iterdir() if link.exists() and "rollcage-arena" in str(link.readlink())
    ]
    return sum(link.stat().st_blocks * 512 for link in links)


def arena_mappings(pid="self"):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "rollcage-arena" in line]


def arena_mapped_bytes():
    ranges = [line.split()[0].split("-") for line in arena_mappings()]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


@pytest.mark.parametrize("collate", [None, lambda samples: default_collate(samples)], ids=["direct", "copied"])
@pytest.mark.parametrize("name", ALIASES)
def test_kept_batch_survives_slot_reuse_and_its_loader(name, collate):
    kept = {}
    for index, batch in enumerate(rollcage.DataLoader(Images(90), num_workers=2, collate_fn=collate)):
        if index % 9 == 0:
            kept[index] = ALIASES[name](batch)
    del batch
    gc.collect()
    assert {index: values(alias) for index, alias in kept.items()} == {index: [index] for index in range(0, 90, 9)}
    kept.clear()
    list(rollcage.DataLoader(Images(1), num_workers=1))  # This frees the slots that share_memory_ left.


@pytest.mark.parametrize("alias", [lambda a: a, lambda a: a[0][3:], memoryview, torch.from_numpy])
def test_kept_array_survives_slot_reuse(alias):
    loader = rollcage.DataLoader(Images(60), num_workers=2, collate_fn=lambda samples: samples[0].numpy())
    kept = [alias(batch) for index, batch in enumerate(loader) if index % 9 == 0]
    assert list(map(values, kept)) == [[index] for index in range(0, 60, 9)]


def test_kept_batch_survives_its_workers_death(tmp_path):
    class Dies(Images):
        def __getitem__(self, index):
            return (index == 9 and Passing(sigkill, tmp_path)()) or super().__getitem__(index)

    assert list(map(values, list(rollcage.DataLoader(Dies(20), num_workers=1)))) == [[index] for index in range(20)]


def test_a_batch_that_collate_fn_keeps_and_changes_is_not_the_one_delivered():
    reused = torch.empty(64, 256)
    loader = rollcage.DataLoader(Images(20), num_workers=1, collate_fn=lambda samples: reused.copy_(samples[0]))
    assert list(map(values, list(loader))) == [[index] for index in range(20)]


@pytest.mark.parametrize("close_first", [False, True])
def test_a_batch_that_a_forked_child_holds_is_never_written_or_emptied(close_first):
    source = iter(rollcage.DataLoader(Images(200), num_workers=1))
    next(source)
    held = [next(source)]
    go_read, go_write = os.pipe()
    readers = iter(
        rollcage.DataLoader([0], num_workers=1, collate_fn=lambda _: os.read(go_read, 1) and values(held[0]))
    )
    if close_first:
        del source
    held.clear()
    if not close_first:
        assert sum(1 for _ in source) == 198
    os.write(go_write, b"!")
    assert next(readers) == [1]
    os.close(go_read)
    os.close(go_write)


def test_a_worker_maps_no_other_workers_arena():
    first = iter(rollcage.DataLoader(Images(200), num_workers=2))
    for _ in range(20):
        next(first)
    assert arena_mappings()
    assert list(rollcage.DataLoader([0], num_workers=1, collate_fn=lambda _: arena_mappings())) == [[]]


def test_slots_lost_to_forks_are_given_back():
    sizes = []
    for index, batch in enumerate(rollcage.DataLoader(Images(300), num_workers=1)):
        assert values(batch) == [index]
        if index % 3 == 0:
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
        sizes.append(arena_bytes())
    assert max(sizes) <= 16 * batch.nbytes


class Varying(Images):
    def __getitem__(self, index):
        return torch.full((20_000 + index * 7919 % 400_000,), float(index)), "x" * (index * 613 % 200_000), os.getpid()


def test_memory_is_flat_over_a_long_run_of_batches_of_every_size():
    def use():
        family = map(psutil.Process, pids)
        return arena_bytes() + sum(process.memory_info().rss - process.memory_info().shared for process in family)

    samples, pids = {}, {os.getpid()}
    for index, (batch, _, pid) in enumerate(rollcage.DataLoader(Varying(12_000), num_workers=2)):
        pids.add(pid.item())
        assert batch[0, -1] == index
        if index in (2000, 11_900):
            samples[index] = use(), len(arena_mappings())
    assert samples[11_900][0] < samples[2000][0] + (24 << 20)
    assert samples[11_900][1] < 100


def test_keeping_a_small_part_does_not_keep_the_large_one():
    dataset = torch.utils.data.StackDataset(Images(60, (1024, 1024)), Images(60))
    kept, most = [], 0
    for _, small in rollcage.DataLoader(dataset, num_workers=1):
        kept.append(small)
        most = max(most, arena_bytes())
    assert most < 40 << 20


def test_past_the_limit_on_kept_buffers_batches_are_copied(monkeypatch):
    monkeypatch.setattr(leases, "MOST_BUFFERS", 5)
    loader = rollcage.DataLoader(Images(50), num_workers=1, collate_fn=lambda samples: (samples[0], samples[0].numpy()))
    kept = list(loader)
    assert [(values(a), values(b)) for a, b in kept] == [([index], [index]) for index in range(50)]
    assert len(arena_mappings()) <= 8  # A kept array has two.


@pytest.mark.parametrize("images", [40, 300])
@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_keeping_the_last_of_many_buffers_does_not_keep_the_others(images, convert):
    loader = rollcage.DataLoader(Images(8 * images), images, num_workers=1, collate_fn=lambda s: list(map(convert, s)))
    kept = [batch[-1] for batch in loader]
    assert list(map(values, kept)) == [[index] for index in range(images - 1, 8 * images, images)]
    assert arena_mapped_bytes() <= 8 * 2 * kept[0].nbytes


def test_a_list_of_very_many_images_takes_a_bounded_number_of_mappings():
    (batch,) = rollcage.DataLoader(Images(600), 600, num_workers=1, collate_fn=list)
    assert list(map(values, batch)) == [[index] for index in range(600)]
    assert len(arena_mappings()) <= 256
    assert all(image.data_ptr() % 64 == 0 for image in batch)


@pytest.mark.parametrize("size", [12, 120_000])
def test_views_of_one_storage_still_share_it(size):
    def views(_):
        base = torch.zeros(size)
        return base[: size // 2 + 1], base[size // 2 :].view(torch.int32), base

    ((left, right, base),) = rollcage.DataLoader([0], num_workers=1, collate_fn=views)
    left[-1] = 1
    assert base[size // 2] == 1
    assert right[0] == 0x3F800000


def test_a_few_rows_or_columns_of_a_large_tensor_travel_without_the_rest():
    table = torch.randn(2000, 2000)

    def pick(_):
        return table[7], table[1999, 1::3], table[7, 5:9], table[:, 3], table[3:3], table[100:120].t(), table[5, 5]

    (batch,) = rollcage.DataLoader([0], num_workers=1, collate_fn=pick)
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(batch, pick(None), strict=True))
    assert max(part.untyped_storage().nbytes() for part in batch) <= 20 * 2000 * 4


def test_a_lazy_conjugate_keeps_its_value():
    (batch,) = rollcage.DataLoader([torch.tensor([1 + 2j]).conj()], None, num_workers=1)
    assert batch.tolist() == [1 - 2j]


@pytest.mark.parametrize("shape", [(3,), (64, 256)])
def test_a_batch_is_writable_and_no_view(shape):
    (batch,) = rollcage.DataLoader(Images(2, shape), 2, num_workers=1)
    assert batch.data_ptr() % 64 == 0
    assert values(batch.add_(1).detach_().requires_grad_()) == [1, 2]


def test_three_thousand_batches_can_be_kept_with_256_descriptors():
    result = run_program("limits.py", "descriptors")
    assert (result.returncode, result.stdout) == (0, "3000 intact\n"), result.stderr


def test_batches_arrive_when_the_arena_cannot_grow():
    result = run_program("limits.py", "file-size")
    assert (result.returncode, result.stdout) == (0, "20 intact\n"), result.stderr


@pytest.mark.skipif(not can_mount(), reason="needs user and mount namespaces")
@pytest.mark.parametrize(("case", "status"), [("images", 0), thorough("own-collate", 0), ("torch", 1)])
def test_image_batches_load_where_a_64_mb_dev_shm_stops_torch(case, status):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-"]
    result = run_program("limits.py", case, prefix=mount)
    assert (result.returncode, result.stdout) == (status, "" if status else "6 intact\n"), result.stderr


class Pinnable:
    def __init__(self, tensor):
        self.tensor = tensor

    def pin_memory(self):
        if self.tensor.max() == 3:
            raise MemoryError("no pinned memory left")
        return self.tensor.clone(), threading.current_thread()


def test_pinning_by_copy_happens_off_the_main_thread_in_order_and_reports_errors():
    class Pinning(MultiprocessIterator):
        """Takes the pinning path without an accelerator, as the batch's own `pin_memory` needs none."""

        _pin_memory = property(lambda self: True, lambda self, value: None)
        _pin_memory_device = property(lambda self: "not CUDA", lambda self, value: None)

    loader = rollcage.DataLoader(Images(8), num_workers=2, collate_fn=lambda samples: Pinnable(samples[0]))
    batches = Pinning(loader, rollcage.Policy(), loader._rollcage)
    seen = [next(batches) for _ in range(3)]
    with pytest.raises(MemoryError, match="in pin memory thread"):
        next(batches)
    seen += batches
    assert [values(tensor) for tensor, _ in seen] == [[0], [1], [2], [4], [5], [6], [7]]
    assert threading.current_thread() not in {thread for _, thread in seen}
