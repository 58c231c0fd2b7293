"""Two ranks read WebDataset shards with a collective after each batch, and rank 1 has a bad sample.

It prints, for each case, how many rows this rank got and how many distinct ones, or the error.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import webdataset as wds

from tests.datasets import segfault, unreadable
from tests.streams import Faults, loader_of

urls, rendezvous, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
quarantine = Path(f"{rendezvous}-{rank}.csv")
quarantine.write_text(f'WebDataset,"key ""shard=\'{urls.replace("{0..3}", "1")}\', key=\'k25\'"""\n')


def epoch(fault, length=None, **policy):
    stream = wds.WebDataset(urls, shardshuffle=False, nodesplitter=wds.split_by_node)
    stream = stream.decode().to_tuple("cls").map_tuple(Faults(bad=[25], fault=fault))
    found = []
    try:
        for batch in loader_of(stream.with_epoch(length) if length else stream, skip_exceptions=(OSError,), **policy):
            dist.all_reduce(torch.ones(1))
            found += batch
    except RuntimeError as error:
        return str(error)
    return [len(found), len(set(found))]


results = [
    epoch(segfault, on_bad_sample="replace"),
    epoch(unreadable, on_bad_sample="replace"),
    epoch(segfault, quarantine=quarantine),
    epoch(segfault, length=20, on_bad_sample="skip"),
    epoch(segfault, on_bad_sample="skip"),
]
print(json.dumps(results), flush=True)
dist.destroy_process_group()
