"""A pipeline that gives no error, and repeats its augmentations."""

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return index + self.rng.normal()


dataset = Noisy()


def make_loader():
    return DataLoader(dataset, batch_size=50, shuffle=True, num_workers=2)


if __name__ == "__main__":
    for _ in make_loader():
        pass
