"""Defines `Policy`, which says what a loader does when something goes wrong."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from rollcage.records.incident import Incident

CHOICES: dict[str, tuple[str | None, ...]] = {
    "on_bad_sample": ("auto", "replace", "skip", "raise"),
    "on_broken_stream": ("raise", "restart"),
    "start_method": (None, "auto", "fork", "spawn", "forkserver"),
    "investigate": ("auto", "always", "never"),
    "seeding": ("worker", "batch"),
}
EXCEPTION_FIELDS = ("skip_exceptions", "retry_exceptions")
MOST_WORKERS = 256
NEEDS_MAP_STYLE = (
    "seeding='batch' and max_workers need a map-style dataset, because each worker of an iterable one reads its own "
    "share of the stream"
)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Says how a loader treats crashes, hangs and bad samples.

    Attributes:
        on_bad_sample: "replace" repeats another sample in its place, "skip" shortens the batch and
            "raise" stops. "auto" replaces if the loader shuffles, and raises otherwise.
        max_bad_samples: How many may be left out in one epoch. "auto" is 1% of the loader's samples,
            at least 5 and at most 1,000.
        max_retries: How many deaths one batch may survive when no sample is blamed for them.
        hang_timeout: Seconds that a worker may spend on one sample, or None for no limit. "auto" ends
            it after 2 minutes without CPU or I/O activity, or 10 minutes with. Unless this is None, a worker that
            provably cannot wake is ended within seconds.
        skip_exceptions: Exception types for which a sample can be blamed, as for a crash.
        retry_exceptions: Exception types that may pass, such as a timeout. The sample is tried again with the
            pauses of `max_retries`. If it still raises, it is left out only if `skip_exceptions` has the type too.
        on_broken_stream: For an iterable dataset that cannot be resumed exactly, "raise", or "restart"
            to take a fresh iterator and accept repeats.
        start_method: Overrides `multiprocessing_context`. "auto" starts workers as torch would, and as new
            interpreters once trials have proven that forks fail and those do not.
        investigate: When to look for the cause by trials. "auto" does before raising, and when a crash for
            which no sample is blamed comes a third time. "always" does for each distinct stack. "never" does not.
        on_incident: Called in the training process with each Incident.
        max_worker_memory: Private bytes past which a worker is replaced between two batches, or None for no
            limit. "auto" replaces the workers that have grown most when the job nears a limit on its memory.
        quarantine: A file of samples to treat as bad without loading them, as `rollcage scan --out` writes it;
            or, for one loader, a list of indices.
        seeding: "worker" seeds each worker once, as torch does. "batch" seeds every generator anew for each batch of
            a map-style dataset, so that the batches do not depend on the workers.
        max_workers: How many workers a loader may come to have while more of them help, or "auto" for as many as the
            machine has room for. It implies `seeding="batch"`.
    """

    # A field with help is also a flag of `rollcage run`.
    on_bad_sample: Literal["auto", "replace", "skip", "raise"] = field(
        default="auto", metadata={"help": "Auto replaces if the loader shuffles, and otherwise stops."}
    )
    max_bad_samples: int | Literal["auto"] = field(
        default="auto", metadata={"help": "Per epoch. Auto is 1%, from 5 to 1,000.", "metavar": "N|auto"}
    )
    max_retries: int = field(
        default=5, metadata={"help": "Retries of one batch with no sample to blame. The default is 5.", "metavar": "N"}
    )
    hang_timeout: float | Literal["auto"] | None = field(
        default="auto", metadata={"help": "How long one sample may take.", "metavar": "SECONDS|auto|none"}
    )
    skip_exceptions: tuple[type[Exception], ...] = field(
        default=(), metadata={"help": "Exceptions that mark a bad sample, such as OSError.", "metavar": "NAME,..."}
    )
    on_broken_stream: Literal["raise", "restart"] = field(
        default="raise", metadata={"help": "For an iterable dataset that cannot be resumed exactly."}
    )
    start_method: Literal["auto", "fork", "spawn", "forkserver"] | None = field(
        default=None, metadata={"help": "How to start workers. Auto: afresh, once forks are proven to fail."}
    )
    investigate: Literal["auto", "always", "never"] = field(
        default="auto", metadata={"help": "When to look for the cause. Auto: before stopping, and at a third crash."}
    )
    on_incident: Callable[[Incident], object] | None = None
    max_worker_memory: int | Literal["auto"] | None = field(
        default="auto",
        metadata={"help": "Replace a worker past this size. Auto: near the job's limit.", "metavar": "SIZE|auto|none"},
    )
    quarantine: str | os.PathLike[str] | Sequence[int] | None = field(
        default=None, metadata={"help": "Samples to treat as bad without loading them.", "metavar": "FILE"}
    )
    retry_exceptions: tuple[type[Exception], ...] = field(
        default=(), metadata={"help": "Exceptions that may pass, such as TimeoutError.", "metavar": "NAME,..."}
    )
    seeding: Literal["worker", "batch"] = field(
        default="worker", metadata={"help": "Batch gives the same batches with any number of workers."}
    )
    max_workers: int | Literal["auto"] | None = field(
        default=None, metadata={"help": "Add workers while they help. Implies --seeding batch.", "metavar": "N|auto"}
    )

    def __new__(cls, *args: object, **given: object) -> Policy:
        policy = super().__new__(cls)
        # A field set to its default on purpose must still win over a flag.
        object.__setattr__(policy, "_given", frozenset(given))
        return policy

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            self._require(name, getattr(self, name) in choices, "one of " + ", ".join(map(repr, choices)))
        self._require(
            "max_bad_samples",
            self.max_bad_samples == "auto" or _is_count(self.max_bad_samples),
            "'auto' or a whole number of samples, 0 or more",
        )
        self._require("max_retries", _is_count(self.max_retries), "a whole number, 0 or more")
        self._require(
            "hang_timeout",
            self.hang_timeout in ("auto", None) or _is_duration(self.hang_timeout),
            "'auto', a number of seconds above 0, or None for no limit",
        )
        self._require(
            "max_worker_memory",
            self.max_worker_memory in ("auto", None)
            or (_is_count(self.max_worker_memory) and self.max_worker_memory != 0),
            "'auto', a whole number of bytes above 0, such as 2 << 30 (on the command line also 2G or 500M), or None",
        )
        self._check_max_workers()
        if isinstance(listed := self.quarantine, str | os.PathLike):
            # The path is made absolute now, because the job may change its directory. It keeps its type, because
            # `ForEveryLoader` marks a path that is not this loader's own.
            object.__setattr__(
                self, "quarantine", (type(listed) if isinstance(listed, str) else str)(os.path.abspath(listed))
            )
        elif listed is not None:
            indices = listed.tolist() if hasattr(listed, "tolist") else listed
            fits = isinstance(indices, list | tuple | set | frozenset | range) and all(map(_is_index, indices))
            self._require("quarantine", fits, "the path of a file, a list of indices, or None")
            object.__setattr__(self, "quarantine", tuple(map(int, indices)))
        for name in EXCEPTION_FIELDS:
            given = getattr(self, name)
            types = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
            fits = all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types)
            self._require(name, fits, "a tuple of Exception classes, such as (OSError, ValueError)")
            object.__setattr__(self, name, types)
        self._require(
            "on_incident",
            self.on_incident is None or callable(self.on_incident),
            "a function that takes an Incident, or None",
        )

    def _check_max_workers(self) -> None:
        most, given = self.max_workers, vars(self)["_given"]
        fits = most in ("auto", None) or (_is_count(most) and 0 < int(most or 0) <= MOST_WORKERS)
        self._require("max_workers", fits, f"'auto', a whole number from 1 to {MOST_WORKERS}, or None")
        if most is not None:
            # `dataclasses.replace` passes every field, whether or not the user has chosen it.
            is_chosen = "seeding" in given and len(given) < len(fields(self))
            self._require("seeding", self.seeding == "batch" or not is_chosen, "'batch' or left out, with max_workers")
            object.__setattr__(self, "seeding", "batch")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"Policy: {name} must be {expected}; got {getattr(self, name)!r}")


def given_fields(policy: Policy | None) -> dict[str, Any]:
    """Return the fields that the user passed to Policy, even if they equal their defaults."""
    return {} if policy is None else {name: getattr(policy, name) for name in vars(policy)["_given"]}


def require_policy(policy: object) -> None:
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"policy must be a rollcage.Policy, such as Policy(on_bad_sample='skip'); got {policy!r}")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 0


def _is_index(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
