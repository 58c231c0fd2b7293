"""Publishes the incidents of exceptions that reach the training loop.

The loop may catch such exceptions and go on, thousands of times. So only the first few of a kind are logged, and only
the first hundred are stored. The latest is held back, and is stored when the process ends.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from rollcage.records import events, job, log, replay
from rollcage.records.incident import Incident
from rollcage.records.replay import Replay

_MARK = "_rollcage_incident"
_MOST_STORED = 100

_held_back: dict[int, tuple[Incident, Callable[[], Replay]]] = {}
"""This has the latest incident if that was not stored. The key is a pid, so that a forked child does not store it."""


def incident_id(error: BaseException) -> str | None:
    """Return the id of the incident that a loader has published for this exception, if there is one."""
    return vars(error).get(_MARK)


def publish(
    error: BaseException,
    incident: Incident,
    make_replay: Callable[[], Replay],
    on_incident: Callable[[Incident], object] | None,
) -> None:
    """Store and log the incident of an exception that is about to be raised in the training loop."""
    vars(error)[_MARK] = incident.id
    log.count_in_loop(incident)
    _held_back.clear()
    if log.count_repeat(incident, "reached the loop")[1] <= _MOST_STORED:
        events.tell("in loop", id=incident.id)
        log.publish(incident, on_incident, may_repeat=True)
        log.attach(incident, replay.SUFFIX, make_replay().encode())
    else:
        _held_back[os.getpid()] = incident, make_replay
        job.at_exit(store_latest, priority=15)


def store_latest() -> None:
    """Store the latest exception's incident, if it has been held back."""
    if (held := _held_back.pop(os.getpid(), None)) is not None:
        incident, make_replay = held
        with log.guarded("report an exception"):
            events.tell("in loop", id=incident.id)
            log.keep(incident)
            log.attach(incident, replay.SUFFIX, make_replay().encode())
