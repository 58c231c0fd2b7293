"""Implements `rollcage scan`, which loads every sample and lists the bad ones."""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import click

from rollcage.cli import policy_flags
from rollcage.cli.exit_status import COULD_NOT_RUN, FINDINGS, INTERRUPTED, leave, require_linux
from rollcage.cli.streams import stdout_to_stderr
from rollcage.records import scan_messages
from rollcage.records.keys import plain
from rollcage.records.scan import FORMAT_VERSION, Scan

_FLAGS = [option for option in policy_flags.options() if option.name in ("hang_timeout", "start_method")]


@click.command(params=list(_FLAGS))
@click.argument("target")
@click.option("--workers", type=int, metavar="N", help="The default is every core that may be used.")
@click.option("--limit", type=int, metavar="N", help="Only the first N samples, as of an endless stream.")
@click.option("--out", metavar="FILE", help="Write the bad samples as a quarantine file.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts a private one.")
@click.option("--guard", is_flag=True, help="Also list samples that write out of bounds without crashing.")
@click.option("--restart", is_flag=True, help="Begin anew, though an earlier scan is unfinished.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def scan(target: str, as_json: bool, hang_timeout: Any, start_method: Any, **options: Any) -> None:
    """Load every sample, and list those that crash, hang or raise.

    TARGET is FILE.py:NAME or package.module:NAME, where NAME is a dataset, a loader, or a function that returns
    one. After an interruption the same command continues. The status is 0 if all is well, 1 with findings, and 2
    if the scan could not be done.

    \b
    rollcage scan train.py:make_loader --out bad.csv
    rollcage run --quarantine bad.csv -- python train.py
    """
    require_linux("scan")
    from rollcage.dataset.target import TargetError
    from rollcage.scanner.failures import CannotScan
    from rollcage.scanner.scan import run

    options |= {"hang_timeout": "auto", "start_method": None}
    options |= policy_flags.given({"hang_timeout": hang_timeout, "start_method": start_method})
    try:
        with stdout_to_stderr(), _progress() as on_progress:
            found = run(target, on_progress=on_progress, **options)
    except KeyboardInterrupt:
        leave("rollcage: interrupted. The same command continues from here.", INTERRUPTED)
    except (TargetError, CannotScan) as error:
        leave(f"Error: {error}", COULD_NOT_RUN)
    except Exception:
        leave(f"{traceback.format_exc()}Error: the scan could not be done, for the exception above.", COULD_NOT_RUN)
    result = scan_messages.result(found)
    if as_json:
        fields = {name: value for name, value in vars(result).items() if not name.startswith("_")}
        fields["bad_samples"] = list(map(plain, result.bad_samples))
        fields["findings"] = [finding | {"key": plain(finding["key"])} for finding in result.findings]
        click.echo(json.dumps({"version": FORMAT_VERSION, **fields}))
    else:
        click.echo(result)
    sys.exit(FINDINGS if result.findings or result.node_faults else 0)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[Scan], None]]:
    """Yield a function that shows the scan's progress: as a bar on a terminal, and otherwise as log lines."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    from rollcage.cli.views import layout
    from rollcage.scanner.scan import LogLines, Pace

    console = layout.console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield LogLines()
        return
    # The scan forks its workers, so rich must start no thread and must leave the standard streams alone.
    columns = BarColumn(16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    task, pace = bar.add_task("", total=None), Pace()

    def draw(found: Scan) -> None:
        bar.update(task, total=found.total, completed=found.scanned, description=pace(found), refresh=True)
        bar.start()  # The bar appears with the first result, below whatever the user's imports have printed.

    try:
        yield draw
    finally:
        bar.stop()
