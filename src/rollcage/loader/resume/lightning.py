"""Reads from Lightning's training loop, while that is calling, what it knows about an epoch and does not tell a loader.

Lightning ends an epoch by counting, without asking for a batch past the last. It fetches one ahead from a loader
with no length. It redoes a step that an exception has cut short. And it saves a loader's state in a checkpoint
from the end of an epoch, but does not load that one.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any, NamedTuple


class View(NamedTuple):
    """How far Lightning has got in an epoch."""

    over: bool
    batches: int | None
    """How many it has trained on in this epoch, or None if the training step takes batches for itself."""
    mid_step: bool


def _calling_loop(method: str) -> Any:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == method and module.endswith(("pytorch.loops.fit_loop", "lightning.loops.fit_loop")):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def view() -> View | None:
    """Return Lightning's progress if it is taking a checkpoint, and otherwise None."""
    if (loop := _calling_loop("on_save_checkpoint")) is None:
        return None
    progress = loop.epoch_loop.batch_progress
    done, mid_step = progress.current.processed, progress.current.ready > progress.current.processed
    own_fetching = "dataloader_iter" in inspect.signature(loop.trainer.lightning_module.training_step).parameters
    over = not mid_step and (progress.is_last_batch or done >= loop.max_batches)
    return View(over, None if own_fetching else done, mid_step)


def steps_counted() -> tuple[int, bool]:
    """If Lightning is fetching a batch, return the steps that it has counted in this epoch, and whether that is all."""
    if (loop := _calling_loop("advance")) is None:
        return 0, False
    steps = loop.epoch_loop.batch_progress.current.ready
    return steps, steps >= loop.max_batches


def is_setting_up() -> bool:
    return _calling_loop("setup_data") is not None


def claim_unloaded_state(loader: object) -> Any:
    """Return the loader's state from the checkpoint that Lightning is restarting from, if it has not loaded that."""
    loop = _calling_loop("setup_data")
    if not (states := getattr(loop, "_combined_loader_states_to_load", None)) or loop._combined_loader is None:
        return None
    stateful = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    for position, one in enumerate(stateful if len(stateful) == len(states) else []):
        if one is loader:
            saved, states[position] = states[position], {}  # A loader built for a later epoch must not find it.
            return saved
    return None
