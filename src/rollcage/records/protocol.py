"""Defines the messages between the training process and a worker.

A worker starts with a `WorkerConfig` and four descriptors. Its first message is a `Start`. After that it gets one order
for each task, and answers each with one `Reply`. Orders and replies are sent as plain tuples, which pickle several
times faster than classes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rollcage.records.damage import Guard
from rollcage.records.streams import RecordCopy, RecordPlace, StreamLog

PrivateStates = dict[str, "bytes | TaskRun | str | None"]
"""This maps names to the states of a worker's private generators. `private_generators` also keeps in it the tasks
that made them, and the reason if it is incomplete. A reply has only the changes, with None for a generator that has
gone."""
RandomState = tuple[bytes | None, bytes | None, bytes | None, PrivateStates | None]
"""This holds the states of `random`, NumPy, torch and the private generators. In a reply, None means no change."""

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
    """Lists the random generators and open files that a search of the user's objects has found."""

    generators: dict[str, Any] = field(default_factory=dict)
    """Each has a name such as "Generator at dataset.transform.rng", which is the same in every process of a program."""
    descriptors: set[int] = field(default_factory=set)
    incomplete_because: str | None = None
    """This says why the search ended early, if it did."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """Holds the user's dataset, functions and settings for a worker, as they were at `iter(loader)`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    num_workers: int
    """Under `max_workers` this is the most that there can be, as `get_worker_info()` reports it."""
    drop_last: bool = False
    prefetch_factor: int = 2
    base_seed: int = 0
    shared_seed: int | None = None
    skip_exceptions: tuple[type[Exception], ...] = ()
    retry_exceptions: tuple[type[Exception], ...] = ()
    record_pauses: tuple[float, ...] | None = None
    """If a stream may leave out bad records, these are the seconds before each retry of one that raises."""
    replaces_records: bool = False
    """If this is true, another record takes the place of a bad one, so that the stream keeps its length."""
    quarantined_records: frozenset[str] = frozenset()
    in_process_group: bool = False
    unrecoverable: str | None = None
    """This says why no new process can take a worker's place in this stream, if that is known."""
    always_save: bool = False
    """If this is true, the dataset's `state_dict` is taken after every batch, whatever that costs, and also if the
    dataset is map-style. Otherwise only a stream's is taken, now and then."""
    reachable: Reachable | None = None
    """Under fork the search runs once, in the training process, because in a worker it would copy the shared pages."""
    max_memory: int | Literal["auto"] | None = None
    state_request: Any = None
    """A library's loader that keeps checkpoints of its own sets this to a `StateRequest`."""
    checker: Callable[[Any, memoryview], Callable[[Any], bytes]] | None = None
    """A scan sets this. It is called with the worker's fetcher and status page, and returns the function that
    answers each task in place of making a batch."""
    guard: Guard | None = None
    """A scan with guard pages sets this, so that its trials have them too."""
    reports_opening: bool = False
    """If this is true, a stream's worker sends checksums of its first records, by which duplicates are noticed."""
    takes_bulk_orders: bool = False
    """If this is true, the worker of a stream says when it turns out to be quick."""
    can_seed_batches: bool = False
    """If this is false, `seeding="batch"` would have no effect on this loader."""
    seeds_batches: bool = False
    """If this is true, every task has a seed, and so no generator's state has to be carried over."""

    @property
    def users_parts(self) -> dict[str, Any]:
        """Return the user's objects that a worker runs, by the names of their fields."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "worker_init_fn": self.worker_init_fn}


class Descriptors(NamedTuple):
    """Holds the four file descriptors that a worker starts with."""

    channel: int
    status_page: int
    stderr: int
    parent_pipe: int


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Holds a worker's state between two tasks, as far as that can be carried to another process."""

    random: RandomState
    saved: bytes = b""
    """This is the `state_dict` of the dataset and of its iterator, where they have one."""
    shared_seed: int | None = None
    position: int = 0
    """This counts the tasks that the iterator had answered. At 0, the checkpoint comes before `iter(dataset)`."""
    digest: int = 0


