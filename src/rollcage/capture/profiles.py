"""Adds the machine's profile to the incident of a process that is ending.

Another process makes the profile, within a time limit. This one may be out of memory or descriptors, and other ranks
are waiting for it to end.
"""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
from pathlib import Path

import msgspec

from rollcage.capture import handler
from rollcage.records.incident import Incident, to_plain

_SECONDS = 4


def with_profile(incident: Incident, store: Path) -> Incident:
    """Return the incident with the id of a newly stored profile, or unchanged if none could be made."""
    output = b""
    with contextlib.suppress(OSError):
        command = [*handler.inspector_command("rollcage.machine.stored_profile"), str(store)]
        try:
            text = json.dumps(to_plain(incident)).encode()
            output = subprocess.run(command, input=text, capture_output=True, timeout=_SECONDS).stdout
        except subprocess.TimeoutExpired as late:  # The id is printed before the slow hashing of libraries begins.
            output = late.stdout or b""
    found = re.search(rb"^[0-9a-f]{12}$", output, re.MULTILINE)
    return msgspec.structs.replace(incident, profile=found[0].decode()) if found else incident
