"""Ends while it holds persistent workers and a live iterator, in a way that outlasts rollcage's modules."""

import sys

import torch

import rollcage

persistent = rollcage.DataLoader(range(8), num_workers=1, multiprocessing_context="fork", persistent_workers=True)
batches = iter(rollcage.StatefulDataLoader(range(8), num_workers=1, multiprocessing_context="fork"))
print(len(list(persistent)), next(batches).item())
# As dill does, this keeps every module alive until Python clears their globals, and the iterators for longer.
sys.kept = list(sys.modules.values())
torch.kept = persistent, batches
