"""Writes the part of `rollcage run`'s summary that says why the training loop waited."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from rollcage.cli.waiting_advice import Change, Reason, advise, recurring_seconds
from rollcage.records.waiting import FORMAT_VERSION, NOTABLE_SHARE, WaitReport
from rollcage.records.words import counted, printable

_FEWEST_SECONDS = 2.0
"""Less waiting than this, apart from recovery and the first start of workers, is not worth a word."""
_FEWEST_STACKS, _FEWEST_AT_A_LINE = 10, 2
_MOST_LISTED = 3
_LARGE_PART = 0.25
"""A part of the waiting that the reason does not cover gets a note if it is larger than this."""
_MAIN_LINE = 0.6
"""The advice names a line only if it has more than this share of the stacks."""
_NOT_IN_LOADING = {Reason.RECOVERY, Reason.STARTS, Reason.UNUSED_BATCHES, Reason.TRAINING_PROCESS}
"""For these reasons, the lines and the samples at which workers were seen would only distract."""

_SPLITS = "The dataset must divide its records among workers, which `rollcage check` tests."
_OTHER_DRAWS = "It changes the random draws."
_CHANGES = {
    Change.PERSISTENT_WORKERS: "persistent_workers=True. Workers then do not see later changes to the dataset.",
    Change.ONE_LOADER: "Build this loader once, with persistent_workers=True, and not anew for each epoch.",
    Change.SHORTER_SAMPLER: "Have the sampler or the stream end where the loop does, or lower prefetch_factor.",
    Change.USE_WORKERS: "Give the loader workers, as with num_workers=4.",
    Change.SCALE_WORKERS: 'rollcage run --max-workers auto, or Policy(max_workers="auto"), adds workers while they '
    f"help. {_OTHER_DRAWS}",
    Change.MORE_WORKERS: "Raise num_workers.",
    Change.RAISE_MAX_WORKERS: "Raise max_workers, which the loader has reached.",
    Change.SEED_BY_BATCH: 'rollcage run --seeding batch, or Policy(seeding="batch"), lets the other workers go on '
    f"meanwhile. {_OTHER_DRAWS}",
    Change.PREFETCH_MORE: "Raise prefetch_factor, so that the other workers can get further ahead.",
    Change.SPLIT_STREAM: "Divide the stream evenly among the workers, as by giving it more shards.",
    Change.WAIT_LESS: "Make {place} wait less, as by keeping the data on a local disk. The loader already adds workers "
    "where they help.",
    Change.COMPUTE_LESS: "Make {place} cheaper. The loader already adds workers where they help.",
    Change.COMPUTE_LESS_OR_ADD_CORES: "Make {place} cheaper, or give the job more cores.",
}


def summary(events: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines on the process that has waited longest, if any has waited for more than a tenth of its time."""
    processes = _latest_reports(events)
    # A process that lasted for a small part of the job, as to prepare data, does not speak for the job.
    longest = max((reports[0].seconds for reports in processes.values()), default=0.0)
    waiting = {
        pid: reports
        for pid, reports in processes.items()
        if _waited(reports) > NOTABLE_SHARE * max(reports[0].seconds, longest / 2)
        and sum(map(recurring_seconds, reports)) >= _FEWEST_SECONDS
    }
    if not waiting:
        return
    pid, reports = max(waiting.items(), key=lambda item: _waited(item[1]))
    report, waited = max(reports, key=recurring_seconds), _waited(reports)
    who = "the loop" if len(processes) == 1 else f"process {pid}" if report.rank is None else f"rank {report.rank}"
    others = f" So did {counted(len(waiting) - 1, 'other process', 'other processes')}." * (len(waiting) > 1)
    share = f"{waited / report.seconds:.0%} of its time ({waited:,.1f} s of {report.seconds:,.1f} s)"
    yield f"rollcage: {who} waited for data {share}.{others}"
    everyones = (other for reports in processes.values() for other in reports)
    alike = [other for other in everyones if (other.loader, other.setup) == (report.loader, report.setup)]
    yield from (printable(f"  {line}") for line in _explanation(report, alike, is_only=len(reports) == 1))


def _latest_reports(events: Sequence[dict[str, Any]]) -> dict[int, list[WaitReport]]:
    found = {}
    for pid, event in {event["pid"]: event for event in events if event["event"] == "waiting"}.items():
        with contextlib.suppress(KeyError, msgspec.ValidationError):
            reports = msgspec.convert(event["reports"], list[WaitReport])
            if reports and all(report.version == FORMAT_VERSION for report in reports):
                found[pid] = reports
    return found


def _waited(reports: list[WaitReport]) -> float:
    return min(sum(report.waits.total for report in reports), reports[0].seconds)


