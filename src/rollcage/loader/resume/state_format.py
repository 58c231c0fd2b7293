"""The format of a saved state. tests/samples/ has one of each version, which must keep loading.

A field that is stored under another name than it has here says so with `msgspec.field`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field

from rollcage.loader.resume import safe_values
from rollcage.records import nesting

FORMAT_VERSION = 1
_VERSION_KEY = "rollcage_loader_state"

GeneratorStates = dict[str, Any]
"""The states of random generators, by name."""
Counters = dict[str, int]
"""Integer attributes such as a sampler's epoch, by name. A state has those that have changed since construction."""


class StepCheckpoint(Struct, frozen=True, kw_only=True):
    """The state of a sampler, or of a stream in the training process, just before one of its steps."""

    step: int
    digest: int
    generators: GeneratorStates = field(name="dice")
    states: list[Any] | None
    """The `state_dict` of each of its parts that has one, or None if taking those failed."""
    of_iterator: list[Any] = []


class Recording(Struct, frozen=True, kw_only=True):
    """What it takes to repeat the steps of a sampler or a stream, and to tell whether they came out the same."""

    opening: StepCheckpoint
    """The state from before `iter()`."""
    checkpoint: StepCheckpoint | None = field(name="mark")
    digests: dict[int, int]
    """Checksums by the number of steps taken. The last one is where the recording ends."""
    generator_resets: list[tuple[int, GeneratorStates]] = field(name="throws")
    """Each entry has a step's number and the states, before that step, of generators that other code had advanced.
    A replay restores them, because it does not run the training loop."""
    complete_from: int
    """The steps before this one may have lost their `generator_resets`."""


class SavedCheckpoint(Struct, frozen=True, kw_only=True):
    generators: GeneratorStates = field(name="dice")
    saved: Any
    shared_seed: int | None = None
    position: int = 0
    digest: int = 0


class SavedStep(Struct, frozen=True, kw_only=True):
    task: Any
    times: int = 1
    digest: int | None = None
    shared_seed: int | None = None


class SavedPlan(Struct, frozen=True, kw_only=True):
    checkpoint: SavedCheckpoint | None
    steps: list[SavedStep]


class SavedLeftOut(Struct, frozen=True, kw_only=True):
    """A record that a worker steps over. `LeftOut` and `RecordId` explain the fields."""

    step: int
    key: str
    checksum: int | None
    epoch: int
    at: tuple[int, int] | None


class SavedStream(Struct, frozen=True, kw_only=True):
    """The history of a worker of an iterable dataset. `StreamHistory` explains the fields."""

    task: Any
    start: SavedCheckpoint | None
    first_epoch: bool
    position: int
    digest: int
    digests: dict[int, int]
    seconds: float
    checkpoints: list[tuple[SavedCheckpoint, float]] = field(name="marks")
    past: list[SavedStep] | None
    past_seconds: float
    lead_in: list[SavedPlan]
    exhausted: bool
    only_errors: bool = False
    epoch: int = 0
    seeds: dict[str, str] = {}
    """Each function's seeds are one string of hexadecimal numbers, which is quick to write however many there are."""
    left_out: list[SavedLeftOut] = []


class SavedWorker(Struct, frozen=True, kw_only=True):
    """A worker as it was after the last of its batches that the training loop was given."""

    generators: GeneratorStates = field(name="dice")
    plan: SavedPlan | None = field(default=None, name="route")
    """A worker of a map-style dataset has a plan, and one of an iterable dataset has a stream."""
    stream: SavedStream | None = None


class SavedBatchEdit(Struct, frozen=True, kw_only=True):
    rows: list[tuple[Any, int, bool]]
    bad: list[int]


class SavedTask(Struct, frozen=True, kw_only=True):
    """A task that the sampler has given, and whose batch the training loop has not had."""

    step: int
    worker: int = 0
    number: int = 0
    edit: SavedBatchEdit | None = field(default=None, name="amended")


