"""Runs the trials of one investigation within its time budget, reports progress, and counts the results."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from rollcage.capture import resources
from rollcage.diagnose.context import FailureContext
from rollcage.records import log, messages, words
from rollcage.records.failure import Failure
from rollcage.records.protocol import StartMode, TaskRun, Trial
from rollcage.records.verdict import TrialCount
from rollcage.recovery.blame import Keys
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.trials import Outcome, OutOfTime, run_trials

_T = TypeVar("_T")

_QUIET_SECONDS = 10.0
_HANGS_PER_BUDGET = 8


class Untested(Exception):
    """A trial could not be run. The text says why."""


class TrialRunner:
    """Holds the state of one investigation, and builds and runs its trials."""

    def __init__(self, context: FailureContext, pool: Pool, budget: float) -> None:
        self.context = context
        self.pool = pool
        self.budget = budget
        # The pool of `rollcage why` always forks, so it uses new interpreters to imitate a job's spawned workers.
        spawned = context.target is not None and context.start_method in ("spawn", "forkserver")
        self.start_mode: StartMode = "configured" if spawned else "usual"
        self.trial_counts: dict[str, TrialCount] = {}
        self.results: dict[str, Any] = {}
        """This has the results of the experiments marked `@once`, by their names."""
        self.lost_settings: set[str] = set()
        self.no_trials = context.no_trials
        self.out_of_time = False
        self.interrupted = False
        self.redraws = itertools.count(101)  # Recovery has used the first few redraw numbers.
        self._deadline = time.monotonic() + budget
        self._logged_at: float | None = None
        self.most_growth = min(2 << 30, resources.available_bytes() // 4)

    @property
    def left(self) -> float:
        """Return the seconds that remain of the budget."""
        return self._deadline - time.monotonic()

    def share(self, parts: float) -> float:
        """Return the seconds for a step that may take one of so many parts of the budget."""
        return max(0.0, min(self.budget / parts, self.left / 2))

    @property
    def hang_seconds(self) -> float | None:
        """Return how long a trial of a hang gets for one sample. The job's own limit may exceed the whole budget."""
        if self.context.failure.kind != "hang":
            return None
        return min(self.context.hang_seconds or self.budget, self.budget / _HANGS_PER_BUDGET)

    def trial(self, task_runs: Sequence[TaskRun], **changes: Any) -> Trial:
        """Return a trial that is set up like the process that failed, except for the `changes`."""
        context = self.context
        usual: dict[str, Any] = {
            "checkpoint": context.checkpoint,
            "collate": context.collates,
            "worker_id": context.incident.worker or 0,
            "as_main": not context.workers,
            "start_mode": self.start_mode,
            "most_growth": self.most_growth,
            "hang_seconds": self.hang_seconds,
            "checksums": context.iterable,
        }
        return Trial(task_runs=tuple(task_runs), **(usual | changes))

    def loading(self, *batches: Keys, **changes: Any) -> Trial:
        """Return a trial of these batches. Each has other random draws, so that no sample is blamed for a bad draw."""
        task_run = TaskRun(tuple(map(self.context.task_of, batches)))
        collate = self.context.collates and self.context.failure.stage != "fetch"
        return self.trial([task_run], **{"redraw": next(self.redraws), "collate": collate, **changes})

    def repeats(self, outcome: Outcome) -> bool:
        """Return whether the trial failed as the incident did."""
        return self.context.failure.is_like(outcome.failure)

    def run(self, changed: str | None, trials: Sequence[Trial], race: bool = False) -> list[Outcome]:
        """Run the trials side by side. Raises Untested.

        `changed` describes them in the verdict's table of trials, and None leaves them out of it. In a `race`, the
        first failure stops the others, and they all count as one run.
        """
        try:
            outcomes = self._run(changed, trials, race)
        except KeyboardInterrupt:
            self.interrupted = True
            raise Untested("interrupted") from None
        except OutOfTime:
            self.out_of_time = True
            raise Untested("the budget ran out") from None
        except (OSError, TemplateLost) as error:
            raise Untested(f"no trial could be started: {error}") from None
        for trial, outcome in zip(trials, outcomes, strict=True):
            self.lost_settings.update(outcome.lost_settings)
            if outcome.set_up_errors and trial.start_mode == "usual":
                raise Untested(outcome.set_up_errors[0])
            if outcome.set_up_errors:
                raise Untested(f"a clean interpreter could not be used, as {outcome.set_up_errors[0]}")
            if outcome.failure and outcome.failure.booting and trial.call is None:
                last_line = outcome.failure.message.rpartition("\n")[2] or outcome.failure.signal
                raise Untested(f"a new interpreter could not be given the dataset: {last_line}")
        if changed is not None:
            failed = [outcome.failure is not None for outcome in outcomes]
            self.count(
                TrialCount(changed, int(any(failed)), 1) if race else TrialCount(changed, sum(failed), len(failed))
            )
        return outcomes

    def one(self, changed: str | None, trial: Trial) -> Outcome:
        """Run a single trial, as `run` does."""
        return self.run(changed, [trial])[0]

    def require_working(self, failures: Sequence[Failure | None]) -> None:
        """Raise Untested and allow no more trials, if all of these raised an error that the job did not."""
        if failures and all(
            one and one.kind == "exception" and not self.context.failure.is_like(one) for one in failures
        ):
            hint = ". If it needs its worker_init_fn, name the loader" if self.context.target else ""
            self.no_trials = (
                f"in a trial the dataset raises {failures[0] and failures[0].message.splitlines()[0]}{hint}"
            )
            raise Untested(self.no_trials)

    def count(self, row: TrialCount) -> None:
        """Add runs and failures to a row of the verdict's table of trials."""
        before = self.trial_counts.get(row.changed, TrialCount(row.changed, 0, 0))
        self.trial_counts[row.changed] = TrialCount(row.changed, before.failures + row.failures, before.runs + row.runs)

    def _run(self, changed: str | None, trials: Sequence[Trial], race: bool) -> list[Outcome]:
        if self.interrupted or self.no_trials:
            raise Untested(self.no_trials or "interrupted")
        if self.left <= 0:
            raise OutOfTime
        if self._logged_at is None:
            self._logged_at = time.monotonic()
            headline = messages.headline(self.context.incident)
            log.say(f"looking for the cause, for at most {self.budget:.0f} s (Ctrl-C stops): {headline}")
            if self.context.failure.kind != "hang":  # The other workers may have hung too.
                self.pool.settle(self.share(8))
        progress = functools.partial(self._show_progress, changed)
        grace = min(GRACE_SECONDS, self.budget / 10)
        # A verdict rests on how often and where trials fail, so they have to start exactly as the workers do.
        return run_trials(self.pool, trials, self._deadline, race=race, grace=grace, on_wait=progress, may_fork=False)

    def _show_progress(self, changed: str | None) -> None:
        if changed is not None and time.monotonic() - (self._logged_at or 0) >= _QUIET_SECONDS:
            self._logged_at = time.monotonic()
            done = words.counted(sum(row.runs for row in self.trial_counts.values()), "trial")
            log.say(words.printable(f"{done} done, {self.left:.0f} s left; trying {changed}"))

    @contextlib.contextmanager
    def if_possible(self) -> Iterator[None]:
        """Skip the rest of the block if a trial cannot be run. This is for trials that a verdict does not rest on."""
        with contextlib.suppress(Untested):
            yield


def once(experiment: Callable[[TrialRunner], _T]) -> Callable[[TrialRunner], _T]:
    """Make an experiment run at most once for each runner, as several causes may ask for its result."""

    @functools.wraps(experiment)
    def cached(runner: TrialRunner) -> _T:
        if experiment.__name__ not in runner.results:
            runner.results[experiment.__name__] = experiment(runner)
        return cast(_T, runner.results[experiment.__name__])

    return cached