def _explanation(report: WaitReport, alike: list[WaitReport], is_only: bool) -> Iterator[str]:
    """Yield the lines on one loader. `alike` has the reports of all processes on that loader."""
    reason, change = advise(report)
    yield f"for   {report.loader}" + f" ({report.waits.total:,.1f} s of that)" * (not is_only)
    yield f"why   {_reason(reason, report)}"
    # Workers are not looked at during first batches, when they may still be starting.
    has_looks = reason not in _NOT_IN_LOADING and not (reason is Reason.FIRST_BATCHES and report.setup.num_workers)
    lines = _commonest_lines(alike) if has_looks else []
    yield from (f"time  {share:4.0%}  {line}" for line, share in lines)
    if has_looks:
        if not lines and (missing := _why_no_lines(alike)):
            yield f"time  The lines are not known, because {missing}."
        slowest = sorted((item for one in alike for item in one.slowest.items()), key=lambda item: item[1])
        for name, seconds in Counter(dict(slowest)).most_common(_MOST_LISTED):
            yield f"slow  {seconds:.1f} s  {name}"
    if change is not None:
        place = lines[0][0].partition(" in ")[0] if lines and lines[0][1] > _MAIN_LINE else "the loading"
        splits = report.setup.iterable and change in (Change.USE_WORKERS, Change.MORE_WORKERS)
        yield f"try   {_CHANGES[change].format(place=place)}" + f" {_SPLITS}" * splits
    yield from (f"note  {note}" for note in _notes(reason, report))


def _notes(reason: Reason, report: WaitReport) -> Iterator[str]:
    waits, large = report.waits, _LARGE_PART * report.waits.total
    if reason is not Reason.STARTS and (starts := waits.first_start + waits.later_starts) > large:
        yield f"{starts:,.1f} s of the waiting went into starting workers."
    if reason is not Reason.UNUSED_BATCHES and waits.unused_batches > large:
        yield f"{waits.unused_batches:,.1f} s of the waiting went into finishing epochs that were left early."
    if report.seconds_stopped > large:
        yield f"The waiting may include {report.seconds_stopped:,.1f} s in which the job was suspended or held the GIL."
    if waits.on_other_thread:
        yield "A thread other than the main one took the batches. If it only fetches ahead, the loop waited less."


def _why_no_lines(reports: list[WaitReport]) -> str | None:
    """Say why the stacks give no fair picture. Those that cannot be read may be the ones that change quickly."""
    stacks, unread = sum(one.stacks for one in reports), sum(one.unread_stacks for one in reports)
    if unread > max(1, stacks / 2):
        return "the stacks could not be read (see docs/waiting.md)"
    return "too few stacks were read" if stacks < _FEWEST_STACKS else None


def _commonest_lines(reports: list[WaitReport]) -> list[tuple[str, float]]:
    """Return the lines at which the workers were found most often, each with its share of the stacks."""
    if _why_no_lines(reports):
        return []
    lines, stacks = sum((Counter(one.lines) for one in reports), Counter[str]()), sum(one.stacks for one in reports)
    often = [(line, count / stacks) for line, count in lines.most_common() if line and count >= _FEWEST_AT_A_LINE]
    return often[:_MOST_LISTED]


def _reason(reason: Reason, report: WaitReport) -> str:
    waits, looks = report.waits, report.looks
    who = f"Its {counted(looks.most_workers, 'worker')}" if report.setup.num_workers else "The loop itself"
    computing, seconds = looks.computing / max(1, looks.computing + looks.blocked), looks.seconds or 1.0
    computed = f"{who} computed {computing:.0%} of the time"
    cores = f"{report.cores:.3g} core{'s' * (report.cores != 1)}"
    return {
        Reason.UNKNOWN: "The measurements do not point to one cause.",
        Reason.RECOVERY: f"Most of that, {report.seconds_lost:,.1f} s, went into recovery from failures.",
        Reason.STARTS: f"Its workers were started {waits.starts:,} times, which took "
        f"{waits.first_start + waits.later_starts:,.1f} s.",
        Reason.FIRST_BATCHES: f"{waits.first_batches:,.1f} s went into the first batch of each epoch, which is not "
        "loaded ahead.",
        Reason.UNUSED_BATCHES: f"Epochs were left early, and {waits.unused_batches:,.1f} s went into finishing batches "
        "that were not used.",
        Reason.TRAINING_PROCESS: "Its workers were often idle, as when the sampler is slow, batches are tiny or epochs "
        "are short.",
        Reason.STREAMS_ENDED: f"On average {looks.ended / seconds:.0%} of its workers had come to the end of their "
        "streams, while the others went on.",
        Reason.SLOW_BATCHES: f"Some batches take much longer than others. On average {looks.held_up / seconds:.0%} of "
        "its workers stood idle behind one.",
        Reason.NO_WORKERS: "It has no workers, so the loop loads each batch itself.",
        Reason.BLOCKED: f"{who} waited {1 - computing:.0%} of the time, as for storage or the network.",
        Reason.CORES_FREE: f"{computed}, and {report.free_cores or 0:.1f} of the process's {cores} stayed free.",
        Reason.CORES_BUSY: f"{computed}, and the process's {cores} had little time to spare.",
    }[reason]
