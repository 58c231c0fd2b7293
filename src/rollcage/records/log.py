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

from rollcage.records import events, job, messages, shared_files, words
from rollcage.records.incident import Incident
from rollcage.records.incident_cache import IncidentCache
from rollcage.records.keys import plain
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
    in_loop: int = 0
    """This counts the exceptions from samples that have reached the training loop."""
    latest_in_loop: Incident | None = None
    by_file: dict[str, list[int | str]] = field(default_factory=dict)
    """This has the keys of the samples that were left out for an exception, by their files."""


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
        _state.bad_samples += messages.count_left_out(incident) * (incident.action != "raised")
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


def take_back(incident: Incident, explanation: str, is_ours: bool) -> None:
    """Say that the incident's sample is no longer blamed. If the incident is this job's, store it in this form."""
    with _state.lock:
        _state.bad_samples -= is_ours and incident.action != "raised"
        _state.repeats[explanation] += 1
        count = _state.repeats[explanation]
    if is_ours:
        keep(incident)
    if count <= _IN_ONE_LINE or _is_round(count):
        so_far = f" ({count:,} like this so far)" * (count > 1)
        say(words.printable(f"{messages.subject(incident)} had been blamed. {explanation}{so_far}"))


def _is_round(count: int) -> bool:
    """Return whether the count is one of 1, 2, 5, 10, 20, 50 and so on."""
    return str(count).rstrip("0") in ("1", "2", "5")


def _log_entry(incident: Incident, text: str, series: str) -> str | None:
    """Return what to log for an incident, if anything.

    The first few of a kind are logged in full, the next few in a line each, and then one line comes at 20, 50, 100, 200
    and so on.
    """
    if series == "new" and (file := shared_files.file_of(incident)):
        keys, key = _state.by_file.setdefault(file, []), plain(incident.bad_samples[0])
        if key not in keys[:1]:
            keys.append(key)
            if len(keys) > 1:
                return _entry_for_known_file(incident, keys)
    group, count = count_repeat(incident, series)
    if count <= _IN_FULL:
        return text
    if count <= _IN_ONE_LINE:
        return f"{messages.headline(incident)}; {incident.action} ({count} like this so far)"
    unlogged = _state.unlogged[group]
    unlogged[:] = [*unlogged[-4:], words.printable(messages.subject(incident) or incident.stage)]
    if not _is_round(count):
        return None
    who = "the loader" if incident.worker is None else "a worker"
    return (
        f"{count:,} times so far {who} {messages.manner(incident)}; {incident.action}. "
        f"The latest: {'; '.join(unlogged)}. All of them: rollcage show"
    )


def _entry_for_known_file(incident: Incident, keys: list[int | str]) -> str | None:
    """Return what to log for one more bad sample from a file that has been named already, if anything."""
    first = words.samples(keys[:1])
    if len(keys) == 2:
        return words.printable(
            f"{words.samples(keys[1:])} comes from the same file as {first}, and {messages.manner(incident)} too; "
            f"{incident.action}. Further bad samples from that file are only counted."
        )
    if str(len(keys)).rstrip("0") == "1":
        return words.printable(f"{len(keys):,} bad samples so far come from the same file as {first}.")
    return None


def count_in_loop(incident: Incident) -> None:
    """Count an exception that reaches the training loop, for the line at the end of the job."""
    with _state.lock:
        _state.in_loop, _state.latest_in_loop = _state.in_loop + 1, incident


def add_losses(seconds: float = 0.0, samples: int = 0) -> None:
    """Add to the time lost and the samples left out, which are reported when the process ends."""
    with _state.lock:
        _state.seconds_lost += seconds
        _state.left_out += samples


def seconds_lost() -> float:
    return _state.seconds_lost


def summarise_at_exit() -> None:
    job.at_exit(_summarise, priority=10)


def _summarise() -> None:
    # Under `rollcage run`, the launcher gives one summary for all processes.
    own = _state
    if events.tell("exit", seconds_lost=own.seconds_lost, left_out=own.left_out, in_loop=own.in_loop):
        return
    if own.cache.latest() and (own.deaths or own.bad_samples or own.left_out or not own.in_loop):
        files = shared_files.summary_lines((file, key) for file, keys in own.by_file.items() for key in keys)
        totals = messages.totals(own.deaths, own.seconds_lost, own.bad_samples, own.left_out, own.stored)
        say("\n  ".join([totals, *files]))
    if (latest := own.latest_in_loop) is not None:
        say(messages.loop_totals(own.in_loop, messages.headline(latest), latest.id if own.stored else None))
