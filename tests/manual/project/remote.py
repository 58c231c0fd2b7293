"""The job of the manual's examples on waiting. Its clips come from slow storage, and one of them is very slow."""

import os
import time

from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self):
        self.paths = [f"clips/{number:04}.mp4" for number in range(600)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        time.sleep(0.9 if index == 412 else 0.02)  # download
        return index


if __name__ == "__main__":
    loader = DataLoader(Clips(), batch_size=20, num_workers=2)
    while True:
        for _ in loader:
            time.sleep(0.1)
        if not os.path.exists("again"):
            break
