"""Implements `rollcage doctor`, which checks this machine."""

from __future__ import annotations

import contextlib
import sys

import click

from rollcage.records.incident import Incident
from rollcage.records.store import Store, default_directory

_LATEST_INCIDENTS = 200
_LONGEST_STRESS = 30 * 86400


@click.command()
@click.option("--stress", "seconds", type=float, metavar="SECONDS", help="Also test the CPUs and memory for this long.")
@click.option("--json", "as_json", is_flag=True, help="Print the machine's profile, for `rollcage compare`.")
def doctor(seconds: float | None, as_json: bool) -> None:
    """Check this machine's limits, libraries and hardware, and say how to fix what is wrong.

    Run it as the job runs: in the same container, environment and allocation. It needs no root.

    \b
    rollcage doctor
    rollcage doctor --stress 600 --json > node3.json
    """
    if sys.platform != "linux":
        raise click.ClickException("doctor needs Linux. Run it on the machine where the job runs.")
    if seconds is not None and not 0 < seconds <= _LONGEST_STRESS:
        raise click.UsageError(f"--stress takes seconds, above 0 and up to 30 days, such as 600; got {seconds:g}.")
    from rollcage.capture import readiness
    from rollcage.cli.views import layout, machines
    from rollcage.machine.full_profile import examine
    from rollcage.machine.stress.run import stress

    incidents: list[Incident] = []
    with contextlib.suppress(OSError):
        incidents = Store(default_directory()).load(_LATEST_INCIDENTS)[0]
    profile = examine(incidents, hashing_seconds=120 if as_json else 5).with_results(readiness.findings())
    if seconds is not None:
        click.echo(f"rollcage: stressing the CPUs for {seconds:g} s. Ctrl-C stops and keeps the results.", err=True)
        profile = stress(profile, seconds)
    click.echo(profile.encode() if as_json else layout.render(machines.findings(profile)))
    if any(finding.check == "stress" for finding in profile.findings):
        sys.exit(1)
