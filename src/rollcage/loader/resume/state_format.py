"""The format of a saved state. tests/samples/ has one of each version, which must keep loading."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from rollcage.loader.resume import safe_values
from rollcage.records import nesting

FORMAT_VERSION = 1
_VERSION_KEY = "rollcage_loader_state"

GeneratorStates = dict[str, Any]
"""The states of random generators, by name."""
Counters = dict[str, int]
"""Integer attributes such as a sampler's epoch, by name. A state has those that have changed since construction."""


class StepCheckpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A sampler, or a stream in the training process, just before one of its steps."""

    step: int
    digest: int
    generators: GeneratorStates = msgspec.field(name="dice")
    states: list[Any] | None
    """Of each of its parts that has `state_dict`. None if that failed."""
    of_iterator: list[Any] = []


class Recording(msgspec.Struct, frozen=True, kw_only=True):
    """Enough to take the same steps again, and to tell whether they came out the same."""

    opening: StepCheckpoint
    """From before `iter()`."""
    checkpoint: StepCheckpoint | None = msgspec.field(name="mark")
    digests: dict[int, int]
    """By the number of steps taken. The last is where the recording ends."""
    generator_resets: list[tuple[int, GeneratorStates]] = msgspec.field(name="throws")
    """Generators that a step drew from after something else had, as that step found them."""
    complete_from: int
    """Earlier steps may have lost their throws."""


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    generators: GeneratorStates = msgspec.field(name="dice")
    saved: Any
    shared_seed: int | None = None
    position: int = 0
    digest: int = 0


class Step(msgspec.Struct, frozen=True, kw_only=True):
    task: Any
    times: int = 1
    digest: int | None = None
    shared_seed: int | None = None


class Route(msgspec.Struct, frozen=True, kw_only=True):
    checkpoint: Checkpoint | None
    steps: list[Step]


class Stream(msgspec.Struct, frozen=True, kw_only=True):
    """A worker's history with an iterable dataset."""

    task: Any
    start: Checkpoint | None
    first_epoch: bool
    position: int
    digest: int
    digests: dict[int, int]
    seconds: float
    checkpoints: list[tuple[Checkpoint, float]] = msgspec.field(name="marks")
    past: list[Step] | None
    past_seconds: float
    lead_in: list[Route]
    exhausted: bool
    only_errors: bool = False


class Worker(msgspec.Struct, frozen=True, kw_only=True):
    """As it was after the last of its batches that the loop was given."""

    generators: GeneratorStates = msgspec.field(name="dice")
    route: Route | None = None
    """With a map-style dataset."""
    stream: Stream | None = None


class SavedBatchEdit(msgspec.Struct, frozen=True, kw_only=True):
    rows: list[tuple[Any, int, bool]]
    bad: list[int]


class SavedTask(msgspec.Struct, frozen=True, kw_only=True):
    """A task that the sampler has given and whose batch the loop has not had."""

    step: int
    worker: int = 0
    number: int = 0
    edit: SavedBatchEdit | None = msgspec.field(default=None, name="amended")


class BadSample(msgspec.Struct, frozen=True, kw_only=True):
    key: Any
    kind: str
    stage: str
    signal: str | None
    exit_code: int | None
    exception: str | None
    listed_name: str | None
    this_epoch: bool
    delayed: bool = False


class Epoch(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    batches: int
    """Given to the loop so far."""
    over: bool
    counters: Counters
    """As the epoch began, and for the dataset, as the workers did."""
    base_seed: int
    shared_seed: int | None
    recording: Recording | None
    """None for an iterable dataset in workers."""
    pending: list[SavedTask] = msgspec.field(name="owed")
    workers: list[Worker]
    ended: list[int]
    """The workers whose stream the loop has seen the end of."""
    turn: int
    numbered: int
    left_out: int
    last_good: list[Any]
    """For each worker, a list with the task of its last batch, or an empty one."""
    miscounted: int = 0


class LastBatch(msgspec.Struct, frozen=True, kw_only=True):
    """The last batch that a map-style dataset has loaded in the training process."""

    keys: list[Any]
    counters: Counters
    """The dataset's, in the epoch of that batch."""


class State(msgspec.Struct, frozen=True, kw_only=True):
    rank: int
    settings: dict[str, Any] = msgspec.field(name="fit")
    generators: Annotated[list[GeneratorStates], msgspec.Meta(min_length=1)] = msgspec.field(name="dice")
    """To go on from. Any further ones are for the following calls of `next()`, which had been made already."""
    counters: Counters
    dataset: list[Any] = []
    """The states of a dataset that is read in the training process."""
    parent_dataset: list[Any] = msgspec.field(default_factory=list, name="original")
    """Those of the dataset that the next epoch would start from, or for a stream, their checksum."""
    sampler: list[Any] = []
    """Only before the first epoch."""
    epoch: Epoch | None = None
    earlier_batch: LastBatch | None = None
    """For an epoch that has given no batch yet: the last that raised in it, or else the last of an earlier epoch."""
    bad_samples: list[BadSample] = []
    spare_keys: list[Any] = []
    early_iter: bool = False
    """Whether `iter()` will come before the next epoch has been prepared, as it does in Lightning."""
    obstacle: str | None = None
    """Why it cannot be resumed, if that was known as it was taken."""


def refusal(reason: str) -> ValueError:
    return ValueError(f"StatefulDataLoader cannot resume from this state: {reason}")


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
