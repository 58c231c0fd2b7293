"""Implements `rollcage compare`, which ranks the differences between machines."""

from __future__ import annotations

import dataclasses
import json
import os

import click

from rollcage.records.profile import NotAProfile
from rollcage.records.store import default_directory
from rollcage.records.words import printable


@click.command()
@click.option("--bad", multiple=True, required=True, metavar="PROFILE", help="Of a machine that crashes. May repeat.")
@click.option("--good", multiple=True, required=True, metavar="PROFILE", help="Of one that does not. May repeat.")
@click.option("--json", "as_json", is_flag=True, help="Print the differences as JSON.")
def compare(bad: tuple[str, ...], good: tuple[str, ...], as_json: bool) -> None:
    """Rank what sets the machines that crash apart from those that do not.

    A PROFILE is a file written by `rollcage doctor --json`, or the id of a stored incident.

    \b
    rollcage compare --bad node3.json --good node1.json --good node2.json
    """
    from rollcage.cli.views import layout, machines
    from rollcage.machine import comparison, sources

    if twice := [name for name in bad if os.path.realpath(name) in map(os.path.realpath, good)]:
        raise click.UsageError(f"{printable(twice[0])} is given as both bad and good. Give each machine's own profile.")
    try:
        found = comparison.compare(*sources.load(bad, good, default_directory()))
    except NotAProfile as error:
        raise click.ClickException(printable(str(error))) from None
    if as_json:
        fields = dataclasses.asdict(found)
        for difference in fields["differences"]:
            del difference["weight"]  # The order shows the ranking, and the scale of the weights is free to change.
        click.echo(json.dumps(fields, indent=1))
    else:
        click.echo(layout.render(machines.comparison(found)))
