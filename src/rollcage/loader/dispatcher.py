"""Hands tasks to workers in torch's order and collects the results, calling on recovery when one stalls."""

from __future__ import annotations

import functools
import itertools
import os
import select
import time
import weakref
from collections import deque
from typing import Any

from rollcage import _torch
from rollcage.loader.bad_samples import BadSamples
from rollcage.loader.drill import Drill
from rollcage.loader.lane import FAILED, PINNING, Item, Lane
from rollcage.loader.map_recovery import MapRecovery
from rollcage.loader.record import LoaderRecord
from rollcage.loader.recovery import Recovery
from rollcage.loader.reporter import Reporter
from rollcage.loader.stream_recovery import StreamRecovery
from rollcage.records import job, log, protocol
from rollcage.records.failure import Failure
from rollcage.records.incident import Frame, WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import Resume, WorkerConfig
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.launcher import retry_start
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport import encoding
from rollcage.transport.pinning.by_copy import Pinner
from rollcage.transport.tasks import TaskPickler

_SHARE_OF_GROUP_TIMEOUT = 0.8
_REREAD_SECONDS = 1.0
"""Reading the groups' timeouts costs as much as a small batch, so it is done this often while all is well."""
_CUDA_LOST = (
    "worker {} died, and the CUDA tensors of a batch that it had made went with it. To survive a death, return CPU "
    "tensors from workers, and move them to the GPU in the loop with pin_memory=True."
)
_SLOW = 0.1
"""Seconds for one batch."""

_open: weakref.WeakSet[Feed] = weakref.WeakSet()


def _close_all() -> None:
    for feed in list(_open):
        feed.close()


def _patience() -> float | None:
    """The seconds that one `next()` may spend on recovery, or None if no other rank waits for this one."""
    timeout = _torch.process_group_timeout()
    return None if timeout is None else timeout * _SHARE_OF_GROUP_TIMEOUT


def _holds_cuda(item: Item) -> bool:
    return item.result == protocol.BATCH and encoding.needs_its_worker(item.body)


