"""A command's standard output: how wide it is, and keeping it for the result."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator


def columns() -> int:
    """A terminal that has not been told its size, as in some containers, says 0."""
    return max(20, shutil.get_terminal_size().columns or 80)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """The user's code may print, also from native libraries and from trials."""
    ours = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(ours, 1)
        os.close(ours)
