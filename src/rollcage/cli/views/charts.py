"""Computes the geometry of the HTML page's two charts. The template draws them."""

from __future__ import annotations

import datetime
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from rollcage.cli.views import facts
from rollcage.records import messages, words
from rollcage.records.incident import Incident

LEFT, RIGHT = 150, 880
_ROW_HEIGHT = 24
_PLOT_TOP, _PLOT_BOTTOM = 14, 190
_MOST_ROWS = 48
_MOST_CURVES = 24


@dataclass(frozen=True)
class Mark:
    """Places a label, or a point or curve that belongs to one group of incidents, at (x, y)."""

    x: float
    y: float
    text: str
    cause: int = 0
    points: str = ""


@dataclass(frozen=True)
class Chart:
    """Holds the labels of a chart's rows and ticks, and the marks to draw in it."""

    height: int
    rows: list[Mark]
    ticks: list[Mark]
    marks: list[Mark]
    note: str = ""


def _ticks(labels: Sequence[str], y: float) -> list[Mark]:
    return [Mark(LEFT + (RIGHT - LEFT) * at / (len(labels) - 1), y, text) for at, text in enumerate(labels)]


def _clock_ticks(first: datetime.datetime, span: datetime.timedelta, y: float) -> list[Mark]:
    """Place the ticks of a time axis at whole seconds or minutes, so that each label is exact."""
    form, unit = ("%b %d %H:%M", 60) if span.days else ("%H:%M:%S", 1)
    seconds, lead = span.total_seconds(), -first.timestamp() % unit
    if not seconds or lead > seconds:
        return [Mark((LEFT + RIGHT) / 2, y, f"{first:{form}}")]
    step = unit * math.ceil(seconds / 5 / unit)
    return [
        Mark(round(LEFT + (RIGHT - LEFT) * after / seconds), y, f"{first + datetime.timedelta(seconds=after):{form}}")
        for after in (lead + step * at for at in range(6))
        if after <= seconds
    ]


def timeline(causes: Sequence[Sequence[Incident]]) -> Chart | None:
    """Chart the incidents over time, with a row for each rank and worker."""
    timed = [(when, i, number) for number, cause in enumerate(causes) for i in cause if (when := facts.moment(i))]
    if not timed:
        return None
    first, span = min(entry[0] for entry in timed), max(entry[0] for entry in timed) - min(entry[0] for entry in timed)

    def row_of(incident: Incident) -> tuple[int, int]:
        return -1 if incident.rank is None else incident.rank, -1 if incident.worker is None else incident.worker

    order = sorted({row_of(incident) for _, incident, _ in timed})
    heights = {row: 16 + _ROW_HEIGHT * at for at, row in enumerate(order[:_MOST_ROWS])}
    marks: dict[tuple[int, int, int], Mark] = {}  # Each spot gets one mark, however many incidents fall there.
    for when, incident, cause in timed:
        if (y := heights.get(row_of(incident))) is not None:
            x = round(LEFT + (RIGHT - LEFT) * ((when - first) / span if span else 0.5))
            marks.setdefault((x // 2, y, cause), Mark(x, y, f"{when:%H:%M:%S}  {messages.headline(incident)}", cause))
    bottom = 16 + _ROW_HEIGHT * len(heights)
    hidden = len(order) - len(heights)
    return Chart(
        bottom + 14,
        [Mark(LEFT - 14, y, _row_name(*row)) for row, y in heights.items()],
        _clock_ticks(first, span, bottom + 6),
        list(marks.values()),
        f"{hidden:,} more rows are not drawn." if hidden else "",
    )


def _row_name(rank: int, worker: int) -> str:
    return f"rank {rank}, " * (rank >= 0) + (f"worker {worker}" if worker >= 0 else "main process")


def memory(causes: Sequence[Sequence[Incident]]) -> Chart | None:
    """Chart memory against age for the workers that grew largest."""
    curves = [
        (incident, number) for number, cause in enumerate(causes) for incident in cause if incident.memory_history
    ]
    curves = [curve for curve in curves if all(map(words.is_plausible, chain(*curve[0].memory_history)))]
    curves = sorted(curves, key=lambda curve: -curve[0].memory_history[-1][1])[:_MOST_CURVES]
    if not curves:
        return None
    oldest = max(0.1, *(incident.memory_history[-1][0] for incident, _ in curves))
    largest = max(1, *(amount for incident, _ in curves for _, amount in incident.memory_history))

    def y_of(amount: float) -> float:
        return round(_PLOT_BOTTOM - (_PLOT_BOTTOM - _PLOT_TOP) * amount / largest, 1)

    marks = []
    for incident, cause in curves:
        points = [(round(LEFT + (RIGHT - LEFT) * age / oldest, 1), y_of(held)) for age, held in incident.memory_history]
        text = f"{messages.headline(incident)}: {words.size(incident.memory_history[-1][1])}"
        marks.append(Mark(*points[-1], text, cause, " ".join(f"{x},{y}" for x, y in points)))
    rows = [Mark(LEFT - 14, y_of(largest * at / 4), words.size(largest * at / 4)) for at in range(5)]
    ticks = _ticks([f"{oldest * at / 4:,.{1 if oldest < 20 else 0}f} s" for at in range(5)], _PLOT_BOTTOM + 22)
    return Chart(_PLOT_BOTTOM + 30, rows, ticks, marks)
