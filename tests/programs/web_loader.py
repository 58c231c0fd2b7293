"""WebLoader builds torch's loader by itself. One worker is killed, and one sample always crashes."""

import json
import sys

import webdataset as wds

import rollcage
from tests.datasets import segfault
from tests.streams import Faults, actions

rollcage.install(rollcage.Policy(on_bad_sample="skip", investigate="never"))
# The shards keep their order, so that the kill is never spent on a replay that collects the bad sample's neighbours.
faults = Faults(sys.argv[2], bad=[45], fault=segfault, once=[33])
stream = wds.WebDataset(sys.argv[1], shardshuffle=False).shuffle(9).decode().to_tuple("cls")
stream = stream.map_tuple(faults).batched(4)
loader = wds.WebLoader(stream, batch_size=None, num_workers=2).unbatched().shuffle(9)
print(json.dumps([sorted(int(row[0]) for row in loader), sorted(actions())]))
