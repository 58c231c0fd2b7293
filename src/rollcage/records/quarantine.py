"""Reads and writes the quarantine file, which lists samples that must not be loaded.

People edit and merge the file, and pass it through spreadsheets. So every cell that we write begins with a word, except
a key that is a short whole number. That way no cell can become a formula, turn into a date or lose its zeros.
"""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from rollcage.records import quarantine_rows, reading
from rollcage.records.files import write_atomically
from rollcage.records.quarantine_rows import Row
from rollcage.records.words import printable

FORMAT_VERSION = 1

MOST_LINES = 2_000_000
MOST_LINE_CHARACTERS = 100_000
MOST_KEY_CHARACTERS = 20_000
LOST_CHARACTER = "\ufffd"
"""This stands for a character that an editor could not decode, or for a byte that is not UTF-8."""

_MOST_TITLE_ROWS = 100
_COLUMNS = ("dataset", "key", "name", "reason")
_VERSION = re.compile(r"rollcage quarantine\W+version (\d+)")
_INDEX = re.compile(r"(-?\d{1,15})(?:[.,](?!000$)0+)?")  # 1,000 and 1.000 are each a thousand in some countries.
_BARE_INDEX = re.compile(r"(\d{1,15})(?:\.(?!000$)0+)?")  # 3,0 could be two indices.
_LABEL = re.compile(r"(?!\d)(?:[A-Za-z0-9_]|[^\x00-\x7f\s])+( of \d[\d,]* samples?)?( #[0-9a-f]{8})?")
_UNDECODED = re.compile("[\udc80-\udcff]")
_FORM = "Each line is `dataset,key,name,reason` as `rollcage scan --out` writes it, or a comment that begins with #"
_KEY_FORM = "A key is a whole number in digits alone, or such as `key 'clip-7'`"


class Entry(NamedTuple):
    """Holds one row of a quarantine file."""

    dataset: str
    """This is a label such as "Clips of 32 samples #1a2b3c4d". It is empty if the row has only an index."""
    key: str
    """This is the sample's key, as `key_cell` writes it."""
    name: str = ""
    reason: str = ""


class Invalid(ValueError):
    """The quarantine cannot be used. The message says where and why."""


class ForEveryLoader(str):
    """Marks a path that `install()` or `rollcage run` gave to every loader, so a bare index in it is ambiguous."""


def key_cell(key: object) -> str:
    """Format a sampler's key for the file's `key` column."""
    key = key.tolist() if hasattr(key, "tolist") else key
    if type(key) is int and abs(key) < 10**15:
        return str(key)
    return f"key {printable(repr(str(key) if isinstance(key, str) else key))}"


def write(path: str | os.PathLike[str], entries: Iterable[Entry]) -> int:
    """Write the entries without duplicates, and return how many there are. Raises OSError."""
    rows = {entry[:3]: entry for entry in entries}.values()
    text = io.StringIO()
    text.write(f"# rollcage quarantine version {FORMAT_VERSION}\n")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(
        [_as_text(row.dataset), printable(row.key), _as_text(row.name), _as_text(row.reason)] for row in rows
    )
    content = text.getvalue()
    # Without a byte-order mark, Excel reads anything but ASCII in another encoding.
    write_atomically(path, content.encode("ascii" if content.isascii() else "utf-8-sig"), private=False)
    return len(rows)


def _as_text(cell: str) -> str:
    """Make a cell begin with a word, so that a spreadsheet leaves it as text."""
    cell = printable(cell)
    return cell if not cell or cell[0].isalpha() or cell[0] == "_" else f"is {cell}"


def read(path: str) -> list[Entry]:
    """Read the entries of a quarantine file. Raises Invalid."""
    try:
        text = reading.read_text(path, reading.QUARANTINE)
        if text.count("\n") + text.count("\r") - text.count("\r\n") > MOST_LINES:
            raise reading.Refused(f"it has more than {MOST_LINES:,} lines, the limit for a quarantine file")
    except (OSError, reading.Refused) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise Invalid(
            f"the quarantine file {path} cannot be read: {why}. Check the path; `rollcage scan --out` writes one."
        ) from None
    return _Parser(path, text).entries()


