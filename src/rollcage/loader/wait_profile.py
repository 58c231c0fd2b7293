"""Measures, under `rollcage run`, what the workers are doing at the moments when the training loop waits for them.

Everything is sampled from the monitor's thread, so that a batch costs nothing more. While the process has waited for
less than a tenth of its time, it is looked at only a few times a second, and no stack is read.
"""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from rollcage.capture import stacks
from rollcage.capture.line_sampler import Line, LineSampler
from rollcage.loader.headroom import ranks_on_host
from rollcage.loader.sightings import Sighting, Watch, Watched
from rollcage.machine import processes, share
from rollcage.machine.free_cores import FreeCores
from rollcage.records import events, log, messages
from rollcage.records.waiting import NOTABLE_SHARE, Looks, Setup, WaitReport, Waits
from rollcage.transport import forks

_SHORTEST_PAUSE = 0.025
_PAUSE_PER_COST = 200
"""The pause after a look is this many times the processor time that a look takes."""
_SLOW_SECONDS = 0.08
"""The looks are too far apart to time a quicker sample."""
_LATE_SECONDS = 2.0
"""A look that comes later than this was not merely held up by a busy machine."""
_STATES_SECONDS = 0.2
_STATES_AT_ONCE = 4
_SECONDS_BEFORE_STACKS = 0.5
_FIRST_REPORT, _LONGEST_BETWEEN_REPORTS = 5.0, 600.0
"""Reports are also sent while the job runs, because it may be killed. Each replaces the one before."""
_MOST_LOADERS, _MOST_LINES, _MOST_SLOWEST = 32, 20, 5


class _Seen(NamedTuple):
    """Says where a worker was at the last look, and for how long it had been there."""

    batch: Hashable
    step: Hashable
    seconds: float
    name: str | None


@dataclass
class _Tally:
    """Holds what has been measured for all the loaders that have one description and one number of workers."""

    cores: FreeCores = field(default_factory=FreeCores)
    waits: Waits = field(default_factory=Waits)
    looks: Looks = field(default_factory=Looks)
    setup: Setup = field(default_factory=Setup)
    lines: Counter[Line | None] = field(default_factory=Counter)
    unread_stacks: int = 0
    slowest: dict[str, float] = field(default_factory=dict)
    seen: dict[int, _Seen] = field(default_factory=dict)
    states_due: float = 0.0

    def add(self, watch: Watch, sightings: list[Sighting], seconds: float) -> None:
        """Count a moment at which the loop waits. Call this before `time_samples`, which forgets the last look."""
        self.setup, looks, ended = watch.setup(), self.looks, watch.streams_ended()
        loading = [one for one in sightings if one.state == "loading"]
        workers = self.setup.num_workers if self.setup.iterable else sum(one.state != "starting" for one in sightings)
        workers = max(workers, len(loading) + ended, 1)
        looks.count += 1
        looks.seconds += seconds
        looks.most_workers = max(looks.most_workers, len(sightings))
        looks.loading += seconds * len(loading) / workers
        looks.ended += seconds * ended / workers
        # Workers are also idle when they are quicker than the loop can take batches, but then no batch lasts.
        if any(one.pid in self.seen and self.seen[one.pid].batch == one.batch for one in loading):
            looks.held_up += seconds * (workers - len(loading) - ended) / workers

    def add_states(self, loading: Sequence[Sighting], chosen: Sequence[Sighting]) -> None:
        """Count whether some of the loading workers compute or wait, and how many cores are free."""
        computing = sum(processes.is_computing(one.pid, one.thread) for one in chosen)
        self.looks.computing += computing
        self.looks.blocked += len(chosen) - computing
        self.cores.add(in_use=computing / len(chosen) * len(loading))

    def time_samples(self, sightings: list[Sighting], seconds: float) -> None:
        """Add to the time of each sample that was in hand at the last look too, and keep the slowest."""
        before, self.seen = self.seen, {}
        for one in sightings:
            seen, lasted, name = before.get(one.pid), 0.0, None
            if one.is_on_sample and seen is not None and seen.step == one.step:
                lasted, name = seen.seconds + seconds, seen.name
                is_slow = lasted > (min(self.slowest.values()) if len(self.slowest) == _MOST_SLOWEST else _SLOW_SECONDS)
                if is_slow and (name := name or one.name()):
                    self.slowest[name] = max(lasted, self.slowest.get(name, 0.0))
                    if len(self.slowest) > _MOST_SLOWEST:
                        del self.slowest[min(self.slowest, key=self.slowest.__getitem__)]
            self.seen[one.pid] = _Seen(one.batch, one.step, lasted, name)

    def lines_in_words(self) -> dict[str, int]:
        found = Counter[str]()
        for line, count in self.lines.most_common(_MOST_LINES):
            found["" if line is None else messages.frame_line(stacks.frame(*line))] += count
        return found


