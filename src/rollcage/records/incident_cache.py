"""Keeps a process's incidents in memory. However many workers die, they take only a few megabytes."""

from __future__ import annotations

import itertools
import pickle
import zlib
from typing import Any, NamedTuple

from msgspec.structs import replace

from rollcage.records.incident import Incident

_MOST_KEPT = 10_000
_MOST_UNPACKED = 20


class _Packed(NamedTuple):
    """Holds a compressed incident. Its keys stay the sampler's own objects, because those may not pickle."""

    rest: bytes
    samples: tuple[Any, ...]
    bad_samples: tuple[Any, ...]
    stand_ins: tuple[Any, ...]
    culprits: tuple[Any, ...]


class IncidentCache:
    """Keeps the latest few incidents as they are, and the older ones compressed."""

    def __init__(self) -> None:
        self._latest: dict[str, Incident] = {}
        self._packed: dict[str, _Packed] = {}
        self._dictionary = b""
        """This is the pickle of the first incident that was packed. One job's incidents are much alike, so the rest
        are compressed against it."""

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._latest or incident_id in self._packed

    def add(self, incident: Incident) -> None:
        """Add an incident, or replace an earlier form of it. Past the limit, drop the second oldest."""
        if incident.id in self._packed:
            self._packed[incident.id] = self._pack(incident)
            return
        self._latest[incident.id] = incident
        if len(self._latest) > _MOST_UNPACKED:
            oldest = self._latest.pop(next(iter(self._latest)))
            self._packed[oldest.id] = self._pack(oldest)
        if len(self._latest) + len(self._packed) > _MOST_KEPT:
            del self._packed[next(itertools.islice(self._packed, 1, None))]

    def latest(self) -> list[Incident]:
        return list(self._latest.values())

    def all(self) -> list[Incident]:
        return [*map(self._unpack, self._packed.values()), *self._latest.values()]

    def _pack(self, incident: Incident) -> _Packed:
        verdict = incident.verdict
        keys = incident.samples, incident.bad_samples, incident.stand_ins, verdict.culprits if verdict else []
        pickled = pickle.dumps(_with_keys(incident, [], [], [], []))
        self._dictionary = self._dictionary or pickled
        compressor = zlib.compressobj(zdict=self._dictionary)
        return _Packed(compressor.compress(pickled) + compressor.flush(), *map(tuple, keys))

    def _unpack(self, packed: _Packed) -> Incident:
        pickled = zlib.decompressobj(zdict=self._dictionary).decompress(packed.rest)
        return _with_keys(pickle.loads(pickled), *map(list, packed[1:]))


def _with_keys(
    incident: Incident, samples: list[Any], bad_samples: list[Any], stand_ins: list[Any], culprits: list[Any]
) -> Incident:
    verdict = incident.verdict and replace(incident.verdict, culprits=culprits)
    return replace(incident, samples=samples, bad_samples=bad_samples, stand_ins=stand_ins, verdict=verdict)
