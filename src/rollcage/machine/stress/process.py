"""Runs one stress process, pinned to a CPU. It notes each step in shared memory, to show where it died."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
import signal
import time
from dataclasses import dataclass

from rollcage.machine.stress import work
from rollcage.records.words import signal_name

PASSED, WRONG, CRASHED, STOPPED, UNABLE = "passed", "wrong", "crashed", "stopped", "unable"

_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP}
_NOTE_BYTES = 256


@dataclass(frozen=True)
class Outcome:
    """Says how the stress process on one CPU ended."""

    cpu: int
    kind: str
    detail: str = ""


class StressProcess:
    """Forks a process that does the stress work on one CPU, and collects its outcome."""

    def __init__(self, cpu: int, seconds: float, memory: int, with_numpy: bool) -> None:
        """Start the process. The caller must have no other thread, because this forks. Raises OSError."""
        self.cpu = cpu
        self._notes = mmap.mmap(-1, _NOTE_BYTES)
        parent = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._work(parent, seconds, memory, with_numpy)
                self._note(PASSED)
            except work.Wrong as wrong:
                self._note(WRONG, str(wrong))
            except Exception as error:
                self._note(UNABLE, f"{type(error).__name__}: {error}")
            finally:
                os._exit(0)

    def _note(self, kind: str, detail: str = "") -> None:
        self._notes[:] = f"{kind} {detail}".encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES)

    def _work(self, parent: int, seconds: float, memory: int, with_numpy: bool) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # If memory runs out after all, the kernel kills this process before any job.
        os.sched_setaffinity(0, {self.cpu})
        steps = {"matrix products": work.matrices()} if with_numpy else {}
        patterns = work.Memory(memory)
        steps |= {"memory patterns": patterns, "hashing": work.hashing(), "forking": work.forking()}
        deadline = time.monotonic() + seconds
        while os.getppid() == parent:
            for name, step in steps.items():
                self._note("at", name)
                step()
            if time.monotonic() >= deadline:
                break
        self._note("at", "memory patterns")
        patterns.finish()

    def outcome(self) -> Outcome | None:
        """Return how the process ended, or None while it runs."""
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if not pid:
            return None
        self._pid = 0
        kind, _, detail = self._notes[:].decode(errors="replace").strip(" \0").partition(" ")
        if (code := os.waitstatus_to_exitcode(status)) < 0:
            ending = f"{signal_name(-code)} during {detail if kind == 'at' else 'its start'}"
            return Outcome(self.cpu, CRASHED if -code in _CRASHES else STOPPED, ending)
        if kind in (PASSED, WRONG, UNABLE):
            return Outcome(self.cpu, kind, detail)
        return Outcome(self.cpu, UNABLE, f"it exited with status {code}")

    def kill(self) -> None:
        """Kill the process without waiting for it, because a process on a stuck CPU may never end."""
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
