"""Runs a command so that its signals, its terminal and its exit behave as they would without rollcage.

The command stays in our process group and session. A signal that is sent to us alone is passed on. One that a terminal
or a scheduler sends to the whole group or job has reached the command already, and passing it on would deliver it
twice. Nothing in a signal says which it was. So an idle process runs beside us with all signals blocked, and any signal
that is pending there was sent to everyone.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT, signal.SIGSTOP}
_WATCHED = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL}
_BROADCAST_SECONDS = 0.05
"""We wait this long for a signal to reach the idle process, as a scheduler may signal a job's processes one by one."""


@dataclass(frozen=True)
class Ending:
    """Says how the command ended."""

    pid: int
    status: int
    """The status is negative if a signal ended the command."""
    interrupted: bool
    """This is true if someone asked the job to stop."""


def inherited_environment() -> dict[str, str]:
    """Return our environment without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    return environment


class _GroupSignalProbe:
    """Keeps an idle process in our group, to tell whether a signal was sent to the whole group."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes]:
        # The process inherits our blocked signals. It ends when its input closes, which also happens if we are killed.
        command = ["cat"] if shutil.which("cat") else [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _pending(self) -> set[int]:
        with contextlib.suppress(OSError):
            if found := re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{self._process.pid}/status").read_text()):
                return {number for number in range(1, signal.NSIG) if int(found[1], 16) >> (number - 1) & 1}
        return set()

    def also_got(self, number: int) -> bool:
        """Return whether the idle process got this signal too."""
        if number not in self._seen and number not in self._pending():
            time.sleep(_BROADCAST_SECONDS)
        if number in (pending := self._pending()):
            self._seen |= pending
            # A pending signal cannot be cleared from outside, so the process is replaced.
            with contextlib.suppress(OSError):
                fresh = self._start()
                self.close()
                self._process = fresh
        found = number in self._seen
        self._seen.discard(number)
        return found

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def run(command: Sequence[str], environment: dict[str, str], tick: Callable[[], None]) -> Ending:
    """Wait for the command, calling `tick` several times a second. Raises OSError if it cannot start."""
    ignoring_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) is signal.SIG_IGN
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # SIGKILL is the one signal that we cannot pass on.
        if ignoring_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with contextlib.closing(_GroupSignalProbe()) as probe:
        start = functools.partial(subprocess.Popen, env=environment, close_fds=False, preexec_fn=prepare)
        try:
            child = start(command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            child = start(["/bin/sh", "-c", 'exec "$@"', "sh", *command])  # The command is a script without a #! line.
        interrupted = False
        while (status := _reap(child.pid)) is None:
            info = signal.sigtimedwait(_WATCHED, 0.1)
            with contextlib.suppress(Exception):  # An exception here would end us, and so the job.
                tick()
            if info is None or info.si_signo in (signal.SIGCHLD, signal.SIGPIPE):
                continue
            interrupted |= info.si_signo in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
            resized = info.si_signo == signal.SIGWINCH and info.si_code == _SI_KERNEL
            with contextlib.suppress(OSError):  # A command that has become another user may be out of our reach.
                if not resized and not probe.also_got(info.si_signo):
                    os.kill(child.pid, info.si_signo)
                elif os.getpgid(child.pid) != os.getpgrp():  # The command has left our group, as `timeout` does.
                    os.killpg(os.getpgid(child.pid), info.si_signo)
        child.returncode = status
    return Ending(child.pid, status, interrupted)


def _reap(pid: int) -> int | None:
    """Return the command's status once it has ended.

    Also reap the orphans that a container's first process inherits.
    """
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def end_like(status: int) -> NoReturn:
    """Exit with the command's status, or die of its signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)  # A container's first process survives this, and exits below.
    sys.exit(128 - status if status < 0 else status)
