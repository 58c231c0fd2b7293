"""The public `why()`, which investigates a stored incident, or one that it first brings about."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import multiprocessing
import time
from typing import Any

import msgspec
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from rollcage.capture import stacks
from rollcage.dataset import labels, random_state
from rollcage.dataset.target import TargetError, resolve
from rollcage.diagnose import replay_files
from rollcage.diagnose.context import FailureContext, group_key
from rollcage.diagnose.investigation import BUDGET, UNKNOWN, investigate
from rollcage.diagnose.runner import TrialRunner
from rollcage.loader.iterator import MultiprocessIterator
from rollcage.loader.record import LoaderRecord
from rollcage.records import log, loop_exceptions, replay, words
from rollcage.records.descriptions import LoaderDescription
from rollcage.records.incident import Incident, WorkerError
from rollcage.records.policy import Policy
from rollcage.records.protocol import WorkerConfig
from rollcage.records.replay import Replay, StoredTaskRun
from rollcage.records.store import Store, default_directory, find
from rollcage.records.verdict import Verdict
from rollcage.supervisor.hangs import HangLimits
from rollcage.supervisor.pool import Pool

_MOST_EPOCHS = 20


@dataclasses.dataclass(frozen=True)
class Answer:
    """The verdict, with what the command line shows beside it."""

    incident: Incident | None
    verdict: Verdict
    interrupted: bool = False


def why(target: Any, incident: Incident | str | None = None, *, budget: float = BUDGET) -> Verdict:
    """Find the cause of an incident by trials, which run the dataset's code in other processes.

    Ctrl-C ends the search, and returns what is known by then.

    Args:
        target: The loader or its dataset, a function that returns one, or a name such as "train.py:make_loader".
        incident: An Incident, or the start of a stored one's id. The default is the latest over that dataset;
            if there is none, the target is loaded until a worker fails.
        budget: The seconds that it may take.

    Raises:
        ValueError: The target cannot be used, or is not the one that the incident had.
        LookupError: No incident has that id.
    """
    return answer(target, incident, budget).verdict


def answer(target: Any, wanted: Incident | str | None, budget: float) -> Answer:
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget < math.inf:
        raise TargetError(f"the budget must be a number of seconds above 0; got {budget!r}")
    store = Store(default_directory())
    known = list({incident.id: incident for incident in [*log.incidents(), *store.load()[0]]}.values())
    incident = find(known, wanted, store.directory) if isinstance(wanted, str) else wanted
    name, data = target if isinstance(target, str) else "FILE.py:NAME", resolve(target)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    described = labels.described(dataset)
    if incident is None:
        own = [i for i in known if _dataset_in(i.loader) == described]
        # The deaths that a job never came to, because it stopped for another, have no record of their batches.
        stopped = {i.job for i in own if i.action == "raised"}
        own = [i for i in own if i.action != "died" or i.worker is None or i.job not in stopped]
        # A sample that was left out for a listed exception needs no explanation as much as the other incidents do.
        incident = max(own, key=lambda i: (i.kind != "exception" or i.action == "raised", i.time), default=None)
    elif incident.loader and _dataset_in(incident.loader) != described:
        raise TargetError(
            f"incident {incident.id} was over {incident.loader}, but the target is {described}. Its samples would "
            "not be the same ones: name the dataset as the job had it."
        )
    deadline, is_record = time.monotonic() + budget, False
    if incident is not None:
        recorded = replay.load(store, incident.id) or _from_incident(incident)
        context = _with_similar(
            replay_files.context_of(incident, recorded, isinstance(dataset, IterableDataset)), known
        )
        # In a stream that shuffles by chance, no replay meets the record where the job did.
        is_record = context.iterable and incident.sample_name is not None and incident.worker is not None
        found = _investigate(data, context, recorded.default_collate, name, budget / 2 if is_record else budget)
        if (context.task_runs and not is_record) or found.interrupted or found.verdict.cause != UNKNOWN:
            return found
        if context.task_runs:
            left = max(deadline - time.monotonic(), budget / 10)
            log.say(f"no replay showed the cause, so it is loaded until a record fails, for at most {left / 2:.0f} s.")
            with random_state.kept():
                again = _load_until_failure(data, name, left, time.monotonic() + left, tests_records=True)
            return found if again.verdict.cause == UNKNOWN else again
    reason = f"no incident over {described} is stored" if incident is None else "its batches were not recorded"
    log.say(f"{reason}, so it is loaded until a worker fails, for at most {budget / 2:.0f} s.")
    with random_state.kept():
        return _load_until_failure(data, name, budget, deadline, tests_records=is_record)


def _dataset_in(loader: str | None) -> str:
    return LoaderDescription.parse(loader).dataset


def _from_incident(incident: Incident) -> Replay:
    """Make a replay for an incident that has none: one in a worker of torch's own, or a sample that raised."""
    in_worker = incident.worker is not None
    return Replay(
        task_runs=[StoredTaskRun(tasks=[repr(incident.samples)])] if incident.samples else [],
        position=0 if len(incident.samples) == 1 and incident.stage == "fetch" else None,
        workers=max(2, (incident.worker or 0) + 1) if in_worker else 0,
        start_method="fork" if in_worker else None,
    )


def _with_similar(context: FailureContext, known: list[Incident]) -> FailureContext:
    own = context.incident
    alike = [
        i for i in known if (i.job, i.rank, group_key(i)) == (own.job, own.rank, group_key(own)) and i.time < own.time
    ]
    return dataclasses.replace(context, similar=alike, deaths=len(alike) + 1)


