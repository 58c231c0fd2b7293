"""What is done about a dead worker, whatever the kind of dataset. It all happens inside `next()`."""

from __future__ import annotations

import abc
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from rollcage.diagnose.context import FailureContext
from rollcage.loader.auto_diagnosis import AutoDiagnosis
from rollcage.loader.history import LONGEST_REPLAY
from rollcage.loader.lane import FAILED, Item, Lane, Trouble
from rollcage.loader.record import LoaderRecord
from rollcage.loader.reporter import Reporter
from rollcage.records import log, words
from rollcage.records.failure import Failure, suggests_heap_damage
from rollcage.records.incident import Incident, WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import OVER_MEMORY, Reply, Resume, WorkerConfig
from rollcage.records.verdict import Verdict
from rollcage.supervisor.launcher import TemplateLost
from rollcage.supervisor.pool import GRACE_SECONDS, Pool
from rollcage.supervisor.trials import OutOfTime

_PAUSES = (0.0, 0.5, 2.0, 8.0, 20.0, 29.5)
"""Before each retry of one batch, so that a short outage of the storage passes. A minute in all."""

_DEATHS_BEFORE_INEXACT = 3

_SEARCHING = "look for the cause"
_OUT_OF_TIME = (
    "Stopped: recovery did not finish within 80% of the process group's timeout, and the other ranks are waiting.",
    "Give init_process_group a longer timeout, or Policy a shorter hang_timeout.",
)
_TEMPLATE_LOST = (
    "Stopped: the process that workers are forked from was killed, so a replacement could not have the dataset "
    "as it was when this iterator was made.",
    "Look for an out-of-memory kill or a clean-up script, and resume from a checkpoint.",
)
_NEVER_BOOTED = (
    "Stopped: the worker exited before it could load the dataset.",
    "Under spawn and forkserver, the script must keep its work under `if __name__ == '__main__':`, and the "
    "dataset's class must be defined outside that. Policy(start_method=...) sends any class by value.",
)
_NEW_TEMPLATE = (
    "No worker had delivered a batch, so the next is forked afresh from the training process. It sees any "
    "change made to the dataset since iter(loader)."
)


def pause_before(retry: int) -> float:
    return _PAUSES[retry - 1] if 0 < retry <= len(_PAUSES) else 0.0


def advice(failure: Failure, forked: bool) -> str:
    """What to try when workers keep dying and no sample is to blame."""
    if failure.kind == "killed":
        return "Look for the out-of-memory killer (dmesg, the cgroup's memory.events) or whatever else ends processes."
    if failure.signal == "SIGILL":
        return "A library was built for another CPU; install a build for this one."
    if failure.kind == "exit":
        return "Look for what calls exit() in the worker, starting from its last words."
    if failure.kind == "hang":
        first = "Check that the storage answers, and raise Policy(hang_timeout=...) if the work is only slow."
    elif failure.signal == "SIGBUS":
        first = "Check that no file which the dataset maps into memory has been cut short."
    else:
        first = "Check the library that the line above calls."
    spawn = "Policy(start_method='spawn') or --start-method spawn"
    return f"{first} If a library was in use before the workers were forked, try {spawn}." if forked else first


