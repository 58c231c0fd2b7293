"""Workers' histories that can be saved as they were after any reply.

Workers run ahead of the loop, so the history that recovery uses is too new for a state. These keep an
immutable copy of themselves for each reply, until the loop has taken its batch.
"""

from __future__ import annotations

import math
from typing import Any

from rollcage.loader.history import MapHistory, Route, StreamHistory
from rollcage.loader.resume import state_format
from rollcage.loader.resume.implicit_state import as_generator_states, as_random_state
from rollcage.loader.resume.safe_values import Pickled
from rollcage.loader.resume.state_format import refusal
from rollcage.records.protocol import Checkpoint, Reply, Step


def _wrapped(data: bytes | None) -> Pickled | None:
    return Pickled(data) if data else None


def _unwrapped(data: Any) -> bytes:
    if data is not None and not isinstance(data, Pickled):  # A worker would unpickle it.
        raise refusal("it is damaged (a worker's state is not one). Use an earlier checkpoint.")
    return bytes(data or b"")


def _write_checkpoint(one: Checkpoint) -> state_format.Checkpoint:
    generators, saved = as_generator_states(one.random), _wrapped(one.saved)
    return state_format.Checkpoint(
        generators=generators, saved=saved, shared_seed=one.shared_seed, position=one.position, digest=one.digest
    )


def _read_checkpoint(one: state_format.Checkpoint) -> Checkpoint:
    random, saved = as_random_state(one.generators), _unwrapped(one.saved)
    return Checkpoint(random=random, saved=saved, shared_seed=one.shared_seed, position=one.position, digest=one.digest)


def _write_step(one: Step) -> state_format.Step:
    return state_format.Step(task=_wrapped(one.task), times=one.times, digest=one.digest, shared_seed=one.shared_seed)


def _read_step(one: state_format.Step) -> Step:
    return Step(_unwrapped(one.task) or None, one.times, one.digest, one.shared_seed)


def _write_route(one: Route) -> state_format.Route:
    checkpoint = _write_checkpoint(one.checkpoint) if one.checkpoint else None
    return state_format.Route(checkpoint=checkpoint, steps=[_write_step(step) for step in one.steps])


def _read_route(one: state_format.Route) -> Route:
    return Route(_read_checkpoint(one.checkpoint) if one.checkpoint else None, tuple(map(_read_step, one.steps)))


class SavableMapHistory(MapHistory):
    exhausted = False

    def __init__(self, saved: state_format.Worker | None) -> None:
        super().__init__()
        self.copies: dict[int, SavableMapHistory] = {}
        """By the serial number of the reply."""
        if saved is not None and saved.route is not None:
            route = _read_route(saved.route)
            self.random = as_random_state(saved.generators)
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

    def write(self) -> state_format.Worker:
        # A persistent worker that failed to start has the seed of a new epoch among its tasks.
        route = self.routes(math.inf)[0]
        route = Route(route.checkpoint, tuple(step for step in route.steps if isinstance(step.task, bytes)))
        return state_format.Worker(generators=as_generator_states(self.random), route=_write_route(route))


class SavableStreamHistory(StreamHistory):
    def __init__(self, saved: state_format.Worker | None) -> None:
        super().__init__()
        self.copies: dict[int, SavableStreamHistory] = {}
        if saved is not None and (stream := saved.stream) is not None:
            self.random = as_random_state(saved.generators)
            self._task, self._first_epoch = _unwrapped(stream.task), stream.first_epoch
            self._start = _read_checkpoint(stream.start) if stream.start else None
            self.position, self._digest, self._digests = stream.position, stream.digest, dict(stream.digests)
            self._seconds, self._past_seconds = stream.seconds, stream.past_seconds
            self._marks.extend((_read_checkpoint(checkpoint), at) for checkpoint, at in stream.checkpoints)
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

    def write(self) -> state_format.Worker:
        checkpoints = list(self._marks)  # A resume needs only the first and the last.
        stream = state_format.Stream(
            task=_wrapped(self._task),
            start=_write_checkpoint(self._start) if self._start else None,
            first_epoch=self._first_epoch,
            position=self.position,
            digest=self._digest,
            digests=self._digests,
            seconds=self._seconds,
            checkpoints=[
                (_write_checkpoint(checkpoint), at) for checkpoint, at in (*checkpoints[:1], *checkpoints[1:][-1:])
            ],
            past=None if self._past is None else [_write_step(step) for step in self._past],
            past_seconds=self._past_seconds,
            lead_in=[_write_route(route) for route in self._lead_in if route.caveat is None],
            exhausted=self.exhausted,
            only_errors=self._only_errors,
        )
        return state_format.Worker(generators=as_generator_states(self.random), stream=stream)


History = SavableMapHistory | SavableStreamHistory
