"""One module for each cause. A module put here is found and used; `Cause` says what it holds."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Protocol, cast

from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict


class Cause(Protocol):
    """One whose wording names its culprits also has `restate(scene, verdict)`, for a later incident's."""

    NAME: str
    RANK: int
    """Where several fit, the lowest wins. Those that need few trials or none come first."""

    def suggests(self, context: FailureContext) -> bool:
        """Whether it is worth deciding, going by what was seen."""

    def decide(self, runner: TrialRunner) -> Verdict | str:
        """The verdict, or what rules this cause out. Raises Untested if neither can be had."""


@functools.cache
def in_order() -> list[Cause]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return sorted(cast(list[Cause], modules), key=lambda cause: cause.RANK)
