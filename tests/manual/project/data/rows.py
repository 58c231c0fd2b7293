"""What the manual's example of a stream takes for granted."""

import torch

from data.clips import dataset


def rows_of_this_worker():
    worker = torch.utils.data.get_worker_info()
    return [{"path": path} for path in dataset.paths[worker.id :: worker.num_workers]]


def decode(path):
    return dataset[dataset.paths.index(path)]
