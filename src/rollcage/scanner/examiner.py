"""A scan inside a worker. Only what is found goes back, never a sample.

The breadcrumbs' position counts from the start of the task. An exception is confirmed here, which takes no new
process: the sample has to raise the same several times, between two loads of a control. Any other failure is the
engine's.
"""

from __future__ import annotations

import functools
import operator
import pickle
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from rollcage.capture import handler, stacks
from rollcage.diagnose.conviction import repeats_needed
from rollcage.records.failure import Failure
from rollcage.records.keys import identity, plain
from rollcage.records.scan import MOST_EXAMPLES, MOST_STRUCTURES, SLOWEST, Group, Part, Remark
from rollcage.scanner import anatomy
from rollcage.workers import naming
from rollcage.workers.breadcrumbs import COLLATE, FETCH, POSITION, REPLAYED, STAGE, STOP
from rollcage.workers.source import Source, Stopped, sample_reader


class Task(NamedTuple):
    span: range
    keys: Sequence[Any] | None
    control: Any = None
    """The key of a sample that is known to load."""
    chances: tuple[int, int, int] = (0, 0, 0)
    """The scan's failures that did not come again, its samples so far, and all its samples."""


@dataclass
class Answer:
    part: Part = field(default_factory=Part)
    raised: list[tuple[int, Failure]] = field(default_factory=list)
    """Confirmed exceptions, by position."""
    trouble: tuple[range, Failure] | None = None
    """Where it gave up on the task. What lies before that is done."""
    seconds: float = 0.0


class _Trouble(Exception):
    """The positions, and how they failed."""


