"""Publishes the incidents of exceptions that reach the training loop.

The loop may catch such exceptions and go on, thousands of times. So only the first few of a kind are logged, and only
the first hundred are stored.
"""

from __future__ import annotations

from collections.abc import Callable

from rollcage.records import log, replay
from rollcage.records.incident import Incident
from rollcage.records.replay import Replay

_MARK = "_rollcage_incident"
_MOST_STORED = 100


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
    if log.count_repeat(incident, "reached the loop")[1] <= _MOST_STORED:
        log.publish(incident, on_incident, may_repeat=True)
        log.attach(incident, replay.SUFFIX, make_replay().encode())
