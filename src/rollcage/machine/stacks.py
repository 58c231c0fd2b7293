"""Finds the installed files that are on the stacks of crashes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from rollcage.machine import installed
from rollcage.records.incident import Incident

_IN_EVERY_STACK = re.compile(r"(libc|libpthread|libffi|ld-linux)[-.]|(lib)?python[\d.]|_ctypes\.|_handler\.abi3")


def libraries_in(incidents: Iterable[Incident]) -> list[str]:
    """Return the paths of the native libraries on the incidents' stacks, except those that every stack has."""
    paths = {
        path
        for incident in incidents
        for path in (incident.library, *(frame.module for frame in incident.stack))
        if path and path.startswith("/")
    }
    return sorted(path for path in paths if not _IN_EVERY_STACK.match(os.path.basename(path)))


def names_in(incidents: Iterable[Incident]) -> list[str]:
    """Return the installed files on the stacks of crashes and hangs, by the names that they have in a profile.

    Other incidents do not count, because a kill can arrive anywhere and an exception is not a crash.
    """
    crashes = [incident for incident in incidents if incident.kind in ("crash", "hang")]
    files = {frame.file or "" for incident in crashes for frame in incident.python_stack}
    python = [file for file in files if "-packages/" in file and not re.search("/(torch/utils/data|rollcage)/", file)]
    return sorted(set(map(installed.name_of, [*libraries_in(crashes), *python])))
