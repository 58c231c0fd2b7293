"""Stores the profile of this machine that incidents refer to.

Recovery waits only for the facts that take milliseconds, and only at a process's first incident. Libraries are hashed
when the process ends, and only those that its crashes passed through. A thread or a helper process could hash more, but
a thread would be running at each fork, and a process would outlive the job.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rollcage.machine import checks, facts, installed, libraries, stacks
from rollcage.records import job, log
from rollcage.records import profile as profiles
from rollcage.records.incident import Incident
from rollcage.records.profile import Profile
from rollcage.records.store import Store, default_directory

_HASHING_SECONDS = 1.0


def reference() -> str | None:
    """Store this machine's profile and return its id, or return None if it cannot be stored."""
    # If the store cannot be written, the user is warned when the incident is saved.
    with contextlib.suppress(Exception):
        profile_id = _keep(default_directory())
        job.at_exit(_hash_at_exit, priority=5)
        return profile_id
    return None


def with_reference(incident: Incident) -> Incident:
    """Add this machine's profile to an incident, unless the incident comes from another host."""
    return msgspec.structs.replace(incident, profile=reference()) if incident.host == socket.gethostname() else incident


@functools.cache
def _identified() -> tuple[str, Profile]:
    profile = facts.read()
    profile = profile.with_results(checks.of(profile))
    # A job's ranks on one host share a file. Separate jobs do not, as a library may have been repaired between them.
    content = job.job_id() + msgspec.structs.replace(profile, time="").encode()
    return hashlib.sha256(content.encode()).hexdigest()[:12], profile


def _keep(directory: Path) -> str:
    profile_id, profile = _identified()
    # The profile has not been written yet, or it has been evicted.
    if not profiles.path_in(directory, profile_id).exists():
        Store(directory).save_profile(profile_id, profile)
    return profile_id


def _hash_at_exit() -> None:
    with contextlib.suppress(Exception):
        _add_hashes(default_directory(), log.latest())


def _add_hashes(directory: Path, incidents: Sequence[Incident]) -> None:
    paths = stacks.libraries_in(incidents)
    if paths and (profile := profiles.stored(directory, profile_id := _keep(directory))):
        files = libraries.by_size(libraries.at(paths, list(installed.native_files())))
        Store(directory).save_profile(profile_id, libraries.hashed(profile, files, _HASHING_SECONDS))


def main() -> None:
    """Store the profile on behalf of a process that is dying, and print its id.

    The program's argument is the store's directory, and its standard input is the incident.
    """
    directory = Path(sys.argv[1])
    print(_keep(directory), flush=True)
    _add_hashes(directory, [msgspec.convert(json.load(sys.stdin), Incident)])
