"""Shows the loaders of running jobs and their workers, for `rollcage top`."""

from __future__ import annotations

from collections.abc import Iterator

from rollcage.cli.views.layout import Row
from rollcage.records.activity import Activity, LoaderActivity, WorkerActivity
from rollcage.records.waiting import NOTABLE_SHARE
from rollcage.records.words import counted, size

_COLUMNS = "  {:>6} {:>8}  {:<10} {:>8} {:>9}  "
_ROWS_PER_LOADER = 4
"""A loader takes this many rows besides those of its workers."""
_LONG_SECONDS = 5.0


def rows(activity: Activity, screen: tuple[int, int] | None = None) -> Iterator[Row]:
    """Yield a few rows for each loader. Given a screen's width and height, leave out what does not fit."""
    width, most = (None, None) if screen is None else (screen[0], _most_workers(activity, screen[1]))
    for pid in activity.unanswered:
        text = f"pid {pid} does not answer. It may be stopped, or in native code that holds the GIL."
        yield Row(text, style="yellow", overflow="keep")
    for number, loader in enumerate(activity.loaders):
        yield from [Row()] * bool(number and most != 0)
        yield from _loader(loader, most, width)


def _most_workers(activity: Activity, height: int) -> int:
    """Return how many workers of each loader there is room for."""
    counts = [len(loader.workers) for loader in activity.loaders]
    room = height - len(activity.unanswered) - _ROWS_PER_LOADER * len(counts)
    return next((most for most in range(height, 0, -1) if sum(min(count, most + 1) for count in counts) <= room), 0)


def _loader(loader: LoaderActivity, most: int | None, width: int | None) -> Iterator[Row]:
    rank = "" if loader.rank is None else f", rank {loader.rank}"
    yield Row(f"job {loader.job}{rank}, pid {loader.pid}: {loader.loader}", style="bold", overflow="keep")
    is_slow = loader.in_epoch and loader.statistics.waiting_share > NOTABLE_SHARE
    yield Row(_progress(loader), "  ", style="yellow" * is_slow, overflow="keep")
    if not loader.workers or most == 0:
        return
    yield Row("sample", _COLUMNS.format("worker", "pid", "state", "for", "memory"), style="cyan", overflow="keep")
    shown = sorted(loader.workers, key=lambda one: (one.state == "idle", -one.seconds))[:most]
    yield from (_worker(one, width) for one in loader.workers if one in shown)
    if hidden := len(loader.workers) - len(shown):
        yield Row(f"and {counted(hidden, 'more worker')}, which `rollcage top | less` lists", "  ", overflow="keep")


def _progress(loader: LoaderActivity) -> str:
    numbers = loader.statistics
    rate = f"{numbers.batches_per_second:,.{1 if numbers.batches_per_second >= 1 else 2}f} batches/s"
    parts = [f"epoch {loader.epoch}{'' if loader.in_epoch else ' is over'}", rate]
    parts.append(f"the loop {'waits' if loader.in_epoch else 'waited'} {numbers.waiting_share:.0%} of the time")
    if loader.seconds_waiting >= 1:
        parts.append(f"now for {_duration(loader.seconds_waiting)}")
    elif loader.seconds_unused >= _LONG_SECONDS:
        parts.append(f"last used {_duration(loader.seconds_unused)} ago")
    parts += [counted(numbers.restarts, "restart")] * bool(numbers.restarts)
    return ", ".join(parts)


def _worker(one: WorkerActivity, width: int | None) -> Row:
    name, memory = "main" if one.worker is None else one.worker, size(one.memory_bytes) if one.memory_bytes else "-"
    state = one.state if one.state.isalpha() else "?"
    style = "red" if one.state != "idle" and one.seconds >= _LONG_SECONDS else "none"
    label = _COLUMNS.format(name, one.pid, state, _duration(one.seconds), memory)
    sample = one.sample or "-"
    if width is not None and len(sample) > (room := max(20, width - len(label))):
        # The key at the start and the file's name at the end say most.
        sample = f"{sample[: room // 2 - 3]}...{sample[room // 2 - room :]}"
    return Row(sample, label, style=style, label_style=style, overflow="keep")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
