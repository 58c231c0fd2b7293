import datetime
import json
import sys

import torch
import torch.distributed as dist

import rollcage
from tests.datasets import Augmented

case, rendezvous, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
sampler = torch.utils.data.DistributedSampler(range(64))
bad = [] if rank == 0 else list(sampler) if case == "hopeless" else list(sampler)[3::10]
if case == "hopeless":
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=8))
loader = rollcage.DataLoader(
    Augmented(64, bad),
    batch_size=1 if case == "emptied" else 4,
    sampler=sampler,
    num_workers=2,
    multiprocessing_context="fork",  # Others are too slow to start and stop for so short a timeout.
    policy=rollcage.Policy(on_bad_sample="skip") if case == "emptied" else None,
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1).double())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
gathered = 0
try:
    for keys, values in loader:
        parts = [torch.empty_like(keys) for _ in range(2)]
        dist.all_gather(parts, keys)
        gathered += sum(map(len, parts))
        model(values).square().mean().backward()
        optimizer.step()
except RuntimeError as error:
    print(json.dumps({"error": str(error)}))
else:
    ranks = [incident.rank for incident in rollcage.incidents()]
    weight = model.module.weight.tolist()
    print(json.dumps({"gathered": gathered, "bad": loader.bad_samples, "ranks": ranks, "weight": weight}))
dist.destroy_process_group()
