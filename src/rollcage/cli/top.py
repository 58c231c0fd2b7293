"""Implements `rollcage top`, which shows the loaders of the jobs that are running."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from rollcage.records.store import default_directory
from rollcage.records.words import counted

if TYPE_CHECKING:
    from rollcage.cli.views.layout import Row

_REFRESH_SECONDS = 1.0


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print once, as JSON.")
def top(as_json: bool) -> None:
    """Show each loader of the running jobs, how long its loop waits, and what each worker is doing.

    It shows the jobs on this host whose store is $ROLLCAGE_DIR, or else .rollcage in the working directory. On a
    terminal the view is renewed every second until Ctrl-C. In a pipe or a file it is printed once.

    \b
    rollcage top
    rollcage top --json
    """
    if sys.platform != "linux":
        raise click.ClickException("top needs Linux.")
    from rollcage.cli import running_jobs
    from rollcage.cli.views import layout

    store, console = default_directory(), layout.console()
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(running_jobs.ask(store)), indent=2))
    elif not sys.stdout.isatty() or console.is_dumb_terminal:
        click.echo(layout.render(_rows(store)))
    else:
        from rich.text import Text

        with contextlib.suppress(KeyboardInterrupt), console.screen() as screen:
            while True:
                heading = layout.Row(f"rollcage top, {time.strftime('%H:%M:%S')}. Ctrl-C ends it.")
                text = layout.render([heading, layout.Row(), *_rows(store, (console.width, console.height - 2))])
                screen.update(Text.from_ansi(text, no_wrap=True, overflow="ellipsis"))
                time.sleep(_REFRESH_SECONDS)


def _rows(store: Path, screen: tuple[int, int] | None = None) -> list[Row]:
    from rollcage.cli import running_jobs
    from rollcage.cli.views import activity, layout

    if rows := list(activity.rows(running_jobs.ask(store), screen)):
        return rows
    text = f"No running job of yours uses {store}. Run this where the job was started, or set ROLLCAGE_DIR."
    if elsewhere := running_jobs.count_elsewhere(store):
        text += f" Other stores are in use by {counted(elsewhere, 'process', 'processes')} on this host."
    return [layout.Row(text)]