class WaitProfile:
    """Collects the measurements of one process, and sends them to `rollcage run`."""

    def __init__(self) -> None:
        self._began = self._looked = time.monotonic()
        self._report_due = self._began + _FIRST_REPORT
        self._rank: int | None = None
        self._cores = 1.0
        self._tallies: dict[tuple[str | None, int], _Tally] = {}
        self._sampler = forks.not_inherited(LineSampler())
        self._sampled: _Tally | None = None
        self._random = random.Random(0)  # The global generator is the job's.
        self._cpu_seconds, self._cost = 0.0, 0.0
        self._look_due, self._seconds_stopped = math.inf, 0.0

    def follow(self, loader: Watched, rank: int | None) -> None:
        """Have the loader add its waiting to the totals of those that were built alike."""
        if not self._tallies or rank != self._rank:
            self._rank, self._cores = rank, share.cores(ranks_on_host())
        for watch in loader.watches()[-1:]:
            setup = watch.setup()
            key = loader.description, setup.num_workers
            if key not in self._tallies and len(self._tallies) < _MOST_LOADERS:
                self._tallies = {**self._tallies, key: _Tally()}
            if (tally := self._tallies.get(key)) is not None:
                loader.pace.waits, tally.setup = tally.waits, setup
        self._began = min(self._began, time.monotonic() - loader.pace.seconds_launching())

    def look(self, loaders: Sequence[Watched], longest_pause: float) -> float:
        """Look at the loaders once, and return the seconds until that is due again."""
        now = time.monotonic()
        if now - self._look_due > _LATE_SECONDS:  # The whole job was suspended, or we could not get the GIL.
            self._seconds_stopped += now - self._look_due
        seconds, self._looked = min(now - self._looked, 2 * longest_pause), now
        waited = sum(tally.waits.total - tally.waits.first_start for tally in self._tallies.values())
        waited += sum(one.pace.seconds_waiting(any(watch.is_awaited() for watch in one.watches())) for one in loaders)
        is_notable = waited > NOTABLE_SHARE * (now - self._began)
        reads_stack = is_notable and waited > _SECONDS_BEFORE_STACKS
        for loader in loaders:
            for watch in loader.watches()[-1:] if loader.pace.in_epoch else ():
                workers = watch.setup().num_workers
                if (tally := self._tallies.get((loader.description, workers))) is not None:
                    self._look_at(watch, tally, seconds, loader.pace.is_at_first_batch and workers > 0, reads_stack)
        self._take_stacks()
        if now >= self._report_due:
            self._report_due = now + min((now - self._began) / 4 + 1, _LONGEST_BETWEEN_REPORTS)
            self.report()
        # The thread's whole time is counted, since waking up costs as much as looking does.
        before, self._cpu_seconds = self._cpu_seconds, time.thread_time()
        self._cost += (min(max(0.0, self._cpu_seconds - before), 2 * self._cost + 1e-4) - self._cost) / 8
        pause = max(_SHORTEST_PAUSE if is_notable else longest_pause, self._cost * _PAUSE_PER_COST)
        if is_notable:  # Uneven pauses keep the looks from falling in step with the batches.
            pause *= self._random.uniform(0.75, 1.25)
        self._look_due = now + pause
        return pause

    def _look_at(self, watch: Watch, tally: _Tally, seconds: float, is_first: bool, reads_stack: bool) -> None:
        is_awaited, sightings = watch.is_awaited(), watch.sightings()
        if is_awaited and not is_first and not any(one.state == "recovering" for one in sightings):
            tally.add(watch, sightings, seconds)
            if loading := [one for one in sightings if one.state == "loading"]:
                if self._looked >= tally.states_due:
                    tally.states_due = self._looked + _STATES_SECONDS
                    tally.add_states(loading, self._random.sample(loading, min(len(loading), _STATES_AT_ONCE)))
                if reads_stack and self._sampler.is_due():
                    self._sampled = tally
                    self._sampler.start(self._random.choice(loading).pid)
        tally.time_samples(sightings, seconds)

    def _take_stacks(self) -> None:
        if self._sampled is not None and (found := self._sampler.result()) is not None:
            self._sampled.lines.update(found.lines)
            self._sampled.unread_stacks += found.unread

    def pause(self) -> None:
        """End the process that reads stacks. A later look starts another."""
        self._look_due = math.inf
        self._take_stacks()
        self._sampler.close()

    def report(self) -> None:
        seconds = time.monotonic() - self._began
        reports = [
            WaitReport(
                loader=description or "",
                rank=self._rank,
                seconds=seconds,
                seconds_lost=log.seconds_lost(),
                seconds_stopped=self._seconds_stopped,
                setup=tally.setup,
                waits=tally.waits,
                looks=tally.looks,
                cores=self._cores,
                free_cores=tally.cores.average(self._cores),
                lines=tally.lines_in_words(),
                stacks=tally.lines.total(),
                unread_stacks=tally.unread_stacks,
                slowest=tally.slowest.copy(),
            )
            for (description, _), tally in self._tallies.items()
        ]
        events.tell("waiting", reports=msgspec.to_builtins(reports))
