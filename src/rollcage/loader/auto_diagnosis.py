"""When a loader looks for the cause of a death, and what it tells the search."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import time
import zlib
from collections.abc import Iterator

import msgspec
from torch.utils.data import default_collate, default_convert

from rollcage.diagnose import replay_files
from rollcage.diagnose.context import FailureContext, stack_of
from rollcage.diagnose.investigation import BUDGET, UNKNOWN, investigate, restated
from rollcage.diagnose.runner import TrialRunner
from rollcage.loader.lane import Lane
from rollcage.loader.record import FailureGroup, LoaderRecord
from rollcage.records import log, replay
from rollcage.records.failure import Failure
from rollcage.records.incident import Evidence, Incident
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.records.store import Store, default_directory
from rollcage.records.verdict import Verdict
from rollcage.recovery.blame import BlameResult
from rollcage.supervisor.launcher import poll_intervals
from rollcage.supervisor.pool import Pool
from rollcage.transport import forks

_RECURRING = 3
_WHOLE_REPLAYS = 5
"""For each stack. Later ones keep only the batch in hand."""
_MOST_DOCKETS = 64
_MOST_RELATIVES = 12
_NEIGHBOURS_INCIDENTS = 50


@dataclasses.dataclass
class AutoDiagnosis:
    pool: Pool
    config: WorkerConfig
    policy: Policy
    ledger: LoaderRecord
    lanes: list[Lane]
    interrupted: bool = False

    def survey(self, lane: Lane, failure: Failure, incident: Incident) -> FailureContext:
        """Before recovery has changed anything."""
        assert lane.worker is not None
        config, waiting = self.config, [item.payload for item in lane.pending if item.number is not None]
        checkpoint, task_runs = lane.history.lead_up(next(iter(waiting), lane.last_good))
        others = [task for other in self.lanes if other is not lane for task in other.known_tasks()] + waiting[1:]
        limit = self.policy.hang_timeout
        context = FailureContext(
            incident=incident,
            failure=failure,
            task_runs=task_runs,
            others=[] if config.iterable else others,
            checkpoint=checkpoint,
            iterable=config.iterable,
            batched=config.batched,
            workers=config.num_workers,
            start_method=self.pool.start_method,
            base_seed=config.base_seed,
            own_file_positions=not config.iterable,
        )
        hung = limit if isinstance(limit, int | float) else round(lane.worker.clock.seconds)
        loaded = max(self.ledger.batches, sum(other.made for other in self.lanes)) + 1
        return dataclasses.replace(
            context, hang_seconds=hung if failure.kind == "hang" else None, samples_loaded=loaded * context.batch_size
        )

    def verdict(
        self, context: FailureContext, blame_result: BlameResult | None, deadline: float | None
    ) -> Verdict | None:
        """Called once for each death, with its incident as it is about to be published."""
        incident, blamed = context.incident, blame_result.blamed if blame_result else []
        dockets, key = self.ledger.dockets, (stack_of(incident), min(2, len(blamed)))
        docket = dockets.setdefault(key if key in dockets or len(dockets) < _MOST_DOCKETS else None, FailureGroup())
        docket.deaths += 1
        context = dataclasses.replace(
            context, blame_result=blame_result, similar=list(docket.latest), deaths=docket.deaths
        )
        docket.latest[:] = [*docket.latest[1 - _MOST_RELATIVES :], _as_relative(incident)]
        self.ledger.unexplained_crashes += (unexplained := not blamed and incident.kind == "crash")
        self.ledger.last_context = context
        self._record(context, whole=docket.deaths <= _WHOLE_REPLAYS or incident.action == "raised")
        if self.policy.investigate == "never" or key not in dockets:
            return None
        if docket.verdict is not None and not _needs_its_own(docket.verdict, context):
            return restated(docket.verdict, docket.origin, context)
        # Damage to the heap comes out in another place each time.
        recurs = docket.deaths >= _RECURRING or (unexplained and self.ledger.unexplained_crashes == _RECURRING)
        if self.policy.investigate == "always" or incident.action == "raised" or (recurs and not blamed):
            return self._search(context, docket, deadline)
        return None

    def _record(self, context: FailureContext, whole: bool) -> None:
        plain = self.config.collate_fn in (default_collate, default_convert)
        log.attach(context.incident, replay.SUFFIX, replay_files.replay_of(context, whole, plain).encode())

    def without_trials(self, context: FailureContext) -> Verdict | None:
        """For an incident that was published before it turned out to be the last."""
        if self.policy.investigate == "never":
            return None
        return investigate(
            TrialRunner(dataclasses.replace(context, no_trials="the job could not go on"), self.pool, BUDGET)
        )

    def _search(self, context: FailureContext, docket: FailureGroup, deadline: float | None) -> Verdict | None:
        # Half of what the other ranks can wait, as the batch has still to be made.
        until = time.monotonic() + (BUDGET if deadline is None else min(BUDGET, (deadline - time.monotonic()) / 2))
        incident = context.incident
        try:
            with _turn_on_this_host(until) as waited:
                if waited and not context.blamed and (found := _neighbours(incident)) and found.verdict:
                    docket.verdict, docket.origin = found.verdict, found.id
                    return restated(found.verdict, found.id, context)
                verdict = investigate(runner := TrialRunner(context, self.pool, max(0.0, until - time.monotonic())))
                self.interrupted = runner.interrupted
                if (
                    verdict.cause == UNKNOWN
                    and (context.no_trials or not runner.trial_counts)
                    and incident.action != "raised"
                ):
                    return None  # Nothing was learnt, so the next death gets a search too.
                log.keep(msgspec.structs.replace(incident, verdict=verdict))  # For a rank that is waiting.
        except KeyboardInterrupt:
            self.interrupted = True
            return None
        if not runner.interrupted and not (context.no_trials and verdict.confidence != "proven"):
            docket.verdict, docket.origin = verdict, incident.id
        return verdict


def _as_relative(incident: Incident) -> Incident:
    """Without the stacks and the rest of its bulk, as it is kept for as long as the loader."""
    lean = Evidence(memory_history=incident.memory_history[-1:])
    return msgspec.structs.replace(incident, **msgspec.structs.asdict(lean))


def _needs_its_own(verdict: Verdict, context: FailureContext) -> bool:
    """Whether an earlier verdict on the same stack leaves something open."""
    if verdict.culprits and not context.blamed:  # Only a search finds this one's.
        return True
    elsewhere = all(other.samples != context.incident.samples for other in context.similar)
    return verdict.cause == UNKNOWN and not context.blamed and context.deaths == _RECURRING and elsewhere


@contextlib.contextmanager
def _turn_on_this_host(until: float) -> Iterator[bool]:
    """Trials of two ranks would disturb each other. Yields whether it had to wait, which it does until `until`.

    The lock is the name of a socket that never listens: it needs no file, and goes when its process does.
    """
    name = f"\0rollcage-trials-{os.getuid()}-{zlib.crc32(os.fsencode(default_directory())):x}"
    waited = False
    with forks.not_inherited(socket.socket(socket.AF_UNIX)) as lock:
        for _ in poll_intervals(until - time.monotonic()):
            with contextlib.suppress(OSError):
                lock.bind(name)
                break
            waited = True
        yield waited


def _neighbours(own: Incident) -> Incident | None:
    """One on this host with the same stack, whose cause has just been found."""
    for other in reversed(Store(default_directory()).load(_NEIGHBOURS_INCIDENTS)[0]):
        verdict = other.verdict
        general = verdict and verdict.confidence and not verdict.culprits and verdict.same_as is None
        if general and (other.host, other.job, stack_of(other)) == (own.host, own.job, stack_of(own)):
            return other
    return None
