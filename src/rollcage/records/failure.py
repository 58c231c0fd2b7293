"""Records how a worker or a trial failed, before anything is known about why."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollcage.records import job
from rollcage.records.incident import Evidence, Incident, new_incident
from rollcage.records.streams import RecordPlace

_SHARED_FIELDS = ("pid", "kind", "signal", "exit_code", "message", "stage", "difference")
_HEAP_DAMAGE = re.compile(
    r"corrupted (double-linked list|size vs\. prev_size|top size)|double free or corruption|invalid fastbin entry"
    r"|\b(free|[mc]alloc|realloc|munmap_chunk|malloc_consolidate|mremap_chunk)\(\): |unaligned \w+ chunk detected"
    r"|malloc: top chunk is corrupt|malloc_check_get_size: |break adjusted to free malloc space"
    r"|\bmalloc\.c:\d+|malloc assertion failure"  # These match glibc's assertions, whose form has changed twice.
)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """Describes how a process or a sample failed. `kind` and `stage` take the same values as in an Incident."""

    kind: str
    stage: str
    pid: int = 0
    signal: str | None = None
    exit_code: int | None = None
    exception: str | None = None
    message: str = ""
    evidence: Evidence = field(default_factory=Evidence)
    sample_name: str | None = None
    """After a death in a map-style dataset this is not set, and trials find it."""
    record: RecordPlace | None = None
    """This says which record of a stream was in hand, if a step of the pipeline had named one."""
    wrapped_loop: str | None = None
    """For a stream with no such step, this is the user's loop as it would read with `rollcage.samples`."""
    exception_kind: str | None = None
    """This tells exceptions of one class apart by their error numbers and the lines that raise them."""
    listed_name: str | None = None
    """For an exception, this is the name that the dataset's attributes alone give the sample."""
    serial: int | None = None
    """This is the serial number of the task that the process was working on."""
    position: int | None = None
    """This says which of the task's samples was being fetched, if they are fetched one by one."""
    suspect: int | None = None
    """For an exception with no `position`, this is the sample that the traceback or a comparison of the batch's samples
    points to. `sample_name` is then that sample's. No trial has confirmed it."""
    difference: str | None = None
    """For an exception from collate_fn, this is a sentence on how the suspect differs from the rest of its batch."""
    booting: bool = False
    """This is true if the process failed before it had reached rollcage's code."""
    was_active: bool = False
    """For a hang, this is true if the process was using the CPU or doing I/O, so that others may have slowed it."""
    awaits_shared_lock: bool = False
    """For a hang, this is true if the process was waiting, with no time limit, for a lock that processes share."""

    @classmethod
    def of(cls, incident: Incident, position: int | None) -> Failure:
        """Rebuild the failure that a stored incident describes."""
        manner = {name: getattr(incident, name) for name in _SHARED_FIELDS}
        exception = incident.message.partition(":")[0] if incident.kind == "exception" else None
        return cls(**manner, exception=exception, evidence=incident, position=position)

    def incident(self, **where: Any) -> Incident:
        """Make the incident for this failure, as it stands before anything has been done about it."""
        manner = {name: getattr(self, name) for name in _SHARED_FIELDS}
        return new_incident(job=job.job_id(), action="died", **manner, **msgspec.structs.asdict(self.evidence), **where)

    def is_like(self, other: Failure | None) -> bool:
        """Return whether `other` counts as a repeat of this failure."""
        # Outside a worker the stage is not known.
        if other is None or self._manner() != other._manner() or self.stage not in (other.stage, "main"):
            return False
        return other.is_deadlock or not self.is_deadlock  # A trial that was only slow does not repeat a deadlock.

    @property
    def is_deadlock(self) -> bool:
        """Return whether this is a hang of a process that was proven unable to wake."""
        return self.evidence.deadlock is not None

    def is_at_same_place_as(self, other: Failure | None) -> bool:
        """Return whether `other` is a repeat of this failure, and at the same sample of the batch."""
        return other is not None and self.is_like(other) and other.position == self.position

    def _manner(self) -> tuple[object, ...]:
        return self.kind, self.signal, self.exit_code, self.exception

    @property
    def named_position(self) -> int | None:
        """Return which of the task's samples the message is to name, if any."""
        return self.suspect if self.position is None else self.position

    @property
    def is_outside_tasks(self) -> bool:
        """Return whether the process was starting or waiting, and so was not working on any task's samples."""
        return self.stage in ("init", "idle")

    @property
    def may_be_outage(self) -> bool:
        """Return whether the process may have been reading samples. Outside a worker the stage is not known."""
        return self.stage in ("fetch", "main")

    @property
    def may_be_shutdown(self) -> bool:
        """Return whether the signal is one that terminals and schedulers send to a whole job."""
        return self.signal in ("SIGTERM", "SIGINT", "SIGHUP")


def suggests_heap_damage(stderr_tail: str) -> bool:
    """Return whether the end of a process's standard error has one of glibc's messages about a damaged heap."""
    return _HEAP_DAMAGE.search(stderr_tail) is not None
