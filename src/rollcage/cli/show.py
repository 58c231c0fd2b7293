"""Implements `rollcage show`, which prints or exports the stored incidents."""

from __future__ import annotations

import gc
import json

import click

from rollcage.records import quarantine, scan
from rollcage.records.descriptions import A_SCAN, LoaderDescription
from rollcage.records.incident import Incident, to_plain
from rollcage.records.store import Store, default_directory, find
from rollcage.records.words import counted, printable


@click.command()
@click.argument("incident_id", metavar="[ID]", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, oldest first.")
@click.option("--html", type=click.Path(dir_okay=False), metavar="FILE", help="Write one self-contained page.")
@click.option("--locals", "with_locals", is_flag=True, help="Put local variables in the page; they may hold secrets.")
@click.option(
    "--quarantine",
    "listing",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Write the bad samples as a quarantine file.",
)
def show(incident_id: str | None, as_json: bool, html: str | None, with_locals: bool, listing: str | None) -> None:
    """List the stored incidents, or print the one whose id starts with ID.

    They are read from $ROLLCAGE_DIR, or else from .rollcage in the working directory.

    \b
    rollcage show
    rollcage show 7f3a
    rollcage show --html report.html
    """
    from rollcage.cli.views import layout, terminal

    if with_locals and html is None:
        raise click.UsageError("--locals goes with --html; the other views always have them.")
    gc.disable()  # With a full store, garbage collections would take a third of the time and find nothing.
    click.get_current_context().call_on_close(gc.enable)
    store = Store(default_directory())
    try:
        incidents, problems = store.load(brief=not as_json and incident_id is None and html is None)
    except OSError as error:
        raise click.ClickException(
            f"cannot read {store.directory}: {error.strerror}. Set ROLLCAGE_DIR to the folder that the job used."
        ) from None
    scans, unreadable = ([], []) if incident_id or not (html or listing) else scan.load_all(store.directory)
    for problem in problems + unreadable:
        click.echo(f"rollcage: {printable(problem)}", err=True)
    if incident_id is not None:
        try:
            incidents = [find(incidents, incident_id, store.directory)]
        except LookupError as error:
            raise click.ClickException(str(error)) from None
    if html is not None:
        _write_page(incidents, scans, html, with_locals)
    if listing is not None:
        count = counted(_write_quarantine(incidents, scans, listing), "entry", "entries")
        click.echo(f"Wrote {count} to {printable(listing)}.", err=as_json)
        if not as_json and html is None:
            return
    if as_json:
        lines = ",\n".join(json.dumps(to_plain(incident)) for incident in incidents)
        click.echo(f"[\n{lines}\n]" if lines else "[]")
    elif html is not None:
        click.echo(f"Wrote {counted(len(incidents), 'incident')} to {printable(html)}.")
    elif incident_id is not None:
        click.echo("\n".join(terminal.details(incidents[0])))
    elif incidents:
        click.echo(layout.render(terminal.listing(incidents)))
    else:
        click.echo(f"No incidents in {store.directory}. Run this where the job ran, or set ROLLCAGE_DIR.")


def _write_quarantine(incidents: list[Incident], scans: list[scan.Scan], path: str) -> int:
    """Write the bad samples as a quarantine file, and return how many entries it has.

    A scan's samples come from its record and not from its incidents. The record has all of its findings, and none that
    a later scan of the same data has cleared.
    """
    rows = [
        row
        for incident in incidents
        if not (scans and LoaderDescription.parse(incident.loader).built_at == A_SCAN)
        for row in incident.quarantine
    ]
    rows += [finding.entry for one in scans for finding in one.findings if finding.entry]
    try:
        return quarantine.write(path, (quarantine.Entry(*row[:4]) for row in rows if len(row) > 1))
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}. Give --quarantine another file.") from None


def _write_page(incidents: list[Incident], scans: list[scan.Scan], path: str, with_locals: bool) -> None:
    from rollcage.cli.views import page

    text = page.render(incidents, with_locals, scans, default_directory())
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}. Give --html another file.") from None
