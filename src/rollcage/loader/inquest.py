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

from rollcage.diagnose import archive
from rollcage.diagnose.conviction import Hearing
from rollcage.diagnose.investigation import BUDGET, UNKNOWN, investigate, restated
from rollcage.diagnose.lab import Lab
from rollcage.diagnose.scene import Scene, stack_of
from rollcage.loader.lane import Lane
from rollcage.loader.ledger import Docket, Ledger
from rollcage.records import journal, replay
from rollcage.records.failure import Failure
from rollcage.records.incident import Evidence, Incident, Verdict
from rollcage.records.policy import Policy
from rollcage.records.store import Store, default_directory
from rollcage.transport import forks
from rollcage.workers.launcher import ticks
from rollcage.workers.pool import Pool
from rollcage.workers.protocol import Recipe

_RECURRING = 3
_WHOLE_REPLAYS = 5
"""For each stack. Later ones keep only the batch in hand."""
_MOST_DOCKETS = 64
_MOST_RELATIVES = 12
_NEIGHBOURS_INCIDENTS = 50


@dataclasses.dataclass
class Inquest:
    pool: Pool
    recipe: Recipe
    policy: Policy
    ledger: Ledger
    lanes: list[Lane]
    interrupted: bool = False

    def survey(self, lane: Lane, failure: Failure, incident: Incident) -> Scene:
        """Before recovery has changed anything."""
        assert lane.worker is not None
        recipe, waiting = self.recipe, [item.payload for item in lane.pending if item.number is not None]
        checkpoint, legs = lane.history.lead_up(next(iter(waiting), lane.last_good))
        others = [task for other in self.lanes if other is not lane for task in other.known_tasks()] + waiting[1:]
        limit = self.policy.hang_timeout
        scene = Scene(
            incident=incident,
            failure=failure,
            legs=legs,
            others=[] if recipe.iterable else others,
            checkpoint=checkpoint,
            iterable=recipe.iterable,
            batched=recipe.batched,
            workers=recipe.num_workers,
            start_method=self.pool.start_method,
            base_seed=recipe.base_seed,
            own_file_positions=not recipe.iterable,
        )
        hung = limit if isinstance(limit, int | float) else round(lane.worker.clock.seconds)
        loaded = max(self.ledger.batches, sum(other.made for other in self.lanes)) + 1
        return dataclasses.replace(
            scene, hang_seconds=hung if failure.kind == "hang" else None, samples_loaded=loaded * scene.batch_size
        )

    def verdict(self, scene: Scene, hearing: Hearing | None, deadline: float | None) -> Verdict | None:
        """Called once for each death, with its incident as it is about to be published."""
        incident, guilty = scene.incident, hearing.guilty if hearing else []
        dockets, key = self.ledger.dockets, (stack_of(incident), min(2, len(guilty)))
        docket = dockets.setdefault(key if key in dockets or len(dockets) < _MOST_DOCKETS else None, Docket())
        docket.deaths += 1
        scene = dataclasses.replace(scene, hearing=hearing, relatives=list(docket.latest), deaths=docket.deaths)
        docket.latest[:] = [*docket.latest[1 - _MOST_RELATIVES :], _as_relative(incident)]
        self.ledger.unexplained_crashes += (unexplained := not guilty and incident.kind == "crash")
        self.ledger.last_scene = scene
        self._record(scene, whole=docket.deaths <= _WHOLE_REPLAYS or incident.action == "raised")
        if self.policy.investigate == "never" or key not in dockets:
            return None
        if docket.verdict is not None and not _needs_its_own(docket.verdict, scene):
            return restated(docket.verdict, docket.origin, scene)
        # Damage to the heap comes out in another place each time.
        recurs = docket.deaths >= _RECURRING or (unexplained and self.ledger.unexplained_crashes == _RECURRING)
        if self.policy.investigate == "always" or incident.action == "raised" or (recurs and not guilty):
            return self._search(scene, docket, deadline)
        return None

    def _record(self, scene: Scene, whole: bool) -> None:
        plain = self.recipe.collate_fn in (default_collate, default_convert)
        journal.attach(scene.incident, replay.SUFFIX, archive.replay_of(scene, whole, plain).encode())

    def without_trials(self, scene: Scene) -> Verdict | None:
        """For an incident that was published before it turned out to be the last."""
        if self.policy.investigate == "never":
            return None
        return investigate(Lab(dataclasses.replace(scene, no_trials="the job could not go on"), self.pool, BUDGET))

    def _search(self, scene: Scene, docket: Docket, deadline: float | None) -> Verdict | None:
        # Half of what the other ranks can wait, as the batch has still to be made.
        until = time.monotonic() + (BUDGET if deadline is None else min(BUDGET, (deadline - time.monotonic()) / 2))
        incident = scene.incident
        try:
            with _turn_on_this_host(until) as waited:
                if waited and not scene.convicted and (found := _neighbours(incident)) and found.verdict:
                    docket.verdict, docket.origin = found.verdict, found.id
                    return restated(found.verdict, found.id, scene)
                verdict = investigate(lab := Lab(scene, self.pool, max(0.0, until - time.monotonic())))
                self.interrupted = lab.interrupted
                if verdict.cause == UNKNOWN and (scene.no_trials or not lab.tallies) and incident.action != "raised":
                    return None  # Nothing was learnt, so the next death gets a search too.
                journal.keep(msgspec.structs.replace(incident, verdict=verdict))  # For a rank that is waiting.
        except KeyboardInterrupt:
            self.interrupted = True
            return None
        if not lab.interrupted and not (scene.no_trials and verdict.confidence != "proven"):
            docket.verdict, docket.origin = verdict, incident.id
        return verdict


def _as_relative(incident: Incident) -> Incident:
    """Without the stacks and the rest of its bulk, as it is kept for as long as the loader."""
    lean = Evidence(memory_history=incident.memory_history[-1:])
    return msgspec.structs.replace(incident, **msgspec.structs.asdict(lean))


def _needs_its_own(verdict: Verdict, scene: Scene) -> bool:
    """Whether an earlier verdict on the same stack leaves something open."""
    if verdict.culprits and not scene.convicted:  # Only a search finds this one's.
        return True
    elsewhere = all(other.samples != scene.incident.samples for other in scene.relatives)
    return verdict.cause == UNKNOWN and not scene.convicted and scene.deaths == _RECURRING and elsewhere


@contextlib.contextmanager
def _turn_on_this_host(until: float) -> Iterator[bool]:
    """Trials of two ranks would disturb each other. Yields whether it had to wait, which it does until `until`.

    The lock is the name of a socket that never listens: it needs no file, and goes when its process does.
    """
    name = f"\0rollcage-trials-{os.getuid()}-{zlib.crc32(os.fsencode(default_directory())):x}"
    waited = False
    with forks.not_inherited(socket.socket(socket.AF_UNIX)) as lock:
        for _ in ticks(until - time.monotonic()):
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
