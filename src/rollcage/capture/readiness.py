"""Tells `rollcage doctor` how much of a crash could be captured on this machine."""

from __future__ import annotations

import shutil
from collections.abc import Iterator

from rollcage.capture import cores, handler
from rollcage.records.profile import NOTE, WARNING, CheckResult


def findings() -> Iterator[CheckResult | str]:
    """Yield a result for each problem, or a string for a check that could not be made."""
    if not handler.is_built():
        seen = "rollcage was installed without a C compiler, so a crash will have no native frames, locals or core."
        yield CheckResult(WARNING, "capture", seen, "Install gcc, and then rollcage again with pip's --no-cache-dir.")
    try:
        traceable = cores.can_trace()
    except OSError as error:
        yield f"ptrace and cores: no process could be started ({error.strerror})."
        return
    if not traceable:
        seen = "ptrace is forbidden here, so a crash's report may lack locals and other threads' native frames."
        yield CheckResult(
            NOTE, "ptrace", seen, "docker run --cap-add SYS_PTRACE, or sudo sysctl kernel.yama.ptrace_scope=1"
        )
    if (obstacle := cores.obstacle_here()) and not (traceable and shutil.which("gdb")):
        seen = f"`rollcage run --core` cannot get a core: {obstacle}, and gdb cannot take one instead."
        yield CheckResult(NOTE, "cores", seen, "Install gdb." if traceable else "Allow ptrace, and install gdb.")
