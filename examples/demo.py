"""Damaged files crash torch's loader; rollcage's finishes the job and names them.

Each file holds the word ids of one document. A sample is the mean of those words' vectors, which SciPy
computes as a sparse product. SciPy does not check the ids there, so a damaged one sends its C++ code
outside the table.

    python examples/demo.py [FOLDER]
"""

import signal
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

import rollcage

DOCUMENTS, VOCABULARY, WIDTH, TOPICS = 600, 2000, 32, 4
DAMAGED = (87, 342, 518)


def write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(DOCUMENTS):
        topic = number % TOPICS
        favourites = random.integers(0, 20, 30) + 20 * topic
        words = np.concatenate([favourites, random.integers(0, VOCABULARY, 70)]).astype(np.int32)
        path = folder / f"topic{topic}" / f"{number:04}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, words)
        if number in DAMAGED:
            with path.open("r+b") as file:  # Damage it as a bad disk or an interrupted copy would.
                file.seek(-64, 2)
                file.write(b"\x6b" * 16)


class Documents(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("topic*/*.npy"))
        self.vectors = np.random.default_rng(1).standard_normal((VOCABULARY, WIDTH), dtype=np.float32)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        words = np.load(self.paths[index])
        weights = np.full(len(words), 1 / len(words), dtype=np.float32)
        counts = scipy.sparse.csr_array((weights, words, [0, len(words)]), shape=(1, VOCABULARY))
        mean = counts @ self.vectors
        return mean[0], int(self.paths[index].parent.name[-1])


def train(loader_class: type, folder: Path) -> torch.utils.data.DataLoader:
    torch.manual_seed(0)
    loader = loader_class(Documents(folder), batch_size=20, shuffle=True, num_workers=2)
    model = torch.nn.Linear(WIDTH, TOPICS)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(3):
        right = 0
        for features, topics in loader:
            scores = model(features)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, topics).backward()
            optimizer.step()
            right += int((scores.argmax(1) == topics).sum())
        print(f"epoch {epoch}: accuracy {right / DOCUMENTS:.0%}", flush=True)
    return loader


def train_with_torch(folder: Path) -> None:
    """Train with torch's loader, and print the error that ends the job."""
    try:
        try:
            train(torch.utils.data.DataLoader, folder)
        finally:
            # torch's handler of this signal can raise a second error while the first one is printed.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    except Exception as error:
        print(traceback.format_exception_only(error)[0].strip())
        raise


def main(folder: Path) -> None:
    write_files(folder)
    print(f"Wrote {DOCUMENTS} files to {folder} and damaged {len(DAMAGED)} of them.")

    print("\n== from torch.utils.data import DataLoader", flush=True)
    stock = subprocess.run([sys.executable, __file__, folder, "--torch"], stderr=subprocess.DEVNULL)
    print(f"The job ended with exit status {stock.returncode}.")

    print("\n== from rollcage import DataLoader", flush=True)
    loader = train(rollcage.DataLoader, folder)
    print("Finished. The damaged files:", *sorted(loader.dataset.paths[key] for key in loader.bad_samples), flush=True)


if __name__ == "__main__":
    where = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
    if "--torch" in sys.argv:
        train_with_torch(where)
    else:
        main(where)
