"""`rollcage.why`: the investigation of a stored incident, or of one that it first brings about."""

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

from rollcage.diagnose import archive
from rollcage.diagnose.investigation import BUDGET, UNKNOWN, investigate
from rollcage.diagnose.lab import Lab
from rollcage.diagnose.scene import Scene, stack_of
from rollcage.diagnose.target import TargetError, resolve
from rollcage.loader.ledger import Ledger
from rollcage.records import journal, messages, replay
from rollcage.records.incident import Incident, Verdict, WorkerError
from rollcage.records.policy import Policy
from rollcage.records.replay import Replay, StoredLeg
from rollcage.records.store import Store, default_directory, find
from rollcage.workers import labels, randomness
from rollcage.workers.hangs import HangLimits
from rollcage.workers.pool import Pool
from rollcage.workers.protocol import Recipe

_MOST_EPOCHS = 20


@dataclasses.dataclass(frozen=True)
class Answer:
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
    known = list({incident.id: incident for incident in [*journal.incidents(), *store.load()[0]]}.values())
    incident = find(known, wanted, store.directory) if isinstance(wanted, str) else wanted
    name, data = target if isinstance(target, str) else "FILE.py:NAME", resolve(target)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    described = labels.described(dataset)
    if incident is None:
        own = sorted(
            (i for i in known if _dataset_in(i.loader) == described), key=lambda i: (i.kind != "exception", i.time)
        )
        incident = own[-1] if own else None
    elif incident.loader and _dataset_in(incident.loader) != described:
        raise TargetError(
            f"incident {incident.id} was over {incident.loader}, but the target is {described}. Its samples would "
            "not be the same ones: name the dataset as the job had it."
        )
    deadline = time.monotonic() + budget
    if incident is not None:
        recorded = replay.load(store, incident.id) or _from_incident(incident)
        scene = _with_relatives(archive.scene_of(incident, recorded, isinstance(dataset, IterableDataset)), known)
        found = _investigate(data, scene, recorded.default_collate, name, budget)
        if scene.legs or found.interrupted or found.verdict.cause != UNKNOWN:
            return found
    reason = f"no incident over {described} is stored" if incident is None else "its batches were not recorded"
    journal.say(f"{reason}, so it is loaded until a worker fails, for at most {budget / 2:.0f} s.")
    with randomness.kept():
        return _hunt(data, name, budget, deadline)


def _dataset_in(loader: str | None) -> str:
    return (loader or "").partition(", built at ")[0]


def _from_incident(incident: Incident) -> Replay:
    """For a worker of torch's own, or a sample that raised."""
    in_worker = incident.worker is not None
    return Replay(
        legs=[StoredLeg(tasks=[repr(incident.samples)])] if incident.samples else [],
        position=0 if len(incident.samples) == 1 and incident.stage == "fetch" else None,
        workers=max(2, (incident.worker or 0) + 1) if in_worker else 0,
        start_method="fork" if in_worker else None,
    )


def _with_relatives(scene: Scene, known: list[Incident]) -> Scene:
    own = scene.incident
    alike = [
        i for i in known if (i.job, i.rank, stack_of(i)) == (own.job, own.rank, stack_of(own)) and i.time < own.time
    ]
    return dataclasses.replace(scene, relatives=alike, deaths=len(alike) + 1)


def _investigate(data: Any, scene: Scene, plain_collate: bool, name: str, budget: float) -> Answer:
    loader, incident = data if isinstance(data, DataLoader) else None, scene.incident
    collates = loader is not None or plain_collate
    if not collates and incident.stage in ("collate", "send"):
        raise TargetError(
            f"incident {incident.id} came from a collate_fn, which a dataset lacks. Name the loader instead."
        )
    dataset = loader.dataset if loader is not None else data
    recipe = Recipe(
        dataset=dataset,
        collate_fn=loader.collate_fn if loader is not None else default_collate if scene.batched else default_convert,
        worker_init_fn=loader.worker_init_fn if loader is not None and scene.workers else None,
        iterable=scene.iterable,
        batched=scene.batched,
        drop_last=False,
        num_workers=max(1, scene.workers),
        prefetch_factor=2,
        base_seed=scene.base_seed,
        shared_seed=None,
        skip_exceptions=(),
    )
    scene = dataclasses.replace(
        scene, target=name, collates=collates, others=scene.others or _any_tasks(scene, dataset)
    )
    pool = Pool(recipe, multiprocessing.get_context("fork"), False, HangLimits(), [])
    try:
        verdict = investigate(lab := Lab(scene, pool, budget))
    finally:
        pool.close()
    if verdict.cause != UNKNOWN or incident.verdict is None or not incident.verdict.trials:
        with journal.guarded("store the verdict"):
            journal.annotate(msgspec.structs.replace(incident, verdict=verdict))
    return Answer(incident, verdict, lab.interrupted)


def _any_tasks(scene: Scene, dataset: Any) -> list[bytes]:
    """To compare with, where none were recorded and the keys are indices."""
    if scene.iterable or not scene.batch or not all(type(key) is int for key in scene.batch):
        return []
    with contextlib.suppress(TypeError):
        keys, size = list(range(0, len(dataset), max(1, len(dataset) // 256))), scene.batch_size
        return [scene.task_of(keys[start : start + size]) for start in range(0, len(keys), size)]
    return []


def _hunt(data: Any, name: str, budget: float, deadline: float) -> Answer:
    from rollcage.loader.iterator import SurvivingIterator

    loader = copy.copy(data) if isinstance(data, DataLoader) else DataLoader(data, 8, num_workers=2, collate_fn=len)
    changes = {"num_workers": loader.num_workers or 1, "prefetch_factor": 2, "pin_memory": False, "timeout": 0}
    vars(loader).update(changes, persistent_workers=False)
    with contextlib.suppress(Exception):  # Iterating moves them on, and they are the caller's.
        parts = {name: vars(loader)[name] for name in ("sampler", "batch_sampler", "generator")}
        vars(loader).update(copy.deepcopy(parts, {id(loader.dataset): loader.dataset}))
    # It forks, as spawn would import the target's script in each worker.
    stop = {"on_bad_sample": "raise", "max_retries": 0, "investigate": "never", "start_method": "fork"}
    policy, ledger = Policy(hang_timeout=budget / 8, **stop), Ledger(name)  # type: ignore[arg-type]
    until, interrupted = deadline - budget / 2, False
    try:
        while ledger.epochs < _MOST_EPOCHS and time.monotonic() < until:
            batches = SurvivingIterator(loader, policy, ledger)
            try:
                any(time.monotonic() >= until for _ in batches)
            finally:
                batches._shutdown_workers()
    except KeyboardInterrupt:
        interrupted = True
    except WorkerError as error:
        if (scene := ledger.last_scene) is None or error.incident is None:
            raise
        scene = dataclasses.replace(scene, incident=error.incident)
        return _investigate(loader, scene, False, name, max(deadline - time.monotonic(), budget / 10))
    loaded = f"{messages.counted(ledger.batches, 'batch', 'batches')} loaded, and no worker failed."
    fix = "Put `rollcage run --` before the job's command, so that its next failure is recorded, and ask again then."
    summary = "The failure did not come."
    verdict = Verdict(cause=UNKNOWN, culprits=[], confidence=None, summary=summary, evidence=[loaded], fix=fix)
    return Answer(None, verdict, interrupted)
