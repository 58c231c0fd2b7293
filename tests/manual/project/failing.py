"""Jobs whose samples raise exceptions. The argument says which."""

import os
import sys

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

np.random.seed(0)


class Photos:
    """One file is cut short. As with torchvision's ImageFolder, the code that opens it lies in an installed package."""

    def __init__(self):
        os.makedirs("photos/cats", exist_ok=True)
        self.paths = [f"photos/cats/{number:04}.jpg" for number in range(16)]
        for path in self.paths:
            Image.fromarray(np.random.randint(0, 255, (64, 64, 3), "u1")).save(path)
        os.truncate(self.paths[7], 1500)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]))


Photos.__getitem__.__code__ = Photos.__getitem__.__code__.replace(co_filename="/site-packages/folder.py")


def features():
    from tests.loader.test_exceptions import Features

    return Features("features.h5")


def grey():
    return [(np.zeros((1 if index == 16 else 3, 8, 8)), index) for index in range(32)]


if __name__ == "__main__":
    dataset = {"truncated": Photos, "features": features, "grey": grey}[sys.argv[1]]()
    list(DataLoader(dataset, 8, shuffle=True, num_workers=2))
