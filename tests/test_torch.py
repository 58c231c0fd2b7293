"""Each private name of torch's that we use still means what we take it to mean."""

import datetime
import linecache
import pickle
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from rollcage import _torch
from rollcage.transport import sharing
from tests.support import run_program


def in_a_torch_worker(function):
    (result,) = DataLoader([0], num_workers=1, collate_fn=lambda _: function())
    return result


@pytest.mark.processes
def test_the_iterator_classes_are_the_ones_that_torch_makes():
    assert type(iter(DataLoader([0]))) is _torch.InProcessIterator
    assert type(iter(DataLoader([0], num_workers=1))) is _torch.WorkerIterator
    assert _torch.WorkerIterator.__bases__ == (_torch.BaseIterator,)


def test_a_streams_fetcher_is_the_one_that_torch_makes():
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(5)).sharding_filter()
    theirs = iter(DataLoader(pipe, 2))
    _torch.shard_in_process(pipe)
    ours = _torch.stream_fetcher(pipe, True, list, False)
    assert type(ours) is type(theirs._dataset_fetcher)
    assert (ours.fetch([None, None]), next(ours.dataset_iter)) == ([0, 1], 2)
    assert DataLoader([0])._dataset_kind == _torch.MAP_KIND != theirs._dataset_kind


@pytest.mark.processes
def test_seeding_and_worker_info_match_a_torch_workers():
    def compare():
        info, theirs = get_worker_info(), (random.random(), np.random.rand(), torch.rand(1).item())
        _torch.seed_worker(info.seed - info.id, info.id)
        _torch.set_worker_info(7, 9, 1, None)
        return theirs == (random.random(), np.random.rand(), torch.rand(1).item()), get_worker_info().id

    assert in_a_torch_worker(compare) == (True, 7)


@pytest.mark.processes
@pytest.mark.parametrize("limit", [None, 5])
def test_seeding_reads_no_source_file_and_leaves_the_traceback_limit_as_it_was(limit):
    def seed():
        if limit is not None:
            sys.tracebacklimit = limit
        linecache.clearcache()
        _torch.seed_worker(1, 0)
        return list(linecache.cache), getattr(sys, "tracebacklimit", None)

    assert in_a_torch_worker(seed) == ([], limit)


@pytest.mark.processes
def test_default_collate_is_these_rules_and_its_shared_memory_can_be_turned_off():
    def shared_before_and_after():
        before = default_collate([torch.ones(2)]).is_shared()
        _torch.keep_collation_private()
        return before, default_collate([torch.ones(2)]).is_shared()

    assert in_a_torch_worker(shared_before_and_after) == (True, False)
    assert _torch.collate_rules[torch.Tensor] is _torch.collate_tensors
    assert _torch.collate_with([(1,), (2,)], collate_fn_map={int: lambda batch, **_: sum(batch)}) == [3]


def test_these_are_the_reducers_that_workers_use():
    assert (_torch.reducers()[torch.Tensor], sharing._reduce_as_before) == (_torch.reduce_tensor, _torch.reduce_storage)
    assert _torch.CUDA_TENSOR_IN_PICKLE in pickle.dumps(torch.multiprocessing.reductions.rebuild_cuda_tensor, 4)


def test_a_storage_keeps_its_attributes_for_as_long_as_a_tensor_has_it():
    tensor = torch.ones(3)
    tensor.untyped_storage().note = "kept"
    assert tensor.share_memory_().detach().untyped_storage().note == "kept"


def test_a_storage_expires_only_with_its_last_alias():
    tensor = torch.ones(3)
    handle, alias = _torch.watch_storage(tensor.untyped_storage()), tensor.numpy()
    del tensor
    assert not _torch.release_if_expired(handle)
    del alias
    assert _torch.release_if_expired(handle)


@pytest.mark.processes
def test_datapipes_are_seeded_and_sharded():
    def shard():
        pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
        _torch.set_worker_info(1, 2, 0, pipe)
        _torch.with_sharding(pipe, None, world_size=3, rank=0)(1)
        return [(_torch.seed_datapipe(pipe, 5), list(pipe))[1] for _ in range(2)]

    first, second = in_a_torch_worker(shard)
    assert first == second
    assert len(first) == 2


def test_a_wrapped_exception_pickles_and_is_raised_again():
    try:
        raise OSError("why")
    except OSError:
        wrapper = pickle.loads(pickle.dumps(_torch.ExceptionWrapper(where="there")))
    with pytest.raises(wrapper.exc_type, match=r"(?s)Caught OSError there.*why"):
        wrapper.reraise()


def test_pinning_asks_the_batch_itself():
    class Own:
        def pin_memory(self):
            return "pinned"

    _torch.bind_thread_to_current_device()()
    assert _torch.pin({"a": Own()}, None) == {"a": "pinned"}


@pytest.mark.processes
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
def test_a_pinned_copy_is_made_even_of_a_pinned_tensor():
    assert run_program("gpu_cases.py", "pinned-copy").stdout == "True False [[1, 3], [2, 4]] (1, 2)\n"


@pytest.mark.processes
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("path", ["default", "copying"])
@pytest.mark.parametrize(("case", "output"), [("last-device", "True [{}]\n"), ("never-current", "[]\n190.0 [{}]\n")])
def test_only_the_chosen_device_gets_a_context(case, output, path):
    assert run_program("gpu_cases.py", case, path).stdout == output.format(torch.cuda.device_count() - 1)


@pytest.mark.processes
def test_the_shortest_timeout_of_the_process_groups_can_be_read(tmp_path, monkeypatch):
    def read():
        timeout = datetime.timedelta(seconds=77)
        dist.init_process_group("gloo", f"file://{tmp_path}/group", timeout=timeout, rank=0, world_size=1)
        timeouts = [_torch.process_group_timeout()]
        for seconds in (99, 55):
            group = dist.new_group(timeout=datetime.timedelta(seconds=seconds))
            timeouts.append(_torch.process_group_timeout())
        dist.destroy_process_group(group)
        return [*timeouts, _torch.process_group_timeout()]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert (_torch.process_group_timeout(), in_a_torch_worker(read)) == (None, [77, 77, 55, 77])
