"""Makes the workloads' data as NumPy arrays.

Nothing here imports torch. Grain spawns its workers and moves only NumPy arrays through shared memory, so it would pay
for torch in start-up time and memory and gain nothing. For the same reason, decoders are imported by the datasets that
use them.
"""

import io
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

ENDLESS = 10**7
CLIPS, CLIP_FRAMES = 8, 16


class Rows:
    """Gives samples that cost next to nothing to make, so that moving the batches is the limit."""

    def __init__(self, make: Callable[[], object], length: int = ENDLESS) -> None:
        self.samples = [make() for _ in range(64)]
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % 64]


class JpegArrays:
    """Decodes a 500x375 JPEG and takes a random 224x224 crop, so that decoding is the limit."""

    def __init__(self) -> None:
        from PIL import Image

        coarse = np.random.default_rng(0).integers(0, 255, (16, 47, 63, 3), dtype=np.uint8)
        self.files = []
        for pixels in coarse:
            Image.fromarray(pixels).resize((500, 375), Image.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return ENDLESS

    def crop(self, index: int, left: int, top: int) -> np.ndarray:
        from PIL import Image

        return np.array(Image.open(io.BytesIO(self.files[index % 16])).crop((left, top, left + 224, top + 224)))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.crop(index, random.randrange(150), random.randrange(150)), index % 1000


class ClipArrays:
    """Opens one of the files of `write_clips`, decodes it, and keeps every second frame at 112x112."""

    def __init__(self) -> None:
        import av  # noqa: F401  Here, so that forked workers inherit it as they would from a training script.

        self.paths = _clip_paths()

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import av

        with av.open(self.paths[index % CLIPS]) as file:
            file.streams.video[0].thread_count = 1  # Otherwise two workers would use every core of a large machine.
            scaler = av.video.reformatter.VideoReformatter()
            frames = list(file.decode(video=0))[::2]
            small = [scaler.reformat(frame, 112, 112, "rgb24", threads=1).to_ndarray() for frame in frames]
        return np.stack(small), index % 400


def _clip_paths() -> list[str]:
    return [str(Path(tempfile.gettempdir(), f"clip-{number}.mp4")) for number in range(CLIPS)]


def write_clips() -> None:
    """Write 320x240 H.264 files to the temporary folder. Each pans across a pattern, so there is motion to decode."""
    import av

    for number, path in enumerate(_clip_paths()):
        coarse = np.random.default_rng(number).integers(0, 255, (30, 48, 3), dtype=np.uint8)
        context = coarse.repeat(8, axis=0).repeat(8, axis=1)
        with av.open(path, "w") as file:
            stream = file.add_stream("libx264", rate=30, width=320, height=240, pix_fmt="yuv420p")
            for step in range(CLIP_FRAMES):
                view = np.ascontiguousarray(context[:, 3 * step : 3 * step + 320])
                file.mux(stream.encode(av.VideoFrame.from_ndarray(view, format="rgb24")))
            file.mux(stream.encode())


def pad_arrays(sequences: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(sequence) for sequence in sequences])
    padded = np.zeros((len(sequences), lengths.max()), sequences[0].dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded, lengths
