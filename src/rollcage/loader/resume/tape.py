"""Steps through a reel, noting what it takes to do so again.

A `state_dict` is never taken on trust: many leave out a shuffle buffer, or count one item too few. The state
kept is the one from before the latest steps, so that a resume redoes them and can compare. If they differ, or
there is no state, the reel is replayed from its opening.

The generators are shared with the training loop, which a replay does not run. So whenever a step draws from one
that something else has moved, the state in which it found it is noted: a throw.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from rollcage.loader.resume.fingerprint import fingerprint
from rollcage.loader.resume.reels import Reel, load_states, states_of
from rollcage.loader.resume.state import Counters, Dice, Mark, Recording, refusal
from rollcage.loader.resume.surroundings import Surroundings

_MOST_THROWS = 256
"""Each takes up to 10 kB of the state."""


class Draw(NamedTuple):
    step: int
    mark: Mark | None


class Spot(NamedTuple):
    steps: int = 0
    digest: int = 0
    latest: Draw = Draw(0, None)
    """The last step that gave something."""


class Notes:
    """One epoch's. Plain data, which outlasts the iterator."""

    def __init__(self, opening: Mark) -> None:
        self.opening = opening
        self.digests: dict[int, int] = {}
        self.throws: deque[tuple[int, Dice]] = deque(maxlen=_MOST_THROWS)
        self.complete_from = 0

    def recording(self, spot: Spot, owed: Iterable[Draw]) -> Recording:
        mark = min([spot.latest, *owed], key=lambda draw: draw.step).mark
        first = mark.step if mark and self.complete_from else self.complete_from
        return Recording(
            opening=self.opening,
            mark=mark,
            digests={**{at: one for at, one in self.digests.items() if at < spot.steps}, spot.steps: spot.digest},
            throws=[(step, dice) for step, dice in self.throws if first <= step < spot.steps],
            complete_from=max(first, self.complete_from),
        )


def obstacle(recording: Recording, name: str, first_epoch: bool) -> str | None:
    if recording.complete_from > (recording.mark.step if recording.mark else 0):
        return (
            f"the {name} and the training loop have taken turns at one random generator more than {_MOST_THROWS} "
            f"times, so the {name} cannot be replayed. Give it a generator of its own, or state_dict and "
            "load_state_dict."
        )
    if recording.opening.states and not first_epoch and not max(recording.digests):
        return (
            f"it was taken between iter(loader) and the first batch, when the {name}'s state_dict may still be "
            "that of the epoch before. Take it before iter(loader), or after a batch."
        )
    return None


