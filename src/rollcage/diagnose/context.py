"""Holds all that is known about a failure before any trial is run."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from rollcage.capture.instructions import Instruction
from rollcage.records import messages
from rollcage.records.descriptions import FaultRegion, LoaderDescription, Sender
from rollcage.records.failure import Failure
from rollcage.records.incident import SELF, Incident
from rollcage.records.keys import identity
from rollcage.records.protocol import UNCHANGED, Checkpoint, TaskRun
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import BlameResult, Keys
from rollcage.transport.tasks import TaskPickler, keys_in, seed_in


@dataclass(frozen=True, kw_only=True)
class FailureContext:
    """Describes one failure: what was seen of it, and what work the process had been given."""

    incident: Incident
    failure: Failure
    task_runs: Sequence[TaskRun] = ()
    """This is the process's latest work, oldest first. The last task was being loaded, or would have been next."""
    others: Sequence[bytes] = ()
    """These are the tasks of other workers, and those that were still to come."""
    checkpoint: Checkpoint | None = None
    """The first of `task_runs` begins from this state."""
    iterable: bool = False
    batched: bool = True
    collates: bool = True
    """This is False if the job's `collate_fn` is not available."""
    workers: int = 0
    start_method: str | None = None
    base_seed: int = 0
    hang_seconds: float | None = None
    samples_loaded: int = 0
    own_file_positions: bool = False
    """This says whether each worker had a position of its own in the files that were opened before the fork."""
    blame_result: BlameResult | None = None
    """This is set if recovery has already tested the samples that were being loaded."""
    similar: Sequence[Incident] = field(default_factory=list)
    """These are earlier incidents with the same stack.

    Of their evidence, only the last memory reading is sure to be kept.
    """
    deaths: int = 1
    """This counts the deaths with that stack, including this one."""
    target: str | None = None
    """This is what `rollcage why` was given. It is None during training."""
    no_trials: str | None = None
    """If no trial may be run, this says why."""

    def keys(self, task: bytes) -> Keys:
        return keys_in(pickle.loads(task), self.batched)

    def task_of(self, keys: Keys) -> bytes:
        """Return a pickled task for these keys, in the kind of container that the sampler uses."""
        return TaskPickler().dumps_like(self.task_runs[-1].tasks[-1], keys, self.batched)

    @functools.cached_property
    def batch(self) -> Keys:
        """Return the keys of the last task."""
        return self.keys(self.task_runs[-1].tasks[-1]) if self.task_runs else []

    @property
    def seeds_batches(self) -> bool:
        return bool(self.task_runs) and seed_in(self.task_runs[-1].tasks[-1]) is not None

    @property
    def batch_size(self) -> int:
        return max(1, len(self.batch))

    @property
    def in_flight(self) -> Keys:
        """Return the keys being loaded at the failure: one sample if that is known, or else the batch, or else none."""
        if self.iterable or self.failure.is_outside_tasks:
            return []
        position = self.failure.position
        return self.batch if position is None else self.batch[position : position + 1]

    def item_at(self, place: tuple[int, int | None]) -> int:
        """Return how many items of a stream come before a place, which is a task counted from 1 and a position."""
        return max(0, place[0] - 1) * self.batch_size + (place[1] or 0)

    @functools.cached_property
    def spare_tasks(self) -> list[bytes]:
        """Return up to some hundreds of different tasks, for trials that need ordinary work."""
        tasks = [task for task_run in self.task_runs for task in task_run.tasks]
        return list(dict.fromkeys([*self.others, *reversed(tasks[-200:])]))

    def keys_besides(self, keys: Keys) -> Keys:
        """Return keys from the spare tasks, other than these."""
        unwanted = set(map(identity, keys))
        found = {identity(key): key for task in self.spare_tasks[:32] for key in self.keys(task)}
        return [key for name, key in found.items() if name not in unwanted]

    def recent(self, seconds: float) -> list[TaskRun]:
        """Return the latest task runs that together took at most that long, and the last one in any case.

        For a map-style dataset, they are split so that each has one task.
        """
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
        """Return whether the process was ended by a signal that may have come from another process."""
        sender = self.incident.sender
        # If no signal is known, the status was lost with the process's parent, and it may just as well have exited.
        return sender != SELF and (sender is not None or (self.failure.kind == "killed" and bool(self.failure.signal)))

    @property
    def last_error(self) -> str:
        """Return the exception's message, or the end of standard error if the process exited or aborted.

        After any other death this is empty, because the last line may be old and harmless.
        """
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
        """Return the place in the user's own code that failed, such as "data.py:31"."""
        return messages.users_line(self.incident) or "the dataset's code"

    @property
    def library(self) -> str | None:
        """Return the native library at fault, such as "libavcodec.so.58 (av 12.0)"."""
        return messages.library_at_fault(self.incident)

    @property
    def loader(self) -> str:
        """Return words for the loader, such as "the loader at train.py:12"."""
        description = LoaderDescription.parse(self.incident.loader)
        return f"the loader at {description.built_at}" if description.has_line else "the loader"

    @property
    def fault_region(self) -> FaultRegion:
        return FaultRegion.parse(self.incident.fault_region)

    @property
    def instruction(self) -> Instruction | None:
        return None if self.incident.instruction is None else Instruction.parse(self.incident.instruction)

    def with_own_trials(self, verdict: Verdict) -> Verdict:
        """Return another incident's verdict, with this incident's blame test as its evidence."""
        assert self.blame_result is not None
        text, trials = self.blame_result.text, self.blame_result.trial_counts()
        return msgspec.structs.replace(verdict, evidence=[text], trials=trials, fix_confirmed=False)

    def option(self, name: str, value: object, in_python: str | None = None) -> str:
        """Return advice on how to set a field of Policy, both on the command line and in Python."""
        flag = f"--{name.replace('_', '-')} {value}"
        return f"run with `rollcage run {flag}`, or give {self.loader} policy=Policy({name}={in_python or repr(value)})"

    def command(self, budget: float) -> str:
        """Return the command that investigates this incident with another budget."""
        command = f"rollcage why {self.target or 'FILE.py:NAME'} --incident {self.incident.id} --budget {budget:.0f}"
        return f"`{command}`" + ("" if self.target else ", where NAME is the loader or a function that returns it")


def group_key(incident: Incident) -> tuple[object, ...]:
    """Return a key that is equal for incidents that one verdict can cover.

    It leaves out the library's path, because each rank may have its own copy.
    """
    frame = incident.python_stack[-1] if incident.python_stack else None
    if incident.kind == "killed":  # A kill can come at any place in the code.
        return incident.loader, incident.signal, Sender.parse(incident.sender).name
    # A busy hang is caught anywhere in its loop.
    place = (frame and (frame.file, frame.function if incident.kind == "hang" else frame.line),)
    files = incident.fault_file if incident.signal == "SIGBUS" else None, incident.blocked_on
    function = None if incident.kind == "hang" else incident.library_function
    return incident.loader, messages.manner(incident), incident.stage, function, *place, *files
