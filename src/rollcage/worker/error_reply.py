"""Carries an exception from a worker to the training loop, in torch's wrapper and with what is known about it."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any, NoReturn

from rollcage import _torch
from rollcage.records.exception_types import ExceptionType
from rollcage.records.failure import Failure
from rollcage.records.protocol import UNCHANGED, RandomState


@dataclass(frozen=True)
class ErrorReply:
    """Holds an exception that a worker has raised. Pickled, it is the body of an ERROR reply."""

    wrapper: Any
    exception_type: ExceptionType
    failure: Failure | None
    """This is None if the exception is not to be reported."""
    random: RandomState
    """These are the states that the global generators had when the task began."""

    def reraise(self) -> NoReturn:
        self.wrapper.reraise()
        raise AssertionError("unreachable")


def encode(error: Exception, worker_id: int, failure: Failure | None = None, random: RandomState = UNCHANGED) -> bytes:
    """Return the body of the ERROR reply for the exception that is being handled."""
    wrapper = _torch.ExceptionWrapper(where=f"in DataLoader worker process {worker_id}")
    reply = ErrorReply(wrapper, ExceptionType.of(error), failure, (*random[:3], None))
    try:
        return pickle.dumps(reply)
    except Exception:  # The exception's class may be defined inside a function.
        wrapper.exc_type = RuntimeError
        return pickle.dumps(reply)
