"""Tensors that torch's own code pickles arrive as torch delivers them, and a small view of one travels alone."""

import os
import signal
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

import rollcage
from tests.support import eventually, processes_of

pytestmark = pytest.mark.processes


class Labelled(torch.Tensor):
    """Pickled by `Tensor.__reduce_ex__`, as torchvision's tensors are."""


class Registered(torch.Tensor):
    """Pickled by a reducer of its own that asks for the storage, as MONAI's MetaTensor is."""


def rebuild_registered(storage, dtype, place, attributes):
    tensor = torch.empty(0, dtype=dtype).set_(storage, *place).as_subclass(Registered)
    tensor.__dict__ = attributes
    return tensor


def reduce_registered(tensor):
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return rebuild_registered, (tensor.untyped_storage(), tensor.dtype, place, vars(tensor))


ForkingPickler.register(Registered, reduce_registered)


def labelled(view, kind):
    view = view.as_subclass(kind)
    view.label = "cat"
    return view


KINDS = {
    "subclass": lambda view: labelled(view, Labelled),
    "own reducer": lambda view: labelled(view, Registered),
    "parameter": torch.nn.Parameter,
    "gradient": lambda view: view.detach().requires_grad_(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_small_views_arrive_as_with_torch_but_without_the_rest(kind):
    table = torch.randn(300, 20_000)

    def pick(_):
        views = table[7], table[7, 5:9], table[299, 1::3], table[:, 3], table[3:3], table[10:12].t(), table[5, 5]
        return list(map(KINDS[kind], views))

    def described(batch):
        return [(type(part), vars(part), part.requires_grad, part.shape, part.tolist()) for part in batch]

    (ours,) = rollcage.DataLoader([0], num_workers=1, collate_fn=pick)
    (theirs,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=pick)
    assert described(ours) == described(theirs)
    assert max(part.untyped_storage().nbytes() for part in ours) <= table[10:12].nbytes
    ours[1].detach().fill_(9)
    assert ours[0][5:9].tolist() == [9] * 4


def test_a_tensor_on_another_device_goes_by_torchs_reducer():
    (batch,) = rollcage.DataLoader([torch.empty(300, 300, device="meta")] * 2, 2, num_workers=1, collate_fn=list)
    assert [(part.device.type, part.shape) for part in batch] == [("meta", (300, 300))] * 2


class OnTheGpu:
    """Its pickle names the function that a CUDA tensor's does, and needs no GPU."""

    def __reduce__(self):
        return bool, (rebuild_cuda_tensor,)


class SlowOnTheFirst:
    def __init__(self, gate, sample):
        self.gate, self.sample = gate, sample

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 0:
            os.read(self.gate, 1)
        if index == 3:
            signal.pause()
        return self.sample


def test_cuda_tensors_are_not_opened_after_their_worker_has_died():
    gate, opener = os.pipe()
    batches = iter(rollcage.DataLoader(SlowOnTheFirst(gate, OnTheGpu()), None, num_workers=2, timeout=0.1))
    worker = batches._dispatcher.workers[1]

    def has_waited_for(condition):
        with pytest.raises(RuntimeError, match="timed out"):
            next(batches)
        return condition()

    assert eventually(lambda: has_waited_for(lambda: worker.made))
    os.kill(processes_of(batches)[1].pid, signal.SIGTERM)
    assert eventually(lambda: has_waited_for(lambda: worker.interruption))
    batches._dispatcher._timeout = 0
    os.write(opener, b"!")
    assert next(batches) is True
    with pytest.raises(rollcage.WorkerError, match="CUDA tensors"):
        next(batches)
    os.close(gate)
    os.close(opener)
