"""Makes a command-line flag from each field of Policy that a command line can express."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

import click

from rollcage.records import quarantine, settings
from rollcage.records.policy import CHOICES, EXCEPTION_FIELDS, Policy


class _Value(click.ParamType):  # type: ignore[type-arg]
    """Parses a flag's value and has Policy check it, so that a flag cannot disagree with its field."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            if self.name in EXCEPTION_FIELDS:
                names = [name.strip() for name in value.split(",") if name.strip()]
                for name in names:
                    if "." not in name:  # A dotted name is looked up in the job, which alone may have its module.
                        settings.exception_named(name, self.name)
                return [names]
            # The file is read now, so that a mistake in it is reported before the job starts.
            if self.name == "quarantine":
                quarantine.read(quarantine.ForEveryLoader(value))
                return [os.path.abspath(value)]
            parsed = _size(value) if self.name == "max_worker_memory" else _literal(value)
            Policy(**{self.name: parsed})
        except ValueError as error:
            self.fail(
                str(error).removeprefix("Policy: ").removeprefix(f"--{self.name.replace('_', '-')}: "), param, ctx
            )
        return [parsed]  # The value is wrapped in a list, because None is a valid value but means "not given" to click.


def _literal(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None if text.lower() == "none" else text


def _size(text: str) -> Any:
    found = re.fullmatch(r"(\d+\.?\d*(?:E\d\d?)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")) if found else _literal(text)


def options() -> list[click.Option]:
    return [
        click.Option(
            [f"--{field.name.replace('_', '-')}"],
            type=_Value(field.name),
            metavar=field.metadata.get("metavar") or "|".join(filter(None, CHOICES[field.name])),
            help=field.metadata["help"],
        )
        for field in dataclasses.fields(Policy)
        if "help" in field.metadata
    ]


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of the flags that the user gave."""
    return {name: value[0] for name, value in values.items() if value is not None}
