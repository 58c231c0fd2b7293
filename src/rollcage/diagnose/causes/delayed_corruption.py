"""Tests whether an earlier sample damaged the worker's memory, so that the crash came later.

Whether damage causes a crash depends on the layout of the heap. If a fresh worker does not crash, glibc's heap checks
are tried, because they notice an overrun as soon as its own block is freed.
"""

from __future__ import annotations

import dataclasses
import math
import re

from rollcage.diagnose import experiments, shrinking
from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.experiments import REPEATS
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import messages, words
from rollcage.records.failure import suggests_heap_damage
from rollcage.records.keys import identity
from rollcage.records.protocol import StartMode, TaskRun
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import Keys
from rollcage.supervisor.trials import Outcome

NAME, RANK = "delayed-corruption", 80

_MOST_NEEDED = 3
_MOST_CULPRITS = 3
_ALLOCATOR = re.compile(r"malloc|realloc|calloc|unlink_chunk|(^|_|c)free$")
_EXCHANGED = "the same, with some samples exchanged for others"
_CHECKED = "the same batches, under glibc's heap checks"


def suggests(context: FailureContext) -> bool:
    return context.failure.kind in ("crash", "exit") and not context.iterable and not context.from_outside


@dataclasses.dataclass
class _FailingTasks:
    """Holds a sequence of batches that fails, and runs it with some samples exchanged for harmless ones."""

    runner: TrialRunner
    task_runs: list[TaskRun]
    start_mode: StartMode

    def __post_init__(self) -> None:
        self.batches = [self.runner.context.keys(task_run.tasks[0]) for task_run in self.task_runs]
        self.keys = [key for batch in self.batches for key in batch]
        self.filler: Keys = []

    def run(self, changed: str, kept: set[int] | None = None, redraw: int = 0) -> Outcome:
        """Run the batches. If `kept` is given, the samples at all other positions are exchanged."""
        task_runs, start = [], 0
        for task_run, batch in zip(self.task_runs, self.batches, strict=True):
            if kept is not None:
                keys = [
                    key if at in kept else self.filler[at % len(self.filler)] for at, key in enumerate(batch, start)
                ]
                task_run = task_run._replace(tasks=(self.runner.context.task_of(keys),))
            task_runs.append(task_run)
            start += len(batch)
        return self.runner.one(changed, self.runner.trial(task_runs, start_mode=self.start_mode, redraw=redraw))

    def shows_failure(self, outcome: Outcome) -> bool:
        """Return whether the trial failed in the way that is being looked for."""
        if self.start_mode == "checked":
            return outcome.failure is not None and suggests_heap_damage(outcome.failure.message)
        return self.runner.repeats(outcome)

    def fails(self, kept: set[int]) -> bool:
        return self.shows_failure(self.run(_EXCHANGED, kept))

    def position_of(self, outcome: Outcome) -> int | None:
        """Return the position, in the whole sequence, of the sample that the trial failed on."""
        if outcome.failure is None or outcome.failure.position is None:
            return None
        return sum(map(len, self.batches[: outcome.begun - 1])) + outcome.failure.position

    def affected_position(self, outcome: Outcome) -> int | None:
        """Return the position of the sample that only ran into the damage, if that is known.

        The heap checks may stop at the very sample that does the damage, well before the one that the job failed on.
        """
        place = self.position_of(outcome)
        in_flight = place is not None and identity(self.keys[place]) in map(identity, self.runner.context.in_flight)
        return place if in_flight or self.start_mode != "checked" else None

    def finds_filler(self) -> bool:
        """Look for harmless samples to exchange others for, and return whether there are any."""
        spares = self.runner.context.keys_besides(self.keys)
        for filler in filter(None, [spares, spares[-1:], self.keys[:1], self.keys[-1:]]):
            self.filler = filler
            if self.run("as many other samples", set()).failure is None:
                return True
        return False


def examine(runner: TrialRunner) -> Verdict | str:
    blame_result = experiments.blame_in_flight(runner)
    if blame_result.everything_fails or blame_result.alone:
        return "single samples fail too."
    task_runs, replays = experiments.history(runner), experiments.replay(runner)
    if experiments.is_steady(runner, replays):
        found = _shrink(*_shortened(_FailingTasks(runner, task_runs, runner.start_mode), replays[0]))
        if isinstance(found, Verdict) or not suggests_heap_damage(runner.context.incident.message):
            return found
    checked = _FailingTasks(runner, task_runs, "checked")
    try:
        outcome = checked.run(_CHECKED)
    except Untested:
        if runner.interrupted or suggests_heap_damage(runner.context.incident.message):
            raise
        return "its batches do not fail the same way each time."
    if checked.shows_failure(outcome):
        if not _died_in_allocator(runner.context) and not any(map(runner.repeats, replays)):
            place = checked.position_of(outcome)
            at = "" if place is None else f" at {words.samples([checked.keys[place]])}"
            return f"glibc's heap checks do find an overrun{at}, but nothing ties it to this failure."
        return _shrink(*_shortened(checked, outcome))
    if (seconds := sum(task_run.seconds for task_run in runner.context.task_runs)) and len(task_runs) < len(
        runner.context.recent(math.inf)
    ):
        raise Untested(
            f"only the latest batches fit in the budget; all would with {runner.context.command(20 * seconds)}"
        )
    return "its batches do not fail the same way each time, and glibc's heap checks find nothing."


