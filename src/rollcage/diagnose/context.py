"""All that is known about a failure before any trial: what was seen, and what the process had been given."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollcage.capture.instructions import Instruction
from rollcage.records import messages
from rollcage.records.descriptions import FaultRegion, LoaderDescription, Sender
from rollcage.records.failure import Failure
from rollcage.records.incident import SELF, Incident
from rollcage.records.keys import identity
from rollcage.records.protocol import UNCHANGED, Checkpoint, TaskRun
from rollcage.recovery.blame import BlameResult, Keys
from rollcage.transport.tasks import TaskPickler, is_batch, keys_in, shaped_like


@dataclass(frozen=True, kw_only=True)
class FailureContext:
    incident: Incident
    failure: Failure
    task_runs: Sequence[TaskRun] = ()
    """The process's latest work, oldest first. The last task is the one that was in hand, or would have been next."""
    others: Sequence[bytes] = ()
    """Tasks of other workers, and those that were to come."""
    checkpoint: Checkpoint | None = None
    """The state from which the legs begin."""
    iterable: bool = False
    batched: bool = True
    collates: bool = True
    """False if the job's `collate_fn` is not at hand."""
    workers: int = 0
    start_method: str | None = None
    base_seed: int = 0
    hang_seconds: float | None = None
    samples_loaded: int = 0
    own_file_positions: bool = False
    """Whether each worker had a position of its own in the files that were opened before the fork."""
    blame_result: BlameResult | None = None
    """If recovery has tried the samples in flight already."""
    similar: Sequence[Incident] = field(default_factory=list)
    """Earlier incidents with the same stack. Of their evidence, only the last reading of memory is sure to be left."""
    deaths: int = 1
    """How many there have been with that stack, this one included."""
    target: str | None = None
    """What `rollcage why` was given. None during training."""
    no_trials: str | None = None
    """Why none may be run."""

    def keys(self, task: bytes) -> Keys:
        return keys_in(pickle.loads(task), self.batched)

    def task_of(self, keys: Keys) -> bytes:
        model = pickle.loads(self.task_runs[-1].tasks[-1])
        return TaskPickler().dumps(shaped_like(model, keys) if is_batch(model, self.batched) else keys[0])

    @functools.cached_property
    def batch(self) -> Keys:
        return self.keys(self.task_runs[-1].tasks[-1]) if self.task_runs else []

    @property
    def batch_size(self) -> int:
        return max(1, len(self.batch))

    @property
    def in_flight(self) -> Keys:
        """The sample that was being fetched, else the batch in hand, else nothing."""
        if self.iterable or self.failure.stage in ("init", "idle"):
            return []
        position = self.failure.position
        return self.batch if position is None else self.batch[position : position + 1]

    @functools.cached_property
    def spare_tasks(self) -> list[bytes]:
        """Some hundreds of different ones, for work that is meant to be unremarkable."""
        tasks = [task for task_run in self.task_runs for task in task_run.tasks]
        return list(dict.fromkeys([*self.others, *reversed(tasks[-200:])]))

    def keys_besides(self, keys: Keys) -> Keys:
        """Samples of other batches."""
        unwanted = set(map(identity, keys))
        found = {identity(key): key for task in self.spare_tasks[:32] for key in self.keys(task)}
        return [key for name, key in found.items() if name not in unwanted]

    def recent(self, seconds: float) -> list[TaskRun]:
        """The legs that took at most that long, and the last in any case. For a map-style dataset, a task to each."""
        if self.iterable:
            return list(self.task_runs)
        kept: list[TaskRun] = []
        for task_run in reversed(self.task_runs):
            if (seconds := seconds - task_run.seconds) < 0 and kept:
                break
            kept[:0] = [
                TaskRun((task,), UNCHANGED if at else task_run.random) for at, task in enumerate(task_run.tasks)
            ]
        return kept

    @property
    def blamed(self) -> Keys:
        return self.blame_result.blamed if self.blame_result else []

    @property
    def from_outside(self) -> bool:
        """Whether a signal ended it that may have come from another process."""
        sender = self.incident.sender
        # With no signal, its status went with its parent, and it may as well have exited.
        return sender != SELF and (sender is not None or (self.failure.kind == "killed" and bool(self.failure.signal)))

    @property
    def last_error(self) -> str:
        """What it said as it gave up. Before any other death, the last line may be old and harmless."""
        incident = self.incident
        if incident.kind == "exception":
            return incident.message
        gave_up = incident.kind == "exit" or incident.signal == "SIGABRT"
        return "\n".join(incident.message.splitlines()[-2:]) if gave_up else ""

    @property
    def samples_per_failure(self) -> int:
        return max(self.batch_size, self.samples_loaded // self.deaths)

    @property
    def line(self) -> str:
        """The user's own code that failed, such as "data.py:31"."""
        frame = next(filter(messages.is_users, reversed(self.incident.python_stack)), None)
        return f"{messages.file_name(frame.file)}:{frame.line}" if frame else "the dataset's code"

    @property
    def library(self) -> str | None:
        """Such as "libavcodec.so.58 (av 12.0)"."""
        name, package = os.path.basename(self.incident.library or ""), self.incident.package
        if not name or name.startswith(("_ctypes", "libffi")):  # Those only do what they are told.
            return None
        return f"{name} ({package})" if package else name

    @property
    def loader(self) -> str:
        description = LoaderDescription.parse(self.incident.loader)
        return f"the loader at {description.built_at}" if description.has_line else "the loader"

    @property
    def fault_region(self) -> FaultRegion:
        return FaultRegion.parse(self.incident.fault_region)

    @property
    def instruction(self) -> Instruction | None:
        return None if self.incident.instruction is None else Instruction.parse(self.incident.instruction)

    def option(self, name: str, value: object, in_python: str | None = None) -> str:
        """How to set a field of Policy, both ways."""
        flag = f"--{name.replace('_', '-')} {value}"
        return f"run with `rollcage run {flag}`, or give {self.loader} policy=Policy({name}={in_python or repr(value)})"

    def command(self, budget: float) -> str:
        """The one that investigates this incident for longer."""
        command = f"rollcage why {self.target or 'FILE.py:NAME'} --incident {self.incident.id} --budget {budget:.0f}"
        return f"`{command}`" + ("" if self.target else ", where NAME is the loader or a function that returns it")


def stack_of(incident: Incident) -> tuple[object, ...]:
    """Equal for incidents that one verdict can cover. Ranks may each have their own copy of a library."""
    frame = incident.python_stack[-1] if incident.python_stack else None
    if incident.kind == "killed":  # It lands anywhere.
        return incident.loader, incident.signal, Sender.parse(incident.sender).name
    # A busy hang is caught anywhere in its loop.
    place = (frame and (frame.file, frame.function if incident.kind == "hang" else frame.line),)
    files = incident.fault_file if incident.signal == "SIGBUS" else None, incident.blocked_on
    function = None if incident.kind == "hang" else incident.library_function
    return incident.loader, messages.manner(incident), incident.stage, function, *place, *files
