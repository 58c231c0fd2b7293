"""What one loader remembers from epoch to epoch."""

from __future__ import annotations

import itertools
import os
import sys
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from rollcage.loader.pace import Pace
from rollcage.machine.processes import is_computing
from rollcage.records import log, messages
from rollcage.records.descriptions import LoaderDescription
from rollcage.records.incident import Frame, Incident
from rollcage.records.keys import identity
from rollcage.records.quarantine import Entry
from rollcage.records.statistics import Statistics
from rollcage.recovery.bad_samples import BadSamples, KnownBadSample
from rollcage.recovery.scaling import Scaling
from rollcage.recovery.searches import FailureGroup

if TYPE_CHECKING:
    from rollcage.diagnose.context import FailureContext
    from rollcage.loader.sightings import Watch
    from rollcage.worker.batch_seeds import BatchSeeder

_PICKLE_VERSION = 1
_MOST_GROUPS = 64
_PLAIN_FIELDS = (
    "built_at description epochs drilled batches restarts samples_left_out seconds_waited unexplained_crashes "  # noqa: SIM905
    "snapshotted".split()
)

_numbers = itertools.count()
_records: weakref.WeakValueDictionary[int, LoaderRecord] = weakref.WeakValueDictionary()


def statistics() -> list[Statistics]:
    """Return the statistics of each loader of this process, in the order in which they were built.

    A loader of torch's own class is included under `rollcage run` and after `install()`.
    """
    records = (reference() for reference in _records.valuerefs())
    return [record.statistics() for record in records if record is not None]


