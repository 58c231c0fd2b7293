"""Checks samples inside a worker of a scan. Only the results go back, never a sample.

The position on the status page counts from the start of the task. Once trials have blamed a sample for an exception,
further ones are confirmed here, which takes no new process: the sample has to raise the same error several times,
between loads of samples that are known to be good. Any other failure is left to the process that runs the scan.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from rollcage.capture import guard_pages, handler, stacks
from rollcage.dataset import sample_names
from rollcage.dataset.parts import sample_reader
from rollcage.records.damage import Guard
from rollcage.records.failure import Failure
from rollcage.records.keys import identity, plain
from rollcage.records.scan import MOST_EXAMPLES, MOST_STRUCTURES, SLOWEST, Group, PartialScan, SampleWarning
from rollcage.recovery.blame import BlameRequest, Keys, blame, repeats_needed
from rollcage.recovery.events import RecordBlamed
from rollcage.recovery.outages import SAMPLES_PER_CONTROL, SURVEYED, OutageCheck
from rollcage.scanner import structures
from rollcage.worker import exceptions
from rollcage.worker.fetch import Fetcher
from rollcage.worker.status_page import COLLATE, FETCH, POSITION, REPLAYED, STAGE, STOP, TRIES, Stopped


class ScanTask(NamedTuple):
    """Asks a worker to check the samples at a range of positions. `keys` is None for a stream."""

    span: range
    keys: Sequence[Any] | None
    control: Any = None
    """This is the key of a sample that is known to load."""
    counts: tuple[int, int, int] = (0, 0, 0)
    """This has the scan's numbers of failures that did not come again, of samples so far, and of all samples."""
    loaded: Sequence[Any] = ()
    """These samples have loaded lately. If one of them raises too, there is an outage."""
    most_in_a_row: int = 0
    """The worker confirms at most so many exceptions in a row, because more look like an outage behind a cache."""


@dataclass
class ScanReply:
    """Holds what a worker found in one task."""

    part: PartialScan = field(default_factory=PartialScan)
    raised: list[tuple[int, Failure]] = field(default_factory=list)
    """These are the confirmed exceptions, each with its position."""
    records: list[tuple[int, RecordBlamed]] = field(default_factory=list)
    """These are the records that a stream has passed over for an exception, each with the next item's position."""
    unfinished: tuple[range, Failure] | None = None
    """If the worker gave up on the task, this says at which positions and why. Those before them are done."""
    seconds: float = 0.0


class _TaskFailed(Exception):
    """The worker cannot finish the task. The arguments are the positions that failed, and the Failure."""


