"""Advances a sampler or a stream, and records what a resumed job needs to reach the same position.

A `state_dict` is never taken on trust: many leave out a shuffle buffer, or count one item too few. The state that is
kept is the one from before the latest steps, so that a resume redoes them and can compare. If they differ, or there is
no state, everything is replayed from before `iter()`.

The random generators are shared with the training loop, which a replay does not run. So whenever a step draws from
one that other code has advanced, the state in which the step found it is recorded as a reset.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from rollcage.loader.resume.fingerprint import fingerprint
from rollcage.loader.resume.implicit_state import ImplicitState
from rollcage.loader.resume.state_format import Counters, GeneratorStates, Recording, StepCheckpoint, diverged
from rollcage.loader.resume.steppers import Stepper, load_states, states_of

_MOST_RESETS = 256
"""Each reset takes up to 10 kB of the state."""


class TaskOrigin(NamedTuple):
    """The step that gave a task, and the checkpoint from which a replay would reach that step."""

    step: int
    checkpoint: StepCheckpoint | None


class StepPosition(NamedTuple):
    """How many steps have been taken, and the checksum of all that they gave."""

    steps: int = 0
    digest: int = 0
    latest: TaskOrigin = TaskOrigin(0, None)
    """The last step that gave something."""


class StepLog:
    """What has been recorded of the steps of one epoch. It refers to no sampler, and outlasts the iterator."""

    def __init__(self, opening: StepCheckpoint) -> None:
        self.opening = opening
        self.digests: dict[int, int] = {}
        self.generator_resets: deque[tuple[int, GeneratorStates]] = deque(maxlen=_MOST_RESETS)
        self.complete_from = 0

    def recording(self, position: StepPosition, pending: Iterable[TaskOrigin]) -> Recording:
        checkpoint = min([position.latest, *pending], key=lambda origin: origin.step).checkpoint
        first = checkpoint.step if checkpoint and self.complete_from else self.complete_from
        return Recording(
            opening=self.opening,
            checkpoint=checkpoint,
            digests={
                **{at: one for at, one in self.digests.items() if at < position.steps},
                position.steps: position.digest,
            },
            generator_resets=[
                (step, generators) for step, generators in self.generator_resets if first <= step < position.steps
            ],
            complete_from=max(first, self.complete_from),
        )


def obstacle(recording: Recording, name: str, first_epoch: bool) -> str | None:
    """Return why the recording cannot be replayed, if a reason is known already."""
    if recording.complete_from > (recording.checkpoint.step if recording.checkpoint else 0):
        return (
            f"the {name} and the training loop have taken turns at one random generator more than {_MOST_RESETS} "
            f"times, so the {name} cannot be replayed. Give it a generator of its own, or state_dict and "
            "load_state_dict."
        )
    if recording.opening.states and not first_epoch and not max(recording.digests):
        return (
            f"it was taken between iter(loader) and the first batch, when the {name}'s state_dict may still be "
            "that of the epoch before. Take it before iter(loader), or after a batch."
        )
    return None


class StepRecorder:
    """Takes the steps of one sampler or stream through one epoch, and records them in a `StepLog`."""

    def __init__(self, stepper: Stepper, implicit: ImplicitState, step_log: StepLog) -> None:
        self.stepper = stepper
        self.step_log = step_log
        self.position = StepPosition()
        self.implicit = implicit
        """This is the iterator's own object, because that repeats the search for generators as the epoch goes on."""
        self._checkpoints: deque[StepCheckpoint] = deque(maxlen=stepper.steps_to_check)
        self._after_last_draw: GeneratorStates = {}
        """The state of each generator after the last step that drew from it."""

    @classmethod
    def blank(cls, stepper: Stepper, implicit: ImplicitState) -> StepRecorder:
        """Make a recorder for a new epoch. Call this just before `iter()` is called on the sampler or the stream."""
        states = None
        with contextlib.suppress(Exception):  # Its `state_dict` may rely on attributes that `__iter__` sets.
            states = states_of(stepper.holders)
        return cls(
            stepper,
            implicit,
            StepLog(StepCheckpoint(step=0, digest=0, generators=implicit.generators(), states=states)),
        )

    def step(self) -> Any:
        step, digest, latest = self.position
        before = self.implicit.generators()
        checkpoint = self._checkpoint_to_resume_from(step, before)
        try:
            value = self.stepper.step()
            digest, latest = fingerprint(value, digest), TaskOrigin(step, checkpoint)
            return value
        except Exception as error:
            digest = fingerprint(type(error).__name__, digest)
            raise
        finally:
            self._note_resets(step, before)
            self.position = StepPosition(step + 1, digest, latest)
            if self.position.steps.bit_count() == 1:  # These let a replay that has gone wrong give up early.
                self.step_log.digests[step + 1] = digest

    def _checkpoint_to_resume_from(self, step: int, generators: GeneratorStates) -> StepCheckpoint | None:
        if step and (checkpoint := self._checkpoint(generators)) is not None:
            self._checkpoints.append(checkpoint)
        else:
            self._checkpoints.clear()
        oldest = self._checkpoints[0] if self._checkpoints else None
        return oldest if oldest and step + 1 - oldest.step >= self.stepper.steps_to_check else None

    def _checkpoint(self, generators: GeneratorStates) -> StepCheckpoint | None:
        with contextlib.suppress(Exception):  # Without a checkpoint, a replay starts from before `iter()`.
            if (iterators := self.stepper.iterators()) or self.stepper.holders:
                states, of_iterator = states_of(self.stepper.holders), states_of(iterators)
                step, digest, _ = self.position
                return StepCheckpoint(
                    step=step, digest=digest, generators=generators, states=states, of_iterator=of_iterator
                )
        return None

    def _note_resets(self, step: int, before: GeneratorStates) -> None:
        if (after := self.implicit.generators()) == before:
            return
        used = [name for name, state in before.items() if after.get(name) != state]
        if reset := {name: before[name] for name in used if self._after_last_draw.get(name) != before[name]}:
            if len(generator_resets := self.step_log.generator_resets) == generator_resets.maxlen:
                self.step_log.complete_from = generator_resets[0][0] + 1
            generator_resets.append((step, reset))
        self._after_last_draw |= {name: after.get(name) for name in used}

    @classmethod
    def replayed(
        cls,
        stepper: Stepper,
        implicit: ImplicitState,
        recording: Recording,
        counters: Counters,
        wanted: Collection[int],
    ) -> tuple[StepRecorder, dict[int, Any]]:
        """Replay a recording. Returns a recorder that goes on from its end, and what the `wanted` steps gave.

        This changes the generators and the counters. Raises ValueError if no replay matches.
        """
        step_log = StepLog(recording.opening)
        step_log.digests = {at: digest for at, digest in recording.digests.items() if at.bit_count() == 1}
        step_log.generator_resets.extend(recording.generator_resets)
        step_log.complete_from = recording.complete_from
        recorder = cls(stepper, implicit, step_log)
        starts = [
            (checkpoint, True) for checkpoint in (recording.checkpoint, recording.opening) if checkpoint is not None
        ]
        if stepper.holders:  # A state from before `iter()` may describe the end of the epoch before.
            starts.append((recording.opening, False))
        for checkpoint, with_states in starts:
            is_worth_trying = checkpoint.step >= recording.complete_from
            while is_worth_trying:
                lacking = implicit.lacking(checkpoint.generators)
                implicit.set_counters(counters)
                recorder._go_to(checkpoint, with_states)
                if (values := recorder._replay(recording, checkpoint, wanted)) is not None:
                    return recorder, values
                implicit.search_again()  # A generator that this attempt has made can be set for another.
                is_worth_trying = len(implicit.lacking(checkpoint.generators)) < len(lacking)
        raise diverged(stepper.name)

    def _go_to(self, checkpoint: StepCheckpoint, with_states: bool) -> None:
        self.stepper.load(checkpoint.states if with_states else None, mid_epoch=bool(checkpoint.step))
        self.implicit.set_generators(self.step_log.opening.generators)
        self.stepper.open()
        if checkpoint.step:
            load_states(self.stepper.iterators(), checkpoint.of_iterator)
            self.implicit.set_generators(checkpoint.generators)

    def _replay(
        self, recording: Recording, checkpoint: StepCheckpoint, wanted: Collection[int]
    ) -> dict[int, Any] | None:
        generator_resets, digest, values = dict(recording.generator_resets), checkpoint.digest, {}
        steps = max(recording.digests)
        for step in range(checkpoint.step, steps):
            if step in generator_resets:
                self.implicit.set_generators(generator_resets[step])
            try:
                value = self.stepper.step()
            except Exception as error:
                value = type(error).__name__
            digest = fingerprint(value, digest)
            if recording.digests.get(step + 1, digest) != digest:
                return None
            if step in wanted:
                values[step] = value
        self._checkpoints.extend([checkpoint] if checkpoint.step else [])
        self.position = StepPosition(
            steps, digest, TaskOrigin(checkpoint.step, checkpoint if checkpoint.step else None)
        )
        return values
