"""Reads the kernel's small text files, any of which may be missing or forbidden."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path


def text(path: str | Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def number(content: str, name: str = "") -> int | None:
    """Return the number that follows `name` at the start of a line. A number in kB is converted to bytes."""
    found = re.search(rf"^{name}:?[ \t]*(\d{{1,20}})( kB)?$", content, re.MULTILINE)
    return int(found[1]) << (10 if found[2] else 0) if found else None


def mappings(pid: int | str = "self") -> list[tuple[int, int, str]]:
    """Return the start, end and path of each of a process's memory mappings. Raises OSError."""
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        found = re.findall(r"^(\w+)-(\w+) \S+ \S+ \S+ \S+ *(.*)$", maps.read(), re.MULTILINE)
    return [(int(start, 16), int(end, 16), path) for start, end, path in found]
