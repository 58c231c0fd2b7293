"""Tracks the random generators that a worker uses besides the three global ones, so that a replacement can go on.

A generator that existed before the worker is known by where the dataset holds it. One that the worker made is known by
the function that made it, and by its order among those from that function that are still in use. Saved states hold
these names, so their form must not change.

A replacement lacks a generator that was made during a batch, so it loads that batch again and throws the result away.
Putting a generator into the attribute instead would skip whatever else the dataset sets up on first use, or be
overwritten by that.

A dataset that seeds an existing generator on first use would do so again in a replacement, after the state has been
restored. So the last batch that seeded one is loaded again too, unless the next batch seeded it as well.
"""

from __future__ import annotations

import gc
import itertools
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from rollcage.dataset import random_state
from rollcage.dataset.reachable import MOST_GENERATORS
from rollcage.records.protocol import PrivateStates, RandomState, Reachable, TaskRun
from rollcage.worker import new_generators

_MOST_TASKS = 64
"""A replacement loads at most this many batches again."""
_SET_UP = 0
"""This stands in place of a task's number for a generator that was made before the first task."""
_TASK, _SEEDS, _RESEEDING, _GAP = "task ", "seeds ", "reseeding", "gap"
_MADE = " made in "


@dataclass(slots=True)
class _Tracked:
    """Holds a generator and the function that reads its state."""

    generator: Any
    read: Callable[[], bytes]
    own_references: int = 0
    """This counts the references that `read` has to the generator."""

    @classmethod
    def of(cls, holder: new_generators.Made) -> _Tracked:
        before = new_generators.references(holder)
        read = random_state.reader_of(holder.generator)
        own = new_generators.references(holder) - before
        return cls(holder.generator, read, own)

    def is_used(self) -> bool:
        """Return whether anything besides this object refers to the generator."""
        return new_generators.references(self) > self.own_references


def _task_of(name: str) -> int:
    """Return the number of the task that made a generator, from a name such as "Random made in f of data.py #3.0"."""
    return int(name.rpartition("#")[2].partition(".")[0])


def _grouped(names: Iterable[str]) -> dict[tuple[str, bool], list[str]]:
    """Group the names of generators made in the worker, by their place and by whether that was during its set-up."""
    groups = defaultdict(list)
    for name in names:
        if name.partition(" ")[2].startswith(_MADE[1:]):
            groups[name.rpartition(" #")[0], _task_of(name) == _SET_UP].append(name)
    for group in groups.values():
        group.sort(key=lambda name: tuple(map(int, name.rpartition("#")[2].split("."))))
    return groups


def made_in_tasks(names: Iterable[str]) -> set[str]:
    """Return the names of the generators that a worker did not have yet at the end of its set-up."""
    return {name for (_, in_set_up), group in _grouped(names).items() if not in_set_up for name in group}


