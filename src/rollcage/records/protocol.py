"""What the training process and a worker say to each other.

A worker is born with a `WorkerConfig` and four descriptors. Its first message is a `Start`; after that it gets
one `Order` for each task and answers each with one `Reply`. Those two cross as plain tuples, which
pickle several times faster than classes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

PrivateStates = dict[str, "bytes | TaskRun | str | None"]
"""The states of a worker's other generators, by name. `private_generators` also keeps in it the tasks that made
them, and the reason if it is incomplete. In a reply it has only the changes, with None for what has gone."""
RandomState = tuple[bytes | None, bytes | None, bytes | None, PrivateStates | None]
"""The states of `random`, NumPy, torch and the private generators. In a reply, None is one that has not changed."""

UNCHANGED: RandomState = (None, None, None, None)
REPLACES_ALL = ""
"""This key marks private states that are complete, rather than changes."""


def updated(state: RandomState, change: RandomState) -> RandomState:
    """Apply the changes that a reply carries to the state from before that reply."""
    private = state[3]
    if change[3] is not None:
        merged = change[3] if private is None or REPLACES_ALL in change[3] else private | change[3]
        private = {name: value for name, value in merged.items() if value is not None}
    return change[0] or state[0], change[1] or state[1], change[2] or state[2], private


@dataclass
class Reachable:
    generators: dict[str, Any] = field(default_factory=dict)
    """By a name such as "Generator at dataset.transform.rng", which is the same in every process of a program."""
    descriptors: set[int] = field(default_factory=set)
    gap: str | None = None
    """Why the search ended early, if it did."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """The user's side of a worker, as it was at `iter(loader)`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    num_workers: int
    drop_last: bool = False
    prefetch_factor: int = 2
    base_seed: int = 0
    shared_seed: int | None = None
    skip_exceptions: tuple[type[Exception], ...] = ()
    always_save: bool = False
    """Whether to take the dataset's `state_dict` after every batch, whatever that costs, and also if it is
    map-style. Otherwise only a stream's is taken, now and then."""
    reachable: Reachable | None = None
    """Under fork these are found once, in the training process, as a search in a worker would copy its pages."""
    max_memory: int | None = None
    checker: Callable[[Any, memoryview], Callable[[Any], bytes]] | None = None
    """For a scan. Given the worker's source and breadcrumbs, it returns what answers a task in place of a batch."""


class Descriptors(NamedTuple):
    """A worker's descriptors."""

    channel: int
    status_page: int
    stderr: int
    parent_pipe: int


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A worker's state between two tasks, as far as it can be carried to another process."""

    random: RandomState
    saved: bytes = b""
    """The `state_dict` of the dataset and of its iterator, where they have one."""
    shared_seed: int | None = None
    position: int = 0
    """How many tasks the iterator had answered. At 0, the checkpoint comes before `iter(dataset)`."""
    digest: int = 0


class Step(NamedTuple):
    """Part of a replay: a task done `times` times, or with no task, the start of an epoch."""

    task: bytes | None
    times: int = 1
    digest: int | None = None
    """What the stream's digest must be afterwards."""
    shared_seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Resume:
    """How a replacement gets to where its predecessor was."""

    checkpoint: Checkpoint | None = None
    """None is the state that a worker is born with."""
    steps: tuple[Step, ...] = ()
    redraw: int = 0
    """As in a Trial, applied after the steps."""
    first_sample: int | None = None
    """The digest of the next sample, if the predecessor took it and died before its first batch."""
    init_worked: bool = False
    """Whether the predecessor's `worker_init_fn` succeeded, so that an error from it now is a failure."""
    random: RandomState = UNCHANGED
    """For a stream, the predecessor's generators as they were after the steps."""
    remakes_generators: bool = True
    """Whether to load again the batches in which the predecessor made private generators."""


class TaskRun(NamedTuple):
    """Tasks that one process did in a row."""

    tasks: tuple[bytes, ...]
    random: RandomState = UNCHANGED
    """The generators as the first began."""
    times: int = 1
    seconds: float = 0.0
    """What it all took."""


StartMode = Literal["usual", "after-use", "clean", "configured", "checked"]
"""How a trial's process comes to be: as the pool's workers do; forked from such a process after that has loaded
a sample; as a new interpreter; as one that is given the settings in the user's modules; or as one with glibc's
heap checks on."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Load some tasks in a fresh process, from a given state, and throw the results away."""

    task_runs: tuple[TaskRun, ...] = ()
    checkpoint: Checkpoint | None = None
    redraw: int = 0
    """If not 0, which other random draws to make than those that follow from the checkpoint and the legs."""
    collate: bool = True
    """Whether to go on from fetching to collating and sending."""
    worker_id: int = 0
    workers: int | None = None
    """What `get_worker_info()` says their number is, if not the loader's."""
    as_main: bool = False
    """Whether `get_worker_info()` is None, as without workers."""
    start_mode: StartMode = "usual"
    shares_files: bool = False
    """Whether inherited files keep the position that they share with other forks, as they do for torch's workers."""
    rounds_until: int = 0
    """If not 0, go round the legs until this many tasks are done."""
    most_seconds: float = math.inf
    most_growth: float = math.inf
    """Past either, the trial ends after the task in hand, as a pass."""
    hang_seconds: float | None = None
    """In place of the pool's limits."""
    about: tuple[bytes, ...] = ()
    """Keys to look up the names of."""
    observe: bool = False
    """Whether to report the files that the dataset's code handles."""
    measure: bool = False
    """Whether to report what the process holds, before the first task and after each."""
    call: Callable[[WorkerConfig], object] | None = None
    """Done instead of any loading, with the dataset as a worker is given it."""

    @classmethod
    def of(cls, task: bytes, times: int = 1, **options: Any) -> Trial:
        """Make a trial that loads one pickled task."""
        return cls(task_runs=(TaskRun((task,), times=times),), **options)


class ResourceUse(NamedTuple):
    anonymous: int
    unshared: int
    open_files: int


@dataclass(frozen=True, kw_only=True)
class Start:
    worker_id: int
    parent_pid: int
    job: Resume | Trial


# Orders: (kind, serial, payload, offsets of slots that are free again, whether to renew the arena).
TASK = 0
TASK_UNFILTERED = 1
"""A task for which `skip_exceptions` is off."""
EPOCH = 2
REWIND = 3
"""After REJECTED a worker drops its orders until this one, so that they can be sent again in order."""

# Replies.
BATCH = 10
ERROR = 11
END = 12
READY = 13
RAISED = 14
DIVERGED = 15
"""A replay gave other data. If the body is True, a loaded position has come back in the following epoch instead."""
OVER_MEMORY = 16
"""The worker is past its memory limit, and waits to be replaced."""
NOTE = 17
"""From a trial: the name of one of its outcome's lists, and an entry. From a worker: a sentence that says why it
may not continue exactly as its predecessor would have."""
LOADED = 18
FIRST_SAMPLE = 19
"""The digest of a stream's first sample, ahead of its batch."""


class Reply(NamedTuple):
    kind: int
    serial: int
    body: Any
    random: RandomState
    saved: bytes | None
    """As in a Checkpoint, or None if this reply does not make one."""
    digest: int
    seconds: float
