"""Finds the earlier samples that a failure needs, by replaying a worker's batches with some samples exchanged."""

from __future__ import annotations

import dataclasses
from typing import Any

from rollcage.diagnose import shrinking
from rollcage.diagnose.damage_reports import damage_in
from rollcage.diagnose.experiments import REPEATS
from rollcage.diagnose.runner import TrialRunner
from rollcage.records import words
from rollcage.records.keys import identity
from rollcage.records.protocol import TaskRun, Trial
from rollcage.recovery.blame import Keys
from rollcage.supervisor.trials import Outcome

_MOST_NEEDED = 3
_MOST_CULPRITS = 3
_EXCHANGED = "the same, with some samples exchanged for others"


@dataclasses.dataclass
class FailingTasks:
    """Holds a sequence of batches that fails, and runs it with some samples exchanged for harmless ones."""

    runner: TrialRunner
    task_runs: list[TaskRun]
    guarding: dict[str, Any] = dataclasses.field(default_factory=dict)
    """If the trials have guard pages, these are their settings. What is looked for is then any damage."""
    filler: Keys = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.batches = [self.runner.context.keys(task_run.tasks[0]) for task_run in self.task_runs]
        self.keys = [key for batch in self.batches for key in batch]

    def trial(self, kept: set[int] | None = None, **changes: Any) -> Trial:
        """Return a trial of the batches. If `kept` is given, the samples at all other positions are exchanged."""
        task_runs, start = [], 0
        for task_run, batch in zip(self.task_runs, self.batches, strict=True):
            if kept is not None:
                keys = [
                    key if at in kept else self.filler[at % len(self.filler)] for at, key in enumerate(batch, start)
                ]
                task_run = task_run._replace(tasks=(self.runner.context.task_of(keys),))
            task_runs.append(task_run)
            start += len(batch)
        return self.runner.trial(task_runs, **self.guarding, **changes)

    def run(self, changed: str, kept: set[int] | None = None, redraw: int = 0) -> Outcome:
        return self.runner.one(changed + ", with guard pages" * bool(self.guarding), self.trial(kept, redraw=redraw))

    def without(self, keys: Keys) -> set[int]:
        """Return the positions of all samples but these."""
        unwanted = set(map(identity, keys))
        return {at for at, key in enumerate(self.keys) if identity(key) not in unwanted}

    def exchanging(self, keys: Keys) -> FailingTasks:
        """Return the same sequence, with these samples exchanged for good."""
        return dataclasses.replace(self, task_runs=list(self.trial(self.without(keys)).task_runs))

    def shows_failure(self, outcome: Outcome) -> bool:
        """Return whether the trial failed in the way that is being looked for."""
        return damage_in(outcome.failure) is not None if self.guarding else self.runner.repeats(outcome)

    def fails(self, kept: set[int]) -> bool:
        return self.shows_failure(self.run(_EXCHANGED, kept))

    def position_of(self, outcome: Outcome) -> int | None:
        """Return the position, in the whole sequence, of the sample that the trial failed on."""
        if outcome.failure is None or outcome.failure.position is None:
            return None
        return sum(map(len, self.batches[: outcome.begun - 1])) + outcome.failure.position

    def finds_filler(self) -> bool:
        """Look for harmless samples to exchange others for, and return whether there are any."""
        spares = self.runner.context.keys_besides(self.keys)
        for filler in filter(None, [spares, spares[-1:], self.keys[:1], self.keys[-1:]]):
            self.filler = filler
            if self.run("as many other samples", set()).failure is None:
                return True
        return False


@dataclasses.dataclass(frozen=True)
class Culprits:
    """Holds the samples that a failure needs, and the part of the history in which that was shown."""

    keys: Keys
    failing: FailingTasks
    needed: set[int]
    """The sequence fails with only the samples at these positions kept."""
    suffice: bool
    """This is false if the failure also takes one particular later sample, so that either could be at fault."""


def find(failing: FailingTasks, failed: Outcome) -> Culprits | str:
    """Find the samples that the failure needs and confirm them with other random draws, or say why there are none."""
    failing, failed = _shortened(failing, failed)
    if not failing.finds_filler():
        return "it fails whichever samples come before."
    keys, cleared = failing.keys, set(range(len(failing.keys)))
    # Each pair has the positions that a failure needs, and those of them that come before it.
    sets: list[tuple[list[int], list[int]]] = []
    while failed.failure is not None:
        needed = shrinking.needed(sorted(cleared), failing.fails, _MOST_NEEDED) if len(sets) < _MOST_CULPRITS else None
        if needed is None:
            return "no few samples account for it."
        # Guard pages stop an overrun in the very sample that makes it.
        affected = None if failing.guarding and len(needed) == 1 else failing.position_of(failed)
        if not (earlier := [at for at in needed if at != affected]):
            return f"only {words.samples([keys[needed[0]]])} matters, on which it fails after any others."
        sets.append((needed, earlier))
        cleared &= failing.without([keys[at] for at in earlier])
        if failing.guarding:  # The caller goes on to further culprits, each with its own damage.
            cleared = set(needed) - set(earlier)
            break
        failed = failing.run(_EXCHANGED, cleared)
    culprits = list({identity(keys[at]): keys[at] for _, earlier in sets for at in earlier}.values())
    for needed, earlier in sets:
        outcomes = []
        for _ in range(REPEATS):
            redraw, samples = next(failing.runner.redraws), words.samples([keys[at] for at in earlier])
            outcomes.append(failing.run(f"other samples, with {samples} put back", set(needed), redraw))
            control = failing.run(f"the same batches without {words.samples(culprits)}", cleared, redraw)
            if control.failure or not failing.shows_failure(outcomes[-1]) or outcomes[-1].place != outcomes[0].place:
                return "no earlier sample accounts for it every time."
    return Culprits(culprits, failing, set(sets[0][0]), all(len(needed) == 1 for needed, _ in sets))


def _shortened(failing: FailingTasks, outcome: Outcome) -> tuple[FailingTasks, Outcome]:
    """Return a short end of the history that still fails, or else all of it.

    Every further step replays the history. Damage mostly has its effect soon, and with guard pages at once.
    """
    length = 1 if failing.guarding else 16
    while length * 2 < outcome.begun:
        shorter = dataclasses.replace(failing, task_runs=failing.task_runs[outcome.begun - length : outcome.begun])
        if shorter.shows_failure(again := shorter.run("only the last of those batches")):
            return shorter, again
        length *= 8
    if failing.guarding:
        failing = dataclasses.replace(failing, task_runs=failing.task_runs[: max(1, outcome.begun)])
    return failing, outcome
