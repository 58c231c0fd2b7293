"""Defines the incident, which records one failure, and the error that carries it to the user."""

from __future__ import annotations

import datetime
import secrets
import socket
from typing import Any

import msgspec

from rollcage.records.keys import plain
from rollcage.records.verdict import TrialCount, Verdict, plain_verdict

FORMAT_VERSION = 1


class Frame(msgspec.Struct, frozen=True, gc=False):
    """Describes one level of a stack. `module` is set for native frames, and `source` if the line could be read."""

    function: str
    file: str | None = None
    line: int | None = None
    module: str | None = None
    source: str | None = None
    locals: dict[str, str] | None = None


class Thread(msgspec.Struct, frozen=True, kw_only=True):
    """Describes one of the other threads of a process that failed."""

    id: int | None = None
    name: str | None = None
    holds_gil: bool = False
    stack: list[Frame] = []


class Deadlock(msgspec.Struct, frozen=True, kw_only=True):
    """Describes a process that was proven unable to wake, and the lock or the signal of a thread that it waited for."""

    threads: int
    library: str | None = None
    holder: str | None = None


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """Holds what could be observed in the failed process itself, such as its stacks and its memory use."""

    python_stack: list[Frame] = []
    native_stack: list[Frame] = []
    stack: list[Frame] = []
    library: str | None = None
    library_function: str | None = None
    package: str | None = None
    fault_address: str | None = None
    fault_region: str | None = None
    fault_file: str | None = None
    instruction: str | None = None
    cpu_lacks: str | None = None
    sender: str | None = None
    blocked_on: str | None = None
    deadlock: Deadlock | None = None
    threads: list[Thread] = []
    cpu: int | None = None
    resources: dict[str, int] = {}
    memory_history: list[tuple[float, int]] = []
    environment: dict[str, str] = {}
    core: str | None = None
    executable: str | None = None
    missing: str | None = None


Tally = TrialCount
"""Incidents that the first release pickled refer to `TrialCount` by this name."""


class Incident(Evidence, frozen=True, kw_only=True):
    """Records one death of a process, or one sample rejected for an exception. docs/formats.md has the fields.

    Enumerations are plain strings, so that a record with a value added later still opens.
    """

    id: str
    version: int = FORMAT_VERSION
    time: str
    job: str
    host: str
    profile: str | None = None
    pid: int
    rank: int | None = None
    worker: int | None = None
    loader: str | None = None
    epoch: int | None = None
    batch: int | None = None
    kind: str
    signal: str | None = None
    exit_code: int | None = None
    message: str = ""
    stage: str
    samples: list[Any] = []
    sample_name: str | None = None
    difference: str | None = None
    bad_samples: list[Any] = []
    stand_ins: list[Any] = []
    quarantine: list[list[str]] = []
    action: str
    explanation: list[str] = []
    verdict: Verdict | None = None


_FIELD_ORDER = sorted(Incident.__struct_fields__, key=Evidence.__struct_fields__.__contains__)
"""In JSON, the fields that say what happened come before the long stacks."""


SELF = "the process itself"
"""An incident has this as its `sender` when the process sent the signal to itself."""


def new_incident(**fields: Any) -> Incident:
    """Make an incident with a new id, the present time and this host's name."""
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="microseconds")
    return Incident(id=secrets.token_hex(4), time=now, host=socket.gethostname(), **fields)


def to_plain(incident: Incident) -> dict[str, Any]:
    """Convert an incident to JSON's types."""
    fields = ("samples", "bad_samples", "stand_ins")
    keys = {name: [plain(key) for key in getattr(incident, name)] for name in fields}
    result: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(incident, verdict=None, **keys))
    result["verdict"] = incident.verdict and plain_verdict(incident.verdict)
    return {name: result[name] for name in _FIELD_ORDER}


class WorkerError(RuntimeError):
    """The loader cannot go on. `incident` is the failure behind it, if there is one."""

    def __init__(self, message: str = "", incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


WorkerError.__module__ = "rollcage"