@dataclass
class LoaderRecord:
    """The totals, the bad samples and the verdicts of one loader. Only its own methods assign its fields."""

    built_at: str
    description: str | None = None
    epochs: int = 0
    drilled: bool = False
    batches: int = 0
    restarts: int = 0
    samples_left_out: int = 0
    seconds_waited: float = 0.0
    bad_samples: BadSamples = field(default_factory=BadSamples)
    entries: list[Entry] | None = None
    """The entries of the quarantine file, which is read only once."""
    unexplained_crashes: int = 0
    failure_groups: dict[Hashable, FailureGroup] = field(default_factory=dict)
    last_context: FailureContext | None = None
    snapshotted: list[int] = field(default_factory=list)
    """The signatures of the crashes that need no further snapshot. The pool adds to it."""
    deaths: int = 0
    was_watched: bool = False
    """Whether its workers have been compared for the faults that give no error."""
    made_at: float = field(default_factory=time.monotonic)
    scaling: Scaling = field(default_factory=Scaling)
    """What `Policy.max_workers` has found out so far, so that the next epoch goes on from there."""

    def __post_init__(self) -> None:
        self.pace = Pace()
        self._number = next(_numbers)
        self._seeder: BatchSeeder | None = None
        self._watches: list[weakref.ref[Watch]] = []
        """These look at the workers of the iterators that are open, and are alive only as long as those."""
        self._in_process: Watch | None = None
        self._watched_in = 0
        """This is the pid of the process that has those iterators. A fork has only copies, without their workers."""
        _records[self._number] = self

    def describe(self, dataset: Any) -> str:
        if self.description is None:
            from rollcage.dataset.labels import described

            self.description = LoaderDescription(described(dataset), self.built_at).text()
        return self.description

    def _follow_epoch(self, description: str, dataset: Any) -> None:
        from rollcage.loader import monitor
        from rollcage.loader.in_process_activity import InProcessWatch

        self._in_process = None
        if not self.watches():
            self._in_process = InProcessWatch(description, self.epochs - 1, dataset, self.pace)
            self._watches, self._watched_in = [], os.getpid()
        monitor.follow(self)

    def add_watch(self, watch: Watch) -> None:
        self._in_process = None
        self._watches, self._watched_in = list(map(weakref.ref, [*self.watches(), watch])), os.getpid()

    def remove_watch(self, watch: Watch) -> None:
        self._watches = [weakref.ref(other) for other in self.watches() if other is not watch]
        if not self._watches:
            self.pace.note_closing()

    def watches(self) -> list[Watch]:
        found = (self._in_process, *(reference() for reference in self._watches))
        return [watch for watch in found if watch is not None] if self._watched_in == os.getpid() else []

    def statistics(self, with_states: bool = True) -> Statistics:
        """Return the loader's numbers. Without `with_states`, no worker is counted as computing or as waiting."""
        watches = self.watches()
        sightings = [one for watch in watches for one in watch.sightings()]
        workers = [one for one in sightings if one.worker is not None and one.state != "recovering"]
        states = [is_computing(one.pid) for one in workers if with_states and one.state == "loading"]
        seconds_waiting = self.pace.seconds_waiting(any(watch.is_awaited() for watch in watches))
        rate, share = self.pace.recent(self.batches, self.seconds_waited, seconds_waiting)
        return Statistics(
            batches=self.batches,
            restarts=self.restarts,
            samples_left_out=self.samples_left_out,
            seconds_waited=self.seconds_waited,
            batches_per_second=rate,
            waiting_share=share,
            workers=len(workers),
            workers_computing=sum(states),
            workers_waiting=len(states) - sum(states),
            worker_memory_bytes=sum(one.memory_bytes() for one in workers),
            longest_sample_seconds=max((one.seconds for one in sightings if one.state == "loading"), default=0.0),
            loader_number=self._number,
        )

    def count_epoch(self, dataset: Any) -> int:
        """Count one more epoch, begin the reporting on it, and return its number."""
        self.epochs += 1
        with log.guarded("follow a loader for `rollcage top`"):
            self._follow_epoch(self.describe(dataset), dataset)
        self.pace.begin_epoch(self.batches, self.seconds_waited)
        return self.epochs - 1

    def continue_at(self, epoch: int) -> None:
        """Make this the number of the next epoch."""
        self.epochs = epoch

    def count_call(self, seconds: float, batches: int) -> None:
        """Count one `next()` of the training loop's."""
        self.seconds_waited += seconds
        self.batches += batches
        pace = self.pace
        pace.last_call = now = time.perf_counter()
        if now >= pace.due or not batches:
            pace.mark(self.batches, self.seconds_waited, seconds, bool(batches))

    def keep_seeder(self, new: BatchSeeder) -> BatchSeeder:
        """Return the first seeder that was given, because the generators that a dataset makes outlast an epoch."""
        self._seeder = self._seeder or new
        return self._seeder

    def note_death(self) -> None:
        self.deaths += 1

    def note_watched(self) -> None:
        self.was_watched = True

    def count_restart(self) -> None:
        self.restarts += 1

    def count_left_out(self, samples: int) -> None:
        self.samples_left_out += samples
        log.add_losses(samples=samples)

    def set_drilled(self, drilled: bool) -> None:
        self.drilled = drilled

    def set_entries(self, entries: list[Entry]) -> None:
        self.entries = entries

    def count_death(self, context: FailureContext, is_unexplained_crash: bool) -> None:
        self.last_context = context
        self.unexplained_crashes += is_unexplained_crash

    def group_of(self, key: Hashable) -> FailureGroup:
        """Return the group of the deaths with this key. Past a limit, all further keys share one group."""
        has_own = key in self.failure_groups or len(self.failure_groups) < _MOST_GROUPS
        return self.failure_groups.setdefault(key if has_own else None, FailureGroup())

    # A loader may be pickled and then loaded by a later release, so the pickle names only classes of `records`.

    def __getstate__(self) -> dict[str, Any]:
        bad = self.bad_samples
        return {
            "version": _PICKLE_VERSION,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "known": [_as_tuple(sample) for sample in bad.known.values()],
            "reported": [_as_tuple(sample) for sample in bad.reported.values()],
            "quarantined": bad.quarantined,
            "spare_keys": bad.spare_keys,
            "unexplained_deaths": bad.unexplained_deaths,
            "entries": self.entries,
            "groups": {
                key: (one.deaths, one.latest, one.verdict, one.origin) for key, one in self.failure_groups.items()
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        known, reported = (
            {identity(fields[0]): KnownBadSample(*fields) for fields in state[name]} for name in ("known", "reported")
        )
        vars(self).update(
            {name: state[name] for name in _PLAIN_FIELDS},
            bad_samples=BadSamples(
                known, reported, state["quarantined"], state["spare_keys"], state["unexplained_deaths"]
            ),
            entries=state["entries"],
            failure_groups={key: FailureGroup(*fields) for key, fields in state["groups"].items()},
            last_context=None,
            deaths=0,
            was_watched=False,
            made_at=time.monotonic(),
            scaling=Scaling(),
        )
        self.__post_init__()


def _as_tuple(sample: KnownBadSample) -> tuple[Any, Any, Incident, str | None, bool]:
    return sample.key, sample.failure, sample.incident, sample.listed_name, sample.delayed


def callers_line() -> str:
    """Return the innermost line of the user's own code that led here, such as "train.py:12"."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if messages.is_users(Frame("", frame.f_code.co_filename)):
            return f"{messages.file_name(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return "an installed package"