def _has_own_getitem(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


class SampleChecker:
    """Loads and collates the samples of each task, and notes their errors, structures and load times."""

    def __init__(
        self,
        collate_fn: Any,
        batch_size: int,
        batched: bool,
        grouped: bool,
        uniform: bool,
        guard: Guard | None,
        fetcher: Fetcher,
        status: memoryview,
    ) -> None:
        self._grouped, self._uniform = grouped, uniform
        self._is_guarded = guard is not None
        if guard is not None:
            with contextlib.suppress(guard_pages.Unavailable):  # The scan's first trial reports that, and ends it.
                guard_pages.switch_on(guard)
        self._control_sample: tuple[Any, Any] | None = None
        """This has the control's key and its loaded sample."""
        self._collate_fn, self._batch_size, self._batched = collate_fn, batch_size, batched
        self._fetcher, self._status = fetcher, status
        self._examples: Counter[Hashable] = Counter()
        self._slowest = [0.0] * SLOWEST
        self._streamed = 0
        self._in_a_row = 0
        self._since_last_bad = SURVEYED * SAMPLES_PER_CONTROL

    def __call__(self, task: ScanTask) -> bytes:
        handler.leave_no_core()  # A scan expects crashes. This is done here so that it comes after worker_init_fn.
        began, self._task, self._reply = time.perf_counter(), task, ScanReply()
        self._structures: dict[Hashable, Group] = {}
        dataset, part = self._fetcher.dataset, self._reply.part
        # Without a collate_fn there are no batches, and loading one sample at a time shows at once which failed.
        in_bulk = self._collate_fn is not None and self._batched and sample_reader(dataset) is None
        self._read = sample_reader(dataset) or (lambda key: dataset.__getitems__([key])[0])
        if not self._batched or (self._collate_fn is None and _has_own_getitem(dataset)):
            self._read = functools.partial(operator.getitem, dataset)
        self._read = self._guarded(self._read)
        reached, step = task.span.start, self._batch_size if self._collate_fn is not None else len(task.span)
        try:
            for start in task.span[::step]:
                batch = range(start, min(start + step, task.span.stop))
                self._check_batch(batch, in_bulk)
                reached = batch.stop if part.end is None else part.end
                if part.end is not None:
                    break
        except _TaskFailed as unfinished:
            self._reply.unfinished = unfinished.args
            reached = unfinished.args[0].start if self._collate_fn is None else reached
        self._check_all_blocks()
        part.done = [(task.span.start, reached)]
        self._reply.raised = [(position, failure) for position, failure in self._reply.raised if position < reached]
        for structure, group in self._structures.items():
            part.structures.setdefault(structures.in_words(structure)[:500], Group()).add(group)
        self._reply.seconds = time.perf_counter() - began
        return pickle.dumps(self._reply)

    def _guarded(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """With guard pages, have the function check the blocks that it has allocated before it returns."""
        return guard_pages.checking(function, all_blocks=False) if self._is_guarded else function

    def _check_all_blocks(self) -> None:
        """With guard pages, check the older blocks too. That takes too long to be done for each sample."""
        if self._is_guarded:
            self._status[POSITION] = -1
            guard_pages.checker(all_blocks=True)()

    def _key(self, position: int) -> Any:
        span, keys = self._task.span, self._task.keys
        return position if keys is None else keys[position - span.start]

    def _check_batch(self, batch: range, in_bulk: bool) -> None:
        """Check one batch. Nothing is recorded until all of it has passed, because otherwise it is done again."""
        status, keep = self._status, self._collate_fn is not None
        samples: Any = []
        notes = []
        if in_bulk and self._task.keys is not None:
            keys = [self._key(batch[at % len(batch)]) for at in range(self._batch_size)]
            samples = self._attempt(batch, FETCH, self._fetcher.dataset.__getitems__, keys)
            if isinstance(samples, list) and len(samples) == len(keys):
                notes = [self._inspect(position, sample, 0.0) for position, sample in zip(batch, samples, strict=False)]
        else:
            for position in batch:
                if status[STOP]:
                    raise Stopped
                status[STAGE], status[POSITION], began = FETCH, position - self._task.span.start, time.perf_counter()
                if not (loaded := self._load(position) if self._task.keys is not None else self._next(position)):
                    if self._reply.part.end is not None:
                        break
                    continue
                note = self._inspect(position, loaded[0], time.perf_counter() - began)
                if keep:
                    samples.append(loaded[0])
                    notes.append(note)
                else:
                    self._note(*note)
            # A short batch is filled up, as a collate_fn may rely on the size. It may also change its samples, so the
            # extra ones are loaded anew.
            while notes and len(samples) < self._batch_size and self._task.keys is not None:
                samples.append(self._attempt(batch, FETCH, self._read, self._key(notes[0][0])))
        if keep and (in_bulk or samples):
            # A task that is sent again is one batch. This tells its stages apart.
            if len(batch) == len(self._task.span):
                self._check_all_blocks()
            try:
                self._attempt(batch, COLLATE, self._collate_fn, samples if self._batched else samples[0])
            except _TaskFailed:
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
        """Collate a sample with the control, because a batch passes if all of its samples are odd in the same way."""
        one, control = range(position, position + 1), self._task.control
        if self._control_sample is None or self._control_sample[0] != identity(control):
            self._control_sample = identity(control), self._attempt(one, FETCH, self._read, control)
        self._attempt(one, COLLATE, self._collate_fn, [self._control_sample[1], sample])

    def _attempt(self, batch: range, stage: int, function: Any, argument: Any) -> Any:
        """Call the function, and turn an exception into _TaskFailed for these positions."""
        self._status[STAGE], self._status[POSITION] = stage, -1
        try:
            return self._guarded(function)(argument)
        except Exception as error:
            raise _TaskFailed(batch, stacks.failure_of(error, "fetch" if stage == FETCH else "collate", None)) from None

    def _load(self, position: int) -> list[Any]:
        """Return a list with the sample, or an empty list if the sample is confirmed to raise."""
        key = self._key(position)
        self._since_last_bad += 1
        try:
            return [self._read(key)]
        except Exception as error:
            failure = stacks.failure_of(error, "fetch", 0)
            name = sample_names.look_up(self._fetcher.dataset, key).text(sample_names.files_in(error))
        self._in_a_row = self._in_a_row + 1 if self._since_last_bad == 1 else 1
        loaded: list[Any] = []

        def run(batches: list[Keys]) -> list[Failure | None]:
            self._status[TRIES] += 1
            try:
                loaded[:] = [self._read(batches[0][0])]  # After an exception, `blame` asks for one at a time.
            except Exception as error:
                return [exceptions.in_brief(error, "fetch")]
            return [None]

        unsteady, (by_chance, scanned, total) = self._reply.part.unsteady, self._task.counts
        scanned += position - self._task.span.start
        repeats = repeats_needed(by_chance + unsteady.count, scanned + 100, total)
        check = OutageCheck(loaded=self._task.loaded[: self._since_last_bad // SAMPLES_PER_CONTROL])
        request = BlameRequest(
            failure=failure, suspects=[key], controls=[[self._task.control]], outage_check=check, repeats=repeats
        )
        if (result := blame(request, run)).blamed and self._in_a_row <= self._task.most_in_a_row:
            self._since_last_bad = 0
            self._reply.raised.append((position, replace(failure, sample_name=name)))
            return []
        if result.blamed or result.everything_fails or not result.trials or result.trials[-1][1] is not None:
            # There may be an outage, or the error has left this worker broken. Fresh processes can tell.
            raise _TaskFailed(range(position, position + 1), replace(failure, sample_name=name))
        unsteady.add(Group(1, [SampleWarning(position, plain(key), name, f"raised {failure.message[:200]}")]))
        return loaded

    def _next(self, position: int) -> list[Any]:
        """Return a list with the stream's item at this position, or an empty list if the stream ends before it.

        Items that an earlier worker has checked are skipped.
        """
        status, next_item = self._status, self._guarded(Fetcher.next_item)
        try:
            while True:
                status[REPLAYED] = position - self._streamed
                sample = next_item(self._fetcher)
                self._streamed += 1
                if self._streamed > position:
                    return [sample]
                if status[STOP]:
                    raise Stopped
        except StopIteration:
            self._reply.part.end = self._streamed
            return []
        except Exception as error:
            failure = self._fetcher.steps.with_record(stacks.failure_of(error, "fetch", 0))
            raise _TaskFailed(range(position, position + 1), failure) from None
        finally:
            while blamed := self._fetcher.steps.blamed:
                self._reply.records.append((position, blamed.popleft()))

    def _inspect(self, position: int, sample: Any, seconds: float) -> tuple[int, Hashable, list[str], float]:
        """Return the position, the sample's structure, its parts that are not finite, and the time, for `_note`."""
        not_finite: list[str] = []
        try:
            structure = structures.inspect(sample, not_finite)
        except Exception:  # A sample that cannot be inspected has still loaded, so it is not bad.
            structure = type(sample).__name__
        return position, structure, not_finite, seconds

    def _note(self, position: int, structure: Hashable, not_finite: list[str], seconds: float) -> None:
        """Count a sample that has loaded, and keep it as an example if it is unusual or slow."""
        part = self._reply.part
        if (group := self._structures.get(structure)) is None:
            group = self._structures[structure] = Group()
        group.count += 1
        if self._examples[structure] < MOST_EXAMPLES // 10 and (
            structure in self._examples or len(self._examples) < MOST_STRUCTURES
        ):
            self._examples[structure] += 1
            group.examples.append(self._warning(position))
        if not_finite:
            part.not_finite.count += 1
            if self._examples[None] < MOST_EXAMPLES:
                self._examples[None] += 1
                part.not_finite.examples.append(
                    self._warning(position, f"in {', '.join(dict.fromkeys(not_finite))[:200]}")
                )
        # The first sample also pays for imports and connections.
        if seconds > self._slowest[0] and self._examples.total() > 1:
            self._slowest = sorted([*self._slowest[1:], seconds])
            part.slowest.append(
                self._warning(position, f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms", seconds)
            )

    def _warning(self, position: int, detail: str = "", seconds: float = 0.0) -> SampleWarning:
        key = self._key(position)
        name = None if self._task.keys is None else sample_names.look_up(self._fetcher.dataset, key).text()
        return SampleWarning(position, plain(key), name, detail, seconds)
