"""Passes the settings of `rollcage run` and `install()` to this process and to the processes that it starts.

Field by field, a loader's own policy wins, then `install`'s, then the flags of `run`.
"""

from __future__ import annotations

import builtins
import functools
import json
import os
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rollcage.records.policy import EXCEPTION_FIELDS, Policy, given_fields
from rollcage.records.quarantine import ForEveryLoader

VARIABLE = "ROLLCAGE_RUN"

_IF_KNOWN = "?"
"""This prefix marks an exception class that a parent process passed on, and that another program may lack."""

_installed: dict[str, Any] = {}


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """Holds the settings that every process of a job reads from the environment."""

    flags: dict[str, Any] = field(default_factory=dict)
    """These are fields of Policy. Exception classes are given by their names."""
    watch_only: bool = False
    drill: bool = False
    announce: bool = False

    def encode(self) -> str:
        return json.dumps(vars(self))


@functools.cache
def _decoded(text: str) -> JobSettings:
    try:
        fields = json.loads(text)
        return JobSettings(**{name: fields[name] for name in vars(JobSettings()) if name in fields})
    except (ValueError, TypeError):
        return JobSettings()


def of_job() -> JobSettings:
    return _decoded(os.environ.get(VARIABLE, "{}"))


def exception_named(name: str, policy_field: str = "skip_exceptions") -> type[Exception]:
    try:
        found = pkgutil.resolve_name(name) if "." in name else getattr(builtins, name)
    except (ImportError, AttributeError, ValueError):
        found = None
    if not (isinstance(found, type) and issubclass(found, Exception)):
        raise ValueError(
            f"--{policy_field.replace('_', '-')}: {name!r} is not an exception class. Give a built-in name such as "
            "OSError, or a full one such as PIL.UnidentifiedImageError"
        )
    return found


def _exceptions(names: list[str], policy_field: str) -> Iterator[type[Exception]]:
    for name in names:
        try:
            yield exception_named(name.removeprefix(_IF_KNOWN), policy_field)
        except ValueError:
            if not name.startswith(_IF_KNOWN):
                raise


def set_installed(policy: Policy | None) -> None:
    """Apply the policy of `install()` to this process, and pass on to children the fields that flags could set."""
    if policy is not None and isinstance(policy.quarantine, tuple):
        raise ValueError(
            "install: a list of indices could mean samples of any of the job's datasets. Give it to one loader, with "
            "policy=Policy(quarantine=...), or give install a file from `rollcage scan --out`."
        )
    _installed.update(given_fields(policy))
    flags = {**of_job().flags, **{name: value for name, value in _installed.items() if not callable(value)}}
    for name in _installed.keys() & EXCEPTION_FIELDS:
        flags[name] = [f"{_IF_KNOWN}{kind.__module__}.{kind.__qualname__}" for kind in _installed[name]]
    os.environ[VARIABLE] = JobSettings(**{**vars(of_job()), "flags": flags, "watch_only": False}).encode()


def seeds_batches(own: Policy | None) -> bool:
    """Return whether a loader with this policy seeds each batch, given that its dataset is map-style."""
    return effective_policy(own if isinstance(own, Policy) else None).seeding == "batch"


def effective_policy(own: Policy | None) -> Policy:
    """Combine a loader's own policy with that of `install()` and the flags of `rollcage run`."""
    known = vars(Policy())
    chosen = {**_installed, **given_fields(own)}
    flags = {name: value for name, value in of_job().flags.items() if name in known and name not in chosen}
    for name in flags.keys() & EXCEPTION_FIELDS:
        flags[name] = tuple(_exceptions(flags[name], name))
    fields = flags | chosen
    # Where these two conflict, the one from the stronger source wins.
    for source in (given_fields(own), _installed, flags):
        if source.get("max_workers") is not None and fields["max_workers"] is not None:
            fields["seeding"] = "batch"
            break
        if source.get("seeding") == fields.get("seeding", "") == "worker":
            fields["max_workers"] = None
            break
    if fields.get("quarantine") is not None and "quarantine" not in given_fields(own):
        fields["quarantine"] = ForEveryLoader(fields["quarantine"])
    return Policy(**fields)
