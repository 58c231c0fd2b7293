"""The profile that incidents refer to.

Recovery waits only for the facts that take milliseconds, and only at a process's first incident. Hashing waits
until the process ends, and covers only the libraries that its crashes passed through. A thread or a helper
process could hash more, but the first would be there at each fork, and the second would outlive the job.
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
    """The id of this machine's profile in the store, or None if it cannot be put there."""
    with contextlib.suppress(Exception):  # A store that cannot be written gets its warning with the incident.
        profile_id = _keep(default_directory())
        job.at_exit(_hash_at_exit, priority=5)
        return profile_id
    return None


def with_reference(incident: Incident) -> Incident:
    """For one that may come from another host, whose profile cannot be made here."""
    return msgspec.structs.replace(incident, profile=reference()) if incident.host == socket.gethostname() else incident


@functools.cache
def _identified() -> tuple[str, Profile]:
    profile = facts.read()
    profile = profile.with_results(checks.of(profile))
    # A job's ranks on one host share a file. Jobs do not, as a library may have been repaired between them.
    content = job.job_id() + msgspec.structs.replace(profile, time="").encode()
    return hashlib.sha256(content.encode()).hexdigest()[:12], profile


def _keep(directory: Path) -> str:
    profile_id, profile = _identified()
    if not profiles.path_in(directory, profile_id).exists():  # Not yet, or it has been evicted.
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
    """For a process that is dying: takes its store as the argument and its incident as input, and prints the id."""
    directory = Path(sys.argv[1])
    print(_keep(directory), flush=True)
    _add_hashes(directory, [msgspec.convert(json.load(sys.stdin), Incident)])
