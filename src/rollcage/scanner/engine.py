"""A scan on this machine: hands spans of positions to workers, and replaces those that fail."""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import pickle
import select
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rollcage.records import journal
from rollcage.records.failure import Failure
from rollcage.scanner.examiner import Answer, Examiner, Task
from rollcage.scanner.judge import CannotScan, Judge, Outage, Ruling
from rollcage.scanner.plan import Plan
from rollcage.transport.channel import Closed
from rollcage.workers import protocol
from rollcage.workers.hangs import HangLimits
from rollcage.workers.launcher import TemplateLost
from rollcage.workers.pool import GRACE_SECONDS, Pool
from rollcage.workers.process import WorkerProcess
from rollcage.workers.protocol import Recipe, Resume

_TASK_SECONDS = 0.1
"""A death loses the task's work, and each task costs a message."""
_PAUSES = (0.5, 2.0, 8.0, 20.0)
_MOST_MISFITS = 20


@dataclass
class _Hand:
    id: int
    worker: WorkerProcess | None = None
    orders: deque[tuple[int, range]] = field(default_factory=deque)


class Engine:
    def __init__(self, plan: Plan, workers: int, snapshotted: list[int] | None = None) -> None:
        self._plan = plan
        self._hands = [_Hand(number) for number in range(1 if plan.keys is None else workers)]
        recipe = Recipe(
            dataset=plan.dataset,
            collate_fn=plan.collate_fn or len,
            worker_init_fn=plan.worker_init_fn,
            iterable=plan.keys is None,
            batched=plan.batched,
            drop_last=False,
            num_workers=len(self._hands),
            prefetch_factor=2,
            base_seed=0,
            shared_seed=None,
            skip_exceptions=(),
            examiner=functools.partial(
                Examiner, plan.collate_fn, plan.batch_size, plan.batched, plan.grouped, plan.uniform
            ),
        )
        limits = HangLimits.of(plan.hang_timeout, iterable=False, deadline=None)
        context = multiprocessing.get_context(plan.start_method)
        self._pool = Pool(recipe, context, True, limits, [] if snapshotted is None else snapshotted)
        self.judge = Judge(plan, self._pool)
        self._todo: deque[range] = deque()
        self._singly: deque[range] = deque()
        """Batches of a task in which one failed, and it is not known which."""
        self._serials = itertools.count(1)
        self._batches_per_task = 1
        self._outages = self._misfits = self._unsteady = 0

    def close(self) -> None:
        self._pool.close()

    def run(self, spans: Iterable[range]) -> Iterator[Ruling]:
        """Yields several times a second, if only an empty ruling. Raises CannotScan."""
        self._todo.extend(spans)
        try:
            if not self.judge.controls:
                self.judge.find_controls()
            while self._todo or self._singly or any(hand.orders for hand in self._hands):
                poller, listening = select.poll(), {}
                for hand in self._hands:
                    self._supply(hand)
                    if hand.worker is not None and hand.orders:
                        listening[hand.worker.channel.fileno()] = hand
                        poller.register(hand.worker.channel, select.POLLIN)
                for descriptor, _ in poller.poll(200):
                    yield from self._receive(listening[descriptor])
                yield Ruling()
        except (TemplateLost, OSError) as error:
            why = str(error) or "the process that workers are forked from was killed"
            raise CannotScan(
                f"no worker could be started: {why}. Check free memory and ulimit, or use fewer --workers."
            ) from None

    def _supply(self, hand: _Hand) -> None:
        # A second order only while there is plenty, or it might wait behind a slow one at the end.
        size, keys = self._batches_per_task * self._plan.batch_size, self._plan.keys
        while (self._todo or self._singly) and len(hand.orders) < 1 + (
            sum(map(len, self._todo)) > size * len(self._hands)
        ):
            if self._singly:
                span = self._singly.popleft()
            else:
                whole = self._todo.popleft()
                span = whole[:size]
                self._todo.extendleft(filter(None, [whole[size:]]))
            hand.worker = hand.worker or self._pool.start(hand.id, Resume(init_worked=True))
            task = Task(
                span,
                None if keys is None else keys[span.start : span.stop],
                next(iter(self.judge.controls), None),
                (self._unsteady, self.judge.scanned, self._plan.total or 0),
            )
            hand.orders.append((next(self._serials), span))
            hand.worker.order(protocol.TASK_UNFILTERED, hand.orders[-1][0], pickle.dumps(task))
            if hand.worker.channel.backlog:
                self._pool.ring()

    def _receive(self, hand: _Hand) -> Iterator[Ruling]:
        worker = hand.worker
        assert worker is not None
        try:
            worker.channel.read(wait=False)
            # Past a stream's end there may be an answer to an order that has been withdrawn.
            while hand.worker is worker and hand.orders and (reply := worker.replies.take()):
                if reply.kind != protocol.BATCH:
                    raise CannotScan(f"a worker could not examine its samples: {pickle.loads(reply.body).exc_msg}")
                yield from self._accept(hand, pickle.loads(reply.body[0]))
        except Closed:
            failure = worker.post_mortem()
            serial, span = hand.orders[0]
            if failure.serial != serial or failure.stage in ("init", "idle"):
                yield from self._replace(hand, None, failure)
            elif failure.position is not None:
                yield from self._replace(hand, span[failure.position : failure.position + 1], failure)
            else:
                yield from self._replace(hand, span, failure)

    def _accept(self, hand: _Hand, answer: Answer) -> Iterator[Ruling]:
        serial, span = hand.orders.popleft()
        ruling, reached = Ruling(answer.part), answer.part.done[0][1]
        self._unsteady += answer.part.unsteady.count
        for position, failure in answer.raised:
            ruling.add(self.judge.raised(position, failure))
        if reached > span.start:
            self._outages = 0
            self.judge.scanned += reached - span.start
            fits = int((reached - span.start) / self._plan.batch_size * _TASK_SECONDS / max(answer.seconds, 1e-6))
            self._batches_per_task = max(1, min(fits, 4 * self._batches_per_task))
        yield ruling
        if answer.trouble is not None:
            hand.orders.appendleft((serial, range(reached, span.stop)))
            yield from self._replace(hand, *answer.trouble)
        elif answer.part.end is not None:
            hand.orders.clear()
            self._end_at(answer.part.end)

    def _end_at(self, end: int) -> None:
        self._todo, self._singly = (
            deque(range(span.start, min(span.stop, end)) for span in queue if span.start < end)
            for queue in (self._todo, self._singly)
        )

    def _replace(self, hand: _Hand, suspects: range | None, failure: Failure) -> Iterator[Ruling]:
        """Give back the worker's orders, less what is ruled on."""
        assert hand.worker is not None
        hand.worker.close(GRACE_SECONDS)
        spans, size = [span for _, span in hand.orders], self._plan.batch_size
        hand.worker, ruling = None, Ruling()
        hand.orders.clear()
        if suspects is not None and len(suspects) > size:
            self._singly.extend(suspects[start : start + size] for start in range(0, len(suspects), size))
            del spans[0]
        else:
            try:
                if suspects is None:  # Nothing was in hand, and that is no reason to stop unless it keeps happening.
                    raise Outage
                ruling = self.judge.rule(suspects, failure, hand.id)
            except Outage:
                self._wait_out(failure)
            # Another of its samples may raise, which hides this failure from the trials. And a long span with random
            # crashes would be redone until one position had had enough of them to be reported.
            is_unconfirmed = ruling.part.unsteady.count and self._plan.keys is not None
            if suspects and is_unconfirmed and (len(suspects) > 1 or self.judge.fails_at_random_in(spans[0])):
                middle = (suspects.start + suspects.stop) // 2
                spans[:1] = range(spans[0].start, middle), range(middle, spans[0].stop)
        for start, stop in ruling.part.done:
            first = spans.pop(0)
            spans[:0] = range(first.start, start), range(stop, first.stop)
        # In order, as a stream cannot go back, and each batch on its own where it was so.
        queue = self._singly if self._singly else self._todo
        for span in filter(None, reversed(spans)):
            (queue if span.stop <= (queue[0].start if queue else span.stop) else self._todo).appendleft(span)
        if ruling.part.end is not None:
            self._end_at(ruling.part.end)
        self._misfits += any(finding.companions for finding in ruling.part.findings)
        if self._misfits >= _MOST_MISFITS and self._misfits * size * 2 > self.judge.scanned:
            raise CannotScan(self.judge.set_up_fault(failure, "most batches, of samples that load alone,"))
        yield ruling

    def _wait_out(self, failure: Failure) -> None:
        if self._outages >= len(_PAUSES):
            raise CannotScan(self.judge.set_up_fault(failure, "samples that had loaded before have now"))
        if failure.stage != "idle":
            journal.say(
                f"samples that had loaded fail too, as in an outage; trying again in {_PAUSES[self._outages]:g} s."
            )
        time.sleep(_PAUSES[self._outages])
        self._outages += 1
