"""Writes files atomically, and reads records that may be damaged or come from a later release."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollcage.records import nesting, reading

_Record = TypeVar("_Record")


class Unreadable(ValueError):
    """A stored record cannot be used. The message names its file and says why."""


def write_atomically(path: str | os.PathLike[str], text: str | bytes, private: bool = True) -> None:
    """Write a file whole or not at all. A `private` file can be read only by its owner."""
    target = os.path.realpath(path)
    data = text.encode() if isinstance(text, str) else text
    if os.path.exists(path) and not os.path.isfile(path):  # A device such as /dev/stdout cannot be replaced.
        with open(path, "wb") as device:
            device.write(data)
        return
    temporary = f"{target}.{secrets.token_hex(4)}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666), "wb") as file:
            file.write(data)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def read_record(path: str | Path, kind: type[_Record], newest_version: int, limit: reading.Limit) -> _Record | None:
    """Read a JSON record of the type `kind`, or return None if there is no such file. Raises Unreadable."""
    record: Any
    try:
        nesting.check_json(text := reading.read_text(path, limit))
        try:
            record = msgspec.json.decode(text, type=kind)
            version = record.version
        except (msgspec.DecodeError, UnicodeError):  # msgspec refuses the lone surrogates that file names may hold.
            fields = json.loads(text)
            version = fields.get("version") if isinstance(fields, dict) else None
            if not (isinstance(version, int) and version > newest_version):
                return msgspec.convert(fields, kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unreadable(f"{path} cannot be read: {error.strerror}") from None
    except (reading.Refused, MemoryError) as error:
        why = str(error) or "it does not fit in memory"
        raise Unreadable(f"{path} cannot be read: {why}; move it out of the store") from None
    except (ValueError, RecursionError, OverflowError, msgspec.ValidationError) as error:
        raise Unreadable(f"{path} is damaged: {error}") from None
    if version > newest_version:
        raise Unreadable(f"{path} has format version {version}; upgrade rollcage to read it")
    return record  # type: ignore[no-any-return]
