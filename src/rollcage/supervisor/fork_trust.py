"""Decides how far a forked trial can stand for a spawned one.

People choose spawn because something of theirs does not survive a fork, so a fork's failure may be our own doing. A
sample is blamed only after it has failed several times, so it is enough to repeat the second failure in a spawned
process. Even that is left out if the spawned worker has just died with a stack for which a sample was confirmed before.
"""

from __future__ import annotations

from rollcage.records.failure import Failure
from rollcage.records.protocol import Trial
from rollcage.supervisor.deaths import Deaths

_Work = tuple[object, ...]


def _work_of(trial: Trial) -> _Work:
    return trial.collate, *(task_run.tasks for task_run in trial.task_runs)


def _stack_of(death: Failure) -> tuple[object, ...] | None:
    found = death.evidence
    lines = tuple((frame.file, frame.line) for frame in found.python_stack)
    return (death.kind, death.signal, death.stage, found.library, found.library_function, lines) if lines else None


class ForkTrust:
    """Holds what the forked and the spawned trials of one pool have shown."""

    def __init__(self, deaths: Deaths) -> None:
        self.is_intact = True
        self.confirmed_exceptions: set[str | None] = set()
        """These are the types of exception that spawned trials have also passed over."""
        self._deaths = deaths
        self._has_passed = False
        self._failed: set[_Work] = set()
        self._confirmed: dict[_Work, Failure] = {}
        self._confirmed_stacks: set[object] = set()
        self._reproduced: dict[int, Failure] = {}
        """For each worker, this is its latest death after which a fork has failed in the same way."""
        self._explained: dict[int, Failure] = {}
        """For each worker, this is its latest death that has been put down to some work. It confirms no other."""

    def allows(self, trial: Trial) -> bool:
        """Return whether the trial may be a fork."""
        if not self.is_intact or trial.start_mode != "usual" or trial.call is not None:
            return False
        deaths, worker_id = self._deaths, trial.worker_id
        if (death := deaths.latest.get(worker_id)) is None:
            return True
        # To confirm a hang would take its whole limit again, which is far longer than the imports.
        if death.kind == "hang":
            return False
        # A fork may also hide a failure, as it has another heap and the template's hash seed.
        reproduced = self._reproduced.get(worker_id)
        return not deaths.is_repeat(worker_id) or reproduced is death or reproduced is deaths.previous[worker_id]

    def accepts(self, trial: Trial, failure: Failure | None) -> bool:
        """Note how a fork has ended, and return whether that can be believed without a spawned trial."""
        if failure is None:
            self._has_passed = True
            return True
        work, death = _work_of(trial), self._unexplained_death(trial, failure)
        is_first = work not in self._failed
        self._failed.add(work)
        if death is not None:
            self._reproduced[trial.worker_id] = death
        if failure.is_like(self._confirmed.get(work)):
            return True
        # A control that fails once clears the suspect, which must not happen to the same suspect again and again.
        if not self._has_passed or self._deaths.is_repeat(trial.worker_id):
            return False
        if not is_first and death is not None and _stack_of(death) in self._confirmed_stacks:
            self.confirm(trial, failure)
            return True
        return is_first

    def confirm(self, trial: Trial, failure: Failure) -> None:
        """Note that this work also fails in a spawned process."""
        self._confirmed[_work_of(trial)] = failure
        if (death := self._unexplained_death(trial, failure)) is not None:
            self._explained[trial.worker_id] = death
            self._confirmed_stacks.update(filter(None, [_stack_of(death)]))

    def _unexplained_death(self, trial: Trial, failure: Failure) -> Failure | None:
        death = self._deaths.latest.get(trial.worker_id)
        return death if failure.is_like(death) and self._explained.get(trial.worker_id) is not death else None
