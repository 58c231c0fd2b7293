"""Tests whether /dev/shm was full.

torch suggests this after every SIGBUS, so its suggestion is ignored. The space must have been seen to be used up.
"""

from __future__ import annotations

import math
import re

from rollcage.diagnose.context import FailureContext
from rollcage.diagnose.runner import TrialRunner, Untested
from rollcage.records import words
from rollcage.records.verdict import Verdict

NAME, RANK = "shared-memory", 10

_NO_SPACE = re.compile(
    r"(/dev/shm|</torch_|shared memory).*No space left|No space left.*/dev/shm"
    r"|unable to allocate shared memory\(shm\) for file",  # Some versions of torch go on with a stale errno.
    re.DOTALL,
)


def suggests(context: FailureContext) -> bool:
    incident = context.incident
    touched = incident.signal == "SIGBUS" and (incident.fault_file or "").startswith("/dev/shm/")
    return touched or _NO_SPACE.search(context.last_error) is not None


def examine(runner: TrialRunner) -> Verdict | str:
    incident = runner.context.incident
    size, free = (incident.resources.get(f"dev_shm_{name}_bytes") for name in ("size", "free"))
    if size is None or free is None:
        raise Untested("the use of /dev/shm was not recorded")
    use = f"/dev/shm had {words.size(free)} free of {words.size(size)}."
    refused = _NO_SPACE.search(runner.context.last_error) is not None
    if free > size // 10 and (not refused or incident.kind == "crash"):
        return use
    seen = "It was refused space there." if refused else f"It died touching {incident.fault_file}."
    wanted = f"{max(2, math.ceil(4 * size / (1 << 30)))}g"
    return Verdict(
        cause=NAME,
        culprits=[],
        confidence="proven" if free <= (size // 4 if refused else 1 << 16) else "likely",
        summary=f"/dev/shm, which holds only {words.size(size)}, was full.",
        evidence=[use, seen],
        fix=f"Enlarge it (docker run --shm-size={wanted}; in Kubernetes an emptyDir with medium Memory), or have "
        f"{runner.context.line} keep less there. rollcage's own loader needs none of it.",
    )
