"""Stores incidents on disk.

Each incident is one file, written under a temporary name and then renamed. So ranks on many hosts need no lock, and a
reader never sees half a record. The file's name holds the time and the job, which decide what is evicted first. Other
files that belong to an incident, such as its replay, lie in another folder under its id, and are evicted with it. A
profile is evicted with the last incident that refers to it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from rollcage.records import profile as profiles
from rollcage.records import reading
from rollcage.records.files import Unreadable, read_record, write_atomically
from rollcage.records.incident import FORMAT_VERSION, Frame, Incident, Thread, to_plain

CAPACITY = 256 << 20
_WRITES_PER_TRIM = 200
_OUR_NAME = re.compile(r"(\d+-\w+-)?[0-9a-f]{8,12}\.(json|py|pickle)(\.[0-9a-f]{8}\.tmp)?")
"""Only files with such names are evicted, because ROLLCAGE_DIR may be a folder that has other files too."""
_STRAY_SECONDS = 3600
"""A file that no incident owns is kept for this long, because another rank may be about to write its incident."""


@functools.cache
def _resolved(setting: str) -> Path:
    # The result is cached, so that a job which changes directory keeps writing to one place.
    return Path(os.path.expanduser(setting)).absolute()  # Path's own expanduser raises where there is no home.


def default_directory() -> Path:
    setting = os.environ.get("ROLLCAGE_DIR") or ".rollcage"
    try:
        return _resolved(setting)
    except OSError:  # The working directory is gone, which the first write will report.
        return Path(setting)


class _Brief(Incident, frozen=True, kw_only=True):
    """Is an incident without its long stacks. These fields have names that no file has, so decoding skips theirs."""

    native_stack: list[Frame] = msgspec.field(default=[], name="unread native_stack")
    stack: list[Frame] = msgspec.field(default=[], name="unread stack")
    threads: list[Thread] = msgspec.field(default=[], name="unread threads")


class NotFound(LookupError):
    """No single incident has that id."""


def find(incidents: list[Incident], prefix: str, directory: Path) -> Incident:
    """Return the incident whose id starts with `prefix`. Raises NotFound."""
    found = [incident for incident in incidents if incident.id.startswith(prefix.lower())]
    if not found:
        raise NotFound(f"no incident {prefix!r} in {directory}. `rollcage show` lists them.")
    if len(found) > 1:
        raise NotFound(f"{len(found)} incidents start with {prefix!r}; give more of the id.")
    return found[0]


class Store:
    """Reads and writes the incidents in one directory, and keeps their total size within a limit."""

    def __init__(self, directory: Path, capacity: int = CAPACITY) -> None:
        self.directory = directory
        self._folder = directory / "incidents"
        self._attachments = directory / "attachments"
        self._capacity = capacity
        self._writes = 0

    def save(self, incident: Incident) -> None:
        """Write the incident, over an earlier form of it if there is one. Raises OSError."""
        self.create()
        # The standard library's encoder accepts the lone surrogates that file names may hold.
        text = json.dumps(to_plain(incident))
        stamp = re.sub(r"\D", "", incident.time)
        write_atomically(self._folder / f"{stamp}-{incident.job}-{incident.id}.json", text)
        if self._writes % _WRITES_PER_TRIM == 0:
            with contextlib.suppress(OSError):  # The incident is stored all the same.
                self.trim()
        self._writes += 1

    def attachment(self, incident_id: str, suffix: str) -> Path:
        return self._attachments / f"{incident_id}{suffix}"

    def attach(self, incident_id: str, suffix: str, text: str | bytes) -> Path:
        """Write a file that belongs to an incident, and return its path. Raises OSError."""
        self.create()
        write_atomically(path := self.attachment(incident_id, suffix), text)
        return path

    def save_profile(self, profile_id: str, profile: profiles.Profile) -> None:
        """Write a machine's profile under this id. Raises OSError."""
        self.create()
        (path := profiles.path_in(self.directory, profile_id)).parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(path, profile.encode())

    def create(self) -> None:
        if self._folder.is_dir() and self._attachments.is_dir():
            return
        if not self.directory.is_dir():
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.directory / ".gitignore").write_text("*\n")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._attachments.mkdir(mode=0o700, exist_ok=True)

    def trim(self) -> None:
        """Evict files that no incident owns, then the oldest incidents, until the rest fit. Keep each job's first."""
        # Adding up first takes no memory, whereas a list of the files would grow with every incident.
        if sum(status.st_size for _, status in self._files()) <= self._capacity:
            return
        found = {Path(path): status for path, status in sorted(self._files())}
        excess = sum(status.st_size for status in found.values()) - self._capacity

        def remove(files: list[Path]) -> int:
            for file in files:
                file.unlink(missing_ok=True)
            return sum(found[file].st_size for file in files)

        needed = self._files_by_incident(found)
        owners = Counter(file for files in needed.values() for file in files)
        old = time.time() - _STRAY_SECONDS
        excess -= remove([file for file, status in found.items() if not owners[file] and status.st_mtime < old])
        jobs: set[str] = set()
        for path, files in needed.items():
            job = path.stem.partition("-")[2].rpartition("-")[0]
            if excess > 0 and job in jobs:
                owners.subtract(files)
                excess -= remove([file for file in files if not owners[file]])
            jobs.add(job)

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for folder in (self._folder, self._attachments, self.directory / profiles.FOLDER):
            with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):  # Another rank is trimming too.
                        if _OUR_NAME.fullmatch(entry.name):
                            yield entry.path, entry.stat()

    def _files_by_incident(self, present: Collection[Path]) -> dict[Path, list[Path]]:
        """Map each incident's file, oldest first, to the files it needs: itself, its attachments and its profile."""
        attached = defaultdict(list)
        for path in present:
            if path.parent == self._attachments:
                attached[path.stem].append(path)
        needed = {}
        for path in present:
            if path.parent == self._folder and path.suffix == ".json":
                profile = profiles.path_in(self.directory, _profile_named_in(path))
                needed[path] = [path, *attached[path.stem.rpartition("-")[2]], *[profile] * (profile in present)]
        return needed

    def load(self, most: int = 0, brief: bool = False) -> tuple[list[Incident], list[str]]:
        """Return the incidents, oldest first, and a sentence for each file that could not be read.

        Unless `most` is 0, only that many of the latest files are read. With `brief`, which is quicker, each has no
        stack but `python_stack`, and cannot be stored or turned into JSON.
        """
        incidents, problems, kind = [], [], _Brief if brief else Incident
        for name in [name for name in _names_in(self._folder) if name.endswith(".json")][-most:]:
            try:
                if incident := read_record(f"{self._folder}/{name}", kind, FORMAT_VERSION, reading.INCIDENT):
                    incidents.append(incident)
            except Unreadable as why:
                problems.append(str(why))
        return incidents, problems


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def _profile_named_in(incident: Path) -> str:
    """Return the id of an incident's profile. It is among the first fields, so only the start of the file is read."""
    with contextlib.suppress(OSError), open(os.open(incident, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        if found := re.search(rb'"profile": "(\w+)"', file.read(1024) or b""):
            return found[1].decode()
    return ""
