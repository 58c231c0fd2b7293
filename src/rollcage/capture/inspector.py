"""The process that looks at a crashed or hung one from outside. Its standard input is the report.

For a worker it only adds the snapshot to the report, which the training process then reads. Any other
process has nobody to speak for it, so the inspector stores and prints the incident as well.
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
"""A stack this deep has overflowed, and pystack would spend seconds on its native frames."""


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    written = report.Report(report.read(0))
    purpose, pid = (sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else ("crashed", os.getppid())
    taken = snapshot.glance(pid) if purpose == "slow" else snapshot.take(pid, native=len(written.frames) < _DEEP)
    if purpose == "crashed":
        cores.restore_folder()
        taken.core = cores.take_from_held(pid)
    report.append(0, "snapshot", json.dumps(msgspec.to_builtins(taken)))
    if "own_incident" in written:
        from rollcage.capture import own_crash

        own_crash.publish(report.Report(report.read(0)))
    if purpose == "crashed":  # Last, as deleting a large file may use up the time for which the process is held.
        cores.make_room(pid)


def inspect_worker(purpose: Literal["slow", "hung"], pid: int, notes: int) -> None:
    """Add a snapshot of a live worker to its notes."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = [*handler.inspector_command(), purpose, str(pid)]
        subprocess.run(command, stdin=notes, capture_output=True, timeout=snapshot.SECONDS + 3)
