"""Puts incidents into plain text: what happened, to which data, what was done, and what to do next."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import sys
from collections.abc import Sequence

from rollcage.records.incident import Deadlock, Evidence, Frame, Incident
from rollcage.records.verdict import verdict_lines, verdict_title
from rollcage.records.words import counted, printable, samples

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
PASS_ON_CALLS = ("_ctypes", "libffi")
"""The libraries whose names begin like this only pass on the user's calls."""
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib(?:64)?/python3\.\d+t?)/|<frozen ")
_VERBS = {"crash": "crashed", "hang": "hung", "killed": "was killed", "exit": "exited", "exception": "raised"}
_PLACES = {
    "init": "while starting",
    "fetch": "while fetching",
    "collate": "while collating",
    "send": "while sending",
    "idle": "while idle",
}


def verb(kind: str) -> str:
    return _VERBS.get(kind, "failed")


def manner(incident: Incident) -> str:
    """Say how the process failed, as in "crashed (SIGSEGV)"."""
    if incident.kind == "exception":
        return f"raised {incident.message.partition(':')[0]}"
    if incident.deadlock is not None:
        return "deadlocked"
    if incident.signal:
        return f"{verb(incident.kind)} ({incident.signal})"
    if incident.exit_code is not None:
        return f"{verb(incident.kind)} (status {incident.exit_code})"
    return "ended (status unknown)" if incident.kind == "killed" else verb(incident.kind)


def cause(incident: Incident) -> str:
    """Say how and where a sample failed, as in "crashed (SIGSEGV) in libcodec.so, from data.py:31".

    Samples that fail in the same way get the same text.
    """
    frame = users_frame(incident)
    library = f" in {os.path.basename(incident.library)}" if incident.library else ""
    line = frame and file_name(frame.file) + (f":{frame.line}" if incident.kind != "hang" else "")
    stage = "" if incident.stage in ("fetch", "main") else f" {_PLACES.get(incident.stage)}"
    return f"{manner(incident)}{stage}{library}" + (f", from {line}" if line else "")


def subject(incident: Incident) -> str:
    """Name the data that was at fault or in flight, as in "sample 7, path='a.jpg'". Return "" if there was none."""
    damaged_earlier = incident.verdict is not None and incident.verdict.cause == "delayed-corruption"
    keys = incident.samples if damaged_earlier else incident.bad_samples or incident.samples
    if keys:
        return samples(keys) + (f", {incident.sample_name}" if incident.sample_name and len(keys) == 1 else "")
    return "" if incident.batch is None else ", ".join(filter(None, [f"batch {incident.batch}", incident.sample_name]))


def count_left_out(incident: Incident) -> int:
    """Return how many samples the incident blames. A stream's record has no key to be listed by."""
    is_record = incident.action in ("skipped", "replaced") and not incident.samples
    return len(incident.bad_samples) or int(is_record)


def who(incident: Incident) -> str:
    """Name the process that failed, as in "worker 1 of rank 3"."""
    if incident.worker is None:
        return f"process {incident.pid}" if incident.rank is None else f"rank {incident.rank}"
    return f"worker {incident.worker}" + ("" if incident.rank is None else f" of rank {incident.rank}")


def headline(incident: Incident) -> str:
    """Return the first line of a message, such as "worker 1 crashed (SIGSEGV) on sample 7"."""
    data, place = subject(incident), _PLACES.get(incident.stage, "")
    if data and (incident.stage == "fetch" or not place):
        place = "on"
    elif incident.stage in ("init", "idle"):
        data = ""
    return printable(" ".join(filter(None, [who(incident), manner(incident), place, data])))


def is_users(frame: Frame) -> bool:
    """Return whether a frame is in the user's own code, and not in rollcage or an installed package."""
    file = frame.file or PACKAGE
    return not (file.startswith(PACKAGE) or _INSTALLED.match(file) or (file[0] != "/" and _is_cython_source(file)))


def users_frame(evidence: Evidence) -> Frame | None:
    """Return the innermost frame of the user's own code."""
    return next(filter(is_users, reversed(evidence.python_stack)), None)


def users_line(evidence: Evidence) -> str | None:
    """Return the line of the user's code that led to the failure, such as "data.py:31"."""
    frame = users_frame(evidence)
    return f"{file_name(frame.file)}:{frame.line}" if frame else None


def library_at_fault(evidence: Evidence) -> str | None:
    """Return the native library that failed, such as "libmasks.so" or "_imaging.so (pillow 11.0)"."""
    name = os.path.basename(evidence.library or "")
    if not name or name.startswith(PASS_ON_CALLS):
        return None
    return f"{name} ({evidence.package})" if evidence.package else name


@functools.lru_cache(256)
def _is_cython_source(file: str) -> bool:
    """Return whether a relative path is one that Cython has built into a library, such as "h5py/_selector.pyx".

    Cython also compiles files that end in ".py". Those are told by their folder, which is an installed package.
    """
    if os.path.exists(file):
        return False
    package, is_in_folder, _ = file.removeprefix("src/").partition("/")
    folders = (os.path.join(folder, package) for folder in sys.path if _INSTALLED.match(f"{folder}/"))
    return file.endswith((".pyx", ".pxd", ".pxi")) or (bool(is_in_folder) and any(map(os.path.isdir, folders)))


