"""A job in which sample 5 raises. With "catch" it goes on, and later fails for a reason of its own."""

import sys

from torch.utils.data import DataLoader


class Rows:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return 1 // (index - 5)


if __name__ == "__main__":
    try:
        list(DataLoader(Rows(), 2, num_workers=1))
    except ZeroDivisionError:
        if "catch" not in sys.argv:
            raise
    raise KeyError("the job's own")