class Feed:
    def __init__(
        self,
        config: WorkerConfig,
        policy: Policy,
        ledger: LoaderRecord,
        context: Any,
        in_order: bool,
        timeout: float,
        pinner: Pinner | None,
    ) -> None:
        self.waiting = False
        """True only while blocked on the workers, when an interruption leaves nothing half done."""
        self._closed = False
        self._ledger = ledger
        self._in_order = in_order
        self._rebalances = not in_order and not config.iterable and config.num_workers > 1
        self._timeout = timeout
        self._pinner = pinner
        self._most_items = config.prefetch_factor * config.num_workers
        self._patience = _patience()
        self._groups = 0
        self._reread_at = 0.0
        self._hang_limits = functools.partial(HangLimits.of, policy.hang_timeout, config.iterable)
        self._queue: deque[Item] = deque()
        self._serials = itertools.count(1)
        self._pickler = TaskPickler()
        self._lanes = [Lane(worker_id, config.iterable) for worker_id in range(config.num_workers)]
        self._stalled: set[Lane] = set()
        """Lanes with a problem, without a worker, or whose new worker has yet to answer."""
        self._poller = select.poll()
        self._listening: dict[int, Lane] = {}
        self._reporter = Reporter(ledger, policy, config.dataset, config.iterable, config.batched)
        limits = self._hang_limits(self._patience)
        self._pool = Pool(config, context, policy.start_method is not None, limits, ledger.snapshotted)
        kind = StreamRecovery if config.iterable else MapRecovery
        self._recovery: Recovery = kind(self._pool, config, policy, ledger, self._reporter, self._lanes)
        _open.add(self)
        job.at_exit(_close_all, priority=20)
        try:
            self._pool.report_to(self)
            for lane in self._lanes:
                retry_start(functools.partial(self._launch, lane))
        except BaseException:
            self.close()
            raise

    def _launch(self, lane: Lane) -> None:
        lane.start(self._pool, Resume())
        self._listen(lane)

    @property
    def closed(self) -> bool:
        return self._closed or os.getpid() != self._pool.pid

    def begin_epoch(self, number: int, bad_samples: BadSamples) -> None:
        self._reporter.epoch = number
        self._numbers = itertools.count()
        self._turns = itertools.cycle(self._lanes)
        self._bad_samples = bad_samples
        if isinstance(self._recovery, MapRecovery):
            self._recovery.bad_samples, self._recovery.pickler = bad_samples, self._pickler
        self._set_deadline(time.monotonic())
        for lane in self._lanes:
            lane.active, lane.load = True, 0

    def hold(self, drill: Drill) -> None:
        self._lanes[0].drill = drill

    def reopen(self, shared_seed: int | None) -> None:
        """Let persistent workers run what they were sent, drop that, and start their next epoch."""
        self._drop_all()
        for lane in self._lanes:
            self._enqueue(Item(lane, next(self._serials), protocol.EPOCH, shared_seed))
        self._drop_all()

    def _drop_all(self) -> None:
        while (item := self.take()) is not None:
            if item.result == FAILED and isinstance(item.body, WorkerError):
                raise item.body
            if _holds_cuda(item):  # torch frees the worker's memory only once it has been opened here and let go.
                encoding.unpack(item.body)

    def submit(self, task: Any) -> None:
        if (lane := self._next_lane()) is None:
            return
        item = Item(lane, next(self._serials), protocol.TASK, None, next(self._numbers))
        self._bad_samples.tasks_seen += 1
        try:
            item.payload = self._pickler.dumps(task)
        except Exception as error:
            problem = TypeError(f"The sampler's keys must pickle, to be sent to a worker: {error}")
            lane.settle(item, FAILED, problem)
        wary = self._ledger.convictions or self._ledger.quarantined
        if wary and item.result is None and isinstance(self._recovery, MapRecovery):
            if len(self._lanes) == 1 and self._recovery.needs_trial(task):
                self._let_finish(lane)
            self._recovery.screen(item, task)
        self._enqueue(item)

    def _let_finish(self, lane: Lane) -> None:
        """A lone worker may count on being the only user of a connection that the dataset has opened."""
        while lane.pending and lane.worker is not None and lane.problem is None:
            if not self._collect(self._timeout or None):
                raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")

    def _next_lane(self) -> Lane | None:
        if self._in_order:
            for _ in self._lanes:
                if (lane := next(self._turns)).active:
                    return lane
            return None
        share = self._most_items // max(1, self._active_lanes())
        fallback = None
        for lane in itertools.islice(self._turns, len(self._lanes)):
            stuck = lane.stuck_on is not None and lane.stuck_on.result is None
            if lane.active and lane.load < share and not stuck:
                return lane
            fallback = lane if lane.active and (fallback is None or not stuck) else fallback
        return fallback

    def _relieve_slow_workers(self) -> None:
        """Where order does not matter, what waits behind a slow sample goes to workers that are getting on."""
        working = [lane for lane in self._lanes if lane.worker is not None and lane.problem is None]
        slow = [lane for lane in working if lane.pending and lane.worker is not None and lane.worker.clock.seconds]
        quick = [lane for lane in working if lane not in slow] if slow else []
        for lane in slow if quick else ():
            # Moving them is of no use where all samples are slow.
            if lane.stuck_on is not lane.pending[0] and any(
                not other.pending or other.seconds < _SLOW for other in quick
            ):
                for item in lane.withdraw_waiting():
                    item.lane = min(quick, key=lambda other: len(other.pending))
                    item.serial = next(self._serials)
                    item.lane.load += 1
                    item.lane.order(item)
                    self._pool.wake_watcher()

    def _active_lanes(self) -> int:
        return sum(lane.active for lane in self._lanes)

    def _enqueue(self, item: Item) -> None:
        lane = item.lane
        self._queue.append(item)
        lane.load += 1
        if item.result is None:
            lane.order(item)
            if lane.worker is not None and lane.worker.channel.backlog:
                self._pool.wake_watcher()

    def end_lane(self, lane: Lane, for_good: bool) -> None:
        """The loop has reached the end of this worker's stream."""
        lane.active = False
        if for_good and lane.worker is not None and lane.problem is None and not lane.worker.has_failed():
            self._ignore(lane)
            worker, lane.worker = lane.worker, None
            worker.ask_to_stop()
            if worker.wait(0.05):  # One that takes longer is left to the pool's closing.
                worker.close(GRACE_SECONDS)

    def take(self) -> Item | None:
        """The next finished item, or None if nothing has been ordered."""
        if not self._queue:
            return None
        if self._pinner is not None:  # To have batches pinned ahead of their turn.
            self._collect(0)
        item = self._finished()
        if item is None or self._stalled:
            item = self._wait()
        self._queue.remove(item)
        item.lane.load -= 1
        return item

    def _finished(self) -> Item | None:
        if self._in_order:
            return self._queue[0] if self._queue[0].result is not None else None
        return next((item for item in self._queue if item.result is not None), None)

    def _set_deadline(self, began: float) -> None:
        """Give recovery its time, counted from `began`. Groups may be made, changed and destroyed at any point."""
        groups = len(_torch.process_groups())
        if groups != self._groups or began >= self._reread_at or self._stalled:
            self._groups, self._reread_at = groups, began + _REREAD_SECONDS
            if (patience := _patience()) != self._patience:
                self._patience = patience
                self._pool.set_limits(self._hang_limits(patience))
        self._recovery.deadline = None if self._patience is None else began + self._patience

    def _wait(self) -> Item:
        began = heard = time.monotonic()
        self._set_deadline(began)
        recovering = False
        if self._stalled and self._pinner is not None and self._finished():  # Or we might never come to wait.
            self._recover()
        while (item := self._finished()) is None:
            limit = None
            if self._stalled:
                self._set_deadline(began)
                recovering = recovering or any(lane.pending for lane in self._stalled)
                limit, acted = self._recover()
                if acted:  # torch's timeout is on waiting for workers, not on our trials and pauses.
                    heard = time.monotonic()
                if self._finished() is not None:
                    continue
            if self._timeout:
                left = heard + self._timeout - time.monotonic()
                if left <= 0 and not self._collect(0):
                    self.waiting = True
                    raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
                limit = max(0.0, left if limit is None else min(left, limit))
            if self._rebalances:
                self._relieve_slow_workers()
                limit = _SLOW if limit is None else min(limit, _SLOW)
            if self._collect(limit) and self._timeout:
                heard = time.monotonic()
        if recovering:
            log.add_losses(seconds=time.monotonic() - began)
        return item

    def _collect(self, seconds: float | None) -> bool:
        """Take in what has arrived, waiting for that at most `seconds`."""
        self.waiting = True
        events = self._poller.poll(None if seconds is None else seconds * 1000)
        self.waiting = False
        for descriptor, _ in events:
            lane = self._listening[descriptor]
            ordered = list(lane.pending) if self._pinner else ()
            lane.receive(self._reporter.epoch)
            for item in ordered:
                if item.result == protocol.BATCH and self._pinner:
                    item.result, item.body = PINNING, self._pinner.submit(item.body)
            if lane.problem is not None:
                self._ignore(lane)
                self._stalled.add(lane)
                for item in self._made_on_cuda(lane) if isinstance(lane.problem, Failure) else ():
                    lane.settle(item, FAILED, WorkerError(_CUDA_LOST.format(lane.id)))
            elif self._stalled and lane.recovering_from is None:
                self._stalled.discard(lane)
        return bool(events)

    def _made_on_cuda(self, lane: Lane) -> list[Item]:
        """The batches that the loop has yet to take, and that last only as long as the lane's worker."""
        return [item for item in self._queue if item.lane is lane and _holds_cuda(item)]

    def _recover(self) -> tuple[float | None, bool]:
        """Move each stalled lane on. Returns the seconds until one needs us again, and whether any did."""
        recovery, acted = self._recovery, False
        alarms = []
        for lane in sorted(self._stalled, key=lambda lane: lane.pending[0].serial if lane.pending else 0):
            needed = lane is self._queue[0].lane
            if lane.problem is not None:
                # The whole job may be shutting down; and while one lane gets nowhere, trials in the rest are wasted.
                polite = isinstance(lane.problem, Failure) and lane.problem.may_be_shutdown
                if not needed and (polite or any(other.is_hopeless for other in self._lanes)):
                    continue
                if self._made_on_cuda(lane):  # A worker that has grown too large is replaced after those.
                    continue
                recovery.mend(lane)
                acted = True
            while lane.worker is None and lane.pending and not lane.retired and time.monotonic() >= lane.restart_at:
                recovery.restart(lane)
                acted = True
            if lane.retired or not lane.pending:
                continue
            if lane.worker is None:
                alarms.append(lane.restart_at)
                acted = True
            if lane.recovering_from is not None and recovery.deadline is not None:
                alarms.append(recovery.deadline)
                if time.monotonic() >= recovery.deadline and needed:
                    self._ignore(lane)
                    recovery.abandon(lane)
        for lane in self._stalled:
            if lane.worker is not None and lane.problem is None:
                self._listen(lane)
        return (max(0.01, min(alarms) - time.monotonic()) if alarms else None), acted

    def _listen(self, lane: Lane) -> None:
        assert lane.worker is not None
        self._listening[descriptor := lane.worker.channel.fileno()] = lane
        self._poller.register(descriptor, select.POLLIN)

    def _ignore(self, lane: Lane) -> None:
        if lane.worker is not None and (descriptor := lane.worker.channel.fileno()) in self._listening:
            del self._listening[descriptor]
            self._poller.unregister(descriptor)

    def awaits(self, worker: WorkerProcess) -> bool:
        lane = self._lanes[worker.worker_id]
        return self.waiting and bool(lane.pending) and lane.problem is None

    def is_slow(self, worker: WorkerProcess, stack: tuple[Frame, ...]) -> None:
        self._reporter.slow(self._lanes[worker.worker_id], worker, stack)

    def on_death(self, worker: WorkerProcess) -> None:
        if (lane := self._lanes[worker.worker_id]).worker is worker:
            self._reporter.unattended(lane, worker)

    def close(self) -> None:
        if self.closed:
            return
        self._closed = True
        try:
            if self._pinner is not None:
                self._pinner.close()
            with log.guarded("report on a worker"):
                self._recovery.report_unattended()
                if (drill := self._lanes[0].drill) is not None:
                    drill.finish(None)
        finally:
            self._queue.clear()
            for lane in self._lanes:
                lane.pending.clear()
            self._pool.close()
