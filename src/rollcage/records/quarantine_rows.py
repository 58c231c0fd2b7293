"""Splits the text of a quarantine file into rows and cells.

One `csv.reader` cannot do it, because the file may be several files joined, each with its own separator, and a
comment may hold a quote that is never closed. So each row is read on its own, from where the last one ended.
"""

from __future__ import annotations

import contextlib
import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n|\Z)")
_SEPARATORS = ",;\t"
"""A spreadsheet's separator depends on its country."""


class Row(NamedTuple):
    """Holds the cells of one row, and how much of the text they took."""

    cells: list[str]
    end: int
    """The next row begins at this position in the text."""
    lines: int


def line_at(text: str, start: int) -> tuple[str, int]:
    """Return the line that begins at this position, and the position of the next."""
    found = _LINE.match(text, start)
    assert found is not None
    return found[1].lstrip("\ufeff"), found.end()  # Each of several joined files may have a byte-order mark.


def readings(text: str, start: int) -> Iterator[Row]:
    """Yield each way in which the row that begins at this position can be split into cells."""
    line, end = line_at(text, start)
    for separator in _SEPARATORS:
        # Only strict quoting may span lines, or one stray quote would hide all the entries after it.
        with contextlib.suppress(csv.Error):
            yield _strict_row(text, start, separator)
    for separator in _SEPARATORS:
        with contextlib.suppress(csv.Error):
            yield _row(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), end, 1)


def _strict_row(text: str, start: int, separator: str) -> Row:
    end = start

    def lines() -> Iterator[str]:
        nonlocal end
        while end < len(text):
            line, end = line_at(text, end)
            yield f"{line}\n"

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    cells = next(reader)
    return _row(cells, end, reader.line_num)


def _row(cells: list[str], end: int, lines: int) -> Row:
    # Text that is copied from a web page has no-break spaces. In a key or a path, rollcage writes them as escapes.
    return Row([cell.replace("\xa0", " ").strip() for cell in cells], end, lines)
