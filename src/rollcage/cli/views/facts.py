"""Formats the facts about an incident that both the terminal and the HTML page show."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable, Hashable, Sequence

from rollcage.records import messages, words
from rollcage.records.incident import Frame, Incident
from rollcage.records.profile import Profile
from rollcage.records.verdict import Verdict


def grouped(incidents: Sequence[Incident], key: Callable[[Incident], Hashable]) -> list[list[Incident]]:
    """Group incidents by a key. The groups are in the order in which each first occurred."""
    groups: dict[Hashable, list[Incident]] = {}
    for incident in incidents:
        groups.setdefault(key(incident), []).append(incident)
    return list(groups.values())


def verdict_among(incidents: Sequence[Incident]) -> Verdict | None:
    """Return the first verdict that names a cause, or else the last verdict."""
    verdicts = [incident.verdict for incident in incidents if incident.verdict]
    return next((verdict for verdict in verdicts if verdict.confidence), verdicts[-1] if verdicts else None)


def moment(incident: Incident) -> datetime.datetime | None:
    """Return the incident's time in the local time zone, or None if it cannot be parsed."""
    try:
        return datetime.datetime.fromisoformat(incident.time).astimezone()
    except (ValueError, OverflowError):
        return None


def local_time(incident: Incident) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S}" if (when := moment(incident)) else incident.time


def basics(incident: Incident) -> dict[str, str]:
    """Return the labels and values of an incident's main facts, leaving out the empty ones."""
    position = [f"{name} {value}" for name in ("epoch", "batch") if (value := getattr(incident, name)) is not None]
    cpu = "" if incident.cpu is None else f", CPU {incident.cpu}"
    facts = {
        "incident": f"{incident.id}, {local_time(incident)}, job {incident.job}",
        "process": f"pid {incident.pid} on {incident.host}{cpu}",
        "profile": incident.profile,
        "loader": incident.loader,
        "stage": ", ".join([incident.stage, *position]),
        "in flight": words.key_list(incident.samples, 64),
        "bad": words.key_list(incident.bad_samples),
        "stand-in": words.key_list(incident.stand_ins),
        "action": incident.action,
        "library": incident.library,
        "package": incident.package,
        "address": incident.fault_address and f"{incident.fault_address}, {incident.fault_region}",
        "instruction": incident.instruction,
        "sent by": incident.sender,
        "blocked on": incident.blocked_on,
        "deadlock": incident.deadlock and messages.deadlock_text(incident.deadlock),
        "core": incident.core and messages.gdb_command(incident),
        "missing": incident.missing,
    }
    return {name: value for name, value in facts.items() if value}


def machine(profile: Profile) -> str:
    """Sum up a machine, as in "node3: AMD EPYC, 64 CPUs, 503 GiB, Linux 6.8.0, Python 3.12.3, torch 2.5.1"."""
    count, memory = profile.cpu.get("count"), profile.memory.get("total_bytes")
    names = {"kernel": "Linux", "glibc": "glibc", "nvidia_driver": "driver", "python": "Python", "torch": "torch"}
    versions = {"torch": profile.packages.get("torch"), **profile.system}
    parts = [
        str(profile.cpu.get("model") or ""),
        words.counted(count, "CPU") if isinstance(count, int) else "",
        words.size(memory) if isinstance(memory, int) else "",
        *(f"{title} {versions[name]}" for name, title in names.items() if versions.get(name)),
    ]
    return f"{profile.host}: {', '.join(filter(None, parts))}"


def resources(incident: Incident) -> dict[str, str]:
    amounts = dict(incident.resources)
    if incident.memory_history and "private_bytes" not in amounts:
        amounts = {"private_when_last_seen_bytes": incident.memory_history[-1][1], **amounts}
    return {
        name.removesuffix("_bytes").replace("dev_shm", "/dev/shm").replace("_", " "): (
            words.size(amount) if name.endswith("_bytes") else f"{amount:,}"
        )
        for name, amount in amounts.items()
    }


def stack(incident: Incident) -> list[Frame]:
    return incident.stack or incident.python_stack


def is_native(frame: Frame) -> bool:
    return frame.module is not None or frame.file is None


def place(frame: Frame) -> str:
    """Format a frame, as in "data.py:31 in __getitem__" or "libcodec.so  decode (codec.c:12)"."""
    if not is_native(frame):
        return messages.frame_line(Frame(frame.function, frame.file, frame.line))
    source = f" ({os.path.basename(frame.file)}:{frame.line})" if frame.file else ""
    return f"{os.path.basename(frame.module or '')}  {messages.short_function(frame.function)}{source}".strip()
