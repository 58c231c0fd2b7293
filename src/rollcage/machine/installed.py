"""Lists this Python's packages and their native files, without importing any of them."""

from __future__ import annotations

import base64
import contextlib
import csv
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from rollcage.records import reading

_NATIVE = re.compile(r"\.so(\.\d+)*$")
_FOLDER = re.compile(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info")


@dataclass(frozen=True)
class NativeFile:
    """Describes a shared library or an extension module on this machine."""

    name: str
    """The name is the same on every machine. It is the file's path below site-packages, or else its base name."""
    path: Path
    package: str | None = None
    recorded: str | None = None
    """This is the SHA-256 that the file had when it was installed."""
    duplicates: tuple[NativeFile, ...] = ()
    """These are other packages' entries for the same path. opencv-python and its headless build overwrite each
    other."""


def normal(name: str) -> str:
    """Normalise a package's name, as pip does."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _listing(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir(folder))
    return []


def distributions() -> dict[str, tuple[str, Path]]:
    """Map each package to its version and its metadata folder. Of two with one name, take the one that imports find."""
    found: dict[str, tuple[str, Path]] = {}
    for folder in filter(None, sys.path):
        for entry in _listing(folder):
            if parts := _FOLDER.fullmatch(entry):
                name, path = normal(parts[1]), Path(folder, entry)
                if name not in found or _supersedes(path, found[name][1]):
                    found[name] = parts[2], path
    return found


def _supersedes(metadata: Path, other: Path) -> bool:
    """Return whether `metadata` is a newer folder beside `other`.

    Copying one site-packages over another, or `pip install --target`, leaves the old version's folder behind.
    """
    with contextlib.suppress(OSError):
        return metadata.parent == other.parent and metadata.stat().st_mtime > other.stat().st_mtime
    return False


def versions() -> dict[str, str]:
    found = {name: version for name, (version, _) in distributions().items()}
    for entry in _listing(os.path.join(sys.prefix, "conda-meta")):
        if parts := re.fullmatch(r"(.+)-([^-]+)-[^-]+\.json", entry):
            found.setdefault(normal(parts[1]), parts[2])
    return dict(sorted(found.items()))


def native_files() -> Iterator[NativeFile]:
    entries: defaultdict[Path, list[NativeFile]] = defaultdict(list)
    for file in _listed():
        entries[file.path].append(file)
    for files in entries.values():
        for file in files:
            yield replace(file, duplicates=tuple(other for other in files if other.package != file.package))


def _listed() -> Iterator[NativeFile]:
    for package, (_, folder) in distributions().items():
        # conda and Linux distributions patch and strip libraries after the hashes have been written.
        trusted = _text(folder / "INSTALLER").partition(" ")[0].lower() in ("pip", "uv", "poetry", "pdm")
        for line in _text(folder / "RECORD").splitlines():
            if ".so" in line:
                with contextlib.suppress(csv.Error):
                    name, digest, *_ = *next(csv.reader([line])), ""
                    if _NATIVE.search(name):
                        yield NativeFile(name, folder.parent / name, package, _hex(digest) if trusted else None)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError, reading.Refused):
        return reading.read_text(path, reading.PACKAGE_RECORD).strip()
    return ""


def _hex(digest: str) -> str | None:
    found = re.fullmatch(r"sha256=([\w-]{43})=?", digest, re.ASCII)
    return base64.urlsafe_b64decode(found[1] + "=").hex() if found else None


def name_of(path: str) -> str:
    """Return the name that a file has in a profile."""
    below = re.search(r".*/(?:site|dist)-packages/(.+)", path)
    return below[1] if below else os.path.basename(path)
