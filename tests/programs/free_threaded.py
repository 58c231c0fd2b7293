"""Loads as it would on a free-threaded build of Python."""

import sys
import warnings

import torch

sys.abiflags += "t"

import rollcage  # noqa: E402

warnings.simplefilter("always")
rollcage.install()
for kind in (rollcage.DataLoader, torch.utils.data.DataLoader):
    print(type(iter(kind(range(3), num_workers=1, multiprocessing_context="fork"))).__module__)
print("rollcage.dataset.random_state" in sys.modules)  # It reads the memory of Python's objects.
print([batch.item() for batch in rollcage.StatefulDataLoader(range(3), num_workers=1, multiprocessing_context="fork")])
