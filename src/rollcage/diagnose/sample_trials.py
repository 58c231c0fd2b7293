"""Runs the trials that decide whether a failure in a map-style dataset is a sample's fault.

Each trial gets other random draws. With the same ones, a sample that mixes in a damaged partner, or
draws the one crop that crashes, would fail every time and be blamed for what is not its own fault.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollcage.dataset.sample_names import Name
from rollcage.records.failure import Failure
from rollcage.records.keys import identity
from rollcage.records.protocol import Checkpoint, Trial
from rollcage.recovery.blame import BlameRequest, BlameResult, Keys, blame
from rollcage.recovery.questions import FatalDraws, SampleName
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.trials import Outcome, run_trials
from rollcage.transport.tasks import TaskPickler


@dataclass
class SampleTrials:
    """Runs trials on the samples of one batch, each from the state that the batch's worker was in."""

    pool: Pool
    worker_id: int
    checkpoint: Checkpoint
    task_of: Callable[[Keys], Any]
    pickler: TaskPickler
    deadline: float | None

    def __post_init__(self) -> None:
        self._outcomes: list[tuple[Keys, Outcome]] = []
        self._redraws = itertools.count(1)

    def _run(self, probes: Sequence[Keys], failure: Failure, about: Keys) -> list[Outcome]:
        """Load each list of keys in a trial of its own. Each also looks up the names of the keys in `about`."""
        trials = [
            Trial.of(
                self.pickler.dumps(self.task_of(keys)),
                worker_id=self.worker_id,
                checkpoint=self.checkpoint,
                redraw=next(self._redraws),
                collate=failure.stage != "fetch",
                about=tuple(map(self.pickler.dumps, about or (keys if len(keys) == 1 else []))),
                observe=len(keys) == 1,
            )
            for keys in probes
        ]
        outcomes = run_trials(self.pool, trials, self.deadline)
        self._outcomes += zip(probes, outcomes, strict=True)
        return outcomes

    def blame(self, request: BlameRequest) -> tuple[BlameResult, SampleName]:
        """Test the suspects, and find the name of the culprit or, if there is none, of the only suspect."""
        about = request.suspects if len(request.suspects) == 1 else []
        result = blame(request, lambda probes: [ran.failure for ran in self._run(probes, request.failure, about)])
        if about:
            return result, self._name_of(about[0], [outcome for _, outcome in self._outcomes])
        if result.culprit is None:
            return result, SampleName()
        culprit = request.suspects[result.culprit]
        if not self._outcomes_alone(culprit):
            self._run([[culprit]], request.failure, [])
        return result, self._name_of(culprit, self._outcomes_alone(culprit))

    def _outcomes_alone(self, key: Any) -> list[Outcome]:
        """Return the outcomes of the trials that loaded only this sample."""
        return [outcome for keys, outcome in self._outcomes if len(keys) == 1 and identity(keys[0]) == identity(key)]

    def _name_of(self, key: Any, asked: list[Outcome]) -> SampleName:
        """Name a sample from the dataset's attributes, and from the files that only its own trials used."""
        name = next((outcome.names[0] for outcome in asked if outcome.names), Name())
        own = self._outcomes_alone(key)
        others = [outcome for keys, outcome in self._outcomes if len(keys) == 1 and all(outcome is not o for o in own)]
        # Without another sample to compare with, a settings file would pass for the sample's own.
        common = {path for outcome in others for path in outcome.seen}
        always = [path for outcome in own[:1] for path in outcome.seen if all(path in o.seen for o in own)]
        return SampleName(name.text([path for path in always if others and path not in common]), name.text())

    def test_draws(self, keys: Keys, failure: Failure, present: int, repeats: int) -> FatalDraws | None:
        """Test whether the batch fails because of its random draws, and if so return other draws with which it loads.

        This is the same test as for a sample, with the present redraw as the suspect and later ones as controls.
        """
        task = self.pickler.dumps(self.task_of(keys))
        seen: dict[int, list[str]] = {}

        def run(probes: list[Keys]) -> list[Failure | None]:
            trials = [
                Trial.of(
                    task,
                    checkpoint=self.checkpoint,
                    redraw=redraw,
                    worker_id=self.worker_id,
                    observe=True,
                )
                for (redraw,) in probes
            ]
            outcomes = run_trials(self.pool, trials, self.deadline)
            seen.update({redraw: outcome.seen for (redraw,), outcome in zip(probes, outcomes, strict=True)})
            return [outcome.failure for outcome in outcomes]

        controls = [[present + step] for step in (1, 2, 3)]
        result = blame(BlameRequest(failure=failure, suspects=[present], controls=controls, repeats=repeats), run)
        if result.culprit is None or result.control is None:
            return None
        (redraw,) = result.control
        return FatalDraws(redraw, next((path for path in seen[present][-1:] if path not in seen[redraw]), None))

    def recheck(self, key: Any, failure: Failure, listed_name: str | None) -> bool:
        """Return whether a sample that was blamed in an earlier epoch still has its name and fails in the same way."""
        (outcome,) = self._run([[key]], failure, [])
        return next(iter(outcome.names), Name()).text() == listed_name and failure.is_like(outcome.failure)

    def listed_name(self, key: Any) -> str | None:
        """Return the sample's name from the dataset's attributes, as a fresh worker has them."""
        trial = Trial(worker_id=self.worker_id, about=(self.pickler.dumps(key),))
        return next(iter(run_trials(self.pool, [trial], self.deadline)[0].names), Name()).text()
