"""Installs the crash handler, which is handler.c, in this process.

Every Python process of a job imports this module as it starts, so it must import nothing slow.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import sys

from rollcage import _stdlib
from rollcage.capture import INSPECTOR_OPTION

_signals = _stdlib.light_signal_module()

CRASH_SIGNALS: frozenset[int] = frozenset(
    getattr(_signals, name) for name in ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS")
)
REPORT_SIGNAL: int = _signals.SIGRTMAX - 5
"""This signal asks a hung worker, which is about to be killed, for a report of where it is.

It is not SIGRTMAX - 2, which a JVM uses to interrupt its threads' I/O. handler.c pauses threads with SIGRTMAX - 4.
"""
HOLD_SECONDS = 20
"""A crashed process waits at most this long for the inspector, as torchrun sends SIGKILL 30 s after its SIGTERM."""
HOLD_FOR_CORE_SECONDS = 300

_PYTHON_SIGNAL: int = _signals.SIGRTMAX - 6
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ONLY_REPORT = ("_raylet", "libtorch", "libc10", "libucs", "libopen-pal", "libmpi", "libglog")
"""Signal handlers in these files end the process. Any other may recover, as a JVM's does, so it is left in place."""


class _Settings(ctypes.Structure):
    """Mirrors `rollcage_settings` in handler.c, where the fields are described."""

    _fields_ = (
        ("report", ctypes.c_int),
        ("worker", ctypes.c_int),
        ("python_signal", ctypes.c_int),
        ("hold_seconds", ctypes.c_int),
        ("family", ctypes.c_int),
        ("loading_thread", ctypes.c_int),
        ("position", ctypes.c_int),
        ("batch", ctypes.c_int),
        ("inspector", ctypes.c_char_p * 8),
        ("core_folder", ctypes.c_char * 2048),
        ("context", ctypes.c_char * 8192),
        ("keys", ctypes.c_char * (1 << 20)),
        ("random", ctypes.c_char * 12288),
        ("explain", ctypes.c_void_p),
    )


try:
    _library: ctypes.CDLL | None = ctypes.CDLL(os.path.join(_FOLDER, "_handler.abi3.so"))
except OSError:
    _library = None
if _library is not None:
    _library.rollcage_handled_by.restype = ctypes.c_char_p
settings = _Settings() if _library is None else _Settings.in_dll(_library, "rollcage_settings")
_covering_threads = False


def is_built() -> bool:
    """Return whether handler.c was compiled when rollcage was installed."""
    return _library is not None


def inspector_command(module: str = "rollcage.capture.inspector") -> list[str]:
    """Return the command that runs the module's `main` in a helper process."""
    home = os.path.dirname(os.path.dirname(_FOLDER))
    path = f"sys.path[:] = [*filter(None, sys.path), {home!r}]"  # This leaves out the working directory.
    code = f"import sys; {path}; from {module} import main; main()"
    return [sys.executable, "-X", INSPECTOR_OPTION, "-c", code]


def arm() -> None:
    """Install the handler, so that a crash of this process is stored as an incident.

    It is safe to call this again, which takes the signals back from libraries that have taken them since.
    """
    if _library is None:
        if not faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=True)
        return
    first = not settings.python_signal
    if first:
        # Only the number is chosen now. The file is opened at the crash, so we use no descriptor until then.
        _configure(report=min(os.sysconf("SC_OPEN_MAX"), 256) - 1)
    # A faulthandler that was enabled after us passes the signal back to us, so taking it over would make a loop.
    replaceable = (*_ONLY_REPORT, "python", "libpython") if first else _ONLY_REPORT
    for number in CRASH_SIGNALS:
        holder = _library.rollcage_handled_by(number)
        name = os.path.basename(os.fsdecode(holder or b""))
        if (
            holder is not None
            and (not name or name.startswith(replaceable))
            and not callable(_signals.getsignal(number))
        ):
            _library.rollcage_catch(number)
    _library.rollcage_cover_thread()


def arm_worker(status_page: int, parent: int, is_trial: bool) -> None:
    """Make a worker write its crash report after its status page, for the training process to read.

    A trial needs no evidence, so it only drops the handlers that it has inherited.
    """
    import signal

    # Handlers inherited through fork would write to the parent's files, or run its shutdown code.
    faulthandler.disable()
    for number in (signal.SIGTERM, REPORT_SIGNAL):
        faulthandler.unregister(number)
    for number in (*CRASH_SIGNALS, signal.SIGTERM, REPORT_SIGNAL):
        signal.signal(number, signal.SIG_DFL)
    settings.worker, settings.family, settings.loading_thread = os.getpid(), parent, 0
    if is_trial:
        leave_no_core()
        return
    faulthandler.register(signal.SIGTERM, status_page, all_threads=True, chain=True)
    # A child of the worker must not write to the worker's status page.
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
    if _library is None:
        faulthandler.enable(status_page, all_threads=True)
        faulthandler.register(REPORT_SIGNAL, status_page, all_threads=True)
        return
    _configure(report=status_page)
    _library.rollcage_report_on(REPORT_SIGNAL, parent)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            _library.rollcage_note_sender_of(int(number))
    arm()
    cover_new_threads()


def report_in_trial(status_page: int) -> None:
    """Make a trial write a crash report after all. It has both stacks, but there is no snapshot and no core."""
    _configure(report=status_page)
    settings.inspector, settings.core_folder = (ctypes.c_char_p * 8)(), b""
    arm()


def leave_no_core() -> None:
    """Keep the kernel from writing a core of this process, which is expected to crash.

    The limit is 1 byte and not 0, because the kernel ignores any other limit where `core_pattern` pipes cores to a
    program such as apport. The hard limit stays, so that code which raises the limit runs as it does in a worker.
    """
    import resource

    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if hard else 0, hard))


def ask_for_report(pid: int) -> None:
    """Ask a hung worker for a report.

    This uses `sigqueue`, as the signal ends a worker if anyone sends it by `kill`.
    """
    ctypes.CDLL(None).sigqueue(pid, REPORT_SIGNAL, ctypes.c_void_p())


def _configure(report: int) -> None:
    """Tell faulthandler and handler.c which descriptor to write to, and how to get a core and start the inspector."""
    faulthandler.register(_PYTHON_SIGNAL, report, all_threads=True)
    settings.report, settings.python_signal = report, _PYTHON_SIGNAL
    route, _, folder = os.environ.get("ROLLCAGE_CORE", "").partition(":")
    settings.core_folder = os.fsencode(folder)[:2047] if route == "kernel" else b""
    settings.hold_seconds = HOLD_FOR_CORE_SECONDS if route == "held" else HOLD_SECONDS
    if sys.executable and not getattr(sys, "frozen", False):
        settings.inspector = (ctypes.c_char_p * 8)(*map(os.fsencode, inspector_command()))


def cover_new_threads() -> None:
    """Have each Python thread started from now on report a stack overflow too."""
    global _covering_threads
    if _library is None or _covering_threads:
        return
    _covering_threads = True
    _stdlib.call_in_new_threads(_library.rollcage_cover_thread)