class _Parser:
    """Goes through the rows of one file. A header says which column is which for the rows below it."""

    def __init__(self, path: str, text: str) -> None:
        self._path, self._text = path, text
        self._columns: list[int | None] = list(range(len(_COLUMNS)))
        self._entries: list[Entry] = []
        self._number, self._line = 1, ""
        self._titles: list[Invalid] = []
        """Each row that is not an entry adds an error here, which is raised unless a header precedes the next entry."""

    def entries(self) -> list[Entry]:
        start = 0
        while start < len(self._text):
            row = self._take_row(start)
            start, self._number = row.end, self._number + row.lines
        if self._titles:
            raise self._titles[0]
        return self._entries

    def _error(self, why: str) -> Invalid:
        return Invalid(printable(f"{self._path}, line {self._number}: {why}. The line is: {self._line[:200]}"))

    def _take_row(self, start: int) -> Row:
        line, end = quarantine_rows.line_at(self._text, start)
        self._line = line = line.strip()
        if len(line) > MOST_LINE_CHARACTERS:
            raise self._error(f"it is longer than {MOST_LINE_CHARACTERS:,} characters. {_FORM}")
        bare, _, comment = line.partition("#")
        bare = bare.strip(' ,;\t"')
        if not bare and (version := _VERSION.search(comment)) and int(version[1][:9]) > FORMAT_VERSION:
            raise self._error(f"it has format version {version[1]}; upgrade rollcage to read it")
        if not line or line.startswith(("#", "```")):
            return Row([], end, 1)
        rows = []
        for row in () if line.isdecimal() else quarantine_rows.readings(self._text, start):
            if not line.startswith('"#') and (self._take_header(row.cells) or self._take_entry(row.cells)):
                return row
            rows.append(row)
        row = rows[0] if rows else Row([], end, 1)
        if index := _BARE_INDEX.fullmatch(bare):
            self._add(Entry("", str(int(index[1]))))
            return Row([], end, 1)
        if bare.lower() in ("key", "index"):
            self._titles.clear()
        elif bare and bare.lower() != "sep=":
            self._take_title(rows)
        return row

    def _take_header(self, cells: list[str]) -> bool:
        names = [cell.lower() for cell in cells]
        if {"dataset", "name", "reason"} <= set(names) and "key" not in names:
            raise self._error("this header has no column named key. Put that column back")
        if not ("dataset" in names and "key" in names):
            return False
        if twice := [name for name in _COLUMNS if names.count(name) > 1]:
            raise self._error(f"two columns are named {twice[0]}. Rename or delete one of them")
        self._columns = [names.index(name) if name in names else None for name in _COLUMNS]
        self._titles.clear()
        return True

    def _in_order(self, cells: list[str]) -> list[str]:
        """Return the row's dataset, key, name and reason."""
        return ["" if column is None or column >= len(cells) else cells[column] for column in self._columns]

    def _take_entry(self, cells: list[str]) -> bool:
        found = self._in_order(cells)
        dataset, key, name, reason = (_UNDECODED.sub(LOST_CHARACTER, cell) for cell in found)
        if not _LABEL.fullmatch(dataset):
            return False
        if index := _INDEX.fullmatch(key):
            key = str(int(index[1]))
        elif not re.match(r"key \S", key):
            return False
        elif key != found[1]:
            raise self._error("its key is not UTF-8. Save the file as CSV UTF-8")
        elif key != printable(key):
            raise self._error("its key has a line break or another control character. Delete that")
        elif len(key) > MOST_KEY_CHARACTERS:
            raise self._error(f"its key is longer than {MOST_KEY_CHARACTERS:,} characters. Delete the line")
        self._add(Entry(dataset, key, name, reason))
        return True

    def _add(self, entry: Entry) -> None:
        if self._titles:
            raise self._titles[0]
        if not entry.dataset and isinstance(self._path, ForEveryLoader):
            raise self._error(
                "a bare index could mean a sample of any of the job's datasets. Give this file to one loader, "
                "with Policy(quarantine=...)"
            )
        self._entries.append(entry)

    def _take_title(self, rows: list[Row]) -> None:
        """Note a row that is no entry. One that looks like a damaged entry is an error wherever it stands."""
        self._titles.append(self._error(f"it is no entry. {self._fault_in(rows)}"))
        filled = [cells for row in rows if len(cells := list(filter(None, row.cells))) > 1]
        labelled = any(" " in cell and _LABEL.fullmatch(cell) for cells in filled for cell in cells)
        if labelled or (filled and self._entries) or len(self._titles) > _MOST_TITLE_ROWS:
            raise self._titles[-1 if labelled else 0]

    def _fault_in(self, rows: list[Row]) -> str:
        """Return why a row is no entry, as closely as that can be told."""
        for row in rows:
            dataset, key, _, _ = self._in_order(row.cells)
            if len(row.cells) > 1 and _LABEL.fullmatch(dataset) and dataset.lower() != "index":
                return f"Its key is {repr(key[:50]) if key else 'empty'}. {_KEY_FORM}"
        return f"{_FORM}. A list of indices has one on each line, in digits alone, and any remark after a #"