class Tape:
    def __init__(self, reel: Reel, surroundings: Surroundings, notes: Notes) -> None:
        self.reel = reel
        self.notes = notes
        self.spot = Spot()
        self.surroundings = surroundings
        """The iterator's own, which repeats the search for generators as the epoch goes on."""
        self._marks: deque[Mark] = deque(maxlen=reel.steps_to_check)
        self._left: Dice = {}
        """Each generator as the last step that drew from it left it."""

    @classmethod
    def blank(cls, reel: Reel, surroundings: Surroundings) -> Tape:
        """To be called just before the reel is opened."""
        states = None
        with contextlib.suppress(Exception):  # It may rely on attributes that `__iter__` sets.
            states = states_of(reel.holders)
        return cls(reel, surroundings, Notes(Mark(step=0, digest=0, dice=surroundings.dice(), states=states)))

    def step(self) -> Any:
        step, digest, latest = self.spot
        before = self.surroundings.dice()
        mark = self._mark_to_resume_from(step, before)
        try:
            value = self.reel.step()
            digest, latest = fingerprint(value, digest), Draw(step, mark)
            return value
        except Exception as error:
            digest = fingerprint(type(error).__name__, digest)
            raise
        finally:
            self._note_throws(step, before)
            self.spot = Spot(step + 1, digest, latest)
            if self.spot.steps.bit_count() == 1:  # So that a replay which has gone wrong gives up early.
                self.notes.digests[step + 1] = digest

    def _mark_to_resume_from(self, step: int, dice: Dice) -> Mark | None:
        if step and (mark := self._mark(dice)) is not None:
            self._marks.append(mark)
        else:
            self._marks.clear()
        oldest = self._marks[0] if self._marks else None
        return oldest if oldest and step + 1 - oldest.step >= self.reel.steps_to_check else None

    def _mark(self, dice: Dice) -> Mark | None:
        with contextlib.suppress(Exception):  # Then the replay starts from the opening.
            if (iterators := self.reel.iterators()) or self.reel.holders:
                states, of_iterator = states_of(self.reel.holders), states_of(iterators)
                step, digest, _ = self.spot
                return Mark(step=step, digest=digest, dice=dice, states=states, of_iterator=of_iterator)
        return None

    def _note_throws(self, step: int, before: Dice) -> None:
        if (after := self.surroundings.dice()) == before:
            return
        used = [name for name, state in before.items() if after.get(name) != state]
        if throw := {name: before[name] for name in used if self._left.get(name) != before[name]}:
            if len(throws := self.notes.throws) == throws.maxlen:
                self.notes.complete_from = throws[0][0] + 1
            throws.append((step, throw))
        self._left |= {name: after.get(name) for name in used}

    @classmethod
    def replayed(
        cls, reel: Reel, surroundings: Surroundings, recording: Recording, counters: Counters, wanted: Collection[int]
    ) -> tuple[Tape, dict[int, Any]]:
        """The tape where the recording ends, and what the `wanted` steps gave. Moves generators and counters."""
        notes = Notes(recording.opening)
        notes.digests = {at: digest for at, digest in recording.digests.items() if at.bit_count() == 1}
        notes.throws.extend(recording.throws)
        notes.complete_from = recording.complete_from
        tape = cls(reel, surroundings, notes)
        starts = [(mark, True) for mark in (recording.mark, recording.opening) if mark is not None]
        if reel.holders:  # A state from before `iter()` may describe the end of the epoch before.
            starts.append((recording.opening, False))
        for mark, with_states in starts:
            is_worth_trying = mark.step >= recording.complete_from
            while is_worth_trying:
                lacking = surroundings.lacking(mark.dice)
                surroundings.set_counters(counters)
                tape._wind_to(mark, with_states)
                if (values := tape._replay(recording, mark, wanted)) is not None:
                    return tape, values
                surroundings.search_again()  # A generator that this attempt has made can be set for another.
                is_worth_trying = len(surroundings.lacking(mark.dice)) < len(lacking)
        raise refusal(diverged(reel.name))

    def _wind_to(self, mark: Mark, with_states: bool) -> None:
        self.reel.load(mark.states if with_states else None, mid_epoch=bool(mark.step))
        self.surroundings.set_dice(self.notes.opening.dice)
        self.reel.open()
        if mark.step:
            load_states(self.reel.iterators(), mark.of_iterator)
            self.surroundings.set_dice(mark.dice)

    def _replay(self, recording: Recording, mark: Mark, wanted: Collection[int]) -> dict[int, Any] | None:
        throws, digest, values = dict(recording.throws), mark.digest, {}
        steps = max(recording.digests)
        for step in range(mark.step, steps):
            if step in throws:
                self.surroundings.set_dice(throws[step])
            try:
                value = self.reel.step()
            except Exception as error:
                value = type(error).__name__
            digest = fingerprint(value, digest)
            if recording.digests.get(step + 1, digest) != digest:
                return None
            if step in wanted:
                values[step] = value
        self._marks.extend([mark] if mark.step else [])
        self.spot = Spot(steps, digest, Draw(mark.step, mark if mark.step else None))
        return values


def diverged(name: str) -> str:
    return (
        f"replaying the {name} gave other results than the first time. Either it has changed, or it depends on "
        "something that was not saved, such as the time, a queue or a generator that it seeds itself. Give it a "
        "complete state_dict and load_state_dict, or load {} to begin a new epoch."
    )
