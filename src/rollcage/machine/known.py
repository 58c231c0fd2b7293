"""Matches a profile against known.json, the list of faulty hardware and library versions.

An entry applies when every condition under `when` holds. A condition names a fact, as "section.name", and
gives a regular expression that it `matches`, or a version that it is `from` or `below`. A fact that is missing,
or is not a version, meets no condition.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from rollcage.records.profile import CheckResult, Profile


def faults(profile: Profile) -> Iterator[CheckResult]:
    """Yield a finding for each entry of known.json that applies to the profile."""
    for entry in json.loads(Path(__file__).with_name("known.json").read_bytes()):
        values = [_fact(profile, name) for name in entry["when"]]
        if all(map(_meets, values, entry["when"].values())):
            yield CheckResult(
                entry["severity"], entry["check"], entry["seen"].format(*values), entry["fix"], entry["source"]
            )


def _fact(profile: Profile, name: str) -> str:
    section, _, key = name.partition(".")
    return str(getattr(profile, section).get(key, ""))


def release(version: str) -> tuple[int, ...]:
    """Parse dotted numbers, or a hexadecimal microcode revision, for comparison. Return () for any other text."""
    if re.fullmatch(r"0x[0-9a-fA-F]+", version):
        return (int(version, 16),)
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def _meets(value: str, condition: dict[str, str]) -> bool:
    if "matches" in condition:
        return re.search(condition["matches"], value) is not None
    version = release(value)
    below = "below" not in condition or version < release(condition["below"])
    return bool(version) and below and version >= release(condition.get("from", "0"))
