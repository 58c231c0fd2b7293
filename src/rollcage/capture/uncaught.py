"""Records the exception that ends a process, so that a job's summary can tell it from those that follow."""

from __future__ import annotations

import contextlib
import os
import sys
from types import TracebackType
from typing import Any

import msgspec

from rollcage import _stdlib, _torch
from rollcage.capture import profiles, resources, stacks
from rollcage.records import events, log, loop_exceptions
from rollcage.records.incident import WorkerError
from rollcage.records.store import default_directory

_recording_in = 0
"""This is the pid of the process that has called `record_at_exit`."""


def hook_interpreter() -> None:
    """Record uncaught exceptions in this process, and prepare its `multiprocessing` children for `record_at_exit`."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):
            _record(error)
        previous(kind, error, traceback)

    sys.excepthook = hook
    _stdlib.call_in_new_processes(_record_errors_of_run)


def record_at_exit() -> None:
    """Record an uncaught exception in a rank that `multiprocessing` started, where `sys.excepthook` is not called."""
    global _recording_in
    _recording_in = os.getpid()


def _record_errors_of_run(process: Any) -> None:
    """Wrap the `run` of a process that is starting. Since Python 3.12.4, its exception is gone before any exit hook."""
    real, is_instance_attribute = process.run, "run" in vars(process)

    def run() -> None:
        del process.run  # The user's code may pickle the process, through a method that is a collate_fn.
        if is_instance_attribute:
            process.run = real
        try:
            real()
        except BaseException as error:
            if _recording_in == os.getpid():
                # torch.multiprocessing.spawn catches the exception, and exits from its handler.
                _record(error.__context__ if isinstance(error, SystemExit) and error.code else error)
            raise

    process.run = run


def _record(error: BaseException | None) -> None:
    if isinstance(error, Exception) and not (isinstance(error, WorkerError) and error.incident is not None):
        with contextlib.suppress(Exception):
            # A loader has made the incident already, also if a framework has raised its own exception from that one.
            if known := next(filter(None, map(loop_exceptions.incident_id, [error, *stacks.causes_of(error)])), None):
                loop_exceptions.store_latest()
                events.tell("uncaught", id=known)
                return
            incident = stacks.failure_of(error, "main", None).incident(rank=_torch.rank())
            incident = msgspec.structs.replace(incident, resources=resources.of_this_process())
            if log.keep(incident):
                log.annotate(profiles.with_profile(incident, default_directory()))
