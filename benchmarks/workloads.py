"""Defines the datasets that the benchmarks load."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from arrays import ENDLESS, ClipArrays, JpegArrays, Rows, pad_arrays, write_clips
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, default_collate, get_worker_info

EPOCH_BATCHES = 16


class Numbers(IterableDataset):
    """Yields Python integers. Tensors would favour rollcage, as torch's loader gives each a shared-memory file."""

    def __iter__(self) -> Iterator[int]:
        worker = get_worker_info()
        return itertools.count(worker.id, worker.num_workers) if worker else itertools.count()


class Jpegs(JpegArrays):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        left, top = torch.randint(150, (2,)).tolist()
        return torch.from_numpy(self.crop(index, left, top)), index % 1000


class Clips(ClipArrays):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        frames, label = super().__getitem__(index)
        return torch.from_numpy(frames), label


def tokens() -> dict[str, torch.Tensor]:
    return {name: torch.randint(30_000, (512,)) for name in ("input_ids", "attention_mask", "labels")}


def sequence() -> torch.Tensor:
    return torch.randint(30_000, (int(torch.randint(16, 513, ())),))


def pad(sequences: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(one) for one in sequences])


@dataclass(frozen=True)
class Workload:
    dataset: Callable[[], Any]
    batch_size: int | None
    target: float
    """rollcage aims for at least this multiple of torch's batches per second."""
    layout: str
    """Every loader must deliver batches of this layout, as `consumer.layout` writes it. `*` is any length."""
    must_lead: bool = True
    """This is true if rollcage also aims to be ahead of every other loader."""
    collate: Callable[[list[Any]], Any] | None = None
    epoch_batches: int | None = None
    """This is set if epochs are short, so that starting and stopping workers is what is measured."""
    prepare: Callable[[], None] | None = None
    """This writes the files that the dataset reads."""
    array_dataset: Callable[[], Any] | None = None
    """This gives the same samples without torch, if they are not `Rows`."""
    array_collate: Callable[[Sequence[Any]], Any] | None = None
    """This does what `collate` does without torch, if that is more than stacking."""

    def load(self, dataset: Any, keys: Sequence[int]) -> Any:
        """Make one batch, as a worker of torch's would."""
        return (self.collate or default_collate)([dataset[key] for key in keys])


WORKLOADS = {
    "tiny-items": Workload(Numbers, None, 10, "int", array_dataset=lambda: range(ENDLESS)),
    "small-tensors": Workload(lambda: Rows(lambda: torch.randn(128)), 32, 12, "float32[32,128]"),
    "padded-sequences": Workload(
        lambda: Rows(sequence), 32, 6, "(int64[32,*], int64[32])", collate=pad, array_collate=pad_arrays
    ),
    "token-dicts": Workload(
        lambda: Rows(tokens), 32, 8, "{attention_mask: int64[32,512], input_ids: int64[32,512], labels: int64[32,512]}"
    ),
    "image-batches": Workload(lambda: Rows(lambda: torch.randn(3, 224, 224)), 64, 8, "float32[64,3,224,224]"),
    # Stacked by NumPy: `default_collate` would make tensors, and this would be image-batches again.
    "large-arrays": Workload(
        lambda: Rows(lambda: np.random.default_rng().random((512, 512), np.float32)),
        16,
        8,
        "numpy.float32[16,512,512]",
        collate=np.stack,
    ),
    "jpeg-decoding": Workload(
        Jpegs, 32, 1, "(uint8[32,224,224,3], int64[32])", must_lead=False, array_dataset=JpegArrays
    ),
    "video-decoding": Workload(
        Clips, 4, 1, "(uint8[4,8,112,112,3], int64[4])", must_lead=False, prepare=write_clips, array_dataset=ClipArrays
    ),
    "short-epochs": Workload(
        lambda: Rows(lambda: torch.randn(128), 32 * EPOCH_BATCHES),
        32,
        2,
        "float32[32,128]",
        must_lead=False,
        epoch_batches=EPOCH_BATCHES,
    ),
}
