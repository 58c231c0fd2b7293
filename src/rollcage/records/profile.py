"""Defines the profile, which describes a machine, and reads its file. docs/formats.md has the fields."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from rollcage.records import nesting, reading

FORMAT, FORMAT_VERSION = "rollcage-profile", 1
FOLDER = "profiles"
SEVERITIES = ERROR, WARNING, NOTE = "error", "warning", "note"

_REMEDY = "Make one with `rollcage doctor --json > FILE`."

Value = str | int | float | None
Readings = dict[str, Value]
"""A value of None means that a limit is not set. A fact that could not be read is left out."""


class CheckResult(msgspec.Struct, frozen=True):
    """Describes one problem that a check found on a machine, and how to fix it."""

    severity: str
    check: str
    seen: str
    fix: str
    source: str | None = None


class Library(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies one native library by its hash."""

    sha256: str
    package: str | None = None
    intact: bool | None = None
    """This says whether the file has the hash that its installer recorded. It is None if none was recorded."""


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a machine's hardware, limits and software, with the problems that were found in them."""

    format: str = FORMAT
    version: int = FORMAT_VERSION
    time: str
    host: str
    findings: list[CheckResult] = []
    not_checked: list[str] = []
    stress: str | None = None
    cpu: Readings
    memory: Readings
    system: Readings
    limits: Readings
    counters: dict[str, int] = {}
    environment: dict[str, str] = {}
    packages: dict[str, str] = {}
    libraries: dict[str, Library] = {}
    crashed_in: list[str] = []

    @property
    def concerns(self) -> list[CheckResult]:
        """Return the findings that are errors or warnings."""
        return [finding for finding in self.findings if finding.severity in (ERROR, WARNING)]

    def with_results(self, results: Iterable[CheckResult | str]) -> Profile:
        """Return a copy with more results. A result is a finding, or a sentence about what was not checked."""
        both = dict.fromkeys([*self.findings, *self.not_checked, *results])
        findings = [result for result in both if isinstance(result, CheckResult)]
        findings.sort(key=lambda finding: (finding.severity != ERROR, finding.severity != WARNING))
        return msgspec.structs.replace(self, findings=findings, not_checked=[r for r in both if isinstance(r, str)])

    def encode(self) -> str:
        # The standard library's encoder accepts the lone surrogates that file names may hold, and it writes ASCII,
        # which survives any console.
        return json.dumps(msgspec.to_builtins(self), indent=1)


class NotAProfile(ValueError):
    """A file cannot be used as a profile. The message says why, and what to do."""


def path_in(store: Path, profile_id: str) -> Path:
    return store / FOLDER / (re.sub(r"\W", "_", profile_id) + ".json")


def stored(store: Path, profile_id: str | None) -> Profile | None:
    """Return the profile with this id from the store, or None if it is missing or unreadable."""
    with contextlib.suppress(NotAProfile):
        return read(path) if profile_id and os.path.isfile(path := path_in(store, profile_id)) else None
    return None


def read(path: Path) -> Profile:
    """Read a profile from a file. Raises NotAProfile."""
    try:
        if not (text := reading.read_text(path, reading.PROFILE).strip()):
            raise ValueError("it is empty")
        nesting.check_json(text)
        fields = json.loads(text.encode())  # Encoding fails if the file had bytes that are not UTF-8.
    except OSError as error:
        raise NotAProfile(f"cannot read {path}: {error.strerror}. {_REMEDY}") from None
    except ValueError as error:
        reason = "it is not text in UTF-8 or UTF-16" if isinstance(error, UnicodeError) else error
        if isinstance(error, json.JSONDecodeError):
            reason = f"it is not JSON, or is cut short (line {error.lineno}, column {error.colno})"
        raise NotAProfile(f"{path} is not a profile: {reason}. {_REMEDY}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT or "version" not in fields:
        raise NotAProfile(f"{path} is JSON, but not a machine's profile. {_REMEDY}")
    if isinstance(version := fields["version"], int) and version > FORMAT_VERSION:
        raise NotAProfile(f"{path} has format version {version}. Upgrade rollcage to read it.")
    try:
        return msgspec.convert(fields, Profile)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise NotAProfile(f"{path} is a damaged profile: {error}. {_REMEDY}") from None
