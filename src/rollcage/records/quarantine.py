"""The quarantine file: known bad samples, as text that people edit, merge and pass through spreadsheets.

Every cell that we write begins with a word, except a key that is a short whole number. So none can become a
formula, and none is turned into a date or loses its zeros.
"""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from rollcage.records.files import write_atomically
from rollcage.records.messages import printable

FORMAT_VERSION = 1

_COLUMNS = ("dataset", "key", "name", "reason")
_VERSION = re.compile(r"rollcage quarantine\W+version (\d+)")
_INDEX = re.compile(r"(-?\d{1,15})(?:[.,]0+)?")
_FORM = "Each line is `dataset,key,name,reason` as `rollcage scan --out` writes it, or a comment that begins with #"


class Entry(NamedTuple):
    dataset: str
    """Such as "Clips of 32 samples #1a2b3c4d". Empty for a bare index."""
    key: str
    """As `key_cell` gives it."""
    name: str = ""
    reason: str = ""


class Invalid(ValueError):
    """The quarantine cannot be used. The text says where and why."""


class ForEveryLoader(str):
    """A path that `install()` or `rollcage run` gave, so that a bare index in it could be any dataset's."""


def key_cell(key: object) -> str:
    key = key.tolist() if hasattr(key, "tolist") else key
    if type(key) is int and abs(key) < 10**15:
        return str(key)
    return f"key {printable(repr(str(key) if isinstance(key, str) else key))}"


def write(path: str | os.PathLike[str], entries: Iterable[Entry]) -> int:
    """Returns how many it has. Raises OSError."""
    rows = {entry[:3]: entry for entry in entries}.values()
    text = io.StringIO()
    text.write(f"# rollcage quarantine version {FORMAT_VERSION}\n")
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows([_inert(row.dataset), printable(row.key), _inert(row.name), _inert(row.reason)] for row in rows)
    content = text.getvalue()
    # Without the mark, Excel reads anything but ASCII in another encoding.
    write_atomically(path, content.encode("ascii" if content.isascii() else "utf-8-sig"), private=False)
    return len(rows)


def _inert(cell: str) -> str:
    cell = printable(cell)
    return cell if not cell or cell[0].isalpha() or cell[0] == "_" else f"is {cell}"


def read(path: str) -> list[Entry]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise Invalid(
            f"the quarantine file {path} cannot be read: {error.strerror}. `rollcage scan --out` writes one."
        ) from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    entries = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", data.decode("utf-16" if wide else "utf-8", "replace")), 1):
        try:
            entry = _entry(line.lstrip("\ufeff").strip())
            if entry is not None and not entry.dataset and isinstance(path, ForEveryLoader):
                raise Invalid(
                    "a bare index could mean a sample of any of the job's datasets. Give this file to one loader, "
                    "with Policy(quarantine=...)"
                )
        except Invalid as why:
            raise Invalid(printable(f"{path}, line {number}: {why}. The line is: {line[:200]}")) from None
        if entry is not None:
            entries.append(entry)
    return entries


def _entry(line: str) -> Entry | None:
    if line.lstrip('"').startswith("#"):
        if (version := _VERSION.search(line)) and int(version[1]) > FORMAT_VERSION:
            raise Invalid(f"it has format version {version[1]}; upgrade rollcage to read it")
        return None
    if "\ufffd" in line:
        raise Invalid("it is not UTF-8. Save the file as CSV UTF-8")
    if not (bare := line.partition("#")[0].strip(' ,;\t"')) or bare.lower() in ("key", "index", "sep="):
        return None
    if re.fullmatch(r"\d{1,15}", bare):
        return Entry("", str(int(bare)))
    for delimiter in ",;\t":  # A spreadsheet's depends on its country.
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error:
            continue
        dataset, key, name, reason = [*cells, "", "", ""][:4]
        if (dataset.lower(), key.lower()) == _COLUMNS[:2]:
            return None
        if re.fullmatch(r"[^\W\d]\w*( of \d[\d,]* samples?)?( #[0-9a-f]{8})?", dataset):
            if index := _INDEX.fullmatch(key):
                return Entry(dataset, str(int(index[1])), name, reason)
            if re.match(r"key \S", key):
                return Entry(dataset, key, name, reason)
    raise Invalid(f"it is no entry. {_FORM}. A key is a whole number, or such as `key 'clip-7'`")
