from dataclasses import dataclass


@dataclass(frozen=True)
class SampleName:
    text: str | None = None
    listed: str | None = None
    """From the dataset's tables alone."""


@dataclass(frozen=True)
class FatalDraws:
    """The batch fails with the random draws that it got, and loads with others."""

    redraw: int
    last_file: str | None