class SavedBadSample(Struct, frozen=True, kw_only=True):
    key: Any
    kind: str
    stage: str
    signal: str | None
    exit_code: int | None
    exception: str | None
    listed_name: str | None
    this_epoch: bool
    delayed: bool = False


class SavedEpoch(Struct, frozen=True, kw_only=True):
    """An epoch as it was after the last batch that the training loop was given."""

    number: int
    batches: int
    """How many batches the training loop has had in this epoch."""
    over: bool
    counters: Counters
    """The samplers' counters as the epoch began, and the dataset's as the workers started."""
    base_seed: int
    shared_seed: int | None
    recording: Recording | None
    """It is None for an iterable dataset that workers read."""
    pending: list[SavedTask] = field(name="owed")
    workers: list[SavedWorker]
    ended: list[int]
    """The workers whose stream the training loop has seen the end of."""
    turn: int
    """The worker that gets the next task."""
    tasks: int = field(name="numbered")
    """How many tasks the sampler has given."""
    left_out: int
    last_good: list[Any]
    """For each worker, a list with the task of its last batch, or an empty list."""
    miscounted: int = 0
    """The steps of the epoch before that Lightning counts in this one."""


class LastBatch(Struct, frozen=True, kw_only=True):
    """The last batch that a map-style dataset has loaded in the training process."""

    keys: list[Any]
    counters: Counters
    """The dataset's counters in the epoch of that batch."""


class State(Struct, frozen=True, kw_only=True):
    """Everything that `state_dict()` returns, before it is turned into plain values."""

    rank: int
    settings: dict[str, Any] = field(name="fit")
    generators: Annotated[list[GeneratorStates], msgspec.Meta(min_length=1)] = field(name="dice")
    """The first is to go on from. Any others are for the following calls of `next()`, which had been made already."""
    counters: Counters
    dataset: list[Any] = []
    """The states of a dataset that is read in the training process."""
    parent_dataset: list[Any] = field(default_factory=list, name="original")
    """The states of the dataset that the next epoch's workers would start from or, for a stream, their checksum."""
    sampler: list[Any] = []
    """The states of the samplers, if no epoch has begun yet."""
    epoch: SavedEpoch | None = None
    earlier_batch: LastBatch | None = None
    """If the epoch has given no batch yet, the last that raised in it, or else the last of an earlier epoch."""
    bad_samples: list[SavedBadSample] = []
    spare_keys: list[Any] = []
    early_iter: bool = False
    """Whether `iter()` will come before the next epoch has been prepared, as it does in Lightning."""
    obstacle: str | None = None
    """Why the state cannot be resumed, if that was known as it was taken."""


def refusal(reason: str) -> ValueError:
    return ValueError(f"StatefulDataLoader cannot resume from this state: {reason}")


def diverged(name: str) -> ValueError:
    """Return the error for a sampler or a dataset whose replay has not matched."""
    return refusal(
        f"replaying the {name} gave other results than the first time. Either it has changed, or it depends on "
        "something that was not saved, such as the time, a queue or a generator that it seeds itself. Give it a "
        "complete state_dict and load_state_dict, or load {} to begin a new epoch."
    )


def write(state: State) -> dict[str, Any]:
    return {_VERSION_KEY: FORMAT_VERSION, **safe_values.encode(state)}


def read(saved: object) -> State:
    if not isinstance(saved, Mapping) or _VERSION_KEY not in saved:
        raise refusal(
            "it was not made by rollcage.StatefulDataLoader.state_dict(), and torchdata's lacks the random "
            "generators. Pass this loader's own entry of the checkpoint, or {} to begin a new epoch."
        )
    if (version := saved[_VERSION_KEY]) != FORMAT_VERSION:
        raise refusal(f"it has format {version!r}, and this rollcage reads {FORMAT_VERSION}. Upgrade rollcage.")
    try:
        nesting.check_state(fields := dict(saved))
        return msgspec.convert(safe_values.decode(fields), State)
    except (ValueError, TypeError, LookupError, msgspec.ValidationError) as error:
        raise refusal(f"it is damaged ({error}). Use an earlier checkpoint, or {{}} to begin a new epoch.") from error