class Step(NamedTuple):
    """Describes one step of a replay. It does a task `times` times, or starts an epoch if it has no task."""

    task: bytes | None
    times: int = 1
    digest: int | None = None
    """The stream's digest must have this value after the step."""
    shared_seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class Resume:
    """Tells a replacement process how to reach the state that its predecessor had."""

    checkpoint: Checkpoint | None = None
    """None stands for the state that a new worker starts in."""
    steps: tuple[Step, ...] = ()
    redraw: int = 0
    """This has the same meaning as in a Trial, and is applied after the steps."""
    first_sample: int | None = None
    """This is the digest of the next sample, if the predecessor took that and died before its first batch."""
    init_worked: bool = False
    """This is true if the predecessor's `worker_init_fn` succeeded, so that an error from it now is a failure."""
    random: RandomState = UNCHANGED
    """For a stream, this holds the predecessor's generators as they were after the steps."""
    remakes_generators: bool = True
    """If this is true, the batches in which the predecessor made private generators are loaded again."""
    log: StreamLog = field(default_factory=StreamLog)
    standby: int | None = None
    """If this is set, the process is a fork of the standby copy with this pid, and goes on from where that is."""
    is_test: bool = False
    """If this is true, the process only reports whether its steps have matched."""
    watches_files: bool = False
    """If this is true, the process notes which file the stream is at during its first task."""
    collect: tuple[RecordPlace, int] | None = None
    """If this is set, the process only sends copies of a record and its neighbours. The number is its task's place."""


class TaskRun(NamedTuple):
    """Describes tasks that one process did in a row."""

    tasks: tuple[bytes, ...]
    random: RandomState = UNCHANGED
    """This is the state of the generators when the first task began."""
    times: int = 1
    seconds: float = 0.0
    """This is the time that the whole run took."""


StartMode = Literal["usual", "after-use", "used", "clean", "configured"]
"""This says how a trial's process starts. With "usual" it starts as the pool's workers do. With "after-use" it is
forked from such a process after that has loaded a sample, and "used" is the same without that fork. With "clean" it is
a new interpreter. "configured" is a new interpreter that is given the settings in the user's modules."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Tells a fresh process to load some tasks from a given state, and to discard the results."""

    task_runs: tuple[TaskRun, ...] = ()
    checkpoint: Checkpoint | None = None
    redraw: int = 0
    """Any value but 0 selects other random draws than those that follow from the checkpoint and the task runs."""
    collate: bool = True
    """If this is true, the trial goes on from fetching to collating and sending."""
    passes_exceptions: bool = False
    """If this is true, the trial reports a task's exception and goes on to the next task."""
    worker_id: int = 0
    workers: int | None = None
    """If this is set, `get_worker_info()` reports it as the number of workers in place of the loader's."""
    as_main: bool = False
    """If this is true, `get_worker_info()` returns None, as it does without workers."""
    start_mode: StartMode = "usual"
    guard: Guard | None = None
    """If this is set, the trial has guard pages, and its crash comes with the evidence that a worker's would."""
    shares_files: bool = False
    """If this is true, inherited files keep the position that they share with other forks, as in torch's workers."""
    rounds_until: int = 0
    """Unless this is 0, the task runs are repeated until this many tasks are done."""
    most_seconds: float = math.inf
    most_growth: float = math.inf
    """Past either of these two limits, the trial finishes its current task and counts as passed."""
    hang_seconds: float | None = None
    """If this is set, it replaces the pool's limits for a hang."""
    about: tuple[bytes, ...] = ()
    """The trial looks up the names of the samples with these keys."""
    observe: bool = False
    """If this is true, the trial reports the files that the dataset's code handles."""
    measure: bool = False
    """If this is true, the trial reports its `ResourceUse` before the first task and after each one."""
    checksums: bool = False
    """If this is true, the trial reports a checksum of each batch, or of each sample if it does not collate."""
    records: tuple[RecordCopy, ...] = ()
    """If there are any, the trial opens the stream and sends only these through it, in place of doing tasks."""
    avoided: frozenset[tuple[int, str]] = frozenset()
    """Such a trial passes over these records of other steps. Each has its step and its name as in a `RecordPlace`."""
    log: StreamLog = field(default_factory=StreamLog)
    call: Callable[[WorkerConfig], object] | None = None
    """If this is set, the trial loads nothing. It calls this function with the dataset as a worker is given it."""
    watcher: Callable[[WorkerConfig], Iterator[object]] | None = None
    """If this is set, the iterator that it returns is advanced before each task, and the trial ends when that does.
    Anything but None that it yields is an answer, and lets no task be done."""

    @classmethod
    def of(cls, task: bytes, times: int = 1, **options: Any) -> Trial:
        """Make a trial that loads one pickled task."""
        return cls(task_runs=(TaskRun((task,), times=times),), **options)


