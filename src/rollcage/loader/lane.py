"""One worker's place in the loader, which outlasts the processes that fill it."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import msgspec

from rollcage.loader.amendment import Amendment
from rollcage.loader.drill import Drill
from rollcage.loader.history import MapHistory, Route, StreamHistory, Trail
from rollcage.records import log, protocol, words
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.protocol import Reply, Resume
from rollcage.recovery.blame import BlameResult
from rollcage.supervisor.pool import Pool
from rollcage.supervisor.process import WorkerProcess
from rollcage.transport.channel import Closed

# What an item can come to, besides the kinds of reply.
DROPPED = 100
"""Every sample of the batch was skipped."""
FAILED = 101
"""The body is an exception for the loop."""
PINNING = 102
"""The body is a future."""

_NO_MEMORY_LIMIT = (
    "Policy.max_worker_memory is not applied to a worker that is past it before its first batch, nor to an iterable "
    "dataset without state_dict and load_state_dict, as a new worker would be just as large. That is the case here."
)


@dataclass
class Trouble:
    """What has gone wrong with one item so far."""

    batch: Amendment | None = None
    deaths: int = 0
    """Those that convicted no sample."""
    last_failure: Failure | None = None
    redraw: int = 0
    """Not 0 once the random draws that the batch first got have proved fatal."""
    acquitted: bool = False
    """Whether the last trials found nothing wrong."""
    everything_fails: bool = False
    blame_result: BlameResult | None = None
    """Of the latest death."""
    sample_name: str | None = None


@dataclass(slots=True, eq=False)
class Item:
    """One order to a worker and, once it is done, the result."""

    lane: Lane
    serial: int
    order: int
    payload: Any
    number: int | None = None
    """The batch's place in the epoch."""
    result: int | None = None
    body: Any = None
    trouble: Trouble | None = None


