"""The job of the manual's examples, alone or under torchrun. Two of its clips crash the decoder."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from data.clips import dataset


def make_loader():
    sampler = torch.utils.data.DistributedSampler(dataset) if dist.is_initialized() else None
    return DataLoader(dataset, batch_size=50, shuffle=sampler is None, sampler=sampler, num_workers=2)


def step(frames):
    if dist.is_initialized():
        if os.environ["RANK"] == os.environ.get("FAILING_RANK"):
            raise OSError("truncated image")
        dist.all_reduce(frames)
    return len(frames)


if __name__ == "__main__":
    torch.manual_seed(0)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    print(f"trained on {sum(step(frames) for frames, _ in make_loader())} clips\n", end="")
    if dist.is_initialized():
        dist.destroy_process_group()
