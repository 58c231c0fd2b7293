"""Wraps and colours the commands' text for a terminal or a pipe, with rich.

A view describes its output as rows of plain strings, which rich never reads as markup. rich's own `Table` is not
used, because it cuts or folds a word that is wider than its column, and a path has to stay whole to be copied.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from rollcage.records.words import printable


class Row(NamedTuple):
    """Holds a text and the label in front of it. A row that has a label and no text is left out."""

    text: str = ""
    label: str = ""
    hang: int = 0
    """Further lines are indented by this many columns, or else by the label's width."""
    style: str = ""
    label_style: str = "cyan"
    overflow: Literal["wrap", "cut", "keep"] = "wrap"


def console(stderr: bool = False) -> Console:
    """Make a console that writes no styles at all under NO_COLOR, where rich would still write bold text."""
    return Console(stderr=stderr, color_system=None if os.environ.get("NO_COLOR") else "auto")


def columns() -> int:
    """Return the terminal's width. A terminal that has not been told its size, as in some containers, reports 0."""
    return max(20, shutil.get_terminal_size().columns or 80)


def section(heading: str, rows: Iterable[Row]) -> list[Row]:
    """Put a heading above the rows, if there are any."""
    rows = list(rows)
    return rows and [Row(), Row(heading, style="bold"), *rows]


def table(values: Mapping[str, str]) -> list[Row]:
    column = max(map(len, values), default=0) + 2
    return [Row(value, f"  {printable(name):{column}}") for name, value in values.items()]


def render(rows: Iterable[Row], width: int = 0) -> str:
    """Return the rows as lines of at most `width` columns, which defaults to the terminal's. No word is broken."""
    output, width = console(), width or columns()
    with output.capture() as captured:
        output.print(Segments(segment for row in rows for segment in _segments(row, output, width)), crop=False)
    return captured.get().removesuffix("\n")


def _segments(row: Row, output: Console, width: int) -> Iterator[Segment]:
    text, label = Text(printable(row.text), overflow="ignore"), row.label
    hang = row.hang or len(label)
    lines = [text]
    if text.cell_len > width - len(label):
        if row.overflow == "wrap":
            # With the text's overflow set to "ignore", a long word gets its own line and stays whole.
            lines = list(text.wrap(output, max(1, width - max(hang, len(label)))))
        elif row.overflow == "cut":
            lines = [text[: width - len(label) - 3] + "..."]
    for line in lines:
        if (plain := line.plain.rstrip()) or not label:
            yield Segment(label, output.get_style(row.label_style) if label.strip() else None)
            yield Segment(plain, output.get_style(row.style or "none"))
            yield Segment.line()
            label = " " * hang
