"""Runs as a separate process, the inspector, which looks at a crashed or hung process from outside.

Its standard input is the report. For a worker it only adds a snapshot to the report, which the training process then
reads. No other process would report the crash of anything else, so there it also stores and prints the incident.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Literal

import msgspec

from rollcage.capture import cores, handler, report, snapshot

_DEEP = 390
"""A stack with this many frames has overflowed, and pystack would spend seconds on its native frames."""


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    written = report.Report(report.read(0))
    purpose, pid = (sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else ("crashed", os.getppid())
    taken = (
        snapshot.take_without_stopping(pid)
        if purpose == "slow"
        else snapshot.take(pid, native=len(written.frames) < _DEEP)
    )
    if purpose == "crashed":
        cores.restore_folder()
        taken.core = cores.take_from_held(pid)
    report.append(0, "snapshot", json.dumps(msgspec.to_builtins(taken)))
    if "own_incident" in written:
        from rollcage.capture import own_crash

        own_crash.publish(report.Report(report.read(0)))
    # This comes last, as deleting a large file may use up the time for which the crashed process waits.
    if purpose == "crashed":
        cores.make_room(pid)


def inspect_worker(purpose: Literal["slow", "hung"], pid: int, status_page: int) -> None:
    """Add a snapshot of a running worker to the report that follows its status page."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = [*handler.inspector_command(), purpose, str(pid)]
        subprocess.run(command, stdin=status_page, capture_output=True, timeout=snapshot.SECONDS + 3)