def _investigate(data: Any, context: FailureContext, plain_collate: bool, name: str, budget: float) -> Answer:
    loader, incident = data if isinstance(data, DataLoader) else None, context.incident
    collates = loader is not None or plain_collate
    if not collates and incident.stage in ("collate", "send"):
        raise TargetError(
            f"incident {incident.id} came from a collate_fn, which a dataset lacks. Name the loader instead."
        )
    dataset = loader.dataset if loader is not None else data
    config = WorkerConfig(
        dataset=dataset,
        collate_fn=loader.collate_fn if loader is not None else default_collate if context.batched else default_convert,
        worker_init_fn=loader.worker_init_fn if loader is not None and context.workers else None,
        iterable=context.iterable,
        batched=context.batched,
        num_workers=max(1, context.workers),
        base_seed=context.base_seed,
    )
    context = dataclasses.replace(
        context, target=name, collates=collates, others=context.others or _any_tasks(context, dataset)
    )
    pool = Pool(config, multiprocessing.get_context("fork"), False, HangLimits(), [])
    try:
        verdict = investigate(runner := TrialRunner(context, pool, budget))
    finally:
        pool.close()
    if verdict.cause != UNKNOWN or incident.verdict is None or not incident.verdict.trials:
        with log.guarded("store the verdict"):
            log.annotate(msgspec.structs.replace(incident, verdict=verdict))
    return Answer(incident, verdict, runner.interrupted)


def _any_tasks(context: FailureContext, dataset: Any) -> list[bytes]:
    """Make up tasks to compare with, where none were recorded and the keys are indices."""
    if context.iterable or not context.batch or not all(type(key) is int for key in context.batch):
        return []
    with contextlib.suppress(TypeError):
        keys, size = list(range(0, len(dataset), max(1, len(dataset) // 256))), context.batch_size
        return [context.task_of(keys[start : start + size]) for start in range(0, len(keys), size)]
    return []


def _recorded_for(error: Exception) -> tuple[Incident, Replay]:
    """Return the incident and the replay of an exception that a loader has just raised. Raises TargetError."""
    loop_exceptions.store_latest()
    incident = next((one for one in log.latest() if one.id == loop_exceptions.incident_id(error)), None)
    if incident is None:
        said = stacks.failure_of(error, "main", None).message.splitlines()[-1]
        raise TargetError(
            f"the target's sampler or worker_init_fn failed, or it was asked for a sample that it lacks: {said}"
        ) from error
    return incident, replay.load(Store(default_directory()), incident.id) or _from_incident(incident)


def _load_until_failure(data: Any, name: str, budget: float, deadline: float, tests_records: bool = False) -> Answer:
    """Load the target until a worker fails, and investigate that. With `tests_records`, one that raises gets trials."""
    loader = copy.copy(data) if isinstance(data, DataLoader) else DataLoader(data, 8, num_workers=2, collate_fn=len)
    changes = {"num_workers": loader.num_workers or 1, "prefetch_factor": 2, "pin_memory": False, "timeout": 0}
    vars(loader).update(changes, persistent_workers=False)
    with contextlib.suppress(Exception):  # Iterating would advance the caller's samplers, so copies are used.
        parts = {name: vars(loader)[name] for name in ("sampler", "batch_sampler", "generator")}
        vars(loader).update(copy.deepcopy(parts, {id(loader.dataset): loader.dataset}))
    # The workers are forked, because spawn would import the target's script in each worker.
    stop: dict[str, Any] = {"on_bad_sample": "raise", "max_retries": 0, "investigate": "never", "start_method": "fork"}
    stop |= {"on_bad_sample": "skip", "skip_exceptions": (Exception,), "max_bad_samples": 0} if tests_records else {}
    policy, record = Policy(hang_timeout=budget / 8, **stop), LoaderRecord(name)
    until, interrupted = deadline - budget / 2, False
    try:
        while record.epochs < _MOST_EPOCHS and time.monotonic() < until:
            batches = MultiprocessIterator(loader, policy, record)
            try:
                any(time.monotonic() >= until for _ in batches)
            finally:
                batches._shutdown_workers()
    except KeyboardInterrupt:
        interrupted = True
    except WorkerError as error:
        if error.incident is not None and error.incident.verdict is not None:  # Trials have blamed a stream's record.
            return Answer(error.incident, error.incident.verdict)
        if (context := record.last_context) is None or error.incident is None:
            raise
        context = dataclasses.replace(context, incident=error.incident)
        return _investigate(loader, context, False, name, max(deadline - time.monotonic(), budget / 10))
    except Exception as error:
        incident, recorded = _recorded_for(error)
        context = replay_files.context_of(incident, recorded, isinstance(loader.dataset, IterableDataset))
        return _investigate(loader, context, False, name, max(deadline - time.monotonic(), budget / 10))
    loaded = f"{words.counted(record.batches, 'batch', 'batches')} loaded, and no worker failed."
    fix = "Put `rollcage run --` before the job's command, so that its next failure is recorded, and ask again then."
    summary = "The failure did not come."
    verdict = Verdict(cause=UNKNOWN, culprits=[], confidence=None, summary=summary, evidence=[loaded], fix=fix)
    return Answer(None, verdict, interrupted)