class ResourceUse(NamedTuple):
    """Gives a process's anonymous and unshared memory, in bytes, and its number of open files."""

    anonymous: int
    unshared: int
    open_files: int
    mapped: dict[str, int]
    """This has the sizes that `ulimit -v` and `ulimit -d` apply to, under their names in an incident's resources."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """Tells a new process who it is, and whether to work for the loader or to run a trial."""

    worker_id: int
    parent_pid: int
    job: Resume | Trial


# These are the kinds of order. An order is a tuple of its kind, a serial number, a payload, the offsets of the slots
# that are free again, and whether to renew the arena.
TASK = 0
TASK_UNFILTERED = 1
"""This orders a task whose exception is to reach the training loop. One that has just raised is not loaded again."""
EPOCH = 2
REWIND = 3
"""After it has replied RAISED, a worker drops its orders until this one, so that they can be sent again in order."""
TASK_EDITED = 4
"""This orders a task that has had samples left out, so that the worker leaves out no more by itself."""
ROUTINE = 5
"""This gives a worker the permission to blame samples by itself, or with None, ends that."""
RECHECK = 6
"""This has a worker load samples again that were blamed for exceptions. Each is given as a task."""
TASKS = 7
"""This orders many tasks of a quick stream. It has their serial numbers, and the payload that they all have."""
GO_ON = 8
"""This answers LARGE, once the training loop has taken that batch."""

# These are the kinds of reply.
BATCH = 10
ERROR = 11
END = 12
READY = 13
RAISED = 14
DIVERGED = 15
"""A replay gave other data. The body is the event that this amounts to."""
OVER_MEMORY = 16
"""The worker has grown too much, and waits to be replaced. The body is the event that this amounts to."""
NOTE = 17
"""From a trial, this carries the name of one of its outcome's lists, and an entry for that list. From a worker, it
carries a sentence that says why the worker may not continue exactly as its predecessor would have, a `StateReport`,
a `WorkerWarning` or an `Opening`."""
LOADED = 18
FIRST_SAMPLE = 19
"""This carries the digest of a stream's first sample, ahead of its batch."""
FOUND = 20
"""Ahead of a task's answer, this carries its serial number, the exceptions that the worker has dealt with by itself,
and the task as it was loaded if that has changed. For a stream, it carries one record that was passed over."""
RECHECKED = 21
"""This answers RECHECK with each sample's key, its failure or None, and its name."""
SEEDED = 22
"""This carries a seed that a stream has just used, for its log."""
COPIED = 23
"""For `Resume.collect`, this carries the suspect with the records before it, one record after it, or at last None."""
QUICK = 24
"""This says that the stream's batches are quick and small, and that reading far ahead would change nothing."""
LARGE = 25
"""This has the serial number of a task from TASKS whose batch comes next and is not small. The worker then waits."""
GENERATORS = 26
"""With `seeding="batch"`, this has a checksum of the private generators that `worker_init_fn` has left."""
STANDBY = 27
"""This carries the pid of a copy that a stream's worker has made after its last batch, and a socket to that copy."""


class Reply(NamedTuple):
    """Carries a worker's answer to one order, with the state that the worker has after it."""

    kind: int
    serial: int
    body: Any
    random: RandomState
    saved: bytes | None
    """This has the same meaning as in a Checkpoint. It is None if the reply does not make a checkpoint."""
    digest: int
    seconds: float
