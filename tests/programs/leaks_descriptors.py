"""A worker that crashes once it can open no more files."""

import ctypes
import os

import rollcage
import tests  # noqa: F401  # Which makes fork the default.


class Leaking:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        try:
            return os.open(os.devnull, os.O_RDONLY)
        except OSError:
            return ctypes.string_at(8)


for _ in rollcage.DataLoader(Leaking(), batch_size=8, num_workers=1, policy=rollcage.Policy(investigate="always")):
    if any(incident.verdict for incident in rollcage.incidents()):
        break
