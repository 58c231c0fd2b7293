"""A feed that knows where each worker was after the last batch that the loop took from it."""

from __future__ import annotations

import itertools
from typing import Any

from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.dispatcher import Feed
from rollcage.loader.history import Route
from rollcage.loader.lane import DROPPED, Item, Lane, Trouble
from rollcage.loader.resume import known_bad, recorder, state_format
from rollcage.loader.resume.epoch_progress import EpochPosition, PendingTask
from rollcage.loader.resume.histories import History, SavableMapHistory, SavableStreamHistory
from rollcage.loader.resume.recorder import StepPosition, TaskOrigin
from rollcage.records import protocol
from rollcage.records.protocol import Reply, Resume, WorkerConfig
from rollcage.supervisor.process import WorkerProcess


class SavableFeed(Feed):
    def __init__(self, saved: state_format.Epoch | None, config: WorkerConfig, *arguments: Any, **options: Any) -> None:
        self.origin = TaskOrigin(0, None)
        """Where the task that is submitted next comes from."""
        self.amendments: dict[int, Any] = {}
        self._saved = saved
        self._batched = config.batched
        kind = SavableStreamHistory if config.iterable else SavableMapHistory
        self._histories: list[History] = [
            kind(one) for one in (saved.workers if saved else [None] * config.num_workers)
        ]
        self._taken: list[History] = [history.frozen() for history in self._histories]
        self._last_good: list[bytes | None] = [None] * config.num_workers
        self._orders: dict[Item, PendingTask] = {}
        self._ended: frozenset[int] = frozenset()
        self._turn = self._numbered = 0
        self._untried: dict[Lane, list[Route]] = {}
        """For lanes that start from a state, the ways left to get there."""
        self._resumers: dict[Lane, WorkerProcess] = {}
        """The workers that took those ways. Any successor is at a later place, and is recovery's business."""
        super().__init__(config, *arguments, **options)

    def _launch(self, lane: Lane) -> None:
        lane.history = history = self._histories[lane.id]
        if self._saved is None:
            super()._launch(lane)
            return
        lane.exhausted = history.exhausted
        if history.exhausted:  # It is started if another epoch needs it, by `reopen`.
            return
        self._untried[lane] = history.exact_routes()
        self._try_next_route(lane)

    def _try_next_route(self, lane: Lane) -> None:
        if not self._untried[lane]:
            for other in self._lanes:  # One that has diverged too has left, which is no death to report.
                self._recovery.dismiss(other)
            raise state_format.refusal(recorder.diverged(f"dataset in worker {lane.id}"))
        route = self._untried[lane].pop(0)
        # A worker reports an error in its set-up in place of its batches, and those of a past epoch are dropped.
        unseen = lane.exhausted or (self._saved is not None and self._saved.over)
        resume = Resume(checkpoint=route.checkpoint, steps=route.steps, init_worked=unseen, random=lane.history.random)
        self._resumers[lane] = lane.start(self._pool, resume)
        self._listen(lane)

    def reopen(self, shared_seed: int | None) -> None:
        for lane in self._lanes:
            if self._saved is not None and lane not in self._untried:
                self._untried[lane] = self._histories[lane.id].exact_routes()
                self._try_next_route(lane)
        super().reopen(shared_seed)

    def _recover(self) -> tuple[float | None, bool]:
        for lane in self._stalled:
            diverged = isinstance(lane.problem, Reply) and lane.problem.kind == protocol.DIVERGED
            diverged &= not isinstance(lane.history, SavableMapHistory)  # There, recovery deals with other seeds.
            # A position that comes back in the following epoch is recovery's business, as the state has been reached.
            if diverged and not lane.problem.body and lane.worker is self._resumers.get(lane):  # type: ignore[union-attr]
                lane.problem = None
                self._recovery.dismiss(lane)
                self._try_next_route(lane)
        try:
            return super()._recover()
        finally:
            for item in self._queue:
                self._note_amendment(item)

    @property
    def bad_samples(self) -> BadSamples:
        return self._bad_samples

    def begin_epoch(self, number: int, bad_samples: BadSamples) -> None:
        super().begin_epoch(number, bad_samples)
        self.amendments = {}
        self._ended, self._turn, self._numbered = frozenset(), 0, 0

    def continue_epoch(
        self, saved: state_format.Epoch, tasks: list[Any], checkpoint: state_format.StepCheckpoint | None
    ) -> None:
        """After `begin_epoch`: order again what the loop was owed, each task from the worker that had it."""
        for lane, last_good in zip(self._lanes, saved.last_good, strict=True):
            lane.last_good = self._last_good[lane.id] = self._pickler.dumps(last_good[0]) if last_good else None
        for pending, task in zip(saved.pending, tasks, strict=True):
            lane, self.origin = self._lanes[pending.worker], TaskOrigin(pending.step, checkpoint)
            if pending.edit is None or self._bad_samples.mode == "raise":
                self._turns, self._numbers = itertools.cycle([lane]), itertools.count(pending.number)
                self.submit(task)
                continue
            batch = known_bad.read_amendment(pending.edit, task, self._batched)
            item = Item(lane, next(self._serials), protocol.TASK, None, pending.number, trouble=Trouble(batch))
            item.payload = self._pickler.dumps(batch.task if batch.rows else task)
            item.result = None if batch.rows else DROPPED
            self._enqueue(item)
        self._ended, self._turn, self._numbered = frozenset(saved.ended), saved.turn, saved.numbered
        self._turns = itertools.cycle(self._lanes[saved.turn :] + self._lanes[: saved.turn])
        self._numbers = itertools.count(saved.numbered)
        self._bad_samples.tasks_seen = saved.numbered
        for worker in saved.ended:
            self._lanes[worker].active = False

    def _enqueue(self, item: Item) -> None:
        if item.number is not None:
            self._orders[item] = PendingTask(self.origin, item.lane.id, item.number)
            self._turn, self._numbered = (item.lane.id + 1) % len(self._lanes), item.number + 1
            self._note_amendment(item)
        super()._enqueue(item)

    def _note_amendment(self, item: Item) -> None:
        if item.trouble is not None and item.trouble.batch is not None and item.number is not None:
            self.amendments[item.number] = item.trouble.batch

    def take(self) -> Item | None:
        if (item := super().take()) is not None:
            worker = item.lane.id
            self._orders.pop(item, None)
            self._advance(worker, item.serial)
            if item.number is not None and item.result not in (protocol.END, protocol.ERROR, DROPPED):
                self._last_good[worker] = item.payload
        return item

    def _advance(self, worker: int, serial: int) -> None:
        """Never back: a batch moved from a slow worker is taken before those that its new one made earlier."""
        copies = self._histories[worker].copies
        self._taken[worker] = copies.get(serial, self._taken[worker])
        for passed in [one for one in copies if one <= serial]:
            del copies[passed]

    def end_lane(self, lane: Lane, for_good: bool) -> None:
        self._ended |= {lane.id}
        super().end_lane(lane, for_good)

    def position(self, batches: int, over: bool, step_position: StepPosition) -> EpochPosition:
        pending, taken, last_good = tuple(self._orders.values()), tuple(self._taken), tuple(self._last_good)
        return EpochPosition(
            batches, over, step_position, pending, taken, self._ended, self._turn, self._numbered, last_good
        )

    def close(self) -> None:
        self._orders.clear()
        super().close()
