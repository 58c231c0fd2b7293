"""Looks for the cause of a death during training, when `recovery.searches` says that a search is due."""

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
from rollcage.diagnose.context import FailureContext, group_key
from rollcage.diagnose.investigation import BUDGET, UNKNOWN, investigate, restated
from rollcage.diagnose.runner import TrialRunner
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, replay
from rollcage.records.failure import Failure
from rollcage.records.incident import Incident
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.records.store import Store, default_directory
from rollcage.records.verdict import Verdict
from rollcage.recovery.searches import FailureGroup, Search, may_be_fork_hazard, search_for
from rollcage.recovery.state import Worker
from rollcage.supervisor.launcher import poll_intervals
from rollcage.supervisor.pool import Pool
from rollcage.transport import forks

_WHOLE_REPLAYS = 5
"""So many deaths with one stack get a replay file with the worker's history. Later ones get only the batch in hand."""
_INCIDENTS_OF_OTHER_RANKS = 50


@dataclasses.dataclass
class AutoDiagnosis:
    """Finds the causes of one iterator's deaths."""

    pool: Pool
    config: WorkerConfig
    policy: Policy
    record: LoaderRecord
    workers: list[Worker]
    interrupted: bool = False

    def context_of(self, worker: Worker, failure: Failure, incident: Incident, seconds_on_it: float) -> FailureContext:
        """Gather what is known about a death. Call this before recovery changes the worker or its tasks."""
        config, limit = self.config, self.policy.hang_timeout
        checkpoint, task_runs = worker.lead_up()
        others = [
            task
            for other in self.workers
            if other is not worker
            for task in (*reversed(other.recent.latest()), *other.batch_payloads())
        ]
        context = FailureContext(
            incident=incident,
            failure=failure,
            task_runs=task_runs,
            others=[] if config.iterable else others + worker.batch_payloads()[1:],
            checkpoint=checkpoint,
            iterable=config.iterable,
            batched=config.batched,
            workers=len(self.workers),
            start_method=self.pool.start_method,
            base_seed=config.base_seed,
            own_file_positions=not config.iterable,
        )
        hang_seconds = limit if isinstance(limit, int | float) else round(seconds_on_it)
        batches = max(self.record.batches, sum(other.made for other in self.workers)) + 1
        return dataclasses.replace(
            context,
            hang_seconds=hang_seconds if failure.kind == "hang" and not failure.is_deadlock else None,
            samples_loaded=batches * context.batch_size,
        )

    def verdict(self, context: FailureContext, deadline: float | None) -> Verdict | None:
        """Count a death, store its replay file, and return its cause if that is known or a search is due."""
        incident, record, blamed = context.incident, self.record, context.blamed
        group = record.group_of(key := (group_key(incident), min(2, len(blamed))))
        context = dataclasses.replace(context, similar=group.latest, deaths=group.deaths + 1)
        group.add(incident)
        record.count_death(context, is_unexplained_crash=not blamed and incident.kind == "crash")
        is_whole = group.deaths <= _WHOLE_REPLAYS or incident.action == "raised"
        is_default = self.config.collate_fn in (default_collate, default_convert)
        log.attach(incident, replay.SUFFIX, replay_files.replay_of(context, is_whole, is_default).encode())
        if key not in record.failure_groups:  # There are so many kinds of death that this one shares its group.
            return None
        has_python_threads = any(thread.stack for thread in self.pool.threads_at_fork[1:])
        is_urgent = self.pool.forks and may_be_fork_hazard(
            self.policy, incident, context.blame_result, group, has_python_threads
        )
        crashes = record.unexplained_crashes
        due = search_for(self.policy.investigate, incident, bool(blamed), group, context.similar, crashes, is_urgent)
        if due is Search.REUSE and group.verdict is not None:
            return restated(group.verdict, group.origin, context)
        return self._search(context, group, deadline) if due is Search.RUN else None

    def without_trials(self, context: FailureContext) -> Verdict | None:
        """Return the cause as far as the evidence alone shows it."""
        if self.policy.investigate == "never":
            return None
        context = dataclasses.replace(context, no_trials="the job could not go on")
        return investigate(TrialRunner(context, self.pool, BUDGET))

    def _search(self, context: FailureContext, group: FailureGroup, deadline: float | None) -> Verdict | None:
        # The search gets half of the time that the other ranks can wait, because the batch has still to be made.
        until = time.monotonic() + (BUDGET if deadline is None else min(BUDGET, (deadline - time.monotonic()) / 2))
        incident = context.incident
        try:
            with _turn_on_this_host(until) as waited:
                if waited and not context.blamed and (found := _solved_on_another_rank(incident)) and found.verdict:
                    group.settle(found.verdict, found.id)
                    return restated(found.verdict, found.id, context)
                verdict = investigate(runner := TrialRunner(context, self.pool, max(0.0, until - time.monotonic())))
                self.interrupted = runner.interrupted
                had_no_trials = context.no_trials or not runner.trial_counts
                if verdict.cause == UNKNOWN and had_no_trials and incident.action != "raised":
                    return None  # Nothing was learnt, so the next death gets a search too.
                log.keep(msgspec.structs.replace(incident, verdict=verdict))  # A rank that is waiting will read it.
        except KeyboardInterrupt:
            self.interrupted = True
            return None
        if not runner.interrupted and not (context.no_trials and verdict.confidence != "proven"):
            group.settle(verdict, incident.id)
        return verdict


@contextlib.contextmanager
def _turn_on_this_host(until: float) -> Iterator[bool]:
    """Wait, at most until that time, for the trials of other ranks to end. Yields whether there were any.

    Trials of two ranks would disturb each other. The lock is the name of a socket that never listens, which needs no
    file and goes when its process does.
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


def _solved_on_another_rank(own: Incident) -> Incident | None:
    """Return an incident on this host with the same stack, whose cause has just been found."""
    for other in reversed(Store(default_directory()).load(_INCIDENTS_OF_OTHER_RANKS)[0]):
        verdict = other.verdict
        is_general = verdict and verdict.confidence and not verdict.culprits and verdict.same_as is None
        if is_general and (other.host, other.job, group_key(other)) == (own.host, own.job, group_key(own)):
            return other
    return None
