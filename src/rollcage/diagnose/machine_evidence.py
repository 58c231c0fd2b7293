"""Adds what the machine's profile shows to a verdict. This is only evidence, as trials alone decide the cause."""

from __future__ import annotations

from rollcage.records import profile as profiles
from rollcage.records.incident import Incident
from rollcage.records.store import default_directory

_LIBRARIES = ("damaged-install", "known-library")
_BEARS_ON = {
    "shared-memory": ("shared-memory",),
    "file-descriptors": ("file-descriptors",),
    "memory": ("memory-limit", "oom-kills", "address-space"),
    "external-kill": ("memory-limit", "oom-kills"),
    "concurrency": ("hardware", "known-hardware", "processes", *_LIBRARIES),
    "flaky": ("hardware", "known-hardware", "address-space", *_LIBRARIES),
}
"""This lists the checks of `rollcage doctor` that are relevant to each cause."""


def bearing_on(cause: str, incident: Incident) -> list[str]:
    """Return the relevant problems of the machine where the incident happened, which need not be this one."""
    profile = profiles.stored(default_directory(), incident.profile)
    return [
        f"On {incident.host}: {concern.seen}"
        for concern in (profile.concerns if profile else [])
        if cause == "unknown" or concern.check in _BEARS_ON.get(cause, _LIBRARIES)
    ]
