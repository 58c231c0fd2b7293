"""Scenes to stored replays and back."""

from __future__ import annotations

import ast
import contextlib
import numbers
import pickle
from typing import Any

import numpy as np
import torch

from rollcage.diagnose.scene import Scene
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.replay import Replay, StoredLeg
from rollcage.transport.tasks import TaskPickler
from rollcage.workers.protocol import UNCHANGED, Checkpoint, Leg
from rollcage.workers.randomness import without_pickles

_CONTAINERS = {"tensor": torch.tensor, "array": np.array}
_MOST_OTHERS = 32


def _plain(task: Any) -> Any:
    """Raises TypeError for what is no literal."""
    if task is None or type(task) in (int, str, bytes, bool, float):
        return task
    if type(task) in (list, tuple):
        return type(task)(map(_plain, task))
    if type(task) is dict:
        return {_plain(key): _plain(value) for key, value in task.items()}
    if isinstance(task, np.ndarray | np.generic | torch.Tensor | numbers.Integral) and hasattr(task, "tolist"):
        return _plain(task.tolist())
    raise TypeError


def replay_of(scene: Scene, whole: bool, default_collate: bool) -> Replay:
    """Unless `whole`, it has only the task in hand."""
    legs, others, container = [], [], "list"
    with contextlib.suppress(TypeError, IndexError):
        last = pickle.loads(scene.legs[-1].tasks[-1])
        container = "tensor" if isinstance(last, torch.Tensor) else "array" if isinstance(last, np.ndarray) else "list"
        start = scene.checkpoint.random if scene.iterable and scene.checkpoint else None
        legs = [
            StoredLeg(
                tasks=[repr(_plain(pickle.loads(task))) for task in leg.tasks],
                random=without_pickles(start or leg.random),
                times=leg.times,
                seconds=leg.seconds,
            )
            for leg in (scene.legs if whole else scene.legs[-1:])
        ]
        others = [repr(_plain(pickle.loads(task))) for task in scene.others[: _MOST_OTHERS if whole else 3]]
    return Replay(
        legs=legs,
        others=others,
        container=container,
        position=scene.failure.position,
        batched=scene.batched,
        workers=scene.workers,
        start_method=scene.start_method,
        hang_seconds=scene.hang_seconds,
        samples_loaded=scene.samples_loaded,
        base_seed=scene.base_seed,
        default_collate=default_collate,
        own_file_positions=scene.own_file_positions,
    )


def scene_of(incident: Incident, replay: Replay, iterable: bool) -> Scene:
    pickler, contain = TaskPickler(), _CONTAINERS.get(replay.container, lambda task: task)

    def tasks(sources: list[str]) -> tuple[bytes, ...]:
        return tuple(pickler.dumps(contain(ast.literal_eval(source))) for source in sources)  # type: ignore[operator]

    legs: list[Leg] = []
    others: tuple[bytes, ...] = ()
    with contextlib.suppress(Exception):  # A key that was noted by a repr which is no literal, or a damaged file.
        kept = [leg for leg in replay.legs if leg.tasks]
        legs = [Leg(tasks(leg.tasks), (*without_pickles(leg.random), None), leg.times, leg.seconds) for leg in kept]
        others = tasks(replay.others)
    checkpoint = None
    if iterable and legs:  # A stream draws from the generators as it is opened.
        checkpoint, legs = Checkpoint(random=legs[0].random), [legs[0]._replace(random=UNCHANGED)]
    return Scene(
        incident=incident,
        failure=Failure.of(incident, replay.position),
        legs=legs,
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