def _has_own_getitem(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


class Examiner:
    def __init__(
        self,
        collate_fn: Any,
        batch_size: int,
        batched: bool,
        grouped: bool,
        uniform: bool,
        source: Source,
        crumbs: memoryview,
    ) -> None:
        self._grouped, self._uniform = grouped, uniform
        self._model: tuple[Any, Any] | None = None
        """The control's key, and its sample."""
        self._collate_fn, self._batch_size, self._batched = collate_fn, batch_size, batched
        self._source, self._crumbs = source, crumbs
        self._examples: Counter[Hashable] = Counter()
        self._slowest = [0.0] * SLOWEST
        self._streamed = 0

    def __call__(self, task: Task) -> bytes:
        handler.leave_no_core()  # A scan looks for crashes. Here, it comes after worker_init_fn has run.
        began, self._task, self._answer = time.perf_counter(), task, Answer()
        self._structures: dict[Hashable, Group] = {}
        dataset, part = self._source.dataset, self._answer.part
        # Without a collate_fn there are no batches, and one by one says at once which sample failed.
        in_bulk = self._collate_fn is not None and self._batched and sample_reader(dataset) is None
        self._read = sample_reader(dataset) or (lambda key: dataset.__getitems__([key])[0])
        if not self._batched or (self._collate_fn is None and _has_own_getitem(dataset)):
            self._read = functools.partial(operator.getitem, dataset)
        reached, step = task.span.start, self._batch_size if self._collate_fn is not None else len(task.span)
        try:
            for start in task.span[::step]:
                batch = range(start, min(start + step, task.span.stop))
                self._examine(batch, in_bulk)
                reached = batch.stop if part.end is None else part.end
                if part.end is not None:
                    break
        except _Trouble as trouble:
            self._answer.trouble = trouble.args
            reached = trouble.args[0].start if self._collate_fn is None else reached
        part.done = [(task.span.start, reached)]
        self._answer.raised = [(position, failure) for position, failure in self._answer.raised if position < reached]
        for structure, group in self._structures.items():
            part.structures.setdefault(anatomy.in_words(structure)[:500], Group()).add(group)
        self._answer.seconds = time.perf_counter() - began
        return pickle.dumps(self._answer)

    def _key(self, position: int) -> Any:
        span, keys = self._task.span, self._task.keys
        return position if keys is None else keys[position - span.start]

    def _examine(self, batch: range, in_bulk: bool) -> None:
        """Nothing is noted of a batch until all of it has passed, as it is done again otherwise."""
        crumbs, keep = self._crumbs, self._collate_fn is not None
        samples: Any = []
        notes = []
        if in_bulk and self._task.keys is not None:
            keys = [self._key(batch[at % len(batch)]) for at in range(self._batch_size)]
            samples = self._attempt(batch, FETCH, self._source.dataset.__getitems__, keys)
            if isinstance(samples, list) and len(samples) == len(keys):
                notes = [self._look_at(position, sample, 0.0) for position, sample in zip(batch, samples, strict=False)]
        else:
            for position in batch:
                if crumbs[STOP]:
                    raise Stopped
                crumbs[STAGE], crumbs[POSITION], began = FETCH, position - self._task.span.start, time.perf_counter()
                if not (loaded := self._load(position) if self._task.keys is not None else self._next(position)):
                    if self._answer.part.end is not None:
                        break
                    continue
                note = self._look_at(position, loaded[0], time.perf_counter() - began)
                if keep:
                    samples.append(loaded[0])
                    notes.append(note)
                else:
                    self._note(*note)
            # A collate_fn may count on the size. It may also change its samples, so they are loaded anew.
            while notes and len(samples) < self._batch_size and self._task.keys is not None:
                samples.append(self._attempt(batch, FETCH, self._read, self._key(notes[0][0])))
        if keep and (in_bulk or samples):
            try:
                self._attempt(batch, COLLATE, self._collate_fn, samples if self._batched else samples[0])
            except _Trouble:
                if not self._grouped or not notes:
                    raise
                for position, *_ in notes:  # The user's sampler may never put them together.
                    one = range(position, position + 1)
                    self._attempt(
                        one, COLLATE, self._collate_fn, [self._attempt(one, FETCH, self._read, self._key(position))]
                    )
        if self._uniform and notes and not in_bulk:  # `__getitems__` may pad each batch to a shape of its own.
            self._compare(notes[0][0], samples[0])
        for note in notes:
            self._note(*note)

    def _compare(self, position: int, sample: Any) -> None:
        """With the control, as a batch passes if all of its samples are odd in the same way."""
        one, control = range(position, position + 1), self._task.control
        if self._model is None or self._model[0] != identity(control):
            self._model = identity(control), self._attempt(one, FETCH, self._read, control)
        self._attempt(one, COLLATE, self._collate_fn, [self._model[1], sample])

    def _attempt(self, batch: range, stage: int, function: Any, argument: Any) -> Any:
        self._crumbs[STAGE], self._crumbs[POSITION] = stage, -1
        try:
            return function(argument)
        except Exception as error:
            raise _Trouble(batch, stacks.failure_of(error, "fetch" if stage == FETCH else "collate", None)) from None

    def _load(self, position: int) -> list[Any]:
        """The sample, or nothing if it raises."""
        key = self._key(position)
        try:
            return [self._read(key)]
        except Exception as error:
            failure = stacks.failure_of(error, "fetch", 0)
            name = naming.look_up(self._source.dataset, key).text(naming.files_in(error))
        self._load_control(position, failure)
        unsteady, (by_chance, scanned, total) = self._answer.part.unsteady, self._task.chances
        scanned += position - self._task.span.start
        for _ in range(repeats_needed(by_chance + unsteady.count, scanned + 100, total)):
            try:
                loaded = [self._read(key)]
            except Exception as error:
                if type(error).__name__ != failure.exception:
                    raise _Trouble(range(position, position + 1), failure) from None
            else:
                unsteady.add(Group(1, [Remark(position, plain(key), name, f"raised {failure.message[:200]}")]))
                return loaded
        self._load_control(position, failure)
        self._answer.raised.append((position, replace(failure, sample_name=name)))
        return []

    def _load_control(self, position: int, failure: Failure) -> None:
        try:
            self._read(self._task.control)
        except Exception:  # An outage, or the error has left the worker broken.
            raise _Trouble(range(position, position + 1), failure) from None

    def _next(self, position: int) -> list[Any]:
        """Of a stream, passing over what an earlier worker has done."""
        crumbs = self._crumbs
        try:
            while True:
                crumbs[REPLAYED] = position - self._streamed
                sample = self._source.next_item()
                self._streamed += 1
                if self._streamed > position:
                    return [sample]
                if crumbs[STOP]:
                    raise Stopped
        except StopIteration:
            self._answer.part.end = self._streamed
            return []
        except Exception as error:
            raise _Trouble(range(position, position + 1), stacks.failure_of(error, "fetch", 0)) from None

    def _look_at(self, position: int, sample: Any, seconds: float) -> tuple[int, Hashable, list[str], float]:
        odd: list[str] = []
        try:
            structure = anatomy.inspect(sample, odd)
        except Exception:  # Samples can be anything, and one that loads is no worse for that.
            structure = type(sample).__name__
        return position, structure, odd, seconds

    def _note(self, position: int, structure: Hashable, odd: list[str], seconds: float) -> None:
        part = self._answer.part
        if (group := self._structures.get(structure)) is None:
            group = self._structures[structure] = Group()
        group.count += 1
        if self._examples[structure] < MOST_EXAMPLES // 10 and (
            structure in self._examples or len(self._examples) < MOST_STRUCTURES
        ):
            self._examples[structure] += 1
            group.examples.append(self._remark(position))
        if odd:
            part.not_finite.count += 1
            if self._examples[None] < MOST_EXAMPLES:
                self._examples[None] += 1
                part.not_finite.examples.append(self._remark(position, f"in {', '.join(dict.fromkeys(odd))[:200]}"))
        # The first sample also pays for imports and connections.
        if seconds > self._slowest[0] and self._examples.total() > 1:
            self._slowest = sorted([*self._slowest[1:], seconds])
            part.slowest.append(
                self._remark(position, f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms", seconds)
            )

    def _remark(self, position: int, detail: str = "", seconds: float = 0.0) -> Remark:
        key = self._key(position)
        name = None if self._task.keys is None else naming.look_up(self._source.dataset, key).text()
        return Remark(position, plain(key), name, detail, seconds)
