"""Converts between a FailureContext and the Replay that is stored with an incident for `rollcage why`."""

from __future__ import annotations

import ast
import contextlib
import itertools
import numbers
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollcage.dataset.random_state import without_pickles
from rollcage.diagnose.context import FailureContext
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.protocol import UNCHANGED, Checkpoint, TaskRun
from rollcage.records.replay import Replay, StoredTaskRun
from rollcage.transport.tasks import TaskPickler, seed_in, with_seed

_CONTAINERS = {"tensor": torch.tensor, "array": np.array}
_MOST_OTHERS = 32


def _plain(task: Any) -> Any:
    """Return the task as plain values whose repr is a literal, or raise TypeError."""
    if task is None or type(task) in (int, str, bytes, bool, float):
        return task
    if type(task) in (list, tuple):
        return type(task)(map(_plain, task))
    if type(task) is dict:
        return {_plain(key): _plain(value) for key, value in task.items()}
    if isinstance(task, np.ndarray | np.generic | torch.Tensor | numbers.Integral) and hasattr(task, "tolist"):
        return _plain(task.tolist())
    raise TypeError


def replay_of(context: FailureContext, whole: bool, default_collate: bool) -> Replay:
    """Return the Replay to store. Unless `whole` is set, it has only the task that was being loaded."""
    task_runs, others, container = [], [], "list"
    with contextlib.suppress(TypeError, IndexError):
        last = pickle.loads(context.task_runs[-1].tasks[-1])
        container = "tensor" if isinstance(last, torch.Tensor) else "array" if isinstance(last, np.ndarray) else "list"
        start = context.checkpoint.random if context.iterable and context.checkpoint else None
        task_runs = [
            StoredTaskRun(
                tasks=[repr(_plain(pickle.loads(task))) for task in task_run.tasks],
                random=without_pickles(start or task_run.random),
                times=task_run.times,
                seconds=task_run.seconds,
                seeds=list(map(seed_in, task_run.tasks)) if seed_in(task_run.tasks[-1]) is not None else [],
            )
            for task_run in (context.task_runs if whole else context.task_runs[-1:])
        ]
        others = [repr(_plain(pickle.loads(task))) for task in context.others[: _MOST_OTHERS if whole else 3]]
    return Replay(
        task_runs=task_runs,
        others=others,
        container=container,
        position=context.failure.position,
        batched=context.batched,
        workers=context.workers,
        start_method=context.start_method,
        hang_seconds=context.hang_seconds,
        samples_loaded=context.samples_loaded,
        base_seed=context.base_seed,
        default_collate=default_collate,
        own_file_positions=context.own_file_positions,
    )


def context_of(incident: Incident, replay: Replay, iterable: bool) -> FailureContext:
    """Rebuild the context of a stored incident from its Replay."""
    pickler, contain = TaskPickler(), _CONTAINERS.get(replay.container, lambda task: task)

    def tasks(sources: list[str], seeds: Sequence[int | None] = ()) -> tuple[bytes, ...]:
        pickled = [pickler.dumps(contain(ast.literal_eval(source))) for source in sources]  # type: ignore[operator]
        return tuple(map(with_seed, pickled, itertools.chain(seeds, itertools.repeat(None))))

    task_runs: list[TaskRun] = []
    others: tuple[bytes, ...] = ()
    # The file may be damaged, or a key may be stored as a repr that is not a literal.
    with contextlib.suppress(Exception):
        kept = [task_run for task_run in replay.task_runs if task_run.tasks]
        task_runs = [
            TaskRun(tasks(one.tasks, one.seeds), (*without_pickles(one.random), None), one.times, one.seconds)
            for one in kept
        ]
        others = tasks(replay.others)
    checkpoint = None
    if iterable and task_runs:  # A stream draws from the generators as it is opened.
        checkpoint, task_runs = Checkpoint(random=task_runs[0].random), [task_runs[0]._replace(random=UNCHANGED)]
    return FailureContext(
        incident=incident,
        failure=Failure.of(incident, replay.position),
        task_runs=task_runs,
        others=others,
        checkpoint=checkpoint,
        iterable=iterable,
        batched=replay.batched,
        workers=replay.workers,
        start_method=replay.start_method,
        base_seed=replay.base_seed,
        hang_seconds=replay.hang_seconds,
        samples_loaded=replay.samples_loaded,
        own_file_positions=replay.own_file_positions,
    )
