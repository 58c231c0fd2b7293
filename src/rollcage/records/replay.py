"""What `rollcage why` needs to do again what a process did before it failed. It is stored beside the incident.

It is JSON, as nothing is ever unpickled from disk. So a task is kept only if it is a Python literal.
"""

from __future__ import annotations

import json

import msgspec

from rollcage.records import reading
from rollcage.records.files import Unreadable as Unreadable
from rollcage.records.files import read_record
from rollcage.records.store import Store

FORMAT_VERSION = 1
SUFFIX = ".json"


class StoredTaskRun(msgspec.Struct, frozen=True, kw_only=True):
    tasks: list[str]
    """Each is the source of a literal."""
    random: tuple[bytes | None, bytes | None, bytes | None] = (None, None, None)
    """The three generators as the first task began."""
    times: int = 1
    seconds: float = 0.0


class Replay(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    task_runs: list[StoredTaskRun] = msgspec.field(default_factory=list, name="legs")
    """Oldest first. The last task is the one that was in hand."""
    others: list[str] = []
    """Tasks of other workers, and those that were to come."""
    container: str = "list"
    """What the sampler gave each task as: "list" for the literal itself, or "tensor" or "array"."""
    position: int | None = None
    """Which sample of the last task was being fetched."""
    batched: bool = True
    default_collate: bool = False
    workers: int = 0
    start_method: str | None = None
    base_seed: int = 0
    hang_seconds: float | None = None
    samples_loaded: int = 0
    """By the loader, since it was built."""
    own_file_positions: bool = False
    """Whether each worker had a position of its own in the files that were opened before the fork."""

    def encode(self) -> str:
        return json.dumps(msgspec.to_builtins(self))


def load(store: Store, incident_id: str) -> Replay | None:
    """Raises Unreadable."""
    return read_record(store.attachment(incident_id, SUFFIX), Replay, FORMAT_VERSION, reading.REPLAY)
