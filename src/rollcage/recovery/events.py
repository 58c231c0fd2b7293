"""The events that call for a decision. A batch that simply arrives is not one of them."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Mapping

from msgspec import Struct

from rollcage.records.failure import Failure
from rollcage.records.streams import BadRecord
from rollcage.recovery.bad_samples import Status


class Died(Struct, frozen=True):
    """A worker's process has crashed, exited, been killed, or been ended because it hung."""

    failure: Failure
    in_drill: bool = False


class Finding(enum.Enum):
    """What came of loading a sample again in the process in which it had raised. The values are for the user."""

    NONE = "Nothing is known."
    UNTESTED = "The process had no permission to blame a sample by itself."
    CONFIRMED = "It raised the same each time, while other samples load."
    AS_BEFORE = "It had raised the same in an earlier epoch."
    PASSED = "It loaded when it was tried again, so it was not blamed; training goes on."
    OTHER_DRAWS = "It loaded with other random draws, so it was not blamed; training goes on."

    @property
    def blames(self) -> bool:
        return self is Finding.CONFIRMED or self is Finding.AS_BEFORE


class Raised(Struct, frozen=True):
    """A task has raised an exception that the policy lists, or that a change to its batch may have caused."""

    failure: Failure
    is_skipped: bool = True
    """Whether `Policy.skip_exceptions` has its type."""
    is_retried: bool = False
    """Whether `Policy.retry_exceptions` has its type."""
    finding: Finding = Finding.NONE


class RecordBlamed(Struct, frozen=True):
    """A mapping step of a stream has passed over a record, and the training loop has come to that place."""

    failure: Failure
    record: BadRecord
    records_read: int = 0
    """About how many records all the workers had read in this epoch by then."""


class Diverged(Struct, frozen=True):
    """A new process has not got to where the one before it was: it gave other batches, or used other seeds."""

    position_repeated: bool = False
    """Whether the trouble is instead that a position which was loaded has come back in the following epoch."""


class OpeningRepeated(Struct, frozen=True):
    """A process that was only to test that has made the first batches of a stream's epoch again."""


class OverMemory(Struct, frozen=True):
    """A worker's process has grown more than `Policy.max_worker_memory` allows, and waits to be replaced."""

    reason: str = ""
    """This completes a sentence that begins with the worker, as in "has grown past 2 GiB"."""


class Sending(Struct, frozen=True):
    """A task that has a quarantined or known bad sample is about to be sent."""


class Rechecked(Struct, frozen=True):
    """Samples that had been blamed a while ago have been tried again."""

    statuses: Mapping[Hashable, Status]


class RestartDue(Struct, frozen=True):
    """A worker needs a process, and its pause is over."""


class StartFailed(Struct, frozen=True):
    """A process could not be launched."""

    error: str | None
    """What the operating system said, or None if the template was lost."""


class Overdue(Struct, frozen=True):
    """The worker that is needed next is still recovering, and the other ranks cannot wait much longer."""


class Closing(Struct, frozen=True):
    """The iterator is closing, and a worker's process has died without the training loop coming to that."""

    failure: Failure


Interruption = Died | Raised | Diverged | OpeningRepeated | OverMemory
"""The events that come from a process, and stop its worker until they are decided."""
Event = Interruption | RecordBlamed | Sending | Rechecked | RestartDue | StartFailed | Overdue | Closing
