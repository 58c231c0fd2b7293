"""Gets core dumps for gdb, without root and without changing the machine's settings.

There are two routes. With "kernel", the kernel writes the core. With "held", the crash handler keeps the process alive
while gdb writes one. `rollcage run --core` chooses the route and passes it on in ROLLCAGE_CORE, followed by a colon and
the start of a path, to which the crashing process's pid is added.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from rollcage.capture import handler

VARIABLE = "ROLLCAGE_CORE"
MOST_PER_JOB = 10

_CAN_TRACE = """
import ctypes, os, sys
libc = ctypes.CDLL(None)
libc.prctl(0x59616D61, os.getpid(), 0, 0, 0)  # PR_SET_PTRACER
if not (child := os.fork()):
    os._exit(libc.ptrace(0x4206, os.getppid(), 0, 0) != 0)  # PTRACE_SEIZE
sys.exit(os.waitpid(child, 0)[1] != 0)
"""


class NoCore(Exception):
    """No core can be had by either route. The message says why."""


def _pattern() -> str:
    """Return the pattern by which the kernel names cores, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        pattern = os.fsdecode(Path("/proc/sys/kernel/core_pattern").read_bytes()).removesuffix("\n")
        return with_pid_suffix(pattern, Path("/proc/sys/kernel/core_uses_pid").read_text().strip() != "0")
    return ""


def with_pid_suffix(pattern: str, uses_pid: bool) -> str:
    """Return the one pattern that has the effect of both `core_pattern` and `core_uses_pid`."""
    if not (pattern and uses_pid) or _has_pid(pattern):
        return pattern
    # The kernel drops a lone % at the end.
    return re.sub("%(.?)", lambda found: found[0] if found[1] else "", pattern) + ".%p"


def _has_pid(pattern: str) -> bool:
    return "p" in re.findall("%(.)", pattern)


def kernel_obstacle(pattern: str, hard_limit: int) -> str | None:
    """Return why the kernel cannot write a usable core with these settings, or None if it can."""
    folder = os.path.dirname(pattern)
    if pattern.startswith(("|", "@")):
        return "core_pattern hands cores to another program"
    if not pattern:
        return "core_pattern is empty"
    if hard_limit != resource.RLIM_INFINITY:  # Any limit may cut a core short, and gdb cannot use that.
        return f"the hard limit on their size is {hard_limit:,} bytes (ulimit -Hc)"
    if folder and not (os.path.isabs(folder) and os.access(folder, os.W_OK | os.X_OK)):
        return f"core_pattern points into {folder}, where we cannot write"
    if folder and not _has_pid(pattern):  # A core would replace the last, or be mistaken for another process's.
        return f"core_pattern puts all cores in {folder} without their pids"
    return None


def obstacle_here() -> str | None:
    """Return why this machine's kernel cannot write a usable core, or None if it can."""
    return kernel_obstacle(_pattern(), resource.getrlimit(resource.RLIMIT_CORE)[1])


def can_trace() -> bool:
    """Return whether a child process may attach to its parent with ptrace, as the inspector and gdb do."""
    return not subprocess.run([sys.executable, "-I", "-S", "-c", _CAN_TRACE], capture_output=True).returncode


def choose_route(folder: Path, job: str) -> str:
    """Return the value for ROLLCAGE_CORE, or raise NoCore."""
    if not handler.is_built():
        raise NoCore("rollcage was installed without a C compiler. Install one, and then rollcage again")
    route = "kernel"
    if obstacle := obstacle_here():
        route = "held"
        if not shutil.which("gdb"):
            raise NoCore(f"{obstacle}, and gdb is not installed to take one instead. Install gdb")
        if not can_trace():
            raise NoCore(f"{obstacle}, and ptrace is forbidden. In Docker, add --cap-add SYS_PTRACE")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise NoCore(f"{folder} cannot be made: {error.strerror}. Set ROLLCAGE_DIR") from None
    return f"{route}:{folder / job}-"


def _path_start() -> str:
    """Return how the path of each of this job's cores begins, or "" if the job keeps none."""
    return os.environ.get(VARIABLE, "").partition(":")[2]


def kernel_core(pid: int) -> str:
    """Return where the kernel has put or will put the core, with `*` for what cannot be known beforehand."""
    name = re.sub("%(.?)", lambda found: {"p": str(pid), "%": "%"}.get(found[1], "*"), _pattern())
    path = os.path.join(_path_start() + str(pid), name)
    with contextlib.suppress(OSError):
        return max(glob.glob("*".join(map(glob.escape, path.split("*")))), key=os.path.getmtime, default=path)
    return path


def restore_folder() -> None:
    """Make the folder for cores again, since the user may have deleted it to free space during the job."""
    if start := _path_start():
        with contextlib.suppress(OSError):
            Path(start).parent.mkdir(mode=0o700, parents=True, exist_ok=True)


def make_room(pid: int) -> None:
    """Delete this job's oldest cores, except its first, so that with that of `pid` it has at most MOST_PER_JOB."""
    if not (start := _path_start()):
        return
    found = []
    for path in map(Path, glob.glob(glob.escape(start) + "*")):
        if (ours := re.fullmatch(r"(\d+)(\.core)?", path.name.removeprefix(Path(start).name))) and int(ours[1]) != pid:
            with contextlib.suppress(OSError):  # Another rank may be deleting cores too.
                found.append((path.stat().st_mtime, path, path.is_file() or bool(os.listdir(path))))
    found.sort()
    first = next((path for _, path, has_core in found if has_core), None)
    later = [path for _, path, _ in found if path != first]
    for path in later[: -(MOST_PER_JOB - 2)]:
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def take_from_held(pid: int) -> str | None:
    """On the "held" route, have gdb write a core of the process, and return its path. Otherwise return None."""
    route, _, start = os.environ.get(VARIABLE, "").partition(":")
    if route != "held":
        return None
    path = Path(f"{start}{pid}.core")
    command = ["gdb", "-nx", "-batch", "--readnever", "-iex", "set auto-solib-add off", "-p", str(pid)]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(
            [*command, "-ex", f"gcore {path.name}"],
            cwd=path.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=handler.HOLD_FOR_CORE_SECONDS - 30,
            umask=0o077,
        )
        return str(path) if path.exists() else None
    return None
