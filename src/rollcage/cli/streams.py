"""Measures a command's standard output, and keeps it free for the command's result."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator


def columns() -> int:
    """Return the terminal's width. A terminal that has not been told its size, as in some containers, reports 0."""
    return max(20, shutil.get_terminal_size().columns or 80)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirect the descriptor of standard output, as the user's code may print from native libraries and trials."""
    ours = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(ours, 1)
        os.close(ours)
