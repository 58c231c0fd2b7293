"""Saves the training process's own dataset, which the loop may change between epochs and new workers start from.

A map-style dataset is given its state back. A stream is only compared, because many keep a loaded state until their
next `iter()`. This one never gets that call, so every later worker would start from the loaded state.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from rollcage.dataset.parts import state_holders
from rollcage.loader.resume.fingerprint import fingerprint
from rollcage.loader.resume.steppers import load_states, states_of
from rollcage.records import log

_NOT_RESTORED = (
    "the dataset's state_dict() in the training process is not what it was at the checkpoint, and a new epoch starts "
    "from there. If the loop changes the dataset between epochs, make the same changes after load_state_dict."
)


def _states(loader: DataLoader[Any]) -> list[Any]:
    with contextlib.suppress(Exception):  # Its `state_dict` may work only in a worker.
        # Copies are asked, so that whatever `state_dict` opens lazily is not inherited by the next workers.
        return states_of([copy.copy(holder) for holder in state_holders(loader.dataset)])
    return []


def write(loader: DataLoader[Any], between_epochs: bool) -> list[Any]:
    if not isinstance(loader.dataset, IterableDataset):
        return _states(loader) if loader.num_workers else []
    matters = not loader.persistent_workers if loader.num_workers else between_epochs
    return [fingerprint(states, 0)] if matters and (states := _states(loader)) else []


def restore(loader: DataLoader[Any], saved: list[Any]) -> None:
    if not saved:
        return
    present = fingerprint(_states(loader), 0)
    if isinstance(loader.dataset, IterableDataset):
        if [present] != saved:
            log.say_once(_NOT_RESTORED, _NOT_RESTORED)
    elif present != fingerprint(saved, 0):
        load_states(state_holders(loader.dataset), saved)
