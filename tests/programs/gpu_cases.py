"""What needs a process in which CUDA has not been used yet, or one that ends."""

import atexit
import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from rollcage import DataLoader, _torch
from rollcage.transport.pinning.in_place import InPlacePinner
from tests.datasets import Images


def pinned_copy():
    original = torch.tensor([[1, 2], [3, 4]]).t().pin_memory()
    copy = _torch.pinned_copy(original)
    print(copy.is_pinned(), copy.data_ptr() == original.data_ptr(), copy.tolist(), copy.stride())


def exits():
    """Ends with the iterator open, one batch kept, and copies of dropped ones still queued."""
    global batches, kept
    copies = []
    atexit.register(lambda: print([copy.unique().tolist() for copy in [*copies, kept]]))  # Runs after the loader's.
    batches = iter(DataLoader(Images(99), num_workers=2, pin_memory=True))
    kept, dropped = next(batches), [next(batches) for _ in range(3)]
    torch.cuda._sleep(3 * 10**9)
    copies += [batch.to("cuda", non_blocking=True) for batch in dropped]


def last_device():
    """Another thread, whose current device is the first, takes the batches of a loader for the last."""
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    batches = iter(DataLoader(Images(20), num_workers=2, pin_memory=True))
    with ThreadPoolExecutor(1) as thread:
        pinned = thread.submit(lambda: all(batch.is_pinned() for batch in batches)).result()
    print(pinned, _torch.cuda_devices_in_use())


def never_current():
    """The program comes to use the last device only after `iter`, and never makes it current."""
    batches = iter(DataLoader(Images(20), num_workers=2, pin_memory=True))
    print(_torch.cuda_devices_in_use())
    total = torch.zeros(1, device=torch.cuda.device_count() - 1)
    for batch in batches:
        total += batch.to(total.device, non_blocking=True).max()
    print(total.item(), _torch.cuda_devices_in_use())


def own_context():
    torch.cuda.init()
    assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0) == 0
    batches = iter(DataLoader(Images(9), num_workers=2, pin_memory=True))
    taken = [next(batches) for _ in range(4)]
    threads = [thread.name for thread in threading.enumerate() if "pin" in thread.name]
    print([int(batch.cuda().max()) for batch in taken], all(batch.is_pinned() for batch in taken), threads)


if "copying" in sys.argv:
    InPlacePinner.if_possible = lambda device_type: None
globals()[sys.argv[1].replace("-", "_")]()
