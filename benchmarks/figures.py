"""Defines the request and the result of one benchmark round, and formats figures and tables."""

import math
import statistics
from collections.abc import Iterable, Sequence

import msgspec


class Request(msgspec.Struct, frozen=True):
    workload: str
    workers: int
    seconds: float
    memory: bool
    kill: bool
    patience: float
    """A loader has this many seconds to recover from the kill."""


class Round(msgspec.Struct, frozen=True, omit_defaults=True):
    rate: float | None = None
    """This is in batches per second."""
    cpu: float | None = None
    """This is in seconds per batch, over all threads of the training process."""
    first: float | None = None
    memory: float | None = None
    """This is in bytes."""
    recovery: float | None = None
    no_recovery: str | None = None
    """If the loader did not recover, this says what happened instead."""
    problem: str | None = None
    """This says why figures are missing: a few words for the table, then a colon and the details."""

    @property
    def failed(self) -> bool:
        return (self.problem or "").startswith("FAILED")


Results = dict[str, dict[str, list[Round]]]
"""The rounds are keyed by workload, and then by loader."""


def values(rounds: Sequence[Round], field: str) -> list[float]:
    return [value for one in rounds if (value := getattr(one, field)) is not None]


def ratios(ours: Sequence[Round], theirs: Sequence[Round]) -> list[float]:
    """Return the ratio of the rates within each round, so that a drift in the machine's speed cancels."""
    return [one.rate / other.rate for one, other in zip(ours, theirs, strict=False) if one.rate and other.rate]


def number(value: float) -> str:
    """Format a number to three significant digits, or to the unit if it has more."""
    places = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{places}f}"


def spread(figures: Sequence[float], scale: float = 1, form: str = "") -> str:
    picked = (scale * pick(figures) for pick in (min, statistics.median, max))
    low, middle, high = (format(value, form) if form else number(value) for value in picked)
    return f"{middle} ({low} to {high})" if len(figures) > 1 else middle


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
