"""The states of workers and tasks. docs/architecture.md lists which state may follow which.

A worker is one of the loader's `num_workers` roles. Its tasks and its history outlast the processes that fill the
role, and it knows nothing about those. Only their own methods assign the fields of a worker or a task.
"""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollcage.records import protocol
from rollcage.records.incident import Incident
from rollcage.records.protocol import BATCH, END, UNCHANGED, Checkpoint, Reply, TaskRun
from rollcage.recovery.batch_edit import BatchEdit
from rollcage.recovery.decisions import Attempts, RestartState
from rollcage.recovery.events import Interruption
from rollcage.recovery.history import History, MapHistory, RecentTasks
from rollcage.recovery.outages import SURVEYED


class WorkerState(enum.Enum):
    STARTING = "Its process has not answered a task yet, and may be replaying."
    RUNNING = "Its process answers tasks."
    INTERRUPTED = "An event awaits a decision, and nothing is read or sent."
    PAUSED = "Its process has dropped its tasks. It gets them again when it has one and its pause is over."
    DOWN = "It has no process. It gets one when it has a task and its pause is over."
    FAILED = "A WorkerError waits for its turn in the order of the batches."


class TaskState(enum.Enum):
    PENDING = "It awaits its reply. Its worker's process has it while that worker is STARTING or RUNNING."
    DONE = "It holds its reply, and the worker's history after that reply."
    DROPPED = "Every sample of it was skipped."
    FAILED = "It holds an exception for the training loop."


# Looking a member up in its class takes as long as a call, and these are needed for every batch.
_STARTING, _RUNNING = WorkerState.STARTING, WorkerState.RUNNING
PENDING, _DONE = TaskState.PENDING, TaskState.DONE
_NO_ATTEMPTS = Attempts()

PINNING = 100
"""In place of `protocol.BATCH`, the result of a task whose batch a thread is pinning. Its body is a future."""


@dataclass(slots=True, eq=False)
class Task:
    """One request to a worker and, once it is finished, the result."""

    worker_id: int
    serial: int
    kind: int
    """This is TASK, TASK_EDITED, TASK_UNFILTERED or EPOCH of `protocol`."""
    payload: Any
    """The pickled keys, or for the start of an epoch, the shared seed."""
    number: int | None = None
    """The batch's place in the epoch. It is None for the start of an epoch."""
    origin: Any = None
    """Which step of the sampler gave the keys. Only a loader whose state can be saved notes that."""
    edit: BatchEdit | None = None
    own_payload: bytes | None = None
    """If the edit has stand-ins, this has the keys without them. Searches replay this, so as not to blame our doing."""
    attempts: Attempts = _NO_ATTEMPTS
    state: TaskState = PENDING
    result: int | None = None
    """The kind of its reply, if it is DONE."""
    body: Any = None
    history: History | None = None

    def note_attempts(self, attempts: Attempts) -> None:
        self.attempts = attempts

    def apply_edit(self, edit: BatchEdit, payload: bytes, own_payload: bytes | None = None) -> None:
        self.edit, self.payload, self.own_payload = edit, payload, own_payload
        if self.kind == protocol.TASK and edit.bad:
            self.kind = protocol.TASK_EDITED

    def let_exceptions_through(self) -> None:
        self.kind = protocol.TASK_UNFILTERED

    def finish(self, state: TaskState, result: int | None = None, body: Any = None) -> None:
        self.state, self.result, self.body = state, result, body

    def begin_pinning(self, future: Any) -> None:
        self.result, self.body = PINNING, future

    def take_body(self) -> Any:
        """Return the body and forget it, so that a task which is still referred to keeps no batch alive."""
        body, self.body = self.body, None
        return body