class Recovery(abc.ABC):
    def __init__(
        self,
        pool: Pool,
        config: WorkerConfig,
        policy: Policy,
        ledger: LoaderRecord,
        reporter: Reporter,
        lanes: list[Lane],
    ) -> None:
        self.deadline: float | None = None
        """When the present `next()` has to give up."""
        self._pool = pool
        self._config = config
        self._policy = policy
        self._ledger = ledger
        self._reporter = reporter
        self._lanes = lanes
        self._retook_template = False
        self._inquest = AutoDiagnosis(pool, config, policy, ledger, lanes)
        self._scenes: dict[Lane, FailureContext] = {}
        """Of each lane's latest death."""
        self._unjudged: Trouble | None = None
        """While the death in hand has yet to be put to the inquest."""

    @abc.abstractmethod
    def _after_death(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> None:
        """Decide on the lane's first pending item, and publish the incident."""

    @abc.abstractmethod
    def _after_reply(self, lane: Lane, reply: Reply) -> None:
        """Deal with a worker that lives but cannot go on."""

    def mend(self, lane: Lane) -> None:
        """Deal with the lane's problem. It may be left without a worker, for `restart`."""
        problem, lane.problem = lane.problem, None
        if isinstance(problem, Reply):
            if problem.kind == OVER_MEMORY:
                self._retire(lane)
            else:
                self._after_reply(lane, problem)
            return
        assert problem is not None and lane.worker is not None
        incident = self._reporter.notice(lane, lane.worker)
        drilled = lane.drill is not None and lane.drill.victim is lane.worker
        self._note_death(lane, problem)
        self._scenes.pop(lane, None)
        with log.guarded(_SEARCHING):
            self._scenes[lane] = self._inquest.survey(lane, problem, incident)
        self.dismiss(lane)
        lane.routes = []
        if drilled:
            self._publish(lane, incident, "retried", ["That was the drill. A new worker redoes its batches."])
            return
        if lane.pending:
            self._decide(lane, lane.pending[0], problem, incident)
        else:
            self._unjudged = Trouble()
            self._publish(lane, incident, "retried", ["It had no batch in hand, and is replaced when it is needed."])
        if self._inquest.interrupted:  # Only now, with what was found by then on record.
            raise KeyboardInterrupt

    def _decide(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> None:
        trouble = item.trouble = item.trouble or Trouble()
        if not trouble.everything_fails:
            trouble.blame_result = None
        try:
            # Once a batch has come, in any epoch, the script and the dataset's class are known to be in order.
            if failure.booting and failure.kind == "exit" and not (self._ledger.batches or self._any_batch_made()):
                self._give_up(lane, item, self._publish(lane, incident, "raised", _NEVER_BOOTED))
            else:
                self._unjudged = trouble
                self._after_death(lane, item, failure, incident)
        except OutOfTime:
            self._give_up(lane, item, self._publish(lane, incident, "raised", _OUT_OF_TIME))
        trouble.last_failure, self._unjudged = failure, None

    def _retire(self, lane: Lane) -> None:
        limit = words.size(self._policy.max_worker_memory or 0)
        text = (
            f"worker {lane.id} has grown past {limit} (Policy.max_worker_memory), and is replaced between two batches."
        )
        log.say_once("outgrown", f"{text} Further ones are replaced in silence.")
        self.dismiss(lane, GRACE_SECONDS)
        lane.routes = []

    def _note_death(self, lane: Lane, failure: Failure) -> None:  # noqa: B027
        """Called with each death, before anything is decided."""

    def _forbids_trials(self, lane: Lane, raising: bool) -> str | None:
        return None

    def _verdict(self, lane: Lane, incident: Incident, action: str, **fields: Any) -> Verdict | None:
        """On the death in hand, if it is due one."""
        trouble, self._unjudged = self._unjudged, None
        with log.guarded(_SEARCHING):
            if trouble is not None and lane in self._scenes:
                incident = msgspec.structs.replace(incident, action=action, **fields)
                ban = self._forbids_trials(lane, raising=action == "raised")
                context = dataclasses.replace(self._scenes[lane], incident=incident, no_trials=ban)
                return self._inquest.verdict(context, trouble.blame_result, self.deadline)
        return None

    def _enforce(self, lane: Lane, item: Item, failure: Failure, incident: Incident) -> bool:
        """Act on the incident's proven verdict and publish it, if that calls for more than a retry."""
        if incident.verdict is None or incident.verdict.cause != "concurrency":
            return False
        lines = ["Stopped: the workers damage each other's data, and may do so without crashing."]
        self._give_up(lane, item, self._publish(lane, incident, "raised", lines))
        return True

    def dismiss(self, lane: Lane, grace: float = 0.0) -> None:
        if lane.worker is not None:
            worker, lane.worker = lane.worker, None
            worker.close(grace)

    def _any_batch_made(self) -> bool:
        return any(lane.last_good is not None for lane in self._lanes)

    def _publish(
        self, lane: Lane, incident: Incident, action: str, explanation: Sequence[str], **fields: Any
    ) -> WorkerError:
        explanation = list(explanation)
        verdict = fields["verdict"] = incident.verdict or self._verdict(lane, incident, action, **fields)
        warned = verdict is not None and verdict.warning is not None
        if lane.made and incident.kind == "crash" and suggests_heap_damage(incident.message) and not warned:
            epoch, first = lane.made_since
            made = f"{words.counted(lane.made, 'batch', 'batches')}, from batch {first} of epoch {epoch} on"
            explanation.insert(0, f"Its heap was damaged, perhaps earlier: it had made {made}, which may be affected.")
        error = self._reporter.publish(incident, action, explanation, **fields)
        if incident.kind != "exception":
            lane.recovering_from = error.incident
        return error

    def _give_up(self, lane: Lane, item: Item, error: WorkerError) -> None:
        """The loop gets the error at this item's turn, after every batch that comes before it."""
        lane.settle(item, FAILED, error)
        if lane.drill is not None and error.incident is not None:
            lane.drill.finish(" ".join(error.incident.explanation))
        lane.retired, lane.recovering_from = True, None

    def _retry(self, lane: Lane, item: Item, failure: Failure, incident: Incident, found: Sequence[str] = ()) -> None:
        """After a death that convicted no sample."""
        trouble, allowed = item.trouble, self._policy.max_retries
        assert trouble is not None
        trouble.deaths += 1
        self._ledger.unexplained_deaths += 1
        name = trouble.sample_name if len(incident.samples) == 1 else None
        verdict = self._verdict(lane, incident, "raised" if trouble.deaths > allowed else "retried", sample_name=name)
        incident = msgspec.structs.replace(incident, verdict=verdict, sample_name=name)
        if verdict is not None and verdict.confidence == "proven" and self._enforce(lane, item, failure, incident):
            return
        if trouble.deaths > allowed:
            died = f"{words.counted(trouble.deaths, 'worker')} died on this batch (Policy.max_retries is {allowed})"
            lines = [*found, f"Stopped: {died}; no sample was left out."]
            if verdict is None or verdict.confidence is None:
                lines.append(advice(failure, self._pool.forks))
            self._give_up(lane, item, self._publish(lane, incident, "raised", lines))
            return
        pause = pause_before(trouble.deaths)
        lane.restart_at = time.monotonic() + pause
        lines = list(found)
        # A lock that some thread held at the instant of the fork is held in every copy of that template.
        if failure.kind == "hang" and trouble.deaths > 1 and self._retake_template():
            lines.append(_NEW_TEMPLATE)
        when = f" in {pause:g} s" if pause else ""
        lines.append(f"A new worker redoes the batch{when} (retry {trouble.deaths} of {allowed}); training goes on.")
        self._publish(lane, incident, "retried", lines)

    def _retake_template(self) -> bool:
        if not self._pool.forks or self._retook_template or self._any_batch_made():
            return False
        self._retook_template = True
        try:
            self._pool.renew_template(self._config)
        except OSError:
            return False
        return True

    def _replay_seconds(self) -> float:
        return LONGEST_REPLAY if self.deadline is None else min(LONGEST_REPLAY, self.deadline - time.monotonic())

    def _resume(self, lane: Lane) -> Resume | None:
        """How the lane's next worker gets to its place. None if the lane has been given up instead."""
        route = lane.history.routes(self._replay_seconds())[0]
        trouble = lane.pending[0].trouble or Trouble()
        failure = trouble.last_failure
        # A batch that is loaded again only for the generators that it made may itself have become fatal.
        fails_to_start = failure is not None and failure.stage == "init" and failure.kind != "killed"
        is_fatal = fails_to_start and trouble.deaths >= _DEATHS_BEFORE_INEXACT
        return Resume(
            checkpoint=route.checkpoint,
            steps=route.steps,
            redraw=trouble.redraw,
            init_worked=lane.last_good is not None,
            remakes_generators=not (is_fatal or lane.seeds_have_changed),
        )

    def restart(self, lane: Lane) -> None:
        """Give the lane a worker again, or arrange another attempt, or give up."""
        if (resume := self._resume(lane)) is None:
            return
        try:
            lane.start(self._pool, resume)
            self._ledger.restarts += 1
        except TemplateLost:
            if self._retake_template():
                self._revise(lane, "retried", [_NEW_TEMPLATE])
            else:
                self.abandon(lane, _TEMPLATE_LOST)
        except OSError as error:
            item = lane.pending[0]
            trouble = item.trouble = item.trouble or Trouble()
            trouble.deaths += 1
            lane.restart_at = time.monotonic() + pause_before(trouble.deaths)
            if trouble.deaths > self._policy.max_retries:
                remedy = "Check free memory and the limits on processes and open files (ulimit -u, ulimit -n)."
                self.abandon(lane, [f"Stopped: a new worker could not be started: {error}.", remedy])

    def _revise(self, lane: Lane, action: str, explanation: Sequence[str]) -> WorkerError:
        if (incident := lane.recovering_from) is None:
            text = "\n  ".join([f"worker {lane.id} had not died, but was to be replaced", *explanation])
            log.say(text)
            return WorkerError(text)
        verdict = incident.verdict
        if verdict is None and action == "raised" and lane in self._scenes:
            with log.guarded(_SEARCHING):
                verdict = self._inquest.without_trials(self._scenes[lane])
            if verdict is not None and verdict.confidence is None:  # Its advice would distract from the explanation.
                verdict = None
        error = self._reporter.revise(incident, action, explanation, verdict=verdict)
        lane.recovering_from = error.incident
        return error

    def abandon(self, lane: Lane, explanation: Sequence[str] = _OUT_OF_TIME) -> None:
        """Give up on a recovery whose incident has been published already."""
        self.dismiss(lane)
        self._give_up(lane, lane.pending[0], self._revise(lane, "raised", explanation))

    def report_unattended(self) -> None:
        """As the iterator closes: deaths that the loop never came to."""
        for lane in self._lanes:
            worker = lane.worker
            if worker is not None and worker.has_failed() and worker.failure and not worker.failure.may_be_shutdown:
                incident = self._reporter.notice(lane, worker)
                self._publish(lane, incident, "died", ["The iterator was closed before it needed this worker again."])
