"""Sets the environment variables through which the Python processes of a job find rollcage."""

from __future__ import annotations

import os
import site
from collections.abc import Mapping

from rollcage.records.store import default_directory

_FALLBACK = os.path.join(os.path.dirname(__file__), "site")


def _hook_is_installed() -> bool:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return any(os.path.exists(os.path.join(folder, "rollcage.pth")) for folder in folders)


def for_children(present: Mapping[str, str], job: str) -> dict[str, str]:
    """Return the variables that a job's processes need besides ROLLCAGE_RUN, which activates rollcage.pth.

    A .pth file is preferred to PYTHONPATH, which launch scripts overwrite and `python -I` ignores.
    """
    added = {"ROLLCAGE_JOB": job, "ROLLCAGE_DIR": str(default_directory())}
    path = present.get("PYTHONPATH", "")
    if not _hook_is_installed() and _FALLBACK not in path.split(os.pathsep):
        added["PYTHONPATH"] = os.pathsep.join(filter(None, [_FALLBACK, path]))
    return added
