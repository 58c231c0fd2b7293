"""Defines the `rollcage` command. Each subcommand has a thin module, which is imported only when it is needed."""

from __future__ import annotations

import importlib

import click

_SUMMARIES = {
    "run": "Run a job with its loaders protected and its crashes reported.",
    "top": "Show how fast the running loaders are, and what each worker does.",
    "show": "List the stored incidents, or print one in full.",
    "why": "Find the cause of an incident by trials, and give the fix.",
    "scan": "Load every sample, and list those that crash, hang or raise.",
    "check": "Find the faults that give wrong data and no error.",
    "doctor": "Check this machine's limits, libraries and hardware.",
    "compare": "Rank what sets the machines that crash apart from the others.",
}


class _Commands(click.Group):
    """Imports subcommands on demand, so that the help and the version appear quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # An unknown name loads all the commands, so that click can suggest one.
        for name in [cmd_name] if cmd_name in _SUMMARIES else _SUMMARIES:
            self.add_command(getattr(importlib.import_module(f"rollcage.cli.{name}"), name))
        return super().get_command(ctx, cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_SUMMARIES.items()))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Each command has a --help of its own.",
)
@click.version_option(package_name="rollcage")
def main() -> None:
    """A PyTorch DataLoader that survives worker crashes and says why they happened.

    \b
    rollcage run -- python train.py
    rollcage show
    rollcage why train.py:make_loader
    """
