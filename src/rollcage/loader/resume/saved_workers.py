"""Writes the histories of workers into a state, and makes workers from a state."""

from __future__ import annotations

from typing import Any

from rollcage.loader.resume.implicit_state import as_generator_states, as_random_state
from rollcage.loader.resume.safe_values import Pickled
from rollcage.loader.resume.state_format import (
    SavedCheckpoint,
    SavedEpoch,
    SavedLeftOut,
    SavedPlan,
    SavedStep,
    SavedStream,
    SavedWorker,
    refusal,
)
from rollcage.records.protocol import Checkpoint, Step
from rollcage.records.streams import LeftOut, RecordId, StreamLog
from rollcage.recovery.decisions import RestartState
from rollcage.recovery.history import History, MapHistory, ResumePlan, StreamHistory
from rollcage.recovery.state import Worker
from rollcage.transport.tasks import TaskPickler


def write(history: History) -> SavedWorker:
    generators = as_generator_states(history.random)
    if isinstance(history, MapHistory):
        # A persistent worker that failed to start has the seed of a new epoch among its tasks.
        plan = history.plan()
        steps = tuple(step for step in plan.steps if isinstance(step.task, bytes))
        return SavedWorker(generators=generators, plan=_write_plan(ResumePlan(plan.checkpoint, steps)))
    first_and_last = (*history.checkpoints[:1], *history.checkpoints[1:][-1:])  # A resume needs no others.
    stream = SavedStream(
        task=_wrapped(history.task),
        start=_write_checkpoint(history.start) if history.start else None,
        first_epoch=history.first_epoch,
        position=history.position,
        digest=history.digest,
        digests=dict(history.digests),
        seconds=history.seconds,
        checkpoints=[(_write_checkpoint(checkpoint), at) for checkpoint, at in first_and_last],
        past=None if history.past is None else [_write_step(step) for step in history.past],
        past_seconds=history.past_seconds,
        lead_in=[_write_plan(plan) for plan in history.lead_in if plan.caveat is None],
        exhausted=history.exhausted,
        only_errors=history.only_errors,
        epoch=history.log.epoch,
        seeds={place: " ".join(map(hex, seeds)) for place, seeds in history.log.seeds.items()},
        left_out=[SavedLeftOut(**one.record._asdict(), epoch=one.epoch, at=one.at) for one in history.log.left_out],
    )
    return SavedWorker(generators=generators, stream=stream)


def read(epoch: SavedEpoch, iterable: bool) -> list[Worker]:
    """Make the workers that go on with a saved epoch."""
    workers, pickler = [], TaskPickler()
    for worker_id, (saved, last_good) in enumerate(zip(epoch.workers, epoch.last_good, strict=True)):
        history = _read_stream(saved) if iterable else _read_map(saved)
        restart_state = RestartState(plans=history.exact_plans(), from_saved_state=True, saved_epoch_is_over=epoch.over)
        workers.append(Worker(worker_id, history, restart_state, pickler.dumps(last_good[0]) if last_good else None))
    return workers


def _read_map(saved: SavedWorker) -> MapHistory:
    if saved.plan is None:
        return MapHistory()
    plan = _read_plan(saved.plan)
    return MapHistory.of(
        as_random_state(saved.generators),
        (plan.checkpoint.random, plan.checkpoint.saved) if plan.checkpoint else None,
        [step.task for step in plan.steps if step.task],
    )


def _read_stream(saved: SavedWorker) -> StreamHistory:
    if (stream := saved.stream) is None:
        return StreamHistory()
    return StreamHistory(
        random=as_random_state(saved.generators),
        task=_unwrapped(stream.task),
        start=_read_checkpoint(stream.start) if stream.start else None,
        first_epoch=stream.first_epoch,
        position=stream.position,
        digest=stream.digest,
        digests=tuple(stream.digests.items()),
        seconds=stream.seconds,
        checkpoints=tuple((_read_checkpoint(checkpoint), at) for checkpoint, at in stream.checkpoints),
        past=None if stream.past is None else tuple(map(_read_step, stream.past)),
        past_seconds=stream.past_seconds,
        lead_in=tuple(map(_read_plan, stream.lead_in)),
        exhausted=stream.exhausted,
        only_errors=stream.only_errors,
        log=_read_log(stream),
    )


def _read_log(stream: SavedStream) -> StreamLog:
    try:
        seeds = {place: tuple(int(seed, 16) for seed in text.split()) for place, text in stream.seeds.items()}
    except ValueError:
        raise refusal("it is damaged (a worker's seeds are not numbers). Use an earlier checkpoint.") from None
    left_out = (LeftOut(RecordId(one.step, one.key, one.checksum), one.epoch, one.at) for one in stream.left_out)
    return StreamLog(stream.epoch, seeds, tuple(left_out))


def _wrapped(data: bytes | None) -> Pickled | None:
    return Pickled(data) if data else None


def _unwrapped(data: Any) -> bytes:
    if data is not None and not isinstance(data, Pickled):  # A worker would unpickle bytes that came from a file.
        raise refusal("it is damaged (a worker's state is not one). Use an earlier checkpoint.")
    return bytes(data or b"")


def _write_checkpoint(one: Checkpoint) -> SavedCheckpoint:
    return SavedCheckpoint(
        generators=as_generator_states(one.random),
        saved=_wrapped(one.saved),
        shared_seed=one.shared_seed,
        position=one.position,
        digest=one.digest,
    )


def _read_checkpoint(one: SavedCheckpoint) -> Checkpoint:
    random, saved = as_random_state(one.generators), _unwrapped(one.saved)
    return Checkpoint(random=random, saved=saved, shared_seed=one.shared_seed, position=one.position, digest=one.digest)


def _write_step(one: Step) -> SavedStep:
    return SavedStep(task=_wrapped(one.task), times=one.times, digest=one.digest, shared_seed=one.shared_seed)


def _read_step(one: SavedStep) -> Step:
    return Step(_unwrapped(one.task) or None, one.times, one.digest, one.shared_seed)


def _write_plan(one: ResumePlan) -> SavedPlan:
    checkpoint = _write_checkpoint(one.checkpoint) if one.checkpoint else None
    return SavedPlan(checkpoint=checkpoint, steps=[_write_step(step) for step in one.steps])


def _read_plan(one: SavedPlan) -> ResumePlan:
    return ResumePlan(_read_checkpoint(one.checkpoint) if one.checkpoint else None, tuple(map(_read_step, one.steps)))
