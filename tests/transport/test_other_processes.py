"""A batch is as safe as torch's when the loop forks, or hands it to another process."""

import gc
import multiprocessing
import multiprocessing.resource_sharer
import os
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import rollcage
from rollcage.transport import leases
from tests.datasets import Images
from tests.support import processes_of
from tests.transport.test_batches import arena_bytes, values

pytestmark = pytest.mark.processes

FORK = multiprocessing.get_context("fork")
SHAPES = pytest.mark.parametrize("shape", [(3, 1000), (64, 256)], ids=["small", "large"])


def arrays(size):
    return rollcage.DataLoader(Images(size), num_workers=1, collate_fn=lambda samples: samples[0].numpy())


@pytest.mark.parametrize("moment", ["mid-epoch", "after the loader"])
def test_a_forked_child_and_the_loop_each_have_their_own_array(moment):
    batches = iter(arrays(40))
    next(batches)
    batch = next(batches)
    batch += 1
    if moment == "after the loader":
        del batches
    ours, theirs = FORK.Pipe()

    def double():
        theirs.recv()
        theirs.send(values(np.multiply(batch, 2, out=batch)))

    for before in (2, 3, 4):
        child = FORK.Process(target=double)
        child.start()
        batch += 1
        ours.send("written")
        assert ours.recv() == [2 * before]
        child.join()
        assert values(batch) == [before + 1]
    if moment == "mid-epoch":
        batch = None
        assert list(map(values, batches)) == [[index] for index in range(2, 40)]


def test_arrays_that_outlive_their_loader_give_their_memory_back_one_by_one():
    batches = iter(arrays(30))
    kept = [next(batches) for _ in range(30)]
    with open(os.dup(processes_of(batches)[0].replies.leases._file.fileno()), "rb"):
        del batches, kept[1:]
        gc.collect()
        assert (arena_bytes(), values(kept[0])) == (kept[0].nbytes, [0])


@pytest.fixture
def queue():
    """What is put on it is pickled on a thread, as for any process that reads it."""
    queue = FORK.Queue()
    yield queue
    queue.close()
    queue.join_thread()
    queue._reader.close()  # A queue that was never used has no thread to close these.
    queue._writer.close()
    multiprocessing.resource_sharer.stop()
    leases.sweep()  # As the next batch of any loader would, for the batches that were moved to shared memory.


@SHAPES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_put_on_a_queue_stays_where_it_is(shape, dtype, queue):
    loader = rollcage.DataLoader(Images(6, shape), num_workers=1, collate_fn=lambda samples: samples[0].to(dtype))
    for index, batch in enumerate(loader):
        address = batch.data_ptr()
        queue.put(batch)
        first = queue.get()
        queue.put(batch.add_(1))
        assert (values(first.float()), values(queue.get().float())) == ([index], [index + 1])
        assert batch.data_ptr() == address


def test_rows_put_on_a_queue_share_one_copy_of_their_batch(queue):
    (batch,) = rollcage.DataLoader(Images(4), 4, num_workers=1)
    for row in batch:
        queue.put(row)
    rows = [queue.get() for _ in batch]
    assert list(map(values, rows)) == [[0], [1], [2], [3]]
    assert len({row.untyped_storage().data_ptr() for row in rows}) == 1


@SHAPES
def test_after_share_memory_the_receiver_writes_to_the_batch_itself(shape, queue):
    (batch,) = rollcage.DataLoader(Images(1, shape), num_workers=1)
    queue.put(batch.share_memory_())
    queue.get().add_(5)
    assert values(batch) == [5]


@SHAPES
@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda batch: ForkingPickler.dumps(batch)])
@pytest.mark.parametrize("part", [lambda sample: sample, lambda sample: sample[1:]], ids=["whole", "view"])
def test_an_array_made_from_a_batch_outlasts_its_move_to_shared_memory(shape, move, part, queue):
    kept = []
    for batch in rollcage.DataLoader(Images(12, shape), num_workers=1, collate_fn=lambda samples: part(samples[0])):
        kept.append(batch.numpy())
        move(batch)
        assert batch.is_shared()
    assert list(map(values, kept)) == [[index] for index in range(12)]
