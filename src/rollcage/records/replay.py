"""Stores what a process did before it failed, so that `rollcage why` can do it again.

The replay lies beside its incident. It is JSON, because nothing is ever unpickled from disk, so a task is kept only if
it is a Python literal.
"""

from __future__ import annotations

import json
from typing import Annotated

import msgspec

from rollcage.records import reading
from rollcage.records.files import Unreadable as Unreadable
from rollcage.records.files import read_record
from rollcage.records.store import Store

FORMAT_VERSION = 1
SUFFIX = ".json"


class StoredTaskRun(msgspec.Struct, frozen=True, kw_only=True):
    """Holds tasks that one process did in a row, in a form that JSON can store."""

    tasks: list[str]
    """Each task is written as the source code of a literal."""
    random: tuple[bytes | None, bytes | None, bytes | None] = (None, None, None)
    """These are the states of `random`, NumPy and torch when the first task began."""
    times: int = 1
    seconds: float = 0.0
    seeds: list[Annotated[int, msgspec.Meta(ge=0)] | None] = []
    """With `seeding="batch"`, this has the seed of each task."""


class Replay(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the tasks of a failed process, and the loader's settings that are needed to repeat them."""

    version: int = FORMAT_VERSION
    task_runs: list[StoredTaskRun] = msgspec.field(default_factory=list, name="legs")
    """The oldest run comes first. The last task is the one that the process failed on."""
    others: list[str] = []
    """These are the tasks of other workers, and the tasks that had not begun yet."""
    container: str = "list"
    """This is the type in which the sampler gave each task: "tensor", "array", or "list" for the literal itself."""
    position: int | None = None
    """This says which sample of the last task was being fetched."""
    batched: bool = True
    default_collate: bool = False
    workers: int = 0
    start_method: str | None = None
    base_seed: int = 0
    hang_seconds: float | None = None
    samples_loaded: int = 0
    """This counts the samples that the loader has loaded since it was built."""
    own_file_positions: bool = False
    """This is true if each worker had its own position in the files that were opened before the fork."""

    def encode(self) -> str:
        return json.dumps(msgspec.to_builtins(self))


def load(store: Store, incident_id: str) -> Replay | None:
    """Return an incident's replay, or None if it has none. Raises Unreadable."""
    return read_record(store.attachment(incident_id, SUFFIX), Replay, FORMAT_VERSION, reading.REPLAY)
