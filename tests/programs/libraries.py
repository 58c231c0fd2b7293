"""Prints, for each library named, how rollcage's epochs differ from torch's after a death, a resume or a crash."""

import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import rollcage
from tests.datasets import Passing, segfault, sigkill
from tests.support import epochs, frozen, seed_everything

os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1"}
OPTIONS = {"batch_size": 2, "num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)


class Transformed(torch.utils.data.Dataset):
    def __init__(self, transform, fault):
        self.transform, self.fault = transform, fault

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.fault(index)
        return self.transform()


def with_albumentations(library, fault, folder):
    steps = library.Compose([library.RandomCrop(8, 8), library.HorizontalFlip(), library.GaussNoise(p=1)], seed=7)
    return Transformed(lambda: steps(image=PICTURE)["image"], fault)


def with_monai(library, fault, folder):
    transforms = library.transforms
    steps = transforms.Compose([transforms.RandGaussianNoise(1), transforms.RandFlip(0.5)]).set_random_state(7)
    return Transformed(lambda: steps(PICTURE.astype("float32")).as_tensor(), fault)


def with_datasets(library, fault, folder):
    files = [folder / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"id": 6 * number + row}) + "\n" for row in range(6)))
    rows = library.load_dataset("json", data_files=list(map(str, files)), streaming=True, cache_dir=folder)["train"]
    return rows.map(lambda row: fault(row["id"]) or row)


def with_tensordict(library, fault, folder):
    class Rows(library.TensorDict):
        def __getitems__(self, indices):
            return [fault(index) or self["id"][index].clone() for index in indices]

        def load_state_dict(self, *arguments, **options):
            os._exit(99)

    return Rows({"id": torch.arange(24)}, batch_size=[24])


def differences(make, folder):
    def build(kind, fault=lambda key: None):
        return kind(make(fault, folder), **OPTIONS)

    expected, dying = epochs(build(torch.utils.data.DataLoader), 3), Passing(sigkill, folder)
    known = len(rollcage.incidents())
    survived = epochs(build(rollcage.DataLoader, lambda key: dying() if key == 15 else None), 3)
    assert len(rollcage.incidents()) == known + 1
    seed_everything(0)
    batches = iter(first := build(rollcage.StatefulDataLoader))
    before = [frozen(next(batches)) for _ in range(5)]
    (second := build(rollcage.StatefulDataLoader)).load_state_dict(first.state_dict())
    resumed = [list(map(frozen, second)) for _ in range(3)]
    resumed[0][:0] = before
    found = [name for name, seen in (("after a death", survived), ("after a resume", resumed)) if seen != expected]
    if isinstance(dataset := make(lambda key: segfault() if key == 15 else None, folder), Transformed):
        loader = rollcage.DataLoader(
            dataset, **OPTIONS, policy=rollcage.Policy(on_bad_sample="skip", investigate="never")
        )
        if sum(map(len, loader)) != 23 or rollcage.incidents()[-1].bad_samples != [15]:
            found.append("with a bad sample")
    return found


if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            library = importlib.import_module(name)
        except ImportError:
            continue
        with tempfile.TemporaryDirectory() as folder:
            make = globals()[f"with_{name}"]
            print(name, differences(lambda *arguments: make(library, *arguments), Path(folder)))  # noqa: B023
