"""Defines what a simulated rank reports, from which the ranks are compared."""

from __future__ import annotations

import dataclasses

from rollcage.checker.influence import Influence
from rollcage.checker.traces import Trace
from rollcage.records.check import Finding


@dataclasses.dataclass
class Rank:
    """Holds what the experiments have shown in one rank. Whatever is None could not be found out in the time."""

    number: int
    dataset: str
    iterable: bool
    is_resampled: bool
    unit: str
    """This is what the loader yields: "batches", or "samples" for a dataset that came without a loader."""
    epochs: list[list[Trace]] | None = None
    batches: int | None = None
    why_not_counted: str = "the time ran out"
    influences: dict[str, Influence] | None = None
    descriptions: dict[str, str] = dataclasses.field(default_factory=dict)
    """This has the words for each generator in `influences`."""
    about_order: list[Finding | str] = dataclasses.field(default_factory=list)
