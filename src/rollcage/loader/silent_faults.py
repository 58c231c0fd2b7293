"""Warns of the faults that give wrong data and no error, where a running job can see them for almost nothing.

It looks at the first replies of a loader's workers, and then takes itself out of their way. It runs no experiment, so
it keeps quiet wherever a sound pipeline could look the same; `rollcage check` tells those apart.
"""

from __future__ import annotations

import functools
import io
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rollcage import _torch
from rollcage.dataset import albumentations_draws, generator_names, random_sequences, reachable
from rollcage.dataset.attribute_values import AttributeValues
from rollcage.dataset.loading_code import LoadingCode
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, protocol, remedies, words
from rollcage.records.protocol import RandomState, WorkerConfig
from rollcage.records.streams import FEW_RECORDS, MANY_RECORDS, Opening
from rollcage.recovery.history import StreamHistory
from rollcage.recovery.state import Worker
from rollcage.worker import inherited_files, private_generators

_LOOKING = "look for silent faults"
_MOST_EPOCHS = 3
"""A loader whose iterators are dropped after a batch or two is watched for at most this many."""
_FIRST_LOOK, _LAST_LOOK = 2, 8
"""Generators are compared when two workers have made these numbers of batches."""
_MOST_NAMED = 3
_NEAR, _FAR = 1 << 17, 1 << 21
"""These are numbers of draws: between two workers after their first batches, and within one batch."""
_SEEDING = frozenset({"seed", "manual_seed", "setstate", "set_state", "state", "set_random_seed", "set_random_state"})
_ORDERING = frozenset({"shuffle", "permutation", "randperm", "choice", "choices", "sample", "multinomial"})
_EVERY_DESCRIPTOR = range(1 << 31)

_States = Mapping[str, bytes]


def _warn(record: LoaderRecord, dataset: object, fault: str, fix: str) -> None:
    if not _torch.rank():  # The other ranks would only say the same.
        lines = [f"in {record.describe(dataset)}, {fault}", fix, "The batches are left as they are. See docs/check.md."]
        text = "\n  ".join(map(words.printable, lines))
        log.say_once(f"{type(dataset).__name__}: {fault}", text)


def is_due(record: LoaderRecord, workers: int) -> bool:
    return workers > 1 and not record.was_watched and record.epochs < _MOST_EPOCHS and not _torch.rank()


