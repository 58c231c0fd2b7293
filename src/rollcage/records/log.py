"""Keeps this process's incidents in memory, stores them on disk, and logs them without flooding the log.

Reporting must not end the job, so a fault in this module or a full disk gives a warning and no exception. Only
`annotate` raises.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rollcage.records import events, job, messages, words
from rollcage.records.incident import Incident
from rollcage.records.incident_cache import IncidentCache
from rollcage.records.store import Store, default_directory

_logger = logging.getLogger("rollcage")

_IN_FULL = 3
_IN_ONE_LINE = 10
_MOST_GROUPS = 20
_STORING = "store incidents (set ROLLCAGE_DIR to a writable folder with free space)"


@dataclass
class _State:
    """Holds this process's incidents, its totals, and the counts that limit repeated messages."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    cache: IncidentCache = field(default_factory=IncidentCache)
    repeats: Counter[object] = field(default_factory=Counter)
    unlogged: defaultdict[object, list[str]] = field(default_factory=lambda: defaultdict(list))
    topics: set[str] = field(default_factory=set)
    deaths: int = 0
    bad_samples: int = 0
    left_out: int = 0
    seconds_lost: float = 0.0
    stored: bool = False


_state = _State()


def forget() -> None:
    """Forget all incidents and totals, as a forked child must."""
    global _state
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


def incidents() -> list[Incident]:
    """Return this process's incidents, oldest first, whichever loader they came from.

    Past 10,000, the first and the most recent are kept.
    """
    with _state.lock:
        return sorted(_state.cache.all(), key=lambda incident: incident.time)


def latest() -> list[Incident]:
    """Return the last few incidents, which are quick to get because they are not compressed."""
    with _state.lock:
        return _state.cache.latest()


def _remember(incident: Incident) -> None:
    with _state.lock:
        _state.cache.add(incident)


def say(text: str) -> None:
    """Log a warning for the user."""
    with contextlib.suppress(Exception):  # The user's logging handler may fail too.
        # logging.config.dictConfig disables loggers as a side effect, but the user must learn that data changed.
        if _logger.disabled:
            print(f"rollcage: {text}", file=sys.stderr, flush=True)
        else:
            _logger.warning("rollcage: %s", text)


def first_time(topic: str) -> bool:
    """Return whether this process meets the topic for the first time, and remember it."""
    new = topic not in _state.topics
    _state.topics.add(topic)
    return new


def say_once(topic: str, text: str) -> None:
    if first_time(topic):
        say(text)


@contextlib.contextmanager
def guarded(doing: str) -> Iterator[None]:
    """Turn a failure to do something inessential into one warning."""
    try:
        yield
    except Exception as error:
        say_once(doing, f"could not {doing}: {type(error).__name__}: {error}. The job goes on.")


@functools.cache
def _store(directory: Path) -> Store:
    return Store(directory)


def begin() -> None:
    """Fix the job's name and its store while the working directory is still the one it started in."""
    job.job_id()
    default_directory()


def keep(incident: Incident) -> bool:
    """Remember and store an incident, or a later form of one. Return whether it reached the disk."""
    with guarded("remember an incident"):
        _remember(incident)
    stored = False
    with guarded(_STORING):
        _store(default_directory()).save(incident)
        stored = _state.stored = True
    with guarded("tell rollcage run"):
        events.tell_of(incident, stored)
    return stored


def annotate(incident: Incident) -> None:
    """Store a later form of an incident that may be another process's. Raises OSError."""
    if incident.id in _state.cache:
        _remember(incident)
    _store(default_directory()).save(incident)


def attach(incident: Incident, suffix: str, text: str | bytes) -> Path | None:
    """Store a file that belongs to an incident."""
    with guarded(_STORING):
        return _store(default_directory()).attach(incident.id, suffix, text)
    return None


def publish(incident: Incident, on_incident: Callable[[Incident], object] | None, may_repeat: bool = False) -> str:
    """Store, log and count an incident in its final form, and return its message. Call this once for each.

    An incident that is raised is always logged in full, unless `may_repeat` says that the job may go on after it.
    """
    text = revise(incident, "new", may_repeat)
    with _state.lock:
        _state.deaths += incident.kind != "exception"
        _state.bad_samples += len(incident.bad_samples) * (incident.action != "raised")
    summarise_at_exit()
    if on_incident is not None:
        with guarded("call Policy.on_incident"):
            on_incident(incident)
    return text


def revise(incident: Incident, series: str = "revised", may_repeat: bool = False) -> str:
    """Store and log an incident again because the outcome of its recovery has changed. Return its message."""
    text = messages.describe(incident, stored=keep(incident))
    with _state.lock:
        news = incident.verdict is not None and incident.verdict.same_as is None and incident.kind != "killed"
        entry = text if (incident.action == "raised" and not may_repeat) or news else _log_entry(incident, text, series)
    if entry:
        say(entry)
    return text


def count_repeat(incident: Incident, series: str) -> tuple[object, int]:
    """Count an incident among those like it in a series. Return its group, and how many that group has had."""
    group: object = series, messages.signature(incident)
    with _state.lock:
        if group not in _state.repeats and len(_state.repeats) >= _MOST_GROUPS:
            group = series, "all other kinds"
        _state.repeats[group] += 1
        return group, _state.repeats[group]


def _log_entry(incident: Incident, text: str, series: str) -> str | None:
    """Return what to log for an incident, if anything.

    The first few of a kind are logged in full, the next few in a line each, and then one line comes at 20, 50, 100, 200
    and so on.
    """
    group, count = count_repeat(incident, series)
    if count <= _IN_FULL:
        return text
    if count <= _IN_ONE_LINE:
        return f"{messages.headline(incident)}; {incident.action} ({count} like this so far)"
    unlogged = _state.unlogged[group]
    unlogged[:] = [*unlogged[-4:], words.printable(messages.subject(incident) or incident.stage)]
    if str(count).rstrip("0") not in ("1", "2", "5"):
        return None
    return (
        f"{count:,} times so far a worker {messages.manner(incident)}; {incident.action}. "
        f"The latest: {'; '.join(unlogged)}. All of them: rollcage show"
    )


def add_losses(seconds: float = 0.0, samples: int = 0) -> None:
    """Add to the time lost and the samples left out, which are reported when the process ends."""
    with _state.lock:
        _state.seconds_lost += seconds
        _state.left_out += samples


def summarise_at_exit() -> None:
    job.at_exit(_summarise, priority=10)


def _summarise() -> None:
    # Under `rollcage run`, the launcher gives one summary for all processes.
    own = _state
    if not events.tell("exit", seconds_lost=own.seconds_lost, left_out=own.left_out) and own.cache.latest():
        say(messages.totals(own.deaths, own.seconds_lost, own.bad_samples, own.left_out, own.stored))
