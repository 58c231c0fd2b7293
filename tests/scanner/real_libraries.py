"""Sound pipelines on real libraries. As a program, it scans each with guard pages and prints the results as JSON.

The sizes are odd and differ from sample to sample, because that is where vectorised code reads past the end.
"""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import rollcage
from tests.quality.cases import Calls


def pixels(index):
    return np.random.default_rng(index).integers(0, 256, (61 + 7 * (index % 23), 67 + 5 * (index % 19), 3), np.uint8)


def with_pillow(index, folder):
    from PIL import Image, ImageFilter

    Image.fromarray(pixels(index)).save(file := io.BytesIO(), ("JPEG", "PNG", "WEBP", "TIFF", "GIF")[index % 5])
    image = Image.open(file).convert("RGB").resize((33 + index % 9, 31), Image.Resampling.BICUBIC)
    return np.asarray(image.rotate(17).filter(ImageFilter.GaussianBlur(1.5)).convert("L"))


def with_opencv(index, folder):
    import cv2

    image = cv2.imdecode(cv2.imencode((".jpg", ".png", ".webp")[index % 3], pixels(index))[1], cv2.IMREAD_COLOR)
    image = cv2.warpAffine(image, cv2.getRotationMatrix2D((20, 20), index, 1.1), (45 + index % 7, 43))
    image = cv2.GaussianBlur(cv2.resize(image, (37, 29 + index % 5)), (5, 5), 0)
    return cv2.Canny(cv2.medianBlur(cv2.cvtColor(image, cv2.COLOR_BGR2HSV), 3), 50, 150)


def with_pyav(index, folder):
    import av

    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream(("mpeg4", "h264")[index % 2], rate=10)
        stream.width, stream.height = 50 + 2 * (index % 11), 38
        for number in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels(index + number), "rgb24")))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        container.streams.video[0].thread_type = "AUTO"
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def with_soundfile(index, folder):
    import soundfile

    sound = np.random.default_rng(index).uniform(-1, 1, (4001 + 13 * index, 1 + index % 2))
    soundfile.write(file := io.BytesIO(), sound, 16000, format=("FLAC", "WAV", "OGG")[index % 3])
    return soundfile.read(io.BytesIO(file.getvalue()), dtype="float32")[0]


def with_h5py(index, folder):
    import h5py

    with h5py.File(path := folder / f"{index}.h5", "w") as file:
        file.create_dataset("image", data=pixels(index), compression=("gzip", "lzf")[index % 2], shuffle=True)
        file["image"].attrs["name"] = f"image {index}"
    with h5py.File(path) as file:
        return file["image"][3:, ::2], file["image"].attrs["name"]


def with_numpy(index, folder):
    values = pixels(index)[:, :, 0].astype((np.float32, np.float64)[index % 2])
    np.savez_compressed(file := io.BytesIO(), values=np.sort(values.ravel()), names=np.array(["a", "bcd" * index]))
    few = values[: 1 + index % 7, : 1 + index % 5].copy()
    parts = np.fft.rfft2(values), np.linalg.svd(values @ values.T)[1], np.unique(values), np.exp(-few) @ few.T
    return parts, np.load(io.BytesIO(file.getvalue()))["values"]


def with_scipy(index, folder):
    from scipy import linalg, ndimage, signal, sparse

    values = pixels(index)[:, :, 0].astype(np.float32)
    graph = sparse.csr_matrix(values * (values > 200))
    image = ndimage.gaussian_filter(ndimage.zoom(values, 0.7), 1.2)
    return graph[[1, 5]] @ values.T, image, signal.resample_poly(values.ravel(), 2, 3), linalg.qr(values)[1]


def with_torch(index, folder):
    image = torch.from_numpy(pixels(index)).permute(2, 0, 1)[None]
    image = torch.nn.functional.interpolate(image, (33, 31 + index % 9), mode="bilinear", antialias=True) / 255
    image = torch.nn.functional.conv2d(image, torch.rand(5, 3, 3, 3)).flatten(1)
    spectrum = torch.stft(image[0], 64, window=torch.hann_window(64), return_complex=True).abs()
    return spectrum @ spectrum.T, image.sort().values.half().sum()


def with_threads_and_children(index, folder):
    import subprocess

    with ThreadPoolExecutor(3) as pool:
        work = [pool.submit(with_pillow, index + more, folder) for more in range(3)]
        subprocess.run(["true"], check=True, preexec_fn=lambda: bytearray(100_000))  # This forces a real fork.
        return [one.result() for one in work]


PIPELINES = {name.removeprefix("with_"): one for name, one in list(globals().items()) if name.startswith("with_")}


def main(folder, size):
    import av, cv2, h5py, PIL.Image, scipy.ndimage, scipy.signal, soundfile  # noqa: E401, F401, I001

    results = {}
    for name, pipeline in PIPELINES.items():
        result = rollcage.scan(Calls(pipeline, folder, size=size), workers=2, guard=True)
        unsteady = [warning for warning in result.warnings if warning["kind"] == "unsteady"]
        results[name] = {"scanned": result.scanned, "alarms": [*result.findings, *unsteady]}
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
