"""What the rules decide: an action, what to remember, and what to tell the user."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.protocol import Resume
from rollcage.records.verdict import Verdict
from rollcage.recovery.bad_samples import BadSampleChanges, KnownBadSample
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import BlameResult
from rollcage.recovery.history import History, ResumePlan


class Rule(enum.Enum):
    """The rows of the table in docs/architecture.md. Each decision names the one that made it."""

    NOT_YET = enum.auto()
    OVER_MEMORY = enum.auto()
    DRILL = enum.auto()
    NO_TASK = enum.auto()
    NEVER_BOOTED = enum.auto()
    START_AFRESH = enum.auto()
    FORK_DEADLOCK = enum.auto()
    LOCK_LOST = enum.auto()
    PASSED = enum.auto()
    RETRY_EXCEPTION = enum.auto()
    NOW_ROUTINE = enum.auto()
    FATAL_DRAWS = enum.auto()
    OUT_OF_TIME = enum.auto()
    RECHECKED = enum.auto()
    BAD_SAMPLE = enum.auto()
    BAD_RECORD = enum.auto()
    UNEXPLAINED_EXCEPTION = enum.auto()
    STAND_IN_FAILED = enum.auto()
    UNRECOVERABLE = enum.auto()
    SAME_PLACE = enum.auto()
    WORKERS_CLASH = enum.auto()
    DELAYED_DAMAGE = enum.auto()
    BAD_COMBINATION = enum.auto()
    RETRY = enum.auto()
    OTHER_SEEDS = enum.auto()
    POSITION_REPEATED = enum.auto()
    SAVED_STATE = enum.auto()
    OPENING_REPEATED = enum.auto()
    NEXT_PLAN = enum.auto()
    BROKEN_STREAM = enum.auto()
    LAUNCH = enum.auto()
    TEMPLATE_LOST = enum.auto()
    NO_PROCESS = enum.auto()
    QUARANTINED = enum.auto()
    CLEARED = enum.auto()
    KNOWN_BAD = enum.auto()
    SEND = enum.auto()
    UNHANDLED_DEATH = enum.auto()


class Action(enum.Enum):
    """What becomes of the worker's process, or of a task that is about to be sent."""

    WAIT = "Leave the worker as it is."
    REPORT = "Do nothing but tell the user."
    SEND = "Let the task go to the process as it is now."
    CHECK_AGAIN = "Decide again, as the task or the list of bad samples has changed."
    REDO = "After the pause, send the worker's tasks again, to the same process unless trials have needed its place."
    PROPAGATE = "As REDO, but let the task's exception reach the training loop, as torch does."
    RESTART = "Close the process. Launch another once the pause is over and the worker has a task."
    LAUNCH = "Launch a process now."
    FAIL_TASK = "Raise a WorkerError at this task's turn."
    STOP = "Raise a WorkerError at this task's turn, and give the worker no other process."
    REFUSE_STATE = "Raise now, because the loader's saved state cannot be resumed."


class Attempts(Struct, frozen=True, kw_only=True):
    """What has gone wrong with one task so far."""

    count: int = 0
    """The deaths that no sample was blamed for."""
    raises: int = 0
    """The exceptions since the task last got past the furthest sample that has raised."""
    furthest_raise: int = -1
    """That sample's position in the batch."""
    first_failed_at: float | None = None
    """When the present run of failures began."""
    last_death: Failure | None = None
    redraw: int = 0
    """Which other random draws the task gets. It is 0 unless its first ones have proved fatal."""
    blame: BlameResult | None = None
    """What the trials of its latest failure found. The finding that everything fails outlasts the next death."""
    samples_were_cleared: bool = False
    """Whether the last trials that it had found nothing wrong."""
    sample_name: str | None = None

    @property
    def everything_fails(self) -> bool:
        return self.blame is not None and self.blame.everything_fails


class StreamRestarts(Struct, frozen=True, kw_only=True):
    """How often a worker's stream was begun anew because it kept failing at one place."""

    place: tuple[int, int | None] | None = None
    """The task's position in the epoch, and the sample's in the task."""
    at_place: int = 0
    epoch: int = 0
    in_epoch: int = 0


class RestartState(Struct, frozen=True, kw_only=True):
    """What is known about getting a new process to the place that one worker has reached."""

    plans: tuple[ResumePlan, ...] = ()
    """The plans that have not failed yet, the next one first. After a death they are made anew."""
    from_saved_state: bool = False
    """Whether those plans come from the loader's saved state, which is refused if none of them works."""
    saved_epoch_is_over: bool = False
    seeds_have_changed: bool = False
    """Whether the next process must not make generators again, because the dataset now seeds them otherwise."""
    is_replaying: bool = False
    """Whether the present process began with a replay that is checked."""
    replay_has_matched: bool = False
    replay_has_diverged: bool = False
    opening_repeats: bool = False
    """Whether a test has shown that the stream gives its first batches again, so that a standby copy can be trusted."""
    from_standby: bool = False
    """Whether the present process is a fork of a standby copy, and so has any damage that its predecessor had."""
    is_unreplayable: bool = False
    """Whether every plan has diverged. Another replay would only use up more of the stream."""
    stream: StreamRestarts = StreamRestarts()


class Publish(Struct, frozen=True):
    """Give the event's incident its final form. The fields are those of an Incident."""

    action: str
    explanation: Sequence[str]
    bad_samples: Sequence[Any] = ()
    stand_ins: Sequence[Any] = ()
    sample_name: str | None = None
    verdict: Verdict | None = None
    for_quarantine: Sequence[tuple[Any, str | None]] = ()
    """The keys and names of the samples that `show --quarantine` is to list."""
    is_about_another: bool = False
    """Whether the sample that is blamed is not the one that the exception had pointed to."""


class Revise(Struct, frozen=True):
    """Correct an incident that is published already, because its recovery has taken another turn."""

    action: str
    explanation: Sequence[str]
    incident: Incident | None = None
    """The default is the incident of the worker's last death."""


class TakeBack(Struct, frozen=True):
    """Correct the incident in which this sample was blamed, because the sample has loaded since."""

    sample: KnownBadSample
    explanation: str


class Refuse(Struct, frozen=True):
    """Make a WorkerError with this text, which belongs to no incident."""

    text: str


class Warn(Struct, frozen=True):
    """Log a line. If it has a topic, only the first line on that topic is logged."""

    text: str
    topic: str | None = None


class NoteInexact(Struct, frozen=True):
    """Tell the user why a new process may not go on exactly as the one before it would have."""

    reason: str


Notice = Publish | Revise | TakeBack | Refuse | Warn | NoteInexact
"""Something that a decision tells the user."""


class Decision(Struct, frozen=True, kw_only=True):
    """What to do about one event."""

    rule: Rule
    action: Action
    notices: tuple[Notice, ...] = ()
    pause: float = 0.0
    """The seconds to wait after a RESTART, a REDO or a PROPAGATE."""
    resume: Resume | None = None
    """For a LAUNCH, how the new process gets to its place."""

    # The task and the worker take on these values.
    attempts: Attempts
    edit: BatchEdit | None
    restart_state: RestartState
    history: History
    bad_samples: BadSampleChanges = BadSampleChanges()
