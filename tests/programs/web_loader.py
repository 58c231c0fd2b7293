"""WebLoader builds torch's loader by itself. One worker is killed, and one sample always crashes."""

import json
import sys

import webdataset as wds

import rollcage
from tests.datasets import segfault
from tests.streams import Faults, actions

rollcage.install(rollcage.Policy(on_bad_sample="skip", investigate="never"))
faults = Faults(sys.argv[2], bad=[45], fault=segfault, once=[13])
stream = wds.WebDataset(sys.argv[1], shardshuffle=4).shuffle(9).decode().to_tuple("cls").map_tuple(faults).batched(4)
loader = wds.WebLoader(stream, batch_size=None, num_workers=2).unbatched().shuffle(9)
print(json.dumps([sorted(int(row[0]) for row in loader), sorted(actions())]))
