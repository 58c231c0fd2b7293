"""Loads the loaders that the first release pickled. Those pickles name classes that have since been moved or removed.

Each old module gets a stand-in in `sys.modules`. Most of its classes load as bare holders of their old attributes,
and are then converted. Later releases pickle only versioned plain data, so nothing is ever added here.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

from rollcage.loader.record import LoaderRecord


class Old:
    """An object of a removed class. It has the attributes that were pickled or, for a named tuple, its `fields`."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> Old:
        self = super().__new__(cls)
        self.fields = fields
        return self


class _OldRecord:
    """Turns into a LoaderRecord as it is loaded."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        known, reported = (
            [(one.key, one.failure, one.incident, one.listed_name, one.delayed) for one in old[name].values()]
            for name in ("convictions", "reported")
        )
        groups = {key: (one.deaths, one.latest, one.verdict, one.origin) for key, one in old["dockets"].items()}
        record: Any = self
        record.__class__ = LoaderRecord
        record.__setstate__(old | {"known": known, "reported": reported, "groups": groups})


_MOVED = {"Pickled": "rollcage.loader.resume.safe_values", "Step": "rollcage.records.protocol"}
_OLD_MODULES = {
    "diagnose.conviction": "Finding Hearing",
    "diagnose.scene": "Scene",
    "loader.amendment": "Amendment Row",
    "loader.bad_samples": "BadSamples",
    "loader.history": "Route",
    "loader.ledger": "Conviction Docket Ledger",
    "loader.resume.histories": "SavableMapHistory SavableStreamHistory",
    "loader.resume.plain": "Pickled",
    "loader.resume.progress": "Call Latest Order Place Progress",
    "loader.resume.state": "Amended BadSample Checkpoint Epoch Mark Owed Recording Route State Step Stream Worker",
    "loader.resume.tape": "Draw Notes Spot",
    "workers.protocol": "Checkpoint Leg Step",
}


def _find(module: str, name: str) -> Any:
    if name not in _OLD_MODULES[module].split():
        raise AttributeError(name)
    if module == "loader.resume.state":  # The fields of those classes had the names that the stored format has.
        return dict
    if name in _MOVED:
        return getattr(importlib.import_module(_MOVED[name]), name)
    return _OldRecord if name == "Ledger" else Old


def register() -> None:
    for module in _OLD_MODULES:
        stand_in = sys.modules[f"rollcage.{module}"] = types.ModuleType(f"rollcage.{module}")
        vars(stand_in)["__getattr__"] = functools.partial(_find, module)
