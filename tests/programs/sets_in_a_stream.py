"""Takes three batches, after those of the state in a file if there is one: sets_in_a_stream.py FILE"""

import sys
from pathlib import Path

import torch

import rollcage


class Tagged(torch.utils.data.IterableDataset):
    def __iter__(self):
        tags = set("abcdefgh")
        return ({"id": n, "tags": tags, "rows": {tag: torch.tensor(ord(tag)) for tag in tags}} for n in range(9))


loader, file = rollcage.StatefulDataLoader(Tagged(), None, num_workers=1, multiprocessing_context="fork"), sys.argv[1]
if Path(file).exists():
    loader.load_state_dict(torch.load(file))
batches = iter(loader)
print([next(batches)["id"] for _ in range(3)])
torch.save(loader.state_dict(), file)