def _died_in_allocator(context: FailureContext) -> bool:
    inside = any(_ALLOCATOR.search(frame.function) for frame in context.incident.native_stack[-4:])
    return inside or suggests_heap_damage(context.incident.message)


def _shortened(failing: _FailingTasks, outcome: Outcome) -> tuple[_FailingTasks, Outcome]:
    """Return a short end of the history that still fails, or else all of it.

    Every further step replays the history, and damage mostly has its effect soon.
    """
    length = 16
    while length * 2 < outcome.begun:
        shorter = _FailingTasks(
            failing.runner, failing.task_runs[outcome.begun - length : outcome.begun], failing.start_mode
        )
        if shorter.shows_failure(again := shorter.run("only the last of those batches")):
            return shorter, again
        length *= 8
    return failing, outcome


def _shrink(failing: _FailingTasks, failed: Outcome) -> Verdict | str:
    """Find the earlier samples that the failure needs, and confirm them with other random draws."""
    if not failing.finds_filler():
        return "it fails whichever samples come before."
    keys, cleared = failing.keys, set(range(len(failing.keys)))
    # Each pair has the positions that a failure needs, and those of them that come before it.
    sets: list[tuple[list[int], list[int]]] = []
    while failed.failure is not None:
        needed = shrinking.needed(sorted(cleared), failing.fails, _MOST_NEEDED) if len(sets) < _MOST_CULPRITS else None
        if needed is None:
            return "no few samples account for it."
        if not (earlier := [at for at in needed if at != failing.affected_position(failed)]):
            return f"only {words.samples([keys[needed[0]]])} matters, on which it fails after any others."
        sets.append((needed, earlier))
        blamed = {identity(keys[at]) for at in earlier}
        cleared -= {at for at, key in enumerate(keys) if identity(key) in blamed}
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
    # The cause is not proven if the failure also takes one particular later sample, as either could be at fault.
    return _verdict(
        failing, culprits, min(earlier[0] for _, earlier in sets), all(len(needed) == 1 for needed, _ in sets)
    )


def _verdict(failing: _FailingTasks, culprits: Keys, first: int, proven: bool) -> Verdict:
    runner, context, incident = failing.runner, failing.runner.context, failing.runner.context.incident
    samples = words.samples(culprits)
    proven = proven and (failing.start_mode != "checked" or _died_in_allocator(context))
    evidence = ["The worker's batches fail again with it, whatever the other samples are, and load without it."]
    with runner.if_possible():
        if names := "; ".join(filter(None, experiments.names_of(runner, culprits))):
            samples += f" ({names})"
        checked = _FailingTasks(runner, failing.task_runs, "checked")
        if failing.start_mode == "checked" or checked.shows_failure(checked.run(_CHECKED)):
            evidence.append("glibc's heap checks find a damaged block.")
    starts = [sum(map(len, failing.batches[:count])) for count in range(1, len(failing.batches))]
    since = sum(start > first for start in starts) + len(experiments.history(runner)) - _end_of(failing)
    at = "" if incident.batch is None else f" before batch {incident.batch} of epoch {incident.epoch}"
    delivered = (
        f"The last {'batch' if since == 1 else f'{since:,} batches'} that {messages.who(incident)} delivered{at}"
    )
    return Verdict(
        cause=NAME,
        culprits=culprits,
        confidence="proven" if proven else "likely",
        summary=f"Loading {samples} damaged the process's memory, and the crash came later, in other work.",
        evidence=evidence,
        fix=f"Repair or remove {samples}, and have the native code that loads it check its bounds.",
        fix_confirmed=True,
        warning=f"{delivered} may be affected, as may any made after this sample in other epochs."
        if since
        else "Batches already delivered after this sample in other epochs may be affected.",
    )


def _end_of(failing: _FailingTasks) -> int:
    """Return how many task runs of the whole history lie before the end of this part of it."""
    whole = experiments.history(failing.runner)
    return 1 + max(at for at, task_run in enumerate(whole) if task_run == failing.task_runs[-1])
