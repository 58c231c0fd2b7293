"""Finds crashes that gather on one CPU or one host more often than chance allows.

The test assumes that every CPU or host is as likely as any other. Schedulers and shards make that only roughly true, so
the threshold is strict, and a result is reported as something to check and not as a cause.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rollcage.records.incident import SELF, Incident
from rollcage.records.words import is_plausible

_CHANCE = 0.001
_FEWEST = 4


def leads(incidents: Sequence[Incident]) -> list[str]:
    """Return a sentence for each CPU or host that has more than its share of the unexplained crashes."""
    crashes = _unexplained(incidents)
    return [*_by_cpu(crashes), *_by_host(crashes, incidents)]


def _unexplained(incidents: Sequence[Incident]) -> list[Incident]:
    """Return the crashes that have no known cause. Keep one per batch, because its retries are not independent."""
    first: dict[Hashable, Incident] = {}
    for incident in incidents:
        verdict = incident.verdict
        explained = incident.bad_samples or (verdict and verdict.cause not in ("flaky", "concurrency", "unknown"))
        if incident.kind == "crash" and incident.sender in (None, SELF) and not explained:
            place = incident.job, incident.host, incident.rank, incident.loader, incident.epoch, incident.batch
            first.setdefault(place, incident)
    return list(first.values())


def _beyond_chance(hits: int, total: int, places: int, candidates: int) -> bool:
    """Return whether `hits` of `total` crashes in one place are too many for chance.

    Each crash is assumed to fall on one of `places` at random, and any of `candidates` could have been the place with
    that many.
    """
    if not is_plausible(candidates) or hits < max(_FEWEST, total / 3, 1.5 * total / places):
        return False
    tail = sum(
        math.exp(
            math.lgamma(total + 1)
            - math.lgamma(count + 1)
            - math.lgamma(total - count + 1)
            + (total - count) * math.log(places - 1)
            - total * math.log(places)
        )
        for count in range(hits, total + 1)
    )
    return tail * candidates < _CHANCE


def _by_cpu(crashes: Sequence[Incident]) -> Iterator[str]:
    hosts = defaultdict(list)
    for crash in crashes:
        # A process that is pinned to one CPU can crash nowhere else.
        if crash.cpu is not None and crash.resources.get("allowed_cpus", 0) > 1:
            hosts[crash.host].append(crash)
    for host, own in hosts.items():
        allowed = [crash.resources["allowed_cpus"] for crash in own]
        for cpu, hits in Counter(crash.cpu for crash in own).most_common(2):  # A core may be two CPUs.
            if _beyond_chance(hits, len(own), min(allowed), max(allowed) * len(hosts)):
                yield (
                    f"{hits} of {len(own)} unexplained crashes on {host} were on CPU {cpu}, of {min(allowed)} that "
                    "they could use: more than chance, unless the scheduler favours it. Run `rollcage doctor --stress "
                    "600` there, and the job without that CPU (taskset -c)."
                )


def _by_host(crashes: Sequence[Incident], incidents: Sequence[Incident]) -> Iterator[str]:
    """Find a host with too many crashes.

    Only jobs on several hosts count, as separate jobs do unknown amounts of work.
    """
    seen: defaultdict[str, set[str]] = defaultdict(set)
    for incident in incidents:
        seen[incident.job].add(incident.host)
    spread = [(crash, count) for crash in crashes if (count := max(len(seen[crash.job]), _hosts_of(crash))) > 1]
    for host, hits in Counter(crash.host for crash, _ in spread).most_common(1):
        counts = [count for _, count in spread]
        if _beyond_chance(hits, len(spread), min(counts), max(counts)):
            shared = len(set().union(*seen.values())) > 1
            yield (
                f"{hits} of {len(spread)} unexplained crashes were on {host}, one of {min(counts)} hosts: more than "
                f"chance, if they do like work{'' if shared else ' and all write to this store'}. Run `rollcage doctor "
                "--json` on each, and then `rollcage compare`."
            )


def _hosts_of(crash: Incident) -> int:
    """Return how many hosts the crashed job had, going by torchrun's variables."""
    ranks, local = (crash.environment.get(name, "") for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    counts = all(text.isdecimal() and len(text) < 10 for text in (ranks, local))
    return int(ranks) // int(local) if counts and int(local) else 1
