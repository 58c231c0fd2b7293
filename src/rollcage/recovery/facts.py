"""Everything that a decision may depend on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rollcage.records.policy import Policy
from rollcage.recovery.bad_samples import EpochBadSamples
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.blame import Keys
from rollcage.recovery.decisions import Action, Attempts, Decision, Notice, RestartState, Rule
from rollcage.recovery.events import Event
from rollcage.recovery.history import History, MapHistory
from rollcage.recovery.questions import Answers


class TaskFacts(Struct, frozen=True, kw_only=True):
    """The task that the event is about. Unless that is `Sending`, it is the worker's oldest unanswered one."""

    serial: int | None = None
    """It is None if the worker has no task."""
    starts_epoch: bool = False
    edit: BatchEdit | None = None
    """The task's keys and rows. It is None for a stream, the start of an epoch, and events not about samples."""
    attempts: Attempts = Attempts()


class WorkerFacts(Struct, frozen=True, kw_only=True):
    """The worker that the event is about."""

    id: int = 0
    history: History = MapHistory()
    restart_state: RestartState = RestartState()
    is_needed_next: bool = True
    """Whether it has the oldest task that the training loop has not taken."""
    holds_cuda_batches: bool = False
    """Whether the training loop has yet to take batches that last only as long as the worker's process."""
    is_outdated_fork: bool = False
    """Whether its process was forked, and the loader has since changed to new interpreters."""
    has_made_a_batch: bool = False
    made: int = 0
    """How many batches its present process has made."""
    made_since: tuple[int, int | None] = (0, None)
    """The epoch and the number of the first of those batches."""


class OtherSamples(Struct, frozen=True, kw_only=True):
    """The keys that are at hand for ruling out an outage."""

    loaded: Sequence[Any] = ()
    """These have been loaded lately. The latest is first."""
    coming: Sequence[Any] = ()
    """These are in the other unanswered tasks, in the sampler's order."""
    elsewhere: Sequence[Any] = ()
    """These come from all over the dataset, if the sampler's keys are known."""


class LoaderFacts(Struct, frozen=True, kw_only=True):
    """The loader, its epoch, and what its other workers have done."""

    bad_samples: EpochBadSamples
    epoch: int = 0
    shuffles: bool = False
    epoch_size: Callable[[], int | None]
    """This gives the number of samples in an epoch, if that is known. It asks the user's sampler, which may have side
    effects, so it is a function that only the rules which need the number call."""
    tasks_in_epoch: int = 0
    """How many tasks the sampler has given so far."""
    batches: int = 0
    """How many the training loop has had, in all epochs."""
    loaded_batches: Sequence[Keys] = ()
    """The keys of the last batches of a few workers, starting with this one."""
    neighbours: Sequence[Keys] = ()
    """With `seeding="batch"`, the batches around the task's. Stand-ins from those do not depend on timing."""
    spare_keys: Sequence[Any] = ()
    """Samples that are expected to load, as they have in a trial."""
    coming_batches: Sequence[Keys] = ()
    """The keys of a few tasks that have not been answered yet."""
    other_samples: Callable[[], OtherSamples] = OtherSamples
    """Gathering these takes time, so it is done only for trials."""
    now: float = 0.0
    """The time, by a monotonic clock."""
    built_at: float = 0.0
    """When the loader was made, by that clock."""
    left_out: int = 0
    """How many times a sample has been left out, in all epochs."""
    has_routine: bool = False
    """Whether the sample loop may blame samples by itself."""
    has_had_a_death: bool = False
    """Whether a worker of this loader had died before this event."""
    has_made_a_batch: bool = False
    """Whether any worker of this iterator has."""
    has_failing_worker: bool = False
    """Whether some worker has failed for good, or every sample has failed in its trials."""
    replay_has_matched: bool = False
    replay_has_diverged: bool = False
    forks: bool = False
    has_renewed_template: bool = False
    in_process_group: bool = False
    unrecoverable: str | None = None
    """Why no new process can take a worker's place in this stream, if that is known."""
    seconds_left: float | None = None
    """How long the other ranks can still wait, if there are any."""


class Facts(Struct, frozen=True, kw_only=True):
    """The whole input of `decide`."""

    event: Event
    policy: Policy
    task: TaskFacts
    worker: WorkerFacts = WorkerFacts()
    loader: LoaderFacts
    answers: Answers = Answers()

    @property
    def edit(self) -> BatchEdit:
        """The task's edit, for the rules that apply only to a task with keys."""
        assert self.task.edit is not None
        return self.task.edit

    # A rule works on a copy of the facts, and `decision` hands on what it has changed in the task and the worker.

    def with_edit(self, edit: BatchEdit) -> Facts:
        return replace(self, task=replace(self.task, edit=edit))

    def with_attempts(self, **changes: Any) -> Facts:
        return replace(self, task=replace(self.task, attempts=replace(self.task.attempts, **changes)))

    def with_restart_state(self, **changes: Any) -> Facts:
        return replace(self, worker=replace(self.worker, restart_state=replace(self.worker.restart_state, **changes)))

    def with_history(self, history: History) -> Facts:
        return replace(self, worker=replace(self.worker, history=history))

    def without_standbys(self) -> Facts:
        """Return the facts with the standby copies of a stream's worker given up."""
        history = self.worker.history
        return self if isinstance(history, MapHistory) else self.with_history(replace(history, standbys=()))

    def at(self, now: float) -> Facts:
        """Return the facts at a later time, as after trials."""
        return replace(self, loader=replace(self.loader, now=now))

    def with_answers(self, **answers: Any) -> Facts:
        return replace(self, answers=replace(self.answers, **answers))

    def after(self, decision: Decision) -> Facts:
        """Return the facts to decide again from, after a CHECK_AGAIN."""
        return replace(self, task=replace(self.task, edit=decision.edit, attempts=decision.attempts))

    def decision(self, rule: Rule, action: Action, *notices: Notice, **fields: Any) -> Decision:
        return Decision(
            rule=rule,
            action=action,
            notices=notices,
            attempts=self.task.attempts,
            edit=self.task.edit,
            restart_state=self.worker.restart_state,
            history=self.worker.history,
            **fields,
        )
