"""Workers' histories that can be saved as they were after any reply.

Workers run ahead of the loop, so the history that recovery uses is too new for a state. These keep an
immutable copy of themselves for each reply, until the loop has taken its batch.
"""

from __future__ import annotations

import math
from typing import Any

from rollcage.loader.history import MapHistory, Route, StreamHistory
from rollcage.loader.resume import state
from rollcage.loader.resume.plain import Pickled
from rollcage.loader.resume.state import refusal
from rollcage.loader.resume.surroundings import as_dice, as_random_state
from rollcage.workers.protocol import Checkpoint, Reply, Step


def _wrapped(data: bytes | None) -> Pickled | None:
    return Pickled(data) if data else None


def _unwrapped(data: Any) -> bytes:
    if data is not None and not isinstance(data, Pickled):  # A worker would unpickle it.
        raise refusal("it is damaged (a worker's state is not one). Use an earlier checkpoint.")
    return bytes(data or b"")


def _write_checkpoint(one: Checkpoint) -> state.Checkpoint:
    dice, saved = as_dice(one.random), _wrapped(one.saved)
    return state.Checkpoint(
        dice=dice, saved=saved, shared_seed=one.shared_seed, position=one.position, digest=one.digest
    )


def _read_checkpoint(one: state.Checkpoint) -> Checkpoint:
    random, saved = as_random_state(one.dice), _unwrapped(one.saved)
    return Checkpoint(random=random, saved=saved, shared_seed=one.shared_seed, position=one.position, digest=one.digest)


def _write_step(one: Step) -> state.Step:
    return state.Step(task=_wrapped(one.task), times=one.times, digest=one.digest, shared_seed=one.shared_seed)


def _read_step(one: state.Step) -> Step:
    return Step(_unwrapped(one.task) or None, one.times, one.digest, one.shared_seed)


def _write_route(one: Route) -> state.Route:
    checkpoint = _write_checkpoint(one.checkpoint) if one.checkpoint else None
    return state.Route(checkpoint=checkpoint, steps=[_write_step(step) for step in one.steps])


def _read_route(one: state.Route) -> Route:
    return Route(_read_checkpoint(one.checkpoint) if one.checkpoint else None, tuple(map(_read_step, one.steps)))


class SavableMapHistory(MapHistory):
    exhausted = False

    def __init__(self, saved: state.Worker | None) -> None:
        super().__init__()
        self.copies: dict[int, SavableMapHistory] = {}
        """By the serial number of the reply."""
        if saved is not None and saved.route is not None:
            route = _read_route(saved.route)
            self.random = as_random_state(saved.dice)
            self._saved = (route.checkpoint.random, route.checkpoint.saved) if route.checkpoint else None
            self._since = [step.task for step in route.steps if step.task]

    def record(self, reply: Reply, payload: bytes) -> None:
        super().record(reply, payload)
        self.copies[reply.serial] = self.frozen()

    def frozen(self) -> SavableMapHistory:
        other = object.__new__(SavableMapHistory)
        other.random, other._saved, other._since = self.random, self._saved, self._since[:]
        return other

    @property
    def lacks_dataset_state(self) -> bool:
        return self._saved is not None and not self._saved[1]

    def exact_routes(self) -> list[Route]:
        return self.routes(math.inf)

    def write(self) -> state.Worker:
        # A persistent worker that failed to start has the seed of a new epoch among its tasks.
        route = self.routes(math.inf)[0]
        route = Route(route.checkpoint, tuple(step for step in route.steps if isinstance(step.task, bytes)))
        return state.Worker(dice=as_dice(self.random), route=_write_route(route))


class SavableStreamHistory(StreamHistory):
    def __init__(self, saved: state.Worker | None) -> None:
        super().__init__()
        self.copies: dict[int, SavableStreamHistory] = {}
        if saved is not None and (stream := saved.stream) is not None:
            self.random = as_random_state(saved.dice)
            self._task, self._first_epoch = _unwrapped(stream.task), stream.first_epoch
            self._start = _read_checkpoint(stream.start) if stream.start else None
            self.position, self._digest, self._digests = stream.position, stream.digest, dict(stream.digests)
            self._seconds, self._past_seconds = stream.seconds, stream.past_seconds
            self._marks.extend((_read_checkpoint(mark), at) for mark, at in stream.marks)
            self._past = None if stream.past is None else [_read_step(step) for step in stream.past]
            self._lead_in, self.exhausted = [_read_route(route) for route in stream.lead_in], stream.exhausted
            self._only_errors = stream.only_errors

    def record(self, reply: Reply, payload: bytes | int | None) -> None:
        super().record(reply, payload)
        self.copies[reply.serial] = self.frozen()

    def frozen(self) -> SavableStreamHistory:
        other = object.__new__(SavableStreamHistory)
        vars(other).update(vars(self), copies={}, _digests=self._digests.copy(), _marks=self._marks.copy())
        return other

    def exact_routes(self) -> list[Route]:
        """Only those that are checked against the batches made, best first."""
        return [route for route in self._routes_within_epoch(math.inf) if route.caveat is None]

    def write(self) -> state.Worker:
        marks = list(self._marks)  # A resume needs only the first and the last.
        stream = state.Stream(
            task=_wrapped(self._task),
            start=_write_checkpoint(self._start) if self._start else None,
            first_epoch=self._first_epoch,
            position=self.position,
            digest=self._digest,
            digests=self._digests,
            seconds=self._seconds,
            marks=[(_write_checkpoint(mark), at) for mark, at in (*marks[:1], *marks[1:][-1:])],
            past=None if self._past is None else [_write_step(step) for step in self._past],
            past_seconds=self._past_seconds,
            lead_in=[_write_route(route) for route in self._lead_in if route.caveat is None],
            exhausted=self.exhausted,
            only_errors=self._only_errors,
        )
        return state.Worker(dice=as_dice(self.random), stream=stream)


History = SavableMapHistory | SavableStreamHistory