def file_name(path: str | None) -> str:
    """Return a short name for a source file, such as "data.py".

    The file of a notebook's cell is named by a hash, so in the kernel that ran the cell this returns a name such as
    "In[2]".
    """
    with contextlib.suppress(Exception):
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(path)[1])
    return os.path.basename(path or "")


def short_path(file: str) -> str:
    """Return the name of the user's own file, or the path of an installed one from its package on."""
    if file.startswith(PACKAGE):
        return "rollcage/" + file.removeprefix(PACKAGE)
    if is_users(Frame("", file)):
        return file_name(file)
    return _INSTALLED.sub("", file) if file.startswith("/") else file


def frame_line(frame: Frame) -> str:
    """Format a Python frame, as in "data.py:31 in __getitem__   frames = read(path)"."""
    file = short_path(frame.file or "?")
    place = file if frame.line is None else f"{file}:{frame.line}"
    return printable(f"{place} in {frame.function}" + (f"   {frame.source}" if frame.source else ""))


def stack_lines(stack: Sequence[Frame]) -> list[str]:
    """Format the innermost frame and, if that is a library's, the user's own line that led there."""
    own = next((frame for frame in reversed(stack) if is_users(frame)), None)
    lines = [f"in    {frame_line(stack[-1])}"] if stack and stack[-1] is not own else []
    return lines + ([f"from  {frame_line(own)}"] if own else [])


def short_function(name: str) -> str:
    """Remove the arguments and template parameters that make a C++ name fill a screen."""
    name = name.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", name)) != name:
        name = shorter
    return re.split("[<(]", name)[0].removeprefix("void ").strip()[:100] if name[:1] != "[" else name


def place_lines(incident: Incident) -> list[str]:
    """Say where a failure happened: in which library or else in which frame, and from which line of the user's."""
    lines = stack_lines(incident.python_stack)
    if incident.library is None:
        return lines
    package = f" ({incident.package})" if incident.package else ""
    function = short_function(incident.library_function or "")
    native = printable(f"in    {os.path.basename(incident.library)}{package}  {function}")
    return [native, *(line.replace("in    ", "from  ", 1) if line[:2] == "in" else line for line in lines[-1:])]


def deadlock_text(deadlock: Deadlock) -> str:
    """Say why the process could not wake, and who had its lock."""
    who = "Its only thread was" if deadlock.threads == 1 else f"All its {deadlock.threads} threads were"
    where = f" in {short_path(deadlock.library)}" if deadlock.library else ""
    held = f" At the fork, that lock was held by the training process's {deadlock.holder}." if deadlock.holder else ""
    return printable(f"{who} waiting{where} for another thread, with no time limit, so nothing could wake it.{held}")


def gdb_command(incident: Incident) -> str:
    core = "*".join(shlex.quote(part) if part else "" for part in (incident.core or "").split("*"))
    return f"gdb {shlex.quote(incident.executable or 'python')} {core}"


def describe(incident: Incident, stored: bool = True) -> str:
    """Return the message for the log and for WorkerError. It must make sense to a user who has no store."""
    said = [line for line in incident.message.splitlines() if line.strip()]
    said = said[:1] + said[1:][-1:] if incident.kind == "exception" else said[-2:]
    lines = place_lines(incident)
    if incident.fault_address:
        lines.append(printable(f"at    address {incident.fault_address}, {incident.fault_region}"))
    lines += [f"said  {printable(line.strip()[:300])}" for line in said]
    if incident.deadlock:
        lines.append(deadlock_text(incident.deadlock))
    if incident.difference:
        lines.append(printable(incident.difference))
    if incident.core:
        lines.append(printable(f"core  {gdb_command(incident)}"))
    if incident.missing and not incident.native_stack:
        lines.append(printable(f"({incident.missing})"))
    lines += map(printable, incident.explanation)
    if (verdict := incident.verdict) is not None:
        brief = verdict.same_as is not None and incident.action != "raised"
        lines += (
            [f"cause {verdict_title(verdict)}, as for {verdict.same_as}"] if brief else verdict_lines(verdict, lines)
        )
    if stored:
        lead = lines.pop() + "  " if incident.explanation and verdict is None else ""
        lines.append(f"{lead}Details: rollcage show {incident.id}")
    return "\n  ".join([headline(incident), *lines])


def signature(incident: Incident) -> tuple[object, ...]:
    """Return a value that is equal for incidents that are repeats of one another."""
    frame = incident.python_stack[-1] if incident.python_stack else None
    place = frame and (frame.file, frame.line)
    return incident.loader, manner(incident), incident.stage, incident.action, incident.library, place


def loop_totals(count: int, latest: str, incident_id: str | None) -> str:
    """Return the line on the exceptions that have reached the training loop, with the headline of the latest."""
    lead = "1 exception reached the training loop"
    if count > 1:
        lead = f"{count:,} exceptions reached the training loop. The last"
    return f"{lead}: {latest}" + (f"  Details: rollcage show {incident_id}" if incident_id else "")


def totals(deaths: int, seconds_lost: float, bad_samples: int, times_left_out: int, stored: bool) -> str:
    """Return the line that sums up the deaths and losses at the end of a job."""
    times = f" ({times_left_out:,} times in all)" if times_left_out > bad_samples else ""
    losses = f"{seconds_lost:.1f} s lost, {counted(bad_samples, 'sample')} left out{times}"
    return f"{counted(deaths, 'worker death')}, {losses}." + "  Details: rollcage show" * stored
