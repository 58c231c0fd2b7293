"""Has one module for each cause of a failure. A module put here is used automatically, and must match `Cause`."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Protocol, cast

from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner
from rollcage.records.verdict import Verdict


class Cause(Protocol):
    """Describes what the module of a cause defines.

    If its verdict's text names the culprits, it also defines `restate(context, verdict)`, which adapts that text to a
    later incident.
    """

    NAME: str
    RANK: int
    """If several causes fit, the one with the lowest rank wins. Those that need few trials or none come first."""

    def suggests(self, context: FailureContext) -> bool:
        """Return whether the evidence makes this cause worth testing."""

    def examine(self, runner: TrialRunner) -> Verdict | str:
        """Return the verdict, or a sentence on what excludes this cause. Raises Untested if neither can be had."""


@functools.cache
def in_order() -> list[Cause]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return sorted(cast(list[Cause], modules), key=lambda cause: cause.RANK)
