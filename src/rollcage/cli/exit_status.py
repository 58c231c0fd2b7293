"""Ends `scan` and `check` with a status by which a script can tell findings from a search that could not run."""

from __future__ import annotations

import sys
from typing import NoReturn

import click

FINDINGS, COULD_NOT_RUN, INTERRUPTED = 1, 2, 130


def leave(text: str, status: int) -> NoReturn:
    """Print the text to standard error, and exit with the status."""
    click.echo(text, err=True)
    sys.exit(status)


def require_linux(command: str) -> None:
    """Exit with a message on any other system, where the command's modules cannot be imported."""
    if sys.platform != "linux":
        leave(f"Error: {command} needs Linux. Run it on the machine where the job runs.", COULD_NOT_RUN)
