"""Recovery for iterable datasets: resume exactly, or say that the stream is broken."""

from __future__ import annotations

from dataclasses import dataclass

from rollcage.loader.history import Route, StreamHistory
from rollcage.loader.lane import Item, Lane
from rollcage.loader.recovery import Recovery
from rollcage.records import log, protocol
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.protocol import Reply, Resume

_WORTH_MENTIONING = 5.0
_MOST_RESTARTS = 100
"""A shuffled stream meets its bad record at another place each time, and might never reach its end."""
_DIVERGED = "replaying it gave other batches than the first time, as a queue or a socket does"
_TOO_LONG = "replaying it would take too long"
_SAME_PLACE = "it failed twice at the same place, and an iterator cannot step over a sample"
_REPEATS_POSITION = (
    "the dataset seems to start a new epoch from the position that load_state_dict gave it in the one before, so "
    "its worker is replaced by one that replays the stream instead. Let a loaded position apply to one iter() only."
)
_RESTART = "Policy(on_broken_stream='restart') takes a fresh iter(dataset) instead, and accepts repeats."


@dataclass
class _Breaks:
    """One lane's."""

    place: tuple[int, int | None] | None = None
    times: int = 0
    """How often in a row the stream was restarted at that place."""
    epoch: int = 0
    in_epoch: int = 0
    unreplayable: bool = False
    replaying: bool = False
    """Whether the present worker began with a replay that is checked."""
    replayed: bool = False
    diverged: bool = False
    """Whether any such replay has matched, and whether any has not."""


class StreamRecovery(Recovery):
    _breaks: dict[int, _Breaks] | None = None

    def _breaks_of(self, lane: Lane) -> _Breaks:
        self._breaks = self._breaks or {}
        return self._breaks.setdefault(lane.id, _Breaks())

    @staticmethod
    def _history(lane: Lane) -> StreamHistory:
        assert isinstance(lane.history, StreamHistory)
        return lane.history

    def _forbids_trials(self, lane: Lane, raising: bool) -> str | None:
        breaks = (self._breaks or {}).values()
        if any(other.diverged for other in breaks):
            return "a trial would use up part of this stream"
        return None if raising or any(other.replayed for other in breaks) else "this stream may not be replayable"

    def _note_death(self, lane: Lane, failure: Failure) -> None:
        breaks = self._breaks_of(lane)
        breaks.replayed |= breaks.replaying and failure.stage != "init"

    def _after_death(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> None:
        assert item.trouble is not None
        previous = item.trouble.last_failure
        # A kill from outside says nothing about the place, however often it lands there.
        in_the_data = failure.kind != "killed" and failure.stage in ("fetch", "collate", "send")
        if not (in_the_data and previous and failure.is_like(previous) and previous.position == failure.position):
            self._retry(lane, item, failure, incident)
            return
        breaks, place = self._breaks_of(lane), (self._history(lane).position, failure.position)
        breaks.times, breaks.place = breaks.times + 1 if breaks.place == place else 1, place
        breaks.in_epoch = breaks.in_epoch + 1 if breaks.epoch == self._reporter.epoch else 1
        breaks.epoch = self._reporter.epoch
        remedy = "Repair the data or the code at that place."
        if self._policy.on_broken_stream == "raise":
            lines = [f"Stopped: the stream cannot be resumed: {_SAME_PLACE}.", f"{remedy} {_RESTART}"]
        elif breaks.times > self._policy.max_retries:
            lines = [
                f"Stopped: the stream was restarted {breaks.times - 1} times and failed here each time.",
                remedy,
            ]
        elif breaks.in_epoch > _MOST_RESTARTS:
            lines = [f"Stopped: the stream was restarted {_MOST_RESTARTS} times in this epoch.", remedy]
        else:
            self._publish(lane, incident, "retried", [self._start_over(lane, _SAME_PLACE)])
            return
        self._give_up(lane, item, self._publish(lane, incident, "raised", lines))

    def _after_reply(self, lane: Lane, reply: Reply) -> None:
        """A replay has diverged, or a position that was loaded has come back in the following epoch."""
        self.dismiss(lane)
        if reply.body:
            self._history(lane).repeats_positions, lane.routes = True, []
            log.say_once(_REPEATS_POSITION, _REPEATS_POSITION)
            return
        del lane.routes[:1]
        self._breaks_of(lane).diverged = True
        if not lane.routes:
            self._breaks_of(lane).unreplayable = True
            self._broken(lane, _DIVERGED)

    def _start_over(self, lane: Lane, why: str) -> str:
        lane.routes = [self._history(lane).start_over()]
        return f"The stream cannot be resumed: {why}. Restarted it, so samples may be repeated or missed."

    def _broken(self, lane: Lane, why: str) -> None:
        if self._policy.on_broken_stream == "restart":
            self._revise(lane, "retried", [self._start_over(lane, why)])
        else:
            remedy = f"Give the dataset state_dict and load_state_dict. {_RESTART}"
            self.abandon(lane, [f"Stopped: the stream cannot be resumed: {why}.", remedy])

    def _resume(self, lane: Lane) -> Resume | None:
        history = self._history(lane)
        if not lane.routes:
            history.epoch_over = lane.pending[0].order == protocol.EPOCH
            if self._breaks_of(lane).unreplayable:  # Another attempt would only consume more of it.
                self._broken(lane, _DIVERGED)
            elif routes := history.routes(self._replay_seconds()):
                lane.routes = routes
            else:
                self._broken(lane, _TOO_LONG)
        if lane.retired:
            return None
        route = lane.routes[0]
        self._announce(lane, route)
        self._breaks_of(lane).replaying = any(step.digest is not None for step in route.steps)
        return Resume(
            checkpoint=route.checkpoint,
            steps=route.steps,
            first_sample=None if history.position else history.first_sample,
            init_worked=lane.last_good is not None,
            random=history.random,
        )

    def _announce(self, lane: Lane, route: Route) -> None:
        if route.caveat:
            self._revise(lane, "retried", [route.caveat])
        if route.seconds > _WORTH_MENTIONING:
            batches = sum(step.times for step in route.steps)
            log.say(
                f"worker {lane.id} replays {batches:,} batches to get back to its place, in about "
                f"{route.seconds:,.0f} s. A dataset with state_dict and load_state_dict resumes at once."
            )
