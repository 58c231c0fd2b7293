"""What a training loop does with a batch. Each habit returns a function that says what is left of it at the end."""

import dataclasses
import multiprocessing
import os
import zlib
from collections.abc import Mapping

import numpy as np
import torch

from tests.support import frozen


def arrays_in(thing):
    """The dense tensors and the arrays of numbers."""
    if isinstance(thing, torch.Tensor):
        return [thing] if thing.layout is torch.strided else []
    if isinstance(thing, np.ndarray):
        return [thing] if thing.dtype.kind in "fi" else []
    if dataclasses.is_dataclass(thing):
        return arrays_in(vars(thing))
    parts = thing.values() if isinstance(thing, Mapping) else thing if isinstance(thing, list | tuple) else ()
    return [array for part in parts for array in arrays_in(part)]


def drop(batch):
    return lambda: None


def keep(batch):
    return lambda: frozen(batch)


def keep_a_part(batch):
    return keep([array[:1] for array in arrays_in(batch) if array.ndim][-1:])


def mutate(batch):
    for array in arrays_in(batch):
        if isinstance(array, torch.Tensor):
            array.detach().fill_(7)
        elif array.flags.writeable:
            array.fill(7)
    return keep(batch)


def fork(batch):
    """A child holds the batch while the loop drops it and goes on."""
    (go, tell), (hear, answer) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # The parent's threads did not survive the fork.
            os.read(go, 1)
            os.write(answer, b"%d" % zlib.crc32(repr(frozen(arrays_in(batch))).encode()))
        finally:
            os._exit(0)
    os.close(go)
    os.close(answer)

    def checksum():
        with open(tell, "wb", buffering=0) as asking, open(hear, "rb") as answering:
            asking.write(b"!")
            os.waitpid(child, 0)
            return int(answering.read(20))

    return checksum


def send(batch):
    """It goes through multiprocessing's pickler, as on a Queue, and both copies are kept."""
    pickler = multiprocessing.reduction.ForkingPickler
    plain = [array for array in arrays_in(batch) if not getattr(array, "requires_grad", False)]
    return keep((batch, pickler.loads(pickler.dumps(plain))))


HABITS = {habit.__name__: habit for habit in (keep, drop, keep_a_part, mutate, fork, send)}
