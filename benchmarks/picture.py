"""Takes the README's screenshot of the demo's report: picture.py FILE.png"""

import os
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
WIDTH, TOP, BOTTOM = 1000, 730, 1570
"""These crop the page to the part that is about the crash."""
QUIET = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND", "--hide-scrollbars"),
]


def without_this_machine(page: str, scratch: Path) -> str:
    for folder in (Path(torch.__file__).parents[1], *site.getsitepackages(), ROOT, scratch, sys.base_prefix):
        page = page.replace(f"{folder}/", "")
    return page.replace(socket.gethostname(), "node3")


def main(picture: Path, scratch: Path) -> None:
    if (browser := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        sys.exit("The picture needs Chromium on PATH.")
    page, shot = scratch / "report.html", scratch / "shot.png"
    for command in ([ROOT / "examples" / "demo.py"], ["-m", "rollcage", "show", "--html", page]):
        subprocess.run([sys.executable, *command], cwd=scratch, env={**os.environ, "ROLLCAGE_DIR": "store"}, check=True)
    page.write_text(without_this_machine(page.read_text(), scratch))
    flags = [*QUIET, f"--user-data-dir={scratch}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += [f"--window-size={WIDTH},{BOTTOM}", f"--screenshot={shot}"]
    subprocess.run([browser, *flags, page.as_uri()], check=True)
    part = Image.open(shot).convert("RGB").crop((0, TOP, WIDTH, BOTTOM))
    part.quantize(64, Image.Quantize.FASTOCTREE).save(picture, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder).resolve())