class Worker:
    """One worker's state, its unanswered tasks and its history."""

    def __init__(
        self, worker_id: int, history: History, restart_state: RestartState, last_good: bytes | None = None
    ) -> None:
        self.id = worker_id
        self.state = WorkerState.DOWN
        self.tasks: deque[Task] = deque()
        """The tasks that it has not answered yet, oldest first."""
        self.history = history
        self._is_map_style = isinstance(history, MapHistory)
        self.recent = RecentTasks()
        self.restart_state = restart_state
        self.interruption: Interruption | None = None
        """The event that awaits a decision while it is INTERRUPTED."""
        self.restart_at = 0.0
        self.has_made_room = False
        """Whether its last process was ended only because a trial needed its id."""
        self.open_incident: Incident | None = None
        """The published incident of its last death, until a new process has answered a task."""

        self.last_good = last_good
        """The payload of the last batch that it made."""
        self._earlier: list[bytes] = []
        """The payloads of the last batches that its earlier processes made."""
        self.seconds = 0.0
        """How long that batch took."""
        self.made = 0
        """How many batches its present process has made."""
        self.made_since: tuple[int, int | None] = (0, None)
        """The epoch and the number of the first of those batches."""

        self.load = 0
        """How many of its tasks the training loop has yet to take."""
        self.is_active = True
        """Whether the training loop has yet to reach the end of its stream."""
        self.taken_history = history
        """Its history after the last task that the training loop took."""
        self.taken_batch = last_good
        """The payload of the last batch that the training loop took from it."""
        self._taken_serial = 0

        self.stuck_on: Task | None = None
        """A slow task, behind which no other is to be queued."""
        self._withdrawn: dict[int, Any] = {}
        """The payloads of the tasks that were moved to other workers, by their serial numbers here."""

    @property
    def is_working(self) -> bool:
        return self.state is _RUNNING or self.state is _STARTING

    @property
    def awaits_restart(self) -> bool:
        """Whether it has tasks that no process is working on, and only its pause stands in the way."""
        return bool(self.tasks) and (self.state is WorkerState.DOWN or self.state is WorkerState.PAUSED)

    @property
    def is_failing(self) -> bool:
        """Whether it has failed for good, or every sample has failed in its last trials."""
        return self.state is WorkerState.FAILED or (bool(self.tasks) and self.tasks[0].attempts.everything_fails)

    # Tasks come and go.

    def add(self, task: Task) -> bool:
        """Take on a new task. Returns whether it is to be sent to the process now."""
        self.load += 1
        if task.state is not PENDING:
            return False
        if self.history.exhausted and task.kind != protocol.EPOCH:
            task.finish(_DONE, END)
            return False
        self.tasks.append(task)
        return self.state is _RUNNING or self.state is _STARTING

    def accept(self, reply: Reply, epoch: int) -> Task | None:
        """Finish the oldest task with the reply, and return that task. Returns None if the reply is to another."""
        tasks = self.tasks
        if not tasks or tasks[0].serial != reply.serial:
            return None
        if self.state is _STARTING or self._withdrawn:
            self._note_answer(reply)
        task, kind, history = tasks.popleft(), reply.kind, self.history
        task.history = self.history = history.after(reply, task.payload)
        task.state, task.result, task.body = _DONE, kind, reply.body
        if kind == BATCH:
            if self._is_map_style:
                self.recent.add(task.own_payload or task.payload, history.random, reply.seconds)
            self.last_good, self.seconds = task.payload, reply.seconds
            if not self.made:
                self.made_since = epoch, task.number
            self.made += 1
        elif kind == END:
            while tasks:
                tasks.popleft().finish(_DONE, END)
        return task

    def accept_exception(self, reply: Reply) -> bool:
        """Note that the oldest task has raised a listed exception. Returns False if the reply is to another."""
        if is_expected := bool(self.tasks) and self.tasks[0].serial == reply.serial:
            self._note_answer(reply)
        return is_expected

    def _note_answer(self, reply: Reply) -> None:
        if self.state is _STARTING:  # The process has now proved that it works.
            self.state, self.open_incident = _RUNNING, None
            self.restart_state = replace(self.restart_state, seeds_have_changed=False)
        # Replies come in order, so the process has passed over the earlier ones.
        self._withdrawn = {serial: task for serial, task in self._withdrawn.items() if serial > reply.serial}

    def note_first_sample(self, digest: int) -> None:
        if not isinstance(self.history, MapHistory):
            self.history = replace(self.history, first_sample=digest)

    def note_seed(self, place: str, number: int, seed: int) -> None:
        if not isinstance(self.history, MapHistory):
            self.history = replace(self.history, log=self.history.log.with_seed(place, number, seed))

    def note_standby(self, pid: int) -> None:
        if not isinstance(self.history, MapHistory):
            self.history = self.history.with_standby(pid)

    def settle(self, task: Task, error: Exception | None = None) -> None:
        """Finish a task without a process. It fails with the error or, if there is none, is dropped."""
        task.finish(TaskState.DROPPED if error is None else TaskState.FAILED, body=error)
        if task in self.tasks:
            self.tasks.remove(task)

    def hand_over(self, task: Task) -> None:
        """Note that the training loop takes this finished task."""
        self.load -= 1
        # A task that was moved here may be taken before those that this worker had finished earlier.
        if task.history is not None and task.serial > self._taken_serial:
            self.taken_history, self._taken_serial = task.history, task.serial
        if task.result == BATCH or task.result == PINNING:
            self.taken_batch = task.payload

    def set_active(self, is_active: bool) -> None:
        self.is_active = is_active

    # Tasks move away from a slow worker, where their order does not matter.

    @property
    def has_only_plain_tasks_waiting(self) -> bool:
        waiting = list(self.tasks)[1:]
        return all(task.kind == protocol.TASK and not task.edit and task.attempts is _NO_ATTEMPTS for task in waiting)

    def withdraw_waiting(self) -> list[Task]:
        """Give up the tasks behind the one in hand, which its process has been told to pass over."""
        slow, *waiting = self.tasks
        self.stuck_on, self.tasks = slow, deque([slow])
        self._withdrawn |= {task.serial: task.payload for task in waiting}
        self.load -= len(waiting)
        return waiting

    def adopt(self, task: Task, serial: int) -> None:
        """Take on a task that another worker has given up."""
        task.worker_id, task.serial = self.id, serial
        self.add(task)

    def accept_withdrawn(self, reply: Reply) -> bool:
        """Note a reply to a task that the process had begun before it was withdrawn. Returns False for any other."""
        if (payload := self._withdrawn.pop(reply.serial, None)) is None:
            return False
        if reply.kind == BATCH:
            self.recent.add(payload, self.history.random, reply.seconds)
        if reply.kind != protocol.RAISED:
            self.history = self.history.after(reply, payload)
        return True

    # Processes come and go.

    def start(self) -> None:
        """Note that a new process has been launched, and is sent all the tasks."""
        self._earlier, self.made, self.recent = self.latest_batches(), 0, RecentTasks()
        self.has_made_room = False
        self._become(_STARTING)

    def leave_process(self, makes_room: bool) -> None:
        """Note that its living process is ended. The next starts from its history, and not from a saved state."""
        self.has_made_room = makes_room
        self.restart_state = replace(self.restart_state, plans=(), from_saved_state=False)

    def interrupt(self, event: Interruption) -> None:
        self._become(WorkerState.INTERRUPTED)
        self.interruption = event

    def go_on(self) -> None:
        """Note that the same process is sent all the tasks again."""
        self._become(_RUNNING)

    def pause(self, until: float) -> None:
        self._become(WorkerState.PAUSED)
        self.restart_at = until

    def go_down(self, restart_at: float = 0.0) -> None:
        self._become(WorkerState.DOWN)
        self.restart_at = restart_at

    def fail(self, task: Task, error: Exception) -> None:
        """Give up. The training loop gets the error at this task's turn, after every batch that comes before it."""
        self.settle(task, error)
        self._become(WorkerState.FAILED)
        self.open_incident = None

    def _become(self, state: WorkerState) -> None:
        self.state, self.interruption = state, None

    def note_restart_state(self, restart_state: RestartState, history: History) -> None:
        self.restart_state, self.history = restart_state, history

    def note_incident(self, incident: Incident | None) -> None:
        self.open_incident = incident

    # An investigation replays what the worker has done.

    def latest_batches(self) -> list[bytes]:
        """Return the payloads of the last batches that it has made, in whichever process."""
        return [*self._earlier, *self.recent.latest()][-SURVEYED:] or list(filter(None, [self.last_good]))

    def batch_payloads(self) -> list[bytes]:
        """Return the payloads of the batches that it has yet to make, without any stand-ins."""
        return [task.own_payload or task.payload for task in self.tasks if task.number is not None]

    def lead_up(self) -> tuple[Checkpoint | None, list[TaskRun]]:
        """Return a state, and the tasks that lead from there to the end of the one in hand."""
        in_hand = (task.payload for task in self.tasks if task.number is not None)
        task, history = next(in_hand, self.last_good), self.history
        if isinstance(history, MapHistory):
            checkpoint = Checkpoint(random=UNCHANGED, saved=history.for_trials().saved)
            return checkpoint, [*self.recent.runs(), *([] if task is None else [TaskRun((task,), history.random)])]
        return history.start, [] if task is None else [
            TaskRun((task,), UNCHANGED, history.position + 1, history.seconds)
        ]
