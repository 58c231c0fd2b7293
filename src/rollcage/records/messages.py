"""Incidents in plain text: what happened, to which data, what was done, what to do next."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Sequence

from rollcage.records.incident import Frame, Incident
from rollcage.records.verdict import verdict_lines, verdict_title
from rollcage.records.words import counted, printable, samples

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
    """Such as "crashed (SIGSEGV)"."""
    if incident.kind == "exception":
        return f"raised {incident.message.partition(':')[0]}"
    if incident.signal:
        return f"{verb(incident.kind)} ({incident.signal})"
    if incident.exit_code is not None:
        return f"{verb(incident.kind)} (status {incident.exit_code})"
    return "ended (status unknown)" if incident.kind == "killed" else verb(incident.kind)


def cause(incident: Incident) -> str:
    """Such as "crashed (SIGSEGV) in libcodec.so, from data.py:31". Samples that fail alike have the same."""
    frame = next(filter(is_users, reversed(incident.python_stack)), None)
    library = f" in {os.path.basename(incident.library)}" if incident.library else ""
    line = frame and file_name(frame.file) + (f":{frame.line}" if incident.kind != "hang" else "")
    stage = "" if incident.stage in ("fetch", "main") else f" {_PLACES.get(incident.stage)}"
    return f"{manner(incident)}{stage}{library}" + (f", from {line}" if line else "")


def subject(incident: Incident) -> str:
    """The data at fault or in flight, such as "sample 7, path='a.jpg'"; empty if there was none."""
    victim = incident.verdict is not None and incident.verdict.cause == "delayed-corruption"
    keys = incident.samples if victim else incident.bad_samples or incident.samples
    if keys:
        return samples(keys) + (f", {incident.sample_name}" if incident.sample_name and len(keys) == 1 else "")
    return "" if incident.batch is None else f"batch {incident.batch}"


def who(incident: Incident) -> str:
    if incident.worker is None:
        return f"process {incident.pid}" if incident.rank is None else f"rank {incident.rank}"
    return f"worker {incident.worker}" + ("" if incident.rank is None else f" of rank {incident.rank}")


def headline(incident: Incident) -> str:
    data, place = subject(incident), _PLACES.get(incident.stage, "")
    if data and (incident.stage == "fetch" or not place):
        place = "on"
    elif incident.stage in ("init", "idle"):
        data = ""
    return printable(" ".join(filter(None, [who(incident), manner(incident), place, data])))


def is_users(frame: Frame) -> bool:
    return not (frame.file or PACKAGE).startswith(PACKAGE) and not _INSTALLED.match(frame.file or "")


def file_name(path: str | None) -> str:
    """Such as "data.py" or, in the kernel that ran it, "In[2]" for a notebook's cell, whose file is a hash."""
    with contextlib.suppress(Exception):
        return str(sys.modules["IPython"].get_ipython().compile.format_code_name(path)[1])
    return os.path.basename(path or "")


def frame_line(frame: Frame) -> str:
    """Such as "data.py:31 in __getitem__   frames = read(path)"."""
    file = frame.file or "?"
    if file.startswith(PACKAGE):
        file = "rollcage/" + file.removeprefix(PACKAGE)
    elif is_users(frame):
        file = file_name(file)
    elif file.startswith("/"):
        file = _INSTALLED.sub("", file)
    place = file if frame.line is None else f"{file}:{frame.line}"
    return printable(f"{place} in {frame.function}" + (f"   {frame.source}" if frame.source else ""))


def stack_lines(stack: Sequence[Frame]) -> list[str]:
    """The innermost frame and, if that is a library's, the user's own line that led there."""
    own = next((frame for frame in reversed(stack) if is_users(frame)), None)
    lines = [f"in    {frame_line(stack[-1])}"] if stack and stack[-1] is not own else []
    return lines + ([f"from  {frame_line(own)}"] if own else [])


def short_function(name: str) -> str:
    """Without the arguments and template parameters that make a C++ name fill a screen."""
    name = name.replace("(anonymous namespace)::", "")
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", name)) != name:
        name = shorter
    return re.split("[<(]", name)[0].removeprefix("void ").strip()[:100] if name[:1] != "[" else name


def place_lines(incident: Incident) -> list[str]:
    """Where it happened: in which library, or failing that which frame, and from which line of the user's."""
    lines = stack_lines(incident.python_stack)
    if incident.library is None:
        return lines
    package = f" ({incident.package})" if incident.package else ""
    function = short_function(incident.library_function or "")
    native = printable(f"in    {os.path.basename(incident.library)}{package}  {function}")
    return [native, *(line.replace("in    ", "from  ", 1) if line[:2] == "in" else line for line in lines[-1:])]


def gdb_command(incident: Incident) -> str:
    core = "*".join(shlex.quote(part) if part else "" for part in (incident.core or "").split("*"))
    return f"gdb {shlex.quote(incident.executable or 'python')} {core}"


def describe(incident: Incident, stored: bool = True) -> str:
    """The message for the log and for WorkerError. It has to be enough without the store."""
    said = [line for line in incident.message.splitlines() if line.strip()]
    said = said[:1] + said[1:][-1:] if incident.kind == "exception" else said[-2:]
    lines = place_lines(incident)
    if incident.fault_address:
        lines.append(printable(f"at    address {incident.fault_address}, {incident.fault_region}"))
    lines += [f"said  {printable(line.strip()[:300])}" for line in said]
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
    """What incidents have in common when they are repeats of one another."""
    frame = incident.python_stack[-1] if incident.python_stack else None
    place = frame and (frame.file, frame.line)
    return incident.loader, manner(incident), incident.stage, incident.action, incident.library, place


def totals(deaths: int, seconds_lost: float, bad_samples: int, times_left_out: int, stored: bool) -> str:
    """The line at the end of a job."""
    times = f" ({times_left_out:,} times in all)" if times_left_out > bad_samples else ""
    losses = f"{seconds_lost:.1f} s lost, {counted(bad_samples, 'sample')} left out{times}"
    return f"{counted(deaths, 'worker death')}, {losses}." + "  Details: rollcage show" * stored
