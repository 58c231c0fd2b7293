import ctypes
import functools
import sys

import rollcage
import tests  # noqa: F401  # Which makes fork the default.

folder = sys.argv[1]
with open(f"{folder}/runs", "a") as runs:
    runs.write("ran\n")


@functools.cache
def library():
    return ctypes.CDLL(f"{folder}/libfaults.so")


class Samples:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        library().device_buffer(index, 0)
        return index


Samples()[0]
list(rollcage.DataLoader(Samples(), 4, num_workers=1, policy=rollcage.Policy(max_retries=0)))
