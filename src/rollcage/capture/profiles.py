"""The machine's profile for the incident of a process that is ending.

Another process makes it, within a time limit: this one may be out of memory or descriptors, and other ranks
are waiting to hear of its end.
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
    output = b""
    with contextlib.suppress(OSError):
        command = [*handler.inspector_command("rollcage.machine.stored_profile"), str(store)]
        try:
            text = json.dumps(to_plain(incident)).encode()
            output = subprocess.run(command, input=text, capture_output=True, timeout=_SECONDS).stdout
        except subprocess.TimeoutExpired as late:  # The id comes before the hashing.
            output = late.stdout or b""
    found = re.search(rb"^[0-9a-f]{12}$", output, re.MULTILINE)
    return msgspec.structs.replace(incident, profile=found[0].decode()) if found else incident