class Lane:
    def __init__(self, worker_id: int, iterable: bool) -> None:
        self.id = worker_id
        self.worker: WorkerProcess | None = None
        self.pending: deque[Item] = deque()
        """Ordered and not yet answered."""
        self.history = StreamHistory() if iterable else MapHistory()
        self.load = 0
        """Items that the loop has yet to take."""
        self.active = True
        """Whether the loop has yet to reach the end of this worker's stream."""
        self.exhausted = False
        """Whether the worker has."""
        self.problem: Reply | Failure | None = None
        """What stops the lane until recovery has dealt with it."""
        self.drill: Drill | None = None
        self.retired = False
        """Whether a WorkerError is on its way to the loop, so that no worker is wanted here."""
        self.routes: list[Route] = []
        """The ways left to resume, the next one first."""
        self.seeds_have_changed = False
        """Whether the next worker must not make generators again, as the dataset now seeds them otherwise."""
        self.restart_at = 0.0
        self.recovering_from: Incident | None = None
        """The death after which no reply has come yet."""
        self.last_good: bytes | None = None
        """The task of the last batch made."""
        self.made = 0
        """Batches made by the present process."""
        self.made_since: tuple[int, int | None] = (0, None)
        """The epoch and the number of the first of those."""
        self.seconds = 0.0
        """What the last batch took."""
        self.stuck_on: Item | None = None
        """A slow item, behind which nothing is to be ordered."""
        self._withdrawn: dict[int, Any] = {}

    @property
    def is_hopeless(self) -> bool:
        trouble = self.pending[0].trouble if self.pending else None
        return self.retired or (trouble is not None and trouble.everything_fails)

    def start(self, pool: Pool, resume: Resume) -> WorkerProcess:
        self.worker = pool.start(self.id, resume)
        self.made = 0
        if isinstance(self.history, MapHistory):
            self.history.trail = Trail()
        for item in self.pending:
            self._post(item)
        return self.worker

    def known_tasks(self) -> list[bytes]:
        """The latest that were done, and those that are yet to be."""
        done = self.history.trail.latest() if isinstance(self.history, MapHistory) else []
        return [*reversed(done), *(item.payload for item in self.pending if item.number is not None)]

    def order(self, item: Item) -> None:
        if self.exhausted and item.order != protocol.EPOCH:
            item.result = protocol.END
            return
        self.pending.append(item)
        if self.worker is not None and self.problem is None:
            self._post(item)

    def withdraw_waiting(self) -> list[Item]:
        """Take back the items behind the one in hand, if the worker can be told."""
        slow, *waiting = self.pending
        plain = all(item.order == protocol.TASK and item.trouble is None for item in waiting)
        if self.worker is None or not plain or not self.worker.withdraw(slow.serial, self.pending[-1].serial):
            return []
        self.stuck_on, self.pending = slow, deque([slow])
        self._withdrawn |= {item.serial: item.payload for item in waiting}
        self.load -= len(waiting)
        return waiting

    def rewind(self) -> None:
        """After a rejected batch, send everything unanswered again."""
        self._post(Item(self, 0, protocol.REWIND, None))
        for item in self.pending:
            self._post(item)

    def _post(self, item: Item) -> None:
        assert self.worker is not None
        self.worker.order(item.order, item.serial, item.payload)

    def settle(self, item: Item, result: int, body: Any = None) -> None:
        """Finish an item without its worker."""
        item.result, item.body = result, body
        if item in self.pending:
            self.pending.remove(item)

    def receive(self, epoch: int) -> bool:
        """Take in what the worker has sent. Returns whether there was anything, its death included."""
        worker = self.worker
        assert worker is not None
        try:
            arrived = worker.channel.read(wait=False)
            while worker.channel.received and self.problem is None and (reply := worker.replies.take()) is not None:
                self._accept(reply, epoch)
        except Closed:
            self.problem = worker.await_failure()
            return True
        return arrived

    def _accept_withdrawn(self, reply: Reply) -> None:
        """The worker had begun it before it could know. Another's batch is used."""
        if (payload := self._withdrawn.pop(reply.serial, None)) is None:
            assert self.worker is not None
            self.worker.replies.garbled = True
            raise Closed
        if reply.kind == protocol.RAISED:
            self.rewind()
        else:
            self.history.record(reply, payload)

    def report_inexact(self, reason: str) -> None:
        """Add to the incident why the new worker may differ from the old. A resume or a recycling has no incident."""
        reason, incident = words.printable(reason), self.recovering_from
        log.say_once(reason, f"a new worker may not go on exactly as the one before it. {reason}")
        if incident is not None and reason not in incident.explanation:
            self.recovering_from = msgspec.structs.replace(incident, explanation=[*incident.explanation, reason])
            log.keep(self.recovering_from)

    def _accept(self, reply: Reply, epoch: int) -> None:
        if reply.kind == protocol.OVER_MEMORY and not reply.body:
            log.say_once("max_worker_memory", _NO_MEMORY_LIMIT)
            return
        if reply.kind == protocol.FIRST_SAMPLE and isinstance(self.history, StreamHistory):
            self.history.first_sample = reply.body
            return
        if reply.kind == protocol.NOTE:
            self.report_inexact(str(reply.body))
            return
        if self.drill is not None and self.worker is not None and self.drill.withholds(self.worker, reply):
            return
        if reply.kind in (protocol.DIVERGED, protocol.OVER_MEMORY):
            self.problem = reply
            return
        if not self.pending or self.pending[0].serial != reply.serial:
            self._accept_withdrawn(reply)
            return
        self.recovering_from, self.seeds_have_changed = None, False
        if self._withdrawn:  # Replies come in order, so these have been passed over.
            self._withdrawn = {serial: task for serial, task in self._withdrawn.items() if serial > reply.serial}
        if reply.kind == protocol.RAISED:
            self.problem = reply
            return
        item = self.pending.popleft()
        item.result, item.body = reply.kind, reply.body
        self.history.record(reply, item.payload)
        if reply.kind == protocol.BATCH:
            self.last_good, self.seconds = item.payload, reply.seconds
            if not self.made:
                self.made_since = epoch, item.number
            self.made += 1
        elif reply.kind == protocol.READY:
            self.exhausted = False
        elif reply.kind == protocol.END:
            self.exhausted = True
            while self.pending:
                self.pending.popleft().result = protocol.END
