"""Implements `rollcage run`, which protects the loaders of an unmodified job."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
from typing import Any

import click

from rollcage.cli import policy_flags
from rollcage.records import events, job, settings
from rollcage.records.store import Store, default_directory


@click.command(context_settings={"allow_interspersed_args": False}, params=[*policy_flags.options()])
@click.option("--watch-only", is_flag=True, help="Change no loader; only report crashes.")
@click.option("--core", is_flag=True, help="Keep a core of each distinct crash, for gdb.")
@click.option("--drill", is_flag=True, help="Kill one worker of each loader, and check the batches that are redone.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], watch_only: bool, core: bool, drill: bool, **flags: Any) -> None:
    """Run COMMAND with every torch DataLoader protected and every crash reported.

    \b
    rollcage run -- python train.py
    rollcage run --on-bad-sample skip -- torchrun --nproc-per-node 8 train.py
    """
    if watch_only and drill:
        raise click.UsageError("--drill needs loaders that survive, and --watch-only changes none. Give one of them.")
    if sys.platform != "linux":
        _say("rollcage: run needs Linux. The command runs unprotected.")
        os.execvp(command[0], command)
    from rollcage.cli.views.summary import summary
    from rollcage.inject import environment, job_log, launch

    name = job.name_from_environment() or secrets.token_hex(4)
    variables = launch.inherited_environment()
    variables.update(environment.for_children(variables, name))
    chosen = settings.JobSettings(flags=policy_flags.given(flags), watch_only=watch_only, drill=drill, announce=True)
    variables[settings.VARIABLE] = chosen.encode()
    if core:
        variables.update(_core_route(name))
    try:
        log = job_log.JobLog()
        variables[events.VARIABLE] = log.path
    except OSError as error:
        log = None
        _say(f"rollcage: there will be no summary, as no temporary file can be made: {error}")
    try:
        ending = launch.run(command, variables, log.update if log else lambda: None)
        if log:
            with contextlib.suppress(Exception):  # The job's status matters more than our summary of it.
                log.update()
                for line in summary(log.events, ending.pid, ending.status, ending.interrupted):
                    _say(line)
    except OSError as error:
        hint = " To run a script, put `python` before it." if command[0].endswith(".py") else ""
        _say(f"rollcage: cannot run {command[0]!r}: {error.strerror}.{hint}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        if log:
            log.close()
    launch.end_like(ending.status)


def _core_route(name: str) -> dict[str, str]:
    """Return the environment variables that make the job keep cores, or warn if it cannot."""
    from rollcage.capture import cores

    with contextlib.suppress(OSError):  # `choose_route` says what is wrong with the folder.
        Store(default_directory()).create()
    try:
        return {cores.VARIABLE: cores.choose_route(default_directory() / "cores", name)}
    except cores.NoCore as why:
        _say(f"rollcage: --core cannot work here: {why}. The job runs without cores.")
        return {}


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(text, err=True)