class PrivateGenerators:
    """Captures and restores the states of all the private generators of one process."""

    def __init__(self, held: Reachable) -> None:
        self._found = {name: _Tracked(one, random_state.reader_of(one)) for name, one in held.generators.items()}
        self._made: dict[str, _Tracked] = {}
        self._tasks: dict[int, TaskRun] = {}
        """These are the tasks that made a generator which is still in use, by their numbers."""
        self._seeds: dict[int, str] = {}
        """This has a checksum of the seeds that each of those tasks used."""
        self._reseeding: int | None = None
        """This is the number of the task that is kept because it seeded an existing generator."""
        self._seeded_once: set[int] = set()
        """These are the ids of the generators that this task seeded and the task after it did not."""
        self._last_seeded: tuple[int, set[int]] = 0, set()
        """This has the position in its epoch of the last task that seeded existing generators, and their ids."""
        self._last_number = _SET_UP
        self._turns = itertools.count()
        self._states: PrivateStates | None = None
        self.gap = held.incomplete_because
        """This says why some generator's state may not be carried over, if there is a reason."""
        if not new_generators.watch():
            self.gap = "this Python does not let rollcage notice those that a worker makes"

    def note_set_up(self) -> None:
        """Start tracking the generators that have been made so far, which every replacement makes by itself."""
        self._adopt(_SET_UP, self._take_noticed()[0])

    def note_task(self, task: bytes | None, before: RandomState, position: int = 0) -> str:
        """Start tracking the generators that a task has made, and return a checksum of the seeds that it used.

        `task` is None for a stream, whose replay makes them again. `position` is the task's place in the epoch.
        """
        new, reseeded = self._take_noticed()
        seeds, number = str(zlib.crc32(repr([one.seed for one in new + reseeded]).encode())), self._last_number + 1
        is_repeatable = not self._has_drawn_from_a_dropped_one(before)
        is_reseeding = task is not None and self._note_reseeded(number, reseeded, position)
        if self._adopt(number, new) or is_reseeding:
            self._last_number = number
            if task is not None:
                states: PrivateStates = {name: one for name, one in (before[3] or {}).items() if isinstance(one, bytes)}
                self._tasks[number] = TaskRun((task,), (*before[:3], states))
                self._seeds |= {number: seeds} if is_repeatable else {}
            if new and len(self._tasks) > _MOST_TASKS:
                self._give_up(number, f"more than {_MOST_TASKS} batches have made new ones")
        return seeds

    def _has_drawn_from_a_dropped_one(self, before: RandomState) -> bool:
        """Return whether the task drew from a generator that is no longer in use.

        A replacement will not have that generator, so any seed that came from it will differ.
        """
        states = before[3] or {}
        return any(not one.is_used() and one.read() != states.get(name) for name, one in self._made.items())

    def _take_noticed(self) -> tuple[list[new_generators.Made], list[new_generators.Made]]:
        """Return the new generators that are still in use, and the known ones that have been seeded."""
        known = {id(one.generator) for one in (self._found | self._made).values()}

        def is_new(one: new_generators.Made) -> bool:
            return id(one.generator) not in known and random_state.is_private(one.generator)

        if any(map(is_new, new_generators.in_use())) and gc.isenabled():
            gc.collect(1)  # A temporary generator may be part of a reference cycle.
        noticed = new_generators.in_use()
        new_generators.made.clear()
        reseeded = [one for one in noticed if id(one.generator) in known or random_state.is_global(one.generator)]
        return list(filter(is_new, noticed)), reseeded

    def _note_reseeded(self, number: int, reseeded: list[new_generators.Made], position: int) -> bool:
        """Return whether the task has seeded a generator that the task before it did not."""
        now, (earlier, before) = {id(one.generator) for one in reseeded}, self._last_seeded
        self._last_seeded, repeated = (position, now), now & before if position == earlier + 1 else set()
        self._seeded_once = now - repeated or self._seeded_once - repeated
        if now - repeated:
            self._reseeding = number
        elif repeated and not self._seeded_once:
            self._reseeding = None
        return bool(now - repeated)

    def _adopt(self, number: int, new: list[new_generators.Made]) -> bool:
        """Name and track the new generators, and return whether any are now tracked."""
        self._drop_unused()
        for one in new:
            name = f"{type(one.generator).__name__}{_MADE}{one.place} #{number}.{next(self._turns)}"
            self._made[name] = _Tracked.of(one)
        if len(self._made) > MOST_GENERATORS:
            self._give_up(number, f"the worker has made more than {MOST_GENERATORS:,}")
            return False
        return bool(new)

    def _give_up(self, number: int, why: str) -> None:
        """Stop tracking the generators that this task made, and record why in `gap`."""
        latest = [name for name in self._made if _task_of(name) == number]
        self.gap = f"{why}, such as the {latest[0].rpartition(' #')[0]}"
        for name in latest:
            del self._made[name]
        self._tasks.pop(number, None)

    def _drop_unused(self) -> None:
        used = {name: one for name, one in self._made.items() if one.is_used()}
        if len(used) < len(self._made) or self._tasks:
            numbers = {*map(_task_of, used), self._reseeding}
            self._made, self._tasks = (
                used,
                {number: task_run for number, task_run in self._tasks.items() if number in numbers},
            )
            self._seeds = {number: seeds for number, seeds in self._seeds.items() if number in self._tasks}

    def capture(self) -> PrivateStates | None:
        """Return all that a replacement needs, or None for as long as there have been no private generators."""
        if self._found or self._made or self._tasks or self._states or self.gap:
            self._drop_unused()
            states: PrivateStates = {name: one.read() for name, one in (self._found | self._made).items()}
            states |= {f"{_TASK}{number}": task_run for number, task_run in self._tasks.items()}
            states |= {f"{_SEEDS}{number}": seeds for number, seeds in self._seeds.items()}
            states |= {} if self._reseeding is None else {_RESEEDING: str(self._reseeding)}
            self._states = states | {_GAP: self.gap} if self.gap else states
        return self._states

    def made_here(self) -> list[Any]:
        """Return the generators in use that this process has made or seeded, whether or not they are tracked yet."""
        return [one.generator for one in self._made.values()] + [one.generator for one in new_generators.in_use()]

    def rewind(self, states: PrivateStates | None) -> None:
        """Go back to states that were captured in this process."""
        for name, one in (self._found | self._made).items():
            if isinstance(state := (states or {}).get(name), bytes):
                random_state.set_state(one.generator, state)

    def capture_with_global(self) -> RandomState:
        """Return the states of these generators and of the three global ones."""
        return random_state.capture(self.capture())

    def rewind_with_global(self, state: RandomState) -> None:
        """Go back to what `capture_with_global` has returned in this process."""
        self.rewind(state[3])
        random_state.restore(state)

    def redraw(self, number: int) -> None:
        for one in (self._found | self._made).values() if number else ():
            random_state.redraw_one(one.generator, number)

    def restore_set_up(self, states: PrivateStates | None) -> None:
        """Give a predecessor's states to the generators that exist before the first task."""
        self._restore_matching(states or {}, without=made_in_tasks(states or ()))

    def _restore_matching(self, states: PrivateStates, without: Collection[str] = ()) -> None:
        """Give a predecessor's states to those generators that have a counterpart here."""
        for name, one in (self._found | self._counterparts(name for name in states if name not in without)).items():
            if isinstance(state := states.get(name), bytes):
                random_state.set_state(one.generator, state)

    def make_again(self, states: PrivateStates | None, load: Callable[[bytes], None]) -> bool:
        """Repeat the tasks in which a predecessor made or seeded its generators, unless this process has done so.

        Returns whether they used the same seeds. If not, the dataset may have moved on, as to another epoch, and
        the predecessor's states would be the wrong ones for it.
        """
        if states is None:
            return True
        made = [name for group in _grouped(states).values() for name in group]
        if len(self._counterparts(made)) == len(made) and states.get(_RESEEDING) in (None, str(self._reseeding)):
            return True
        same = True
        for number, task_run in _tasks_in(states).items():
            random_state.restore(task_run.random)
            self._restore_matching(task_run.random[3] or {})
            load(task_run.tasks[0])
            seeds = self.note_task(None, task_run.random)
            same &= states.get(f"{_SEEDS}{number}", seeds) == seeds
        return same

    def take_over(self, states: PrivateStates | None, needed: Collection[str] | None = None) -> None:
        """Continue with a predecessor's generators, and set `gap` if one of them has no counterpart here.

        Only the lack of those with the `needed` names counts, or with None, of any.
        """
        if states is None:
            return
        own = {name: state for name, state in states.items() if isinstance(state, bytes)}
        unmatched, self._made = self._made, self._counterparts(own)
        for name, state in own.items():
            if one := self._found.get(name) or self._made.get(name):
                random_state.set_state(one.generator, state)
            elif needed is not None and name not in needed:
                continue
            elif not any(other.read() == state for other in unmatched.values()):  # The dataset has restored it.
                self.gap = f"the {name.partition(' #')[0]} has no counterpart in the new worker"
        self._tasks = _tasks_in(states)
        self._seeds = {number: str(states[key]) for number in self._tasks if (key := f"{_SEEDS}{number}") in states}
        self._reseeding = next((number for number in self._tasks if str(number) == states.get(_RESEEDING)), None)
        self._last_number = max([self._last_number, *map(_task_of, self._made), *self._tasks])
        self.gap = self.gap or str(states.get(_GAP) or "") or None

    def _counterparts(self, names: Iterable[str]) -> dict[str, _Tracked]:
        """Map the names of a predecessor's generators to this process's, where the same function has made as many."""
        self._drop_unused()
        ours = _grouped(self._made)
        return {
            name: self._made[own]
            for key, group in _grouped(names).items()
            if len(ours[key]) == len(group)
            for name, own in zip(group, ours[key], strict=True)
        }


def _tasks_in(states: PrivateStates) -> dict[int, TaskRun]:
    tasks = {
        int(name.removeprefix(_TASK)): task_run for name, task_run in states.items() if isinstance(task_run, TaskRun)
    }
    return dict(sorted(tasks.items()))
