"""Finds the installed package that a file belongs to, by asking pip's records, conda's, and then the system's."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

from rollcage.records import nesting, reading


@functools.cache
def package_of(path: str) -> str | None:
    """Return the name and version of the package that has the file, such as "scipy 1.17.1"."""
    if not os.path.isabs(path):  # The code lies in memory that no file backs, such as "[heap]".
        return None
    for finder in (_from_wheel, _from_conda, _from_system):
        with contextlib.suppress(OSError, ValueError, KeyError, subprocess.SubprocessError):
            if found := finder(Path(path)):
                return found
    return None


def _from_wheel(path: Path) -> str | None:
    for folder in path.parents:
        entry = f"\n{path.relative_to(folder)},"
        for record in folder.glob("*.dist-info/RECORD"):
            if entry in "\n" + reading.read_text(record, reading.PACKAGE_RECORD):
                return " ".join(record.parent.stem.rsplit("-", 1))
    return None


def _from_conda(path: Path) -> str | None:
    for folder in path.parents:
        for record in folder.glob("conda-meta/*.json"):
            if f'"{path.relative_to(folder)}"' in (text := reading.read_text(record, reading.PACKAGE_RECORD)):
                nesting.check_json(text)
                return "{name} {version}".format_map(json.loads(text))
    return None


def _from_system(path: Path) -> str | None:
    def ask(*command: str) -> str:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=3)
        return "" if answer.returncode else answer.stdout.strip()

    if not str(path).startswith(("/usr/", "/lib/", "/lib64/")):
        return None
    if not os.path.exists("/var/lib/dpkg"):
        return ask("rpm", "-qf", "--qf", "%{NAME} %{VERSION}-%{RELEASE}", str(path)) or None
    # Debian lists some files under /lib that are mapped from /usr/lib.
    owner = ask("dpkg-query", "-S", str(path)) or ask("dpkg-query", "-S", str(path).removeprefix("/usr"))
    return (owner and ask("dpkg-query", "-W", "-f", "${Package} ${Version}", owner.partition(": ")[0])) or None
