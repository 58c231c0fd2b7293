"""Records the exception that ends a process, so that a job's summary can tell it from those that follow."""

from __future__ import annotations

import contextlib
import multiprocessing.process
import os
import sys
from types import TracebackType
from typing import Any

import msgspec

from rollcage import _torch
from rollcage.capture import profiles, resources, stacks
from rollcage.records import log
from rollcage.records.incident import WorkerError
from rollcage.records.store import default_directory

_recording_in = 0
"""The pid of the process that has asked `record_at_exit`."""


def hook_interpreter() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):
            _record(error)
        previous(kind, error, traceback)

    sys.excepthook = hook
    _hook_multiprocessing()


def record_at_exit() -> None:
    """For a rank that `multiprocessing` started, where `sys.excepthook` is never called."""
    global _recording_in
    _recording_in = os.getpid()


def _hook_multiprocessing() -> None:
    """Around `run`, as since Python 3.12.4 the exception is gone by the time that anything runs at exit."""
    kind: Any = multiprocessing.process.BaseProcess
    bootstrap = kind._bootstrap

    def _bootstrap(process: Any, *arguments: Any, **options: Any) -> Any:
        real, own = process.run, "run" in vars(process)

        def run() -> None:
            del process.run  # The user's code may pickle the process, through a method that is a collate_fn.
            if own:
                process.run = real
            try:
                real()
            except BaseException as error:
                if _recording_in == os.getpid():
                    # torch.multiprocessing.spawn catches the exception, and exits from its handler.
                    _record(error.__context__ if isinstance(error, SystemExit) and error.code else error)
                raise

        process.run = run
        return bootstrap(process, *arguments, **options)

    kind._bootstrap = _bootstrap


def _record(error: BaseException | None) -> None:
    if isinstance(error, Exception) and not (isinstance(error, WorkerError) and error.incident is not None):
        with contextlib.suppress(Exception):
            incident = stacks.failure_of(error, "main", None).incident(rank=_torch.rank())
            incident = msgspec.structs.replace(incident, resources=resources.of_this_process())
            if log.keep(incident):
                log.annotate(profiles.with_profile(incident, default_directory()))
