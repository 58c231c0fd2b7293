"""Changes torch as a later release might, before rollcage sees it: other_torch.py CHANGE"""

import functools
import sys
import warnings

import torch._compile
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

options = {}
if sys.argv[1] == "name":
    del torch._compile._disable_dynamo
elif sys.argv[1] == "signature":
    worker._generate_state = functools.partial(lambda seed: seed)
else:
    construct, options = dataloader.DataLoader.__init__, {"worker_method": "thread"}

    def __init__(self, *arguments, worker_method="process", **keywords):
        construct(self, *arguments, **keywords)
        self.worker_method = worker_method

    dataloader.DataLoader.__init__ = __init__

import rollcage  # noqa: E402

warnings.simplefilter("always")
rollcage.install()
for kind in (rollcage.DataLoader, rollcage.StatefulDataLoader, dataloader.DataLoader):
    loader = kind(range(3), **options)
    print(type(iter(loader)).__module__, [batch.item() for batch in loader])
print(type(iter(rollcage.DataLoader(range(3)))).__module__)
try:
    rollcage.StatefulDataLoader(range(3), **options).state_dict()
except RuntimeError as error:
    print(error)
