"""Holds what all experiments on one pipeline share: the time that is left, samples that load, and the first traces."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Hashable, Iterable
from typing import Any

from rollcage.checker import schedule, simulation, traces
from rollcage.checker.pipeline import Pipeline
from rollcage.checker.simulation import STEP, Run
from rollcage.checker.traces import Trace

_MOST_WORKERS = 4
_MOST_STEPS = 64
_SURVEY_SECONDS = 20.0
_SECONDS = 1.0


class Untested(Exception):
    """An experiment cannot be done. The text says why, as the end of a sentence."""


class NothingLoads(Exception):
    """No sample has loaded. The text says what happened instead."""


class Experiments:
    """Runs experiments on a pipeline until a deadline, on the clock of `time.monotonic`."""

    def __init__(self, pipeline: Pipeline, deadline: float) -> None:
        self.pipeline, self.deadline = pipeline, deadline
        pipeline.epoch_holders, pipeline.file_positions  # noqa: B018  # They are looked up once, before any fork.
        self.remembered: dict[Hashable, Any] = {}
        """An experiment whose result several kinds of finding need keeps it here."""
        self.schedule = schedule.of(pipeline)
        self.base_seeds = [epoch.base_seed for epoch in self.schedule.epochs]
        self.workers = range(max(1, min(pipeline.workers, _MOST_WORKERS)))
        self.survey = self._survey()
        """These are the traces of a first look, which shows what loads and how long that takes."""
        self.pace = max(trace.first_seconds for trace in self.survey)
        """This is how long a new worker takes to finish its first step."""
        self.tasks = [
            task for row in itertools.zip_longest(*(one.tasks for one in self.survey)) for task in row if task
        ]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _survey(self) -> list[Trace]:
        candidates = iter(() if self.pipeline.iterable else self._candidates())
        end, found = time.monotonic() + min(_SURVEY_SECONDS, self.seconds_left), list[Trace]()
        for _ in range(1 if self.pipeline.iterable else 6):  # Bad samples may end every worker early.
            some = list(itertools.islice(candidates, _MOST_STEPS * len(self.workers)))
            if (left := end - time.monotonic()) <= 0 or not (some or self.pipeline.iterable):
                break
            tasks = {worker: some[worker :: len(self.workers)] for worker in self.workers}
            options: dict[str, Any] = {"seconds": _SECONDS / 2, "most_records": STEP * _MOST_STEPS, "impatient": True}
            run = Run(tasks=tasks, base_seeds=self.base_seeds[:1], limit=left, **options)
            found += (latest := simulation.simulate(self.pipeline, [run])[0][0])
            if not any(one.failure for one in latest) or sum(len(one.tasks) for one in found) >= _MOST_STEPS // 2:
                break
        if not any(map(traces.loaded, found)):
            raise NothingLoads(why_stopped(found) or self.schedule.problem or "there are no samples")
        return found

    def _candidates(self) -> Iterable[list[Any]]:
        """Return keys for steps. Those of one step are from one batch, as a batch sampler may have matched them."""
        size = STEP if self.pipeline.batched else 1
        if not (batches := self.schedule.epochs[0].batches):
            keys = schedule.keys_from_all_over(self.pipeline, self.schedule)
            batches = [list(itertools.islice(keys, _MOST_STEPS * STEP)) for _ in range(24)]
        return [batch[start : start + size] for batch in batches for start in range(0, len(batch), size)]

    def plan(
        self, workers: Iterable[int] | None = None, epochs: int = 1, steps: int = _MOST_STEPS, **options: Any
    ) -> Run:
        """Return a run in which each of these workers has its own samples, all of which are known to load."""
        count = len(self.workers)
        tasks = {worker: self._tasks_of(worker % count, count, steps) for worker in workers or self.workers}
        seconds = options.pop("seconds", min(3.0, max(_SECONDS, 4 * self.pace)))
        options = {"base_seeds": self.base_seeds[:epochs], "limit": seconds + 4 * self.pace + 2, **options}
        return Run(tasks=tasks, seconds=seconds, **options)

    def _tasks_of(self, worker: int, count: int, steps: int) -> list[Any]:
        return list(itertools.islice(itertools.cycle(self.tasks[worker::count] or self.tasks), steps))

    def require_time(self, steps: int) -> None:
        if self.seconds_left < steps * self.pace + 1:
            slow = f", as a worker takes {self.pace:.1f} s for its first samples" * (self.pace > 0.5)
            raise Untested(f"the time ran out{slow}")

    def run(self, *runs: Run) -> list[list[list[Trace]]]:
        """Do these runs at once, and return the traces by run, epoch and worker. Raises Untested."""
        self.require_time(2 * max(len(run.base_seeds) for run in runs))
        left = self.seconds_left
        limited = [dataclasses.replace(run, limit=min(run.limit, left / len(run.base_seeds))) for run in runs]
        return simulation.simulate(self.pipeline, limited)

    @functools.cached_property
    def usual(self) -> list[list[Trace]]:
        """The traces of two epochs under the loader's own conditions, except that no file's position is shared."""
        return self.run(self.plan(epochs=2))[0]


def why_stopped(found: Iterable[Trace]) -> str | None:
    """Say how the first of these workers failed, if any did."""
    for trace in found:
        if trace.errors:
            return f"loading raised {trace.errors[0]}"
        if trace.failure:
            return f"a worker {trace.failure}"
    return None
