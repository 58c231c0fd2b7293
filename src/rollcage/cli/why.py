"""Implements `rollcage why`, which finds the cause of a stored incident."""

from __future__ import annotations

import json
import sys

import click

from rollcage.cli.streams import stdout_to_stderr
from rollcage.records import messages, words
from rollcage.records.replay import Unreadable
from rollcage.records.store import NotFound
from rollcage.records.verdict import plain_verdict


@click.command()
@click.argument("target", metavar="TARGET", required=False)
@click.option("--incident", metavar="ID", help="The start of its id. The default is the latest over this dataset.")
@click.option("--budget", type=float, default=120, metavar="SECONDS", help="How long it may take. The default is 120.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def why(target: str | None, incident: str | None, budget: float, as_json: bool) -> None:
    """Find the cause of a stored incident by trials, and give the fix.

    TARGET is FILE.py:NAME or package.module:NAME, where NAME is the loader, its dataset, or a function that
    returns one. The trials run the dataset's code. Ctrl-C stops them and prints what is known.

    \b
    rollcage why train.py:make_loader
    rollcage why data.clips:dataset --incident 7f3a --budget 600
    """
    if target is None:
        raise click.UsageError(
            "Name the job's loader, its dataset, or a function that returns one, as FILE.py:NAME or "
            "package.module:NAME. For example: rollcage why train.py:make_loader. `rollcage show` lists the incidents, "
            "with the line that built each loader."
        )
    if sys.platform != "linux":
        raise click.ClickException("why needs Linux. Run it on the machine where the job runs.")
    from rollcage.cli.views import layout, terminal
    from rollcage.dataset.target import TargetError
    from rollcage.loader.why import answer

    try:
        with stdout_to_stderr():
            found = answer(target, incident, budget)
    except (TargetError, NotFound, Unreadable) as error:
        raise click.ClickException(words.printable(str(error))) from None
    if as_json:
        click.echo(json.dumps(plain_verdict(found.verdict)))
    else:
        if found.incident is not None:
            click.echo(f"incident {found.incident.id}: {messages.headline(found.incident)}")
        click.echo(layout.render(terminal.verdict(found.verdict)))
    if found.interrupted:
        sys.exit(130)
