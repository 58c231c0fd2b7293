"""Sends events from the processes of a job to `rollcage run`, which makes its summary from them.

Each event is a line appended to a temporary file, so that the summary does not depend on the store.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any

from rollcage.records import messages, shared_files
from rollcage.records.incident import Incident
from rollcage.records.keys import plain

VARIABLE = "ROLLCAGE_EVENTS"


def tell(event: str, **fields: Any) -> bool:
    """Append an event to the job's event file, and return whether there is such a file to write to."""
    line = json.dumps({"event": event, "pid": os.getpid(), "at": time.time(), **fields}) + "\n"
    with contextlib.suppress(OSError, KeyError):
        descriptor = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        try:
            os.write(descriptor, line.encode())
        finally:
            os.close(descriptor)
        return True
    return False


def tell_of(incident: Incident, stored: bool, own: bool = False) -> None:
    """Send an incident to `rollcage run`. `own` means that a worker reports its own death and will not be replaced."""
    if VARIABLE in os.environ:
        tell(
            "incident",
            **{
                name: getattr(incident, name)
                for name in ("id", "time", "pid", "rank", "worker", "kind", "action", "stage")
            },
            stored=stored,
            own=own,
            bad_samples=messages.count_left_out(incident),
            from_file=[file, plain(incident.bad_samples[0])] if (file := shared_files.file_of(incident)) else None,
            headline=messages.headline(incident),
            message=incident.message[:500],
            text=messages.describe(incident, stored),
        )
