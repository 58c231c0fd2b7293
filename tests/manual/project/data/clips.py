import ctypes
import functools
from pathlib import Path

import torch


@functools.cache
def codec():
    return ctypes.CDLL("./libcodec.so")


class Clips(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(map(str, Path(folder).iterdir()))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        clip, frame = Path(self.paths[index]).read_bytes(), (ctypes.c_float * 4)()
        codec().decode_frame(clip, frame)
        return torch.tensor(list(frame)), index % 2


dataset = Clips("clips")
