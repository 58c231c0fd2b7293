"""Implements `rollcage check`, which finds the faults of a data pipeline that give no error."""

from __future__ import annotations

import dataclasses
import json
import sys
import traceback

import click

from rollcage.cli.exit_status import COULD_NOT_RUN, FINDINGS, INTERRUPTED, leave, require_linux
from rollcage.cli.streams import stdout_to_stderr
from rollcage.records import words
from rollcage.records.check import FORMAT_VERSION


@click.command()
@click.argument("target")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def check(target: str, as_json: bool) -> None:
    """Find the faults that give wrong data and no error.

    It looks for workers or ranks with the same random draws or the same records, epochs that repeat, a file whose
    position workers share, ranks with different numbers of batches, and growing memory. It takes under a minute.

    TARGET is FILE.py:NAME or package.module:NAME, where NAME is a loader, a dataset, or a function that returns one.
    A target that asks for its rank is tried with 2 ranks too, or with WORLD_SIZE if that is set. The status is 0
    with no findings, 1 with some, and 2 if the check could not be done.

    \b
    rollcage check train.py:make_loader
    """
    require_linux("check")
    from rollcage.checker import check as checker
    from rollcage.dataset.target import TargetError

    try:
        with stdout_to_stderr():
            result = checker.check(target)
    except KeyboardInterrupt:
        leave("rollcage: interrupted.", INTERRUPTED)
    except (TargetError, checker.CannotCheck) as error:
        leave("\n".join(map(words.printable, f"Error: {error}".split("\n"))), COULD_NOT_RUN)
    except Exception:
        leave(f"{traceback.format_exc()}Error: the check could not be done, for the exception above.", COULD_NOT_RUN)
    click.echo(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(result)}) if as_json else result)
    sys.exit(FINDINGS if result.findings else 0)
