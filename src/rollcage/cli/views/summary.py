"""Writes the summary at the end of `rollcage run`, which puts a failed job's first failure first."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rollcage.cli.views import waiting
from rollcage.records import shared_files
from rollcage.records.messages import loop_totals, totals
from rollcage.records.words import counted, printable, signal_name

_CONSEQUENCE = re.compile(
    r"(RuntimeError|Dist\w*Error): .*(gloo|NCCL|by peer|Timed out waiting|DataLoader worker \(pid|c10d|TCPStore)"
    r"|(ChildFailed|WorkerGroup|CalledProcess)Error|(Signal|ProcessExited|ProcessRaised)Exception",
    re.DOTALL,
)
"""This matches what a process says when it fails only because another process has failed."""
_LAUNCHER_SECONDS = 30.0
"""A launcher ends the other ranks within this many seconds once one has exited."""
_MOST_FOLLOWERS = 8
_NO_LOADER = (
    "rollcage: no DataLoader was seen in this job, so none was protected. If it has one, check that rollcage is "
    "installed for the Python that runs it, and that the environment reaches that process (not so through ssh, "
    "sudo, docker run or an existing Ray cluster)."
)


@dataclass(frozen=True)
class _FatalEvent:
    """Describes the end of a process, which may be why the job failed."""

    role: Literal["cause", "vanished", "exit", "unrelated", "consequence"]
    """A "cause" is an incident that ended a rank, a worker or a process that loads data. An "unrelated" one ended
    some other process, which the job may tolerate. A "consequence" only followed another process's failure. A rank
    with no incident has either "vanished" or made an orderly "exit"."""
    at: float
    line: str
    text: str


def _from_incidents(incidents: Sequence[dict[str, Any]], trainers: set[int]) -> Iterator[_FatalEvent]:
    """Yield the incidents that ended a process.

    `trainers` are the pids of the command and of processes with loaders.
    """
    for incident in incidents:
        left_to_loader = incident["action"] == "died" and incident["worker"] is not None and not incident["own"]
        if incident["action"] not in ("died", "raised") or left_to_loader:
            continue
        at, line = datetime.datetime.fromisoformat(incident["time"]).timestamp(), incident["headline"]
        if incident["worker"] is None and _CONSEQUENCE.match(incident["message"]):
            said = re.sub(r"^\[.*?\] *", "", incident["message"].partition(": ")[2]).partition("\n")[0][:80]
            yield _FatalEvent("consequence", at, printable(f"{line}: {said}".rstrip(": ")), incident["text"])
        else:
            central = incident["pid"] in trainers or (incident["rank"], incident["worker"]) != (None, None)
            yield _FatalEvent("cause" if central else "unrelated", at, line, incident["text"])


def _from_ends(events: Sequence[dict[str, Any]], incidents: Sequence[dict[str, Any]]) -> Iterator[_FatalEvent]:
    """Yield the ends of ranks that no incident explains. A sample that a rank left out explains nothing."""
    died = {incident["pid"] for incident in incidents if incident["action"] == "died"}
    raised = {incident["pid"] for incident in incidents if incident["action"] == "raised"}
    ranks = {event["pid"]: event["rank"] for event in events if event["event"] == "loader"}
    for event in events:
        if ranks.get(event["pid"]) is not None and event["pid"] not in died:
            name = f"rank {ranks[event['pid']]} (pid {event['pid']})"
            if event["event"] == "vanished":
                why = "It was killed, as by the out-of-memory killer or the launcher, or it called os._exit."
                yield _FatalEvent("vanished", event["at"], line := f"{name} ended without a word", f"{line}\n  {why}")
            elif event["event"] == "exit" and event["pid"] not in raised:
                why = "It did not crash. If it called sys.exit, its own output above may say why."
                yield _FatalEvent("exit", event["at"], line := f"{name} exited before the others", f"{line}\n  {why}")


def _ordered(found: list[_FatalEvent]) -> list[_FatalEvent]:
    """Return the first failure, followed by those that came with it or after it."""
    found = sorted(found, key=lambda event: event.at)

    def of(*roles: str) -> list[_FatalEvent]:
        return [event for event in found if event.role in roles]

    first = next(iter(of("cause", "vanished") or of("unrelated")[::-1] or of("consequence")), None)
    if first is None:
        return []
    # A rank that exits early also makes the others vanish or fail, so it comes first.
    if first.role in ("vanished", "consequence"):
        first = next((end for end in of("exit") if first.at - _LAUNCHER_SECONDS < end.at < first.at), first)
    later = [f for f in found if f is not first and f.role != "exit" and (f.role != "unrelated" or f.at > first.at)]
    return [first, *later]


def summary(events: Sequence[dict[str, Any]], pid: int, status: int, interrupted: bool) -> Iterator[str]:
    """Yield the lines of the summary. `pid` and `status` are those of the command that was run."""
    incidents = list({event["id"]: event for event in events if event["event"] == "incident"}.values())
    in_loop, uncaught = (
        {event["id"] for event in events if event["event"] == name} for name in ("in loop", "uncaught")
    )
    # An exception that the training loop has caught is not why the job failed.
    from_loop = [incident for incident in incidents if incident["id"] in in_loop]
    incidents = [incident for incident in incidents if incident["id"] in uncaught or incident["id"] not in in_loop]
    exits = [event for event in events if event["event"] == "exit"]
    trainers = {pid, *(event["pid"] for event in events if event["event"] == "loader")}
    found = [*_from_incidents(incidents, trainers), *_from_ends([] if interrupted else events, incidents)]
    failures = _ordered(found) if status else []
    if failures:
        ending = f"died of {signal_name(-status)}" if status < 0 else f"failed with status {status}"
        first, *followers = failures
        yield f"rollcage: the job {ending}. The first failure: {first.text}"
        yield from (f"  then  {follower.line}" for follower in followers[:_MOST_FOLLOWERS])
        if len(followers) > _MOST_FOLLOWERS:
            yield f"  and {len(followers) - _MOST_FOLLOWERS:,} more"
    if not failures or interrupted:
        yield from waiting.summary(events)
    handled = [incident for incident in incidents if incident["id"] not in in_loop]
    if deaths := [incident for incident in handled if incident["worker"] is not None or incident["bad_samples"]]:
        yield "rollcage: " + totals(
            deaths=sum(incident["kind"] != "exception" for incident in deaths),
            seconds_lost=sum(event["seconds_lost"] for event in exits),
            bad_samples=sum(incident["bad_samples"] for incident in deaths if incident["action"] != "raised"),
            times_left_out=sum(event["left_out"] for event in exits),
            stored=any(incident["stored"] for incident in deaths),
        )
        files = (incident["from_file"] for incident in deaths if incident.get("from_file"))
        yield from (f"  {line}" for line in shared_files.summary_lines(files))
    if from_loop and not (failures and uncaught >= in_loop):
        count, last = max(len(from_loop), sum(event.get("in_loop", 0) for event in exits)), from_loop[-1]
        yield "rollcage: " + loop_totals(count, last["headline"], last["id"] if last["stored"] else None)
    if not failures and (others := [i for i in incidents if i["worker"] is None and i["kind"] == "crash"]):
        crashes = counted(len(others), "other crash", "other crashes")
        yield f"rollcage: the job went on after {crashes}: {others[0]['headline']}"
    drills = {(event["pid"], event["loader"]): event["text"] for event in events if event["event"] == "drill"}
    yield from (f"rollcage: {text}" for text in dict.fromkeys(drills.values()))
    if not any(event["event"] == "loader" for event in events) and not failures and not interrupted:
        reasons = (event["reason"] for event in events if event["event"] == "fallback")
        yield next((f"rollcage: no DataLoader was protected: {reason}" for reason in reasons), _NO_LOADER)
