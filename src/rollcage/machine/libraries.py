"""Hashes native libraries within a time limit, because an environment with CUDA has gigabytes of them."""

from __future__ import annotations

import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from rollcage.machine import installed
from rollcage.machine.installed import NativeFile
from rollcage.records.profile import NOTE, WARNING, CheckResult, Library, Profile
from rollcage.records.words import counted


def at(paths: Iterable[str], owned: Sequence[NativeFile]) -> list[NativeFile]:
    """Return a NativeFile for each path. A file that is among `owned` comes with its package."""
    real = {os.path.realpath(path) for path in paths if os.path.isfile(path)}
    names = set(map(os.path.basename, real))
    owners = {os.path.realpath(file.path): file for file in owned if file.path.name in names}
    return [owners.get(path) or NativeFile(installed.name_of(path), Path(path)) for path in sorted(real)]


def _digest(path: Path, deadline: float) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while time.monotonic() < deadline:
            if not (chunk := file.read(1 << 20)):
                return digest.hexdigest()
            digest.update(chunk)
    raise TimeoutError


def by_size(files: Iterable[NativeFile]) -> list[NativeFile]:
    return sorted(files, key=lambda file: os.path.getsize(file.path) if os.path.isfile(file.path) else 0)


def hashed(profile: Profile, files: Sequence[NativeFile], seconds: float) -> Profile:
    """Return the profile with the hashes of as many `files` as there is time for, and any damage that they show."""
    deadline, found = time.monotonic() + seconds, dict(profile.libraries)
    altered: defaultdict[str, list[str]] = defaultdict(list)
    unread: defaultdict[str, list[str]] = defaultdict(list)
    overwritten: defaultdict[str, list[str]] = defaultdict(list)
    for file in {file.path: file for file in files}.values():
        try:
            digest = _digest(file.path, deadline)
        except TimeoutError:
            unread[f"hashing stops after {seconds:g} s"].append(file.name)
        except OSError as error:
            unread[error.strerror or "unreadable"].append(file.name)
        else:
            entries = [file, *file.duplicates]
            owner = max(entries, key=lambda entry: (entry.recorded == digest, entry.recorded is None))
            intact = None if owner.recorded is None else digest == owner.recorded
            found[file.name] = Library(sha256=digest, package=owner.package, intact=intact)
            if intact is False and owner.package:
                altered[owner.package].append(file.name)
            elif len({entry.recorded for entry in entries} - {None}) > 1:
                overwritten[" and ".join(sorted(entry.package or "" for entry in entries))].append(file.name)
    results: list[CheckResult | str] = [
        CheckResult(
            WARNING,
            "damaged-install",
            f"{package} has changed since it was installed: the recorded hash does not fit {some(names)}.",
            f"Unless you patched or stripped it yourself: {reinstall(package, profile.packages.get(package))}",
        )
        for package, names in altered.items()
    ]
    for packages, names in overwritten.items():
        seen = f"{packages} each install {some(names)}, so the last one installed has written over the rest."
        fix = "Only if a crash is in one of them: pip uninstall them all, and install just one."
        results.append(CheckResult(NOTE, "several-copies", seen, fix))
    results += [f"The hash of {some(names)}: {why}." for why, names in unread.items()]
    return msgspec.structs.replace(profile, libraries=dict(sorted(found.items()))).with_results(results)


def some(names: Sequence[str]) -> str:
    """Name the first file and count the others, as in "libcodec.so and 2 other files"."""
    return names[0] + (f" and {counted(len(names) - 1, 'other file')}" if names[1:] else "")


def reinstall(package: str, version: str | None) -> str:
    command = f"pip install --force-reinstall --no-deps --no-cache-dir {package}" + (f"=={version}" if version else "")
    return command + ", with the --index-url that it came from" * ("+" in (version or ""))  # PyPI has no +cu121.