class FaultWatch:
    """Compares the workers of one iterator as they begin. It has to be made before they are forked."""

    def __init__(self, config: WorkerConfig, record: LoaderRecord, forks: bool) -> None:
        self._config, self._record = config, record
        self._states: defaultdict[int, list[_States]] = defaultdict(list)
        """This has each worker's generators after each of its first batches."""
        self._looks = [_FIRST_LOOK, _LAST_LOOK]
        self._last_openings = 0
        self._judged: set[str] = set()
        self._openings: defaultdict[int, list[tuple[Opening, object]]] = defaultdict(list)
        self._positions: dict[int, int] = {}
        if config.iterable and forks:
            with log.guarded(_LOOKING):
                self._positions = inherited_files.read_positions(_EVERY_DESCRIPTOR)

    @functools.cached_property
    def _objects(self) -> dict[str, Any]:
        """The search for these is made only once there is a suspicion."""
        return reachable.objects(**self._config.users_parts)

    @functools.cached_property
    def _code(self) -> LoadingCode:
        return LoadingCode(self._objects)

    def note_answer(self, worker: Worker, kind: int) -> bool:
        """Look at a worker that has just answered a task. Return whether further answers are wanted."""
        with log.guarded(_LOOKING):
            if self._positions and worker.made <= _FIRST_LOOK:
                self._look_at_files()
            if kind == protocol.BATCH and len(seen := self._states[worker.id]) < _LAST_LOOK:
                seen.append(_by_name(worker.history.random))
                ready = [one for one in self._states.values() if self._looks and len(one) >= self._looks[0]]
                if len(ready) > 1:
                    batches = self._looks.pop(0)
                    self._look_at_generators(ready[0][:batches], ready[1][:batches])
            awaits_openings = self._config.iterable and self._last_openings < 2
            if not awaits_openings and len(self._looks) < 2:
                self._record.note_watched()
            # Only one worker may have any records.
            return bool(self._looks or awaits_openings) and worker.made < 2 * MANY_RECORDS
        return False

    # Cloned generators.

    def _look_at_generators(self, one: Sequence[_States], other: Sequence[_States]) -> None:
        cloned: dict[str, str] = {}
        for name in [name for name in one[0] if name not in self._judged]:
            if len(cloned) == _MOST_NAMED or not all(name in states for states in (*one, *other)):
                continue
            first, second = [states[name] for states in one], [states[name] for states in other]
            if len(set(first)) > 1 and len(set(second)) > 1:
                self._judged.add(name)
                if random_sequences.on_one_sequence(first[0], second[0], _NEAR):
                    named = generator_names.named(name, self._objects)
                    if named.text not in cloned and self._is_fault(name, named.pipeline, first, second):
                        cloned[named.text] = named.fix
        if cloned:
            self._looks.clear()
            fix = next(iter(cloned.values())) + " Do likewise for each of them." * (len(cloned) > 1)
            self._warn(f"every worker makes the same random draws, from {' and '.join(cloned)}.", fix)

    def _is_fault(self, name: str, pipeline: object, first: list[bytes], second: list[bytes]) -> bool:
        """Return whether it is a fault that two workers have this generator on one sequence, given its states."""
        if albumentations_draws.is_pipeline(pipeline):
            if not albumentations_draws.has_random_effect(pipeline):
                return False
        # A stream's workers may need the same draws in order to divide its records, and then they are seldom in step.
        elif self._config.iterable and (
            first != second or self._code.names & _ORDERING or private_generators.made_in_tasks([name])
        ):
            return False
        # A generator that is seeded for each sample does not go on from one batch to the next.
        return (first == second and not self._code.names & _SEEDING) or all(map(_goes_on, (first, second)))

    # Duplicated streams.

    def note_opening(self, worker: Worker, opening: Opening) -> None:
        with log.guarded(_LOOKING):
            assert isinstance(worker.history, StreamHistory)
            self._last_openings += opening.is_last
            earlier = [one for other, reports in self._openings.items() if other != worker.id for one in reports]
            # The seed that every worker gives to torch matters only if it has been drawn from.
            seeds = {place: one for place, one in worker.history.log.seeds.items() if " of random.py" not in place}
            self._openings[worker.id].append((opening, seeds))
            # Workers that choose their files by chance, or with other seeds, may happen to choose the same.
            if any(seeds == theirs and self._repeats(opening, other) for other, theirs in earlier):
                fault = "several workers yield the same records, so an epoch has them more than once."
                self._warn(fault, remedies.for_unsplit_stream(self._config.dataset))

    def _repeats(self, one: Opening, other: Opening) -> bool:
        size = min(len(one.checksums), len(other.checksums))
        records, is_whole = one.checksums[:size], one.is_whole and other.is_whole
        if one.has_drawn or other.has_drawn or records != other.checksums[:size] or size < (3 if is_whole else 8):
            return False
        if len(set(records)) < 0.9 * size or self._moved_files():
            return False
        # Code that asks which worker it is in may have shares that only begin alike.
        return (one.is_last and other.is_last and size >= FEW_RECORDS) or not self._may_divide()

    def _may_divide(self) -> bool:
        is_users = reachable.is_users_class(type(self._config.dataset))
        return not is_users or "get_worker_info" in self._code.names or self._config.worker_init_fn is not None

    # Shared positions in files.

    def _moved_files(self) -> dict[int, str]:
        """Return the attribute that holds each of the dataset's files whose position has moved, by descriptor."""
        if not (moved := [one for one, position in self._positions.items() if _has_moved(one, position)]):
            return {}
        holders = reachable.file_holders(self._objects)
        if "lseek" in self._code.names:
            numbers = {
                value: f"{path}.{name}"
                for path, part in self._code.parts.items()
                for name, value in reachable.attributes_of(part).items()
                if type(value) is int and name.lower().endswith(("fd", "descriptor", "fileno"))
            }
            holders = numbers | holders
        return {descriptor: holders[descriptor] for descriptor in moved if descriptor in holders}

    def _look_at_files(self) -> None:
        for descriptor, holder in self._moved_files().items():
            # Without a buffer or a seek, each read takes the next record, which divides the file among the workers.
            is_raw = type(self._objects.get(holder)) is io.FileIO
            if is_raw and not self._code.names & {"seek", "lseek"}:
                continue
            if not reachable.has_lock_for_processes(self._objects):
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                fault = f"the workers share one position in {path} ({holder}), so some may get another's bytes."
                self._warn(fault, remedies.for_shared_file(holder))
                return

    def _warn(self, fault: str, fix: str) -> None:
        _warn(self._record, self._config.dataset, fault, fix)


def _by_name(state: RandomState) -> _States:
    states: dict[str, object] = dict(zip(remedies.GLOBAL_GENERATORS, state[:3], strict=True))
    states.update(state[3] or {})
    return {name: one for name, one in states.items() if isinstance(one, bytes)}


def _goes_on(states: Sequence[bytes]) -> bool:
    earlier, later, *_ = dict.fromkeys(states)
    return random_sequences.leads_to(earlier, later, _NEAR) or random_sequences.leads_to(earlier, later, _FAR)


def _has_moved(descriptor: int, position: int) -> bool:
    try:
        return os.lseek(descriptor, 0, os.SEEK_CUR) != position
    except OSError:  # The training process has closed it.
        return False


class AttributeWatch:
    """Warns when the training loop has changed an attribute of which persistent workers have their own copies."""

    def __init__(self, config: WorkerConfig, record: LoaderRecord) -> None:
        self._dataset, self._record = config.dataset, record
        self._values: AttributeValues | None = None
        if not _torch.rank():
            with log.guarded(_LOOKING):
                self._values = AttributeValues(reachable.objects(**config.users_parts))

    def before_epoch(self) -> None:
        values, self._values = self._values, None
        with log.guarded(_LOOKING):
            if values is not None and (changed := values.changed()):
                names = ", ".join(changed[:3])
                fault = f"{names} changed between epochs, but persistent workers keep what they had at their start."
                _warn(self._record, self._dataset, fault, remedies.for_stale_attribute(changed[0]))
            else:
                self._values = values
