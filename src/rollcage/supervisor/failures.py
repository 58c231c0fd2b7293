"""Makes a Failure from what a dead process has left behind. A stray write may have damaged any of that."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import msgspec

from rollcage.capture import evidence, fork_threads, handler
from rollcage.capture.deadlock import Proof
from rollcage.capture.fork_threads import ThreadAtFork
from rollcage.capture.report import Report
from rollcage.capture.resources import MemoryHistory
from rollcage.records import log, words
from rollcage.records.failure import Failure
from rollcage.records.incident import Deadlock
from rollcage.records.streams import RecordPlace
from rollcage.supervisor.launcher import UNKNOWN_STATUS
from rollcage.worker.record_marks import ONLY_A_NAME
from rollcage.worker.status_page import StatusPage

_GARBLED = "(rollcage ended it: it wrote nonsense to its socket, as code does that uses a descriptor after closing it.)"


def with_manner(failure: Failure, code: int | None, status_page: StatusPage, garbled: bool) -> Failure:
    """Return the failure with the kind, signal and exit code that the process's exit status stands for."""
    # The status was lost with the worker's parent, but the report of a crash has the signal too.
    if code == UNKNOWN_STATUS:
        code = None
        with contextlib.suppress(Exception):
            if (number := Report(status_page.dump()).numbers.get("signal", 0)) in handler.CRASH_SIGNALS:
                code = -number
    if code is not None and -code in handler.CRASH_SIGNALS:
        return dataclasses.replace(failure, kind="crash", signal=words.signal_name(-code))
    if garbled:  # This gives the same failure each time, whether or not our signal ended the process.
        return dataclasses.replace(failure, kind="exit", message=f"{failure.message}\n{_GARBLED}".strip())
    if code is not None and code >= 0:
        return dataclasses.replace(failure, kind="exit", exit_code=code)
    return dataclasses.replace(failure, kind="killed", signal=None if code is None else words.signal_name(-code))


def with_evidence(failure: Failure, written: Report, memory: MemoryHistory, blocked_on: str | None) -> Failure:
    """Return the failure with the evidence from the crash report and from the history of its memory."""
    message, said = failure.message, written.text("message").strip()
    found = evidence.gather(written, whole_stack=False)
    found = msgspec.structs.replace(
        found, memory_history=memory.points, resources=found.resources | memory.at_death(), blocked_on=blocked_on
    )
    return dataclasses.replace(
        failure, message=message if said in message else f"{message}\n{said}".strip(), evidence=found
    )


def with_deadlock(failure: Failure, proof: Proof, threads_at_fork: Sequence[ThreadAtFork]) -> Failure:
    """Return the hang as a deadlock, with the lock's library and the thread that held it, where those are known."""
    seen, holder = failure.evidence, None
    with log.guarded("find the thread that held a lock"):
        if threads_at_fork and (proof.owner is not None or seen.library is None):
            holder = fork_threads.holder_of(threads_at_fork, proof.owner, seen.python_stack)
    # A lock of Python's belongs to the module that takes it.
    modules = [frame.file for frame in seen.python_stack if not (frame.file or "").endswith("/threading.py")]
    library = seen.library or proof.library or next(reversed(modules), None)
    deadlock = Deadlock(threads=proof.threads, library=library, holder=holder)
    return dataclasses.replace(failure, evidence=msgspec.structs.replace(seen, deadlock=deadlock))


def with_record(failure: Failure, place: RecordPlace | None) -> Failure:
    """Return the failure with the record of a stream that was in hand. Another thread fetches at any stage."""
    if place is None:
        return failure
    if place.step == ONLY_A_NAME:
        return dataclasses.replace(failure, sample_name=place.name)
    return dataclasses.replace(failure, record=place, sample_name=place.name or None, stage="fetch")
