"""Carries an exception from a worker to the training loop, in torch's wrapper and with what is known about it."""

from __future__ import annotations

import contextlib
import pickle
from dataclasses import dataclass
from typing import Any, NoReturn

from rollcage import _torch
from rollcage.records.exception_types import ExceptionType, Origin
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
    original: bytes | None
    """This is the pickled exception itself, if the one that torch's wrapper makes would lack its text."""

    def reraise(self) -> NoReturn:
        if self.original is not None:
            raise pickle.loads(self.original) from RuntimeError(f"{self.wrapper.where}:\n{self.wrapper.exc_msg}")
        self.wrapper.reraise()
        raise AssertionError("unreachable")


def encode(
    error: Exception,
    worker_id: int,
    failure: Failure | None = None,
    random: RandomState = UNCHANGED,
    origin: Origin = Origin.NO_WORKER,
) -> bytes:
    """Return the body of the ERROR reply for the exception that is being handled."""
    wrapper = _torch.ExceptionWrapper(where=f"in DataLoader worker process {worker_id}")
    kind = ExceptionType.of(error, origin)
    reply = ErrorReply(wrapper, kind, failure, (*random[:3], None), _if_text_is_lost(error, wrapper))
    try:
        return pickle.dumps(reply)
    except Exception:  # The exception's class may be defined inside a function.
        wrapper.exc_type = RuntimeError
        return pickle.dumps(reply)


def _if_text_is_lost(error: Exception, wrapper: Any) -> bytes | None:
    """Pickle the exception if torch's wrapper would lose its text, and a copy keeps it.

    The wrapper passes a traceback to the class as its only argument, which soundfile's class takes for an error code.
    """
    try:
        wrapper.reraise()
    except Exception as remade:
        with contextlib.suppress(Exception):
            if wrapper.where in str(remade):
                return None
    with contextlib.suppress(Exception):
        copy = pickle.loads(pickled := pickle.dumps(error))
        if type(copy) is type(error) and str(copy) == str(error):
            return pickled
    return None
