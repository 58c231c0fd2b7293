"""Draws the throughput as an SVG, with a panel per workload and a bar per loader, in multiples of torch's rate."""

import math
import statistics
from collections.abc import Iterator

from figures import Results, Round, ratios
from setups import BASELINE, LIMIT, OURS

_COLUMNS, _PANEL, _LABEL, _BAR, _ROW, _MARGIN = 3, 290, 100, 135, 16, 14
_INK, _FAINT, _PEER, _ACCENT = "#1f2328", "#656d76", "#b6bec8", "#0b6bcb"


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{words}</text>'


def _times(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}&#215;"


def _panel(name: str, by_loader: dict[str, list[Round]], left: int, top: int) -> Iterator[str]:
    gains = {loader: ratios(rounds, by_loader[BASELINE]) for loader, rounds in by_loader.items()}
    # The limit is only written out: for tiny items its bar would leave no room for the others.
    limit = gains.pop(LIMIT, None)
    yield _text(left, top, name, 'font-size="13" font-weight="bold"')
    if limit:
        words = f"limit {_times(statistics.median(limit))}"
        yield _text(left + _PANEL - 24, top, words, f'text-anchor="end" fill="{_FAINT}"')
    scale = _BAR / max((gain for found in gains.values() for gain in found), default=1)
    for row, (loader, found) in enumerate(gains.items(), 1):
        x, y, weight = left + _LABEL, top + 3 + row * _ROW, 'font-weight="bold"' if loader == OURS else ""
        yield _text(x - 6, y, loader, f'text-anchor="end" {weight}')
        if not found:
            problem = next((one.problem for one in by_loader[loader] if one.problem), "not measured")
            yield _text(x, y, problem.partition(":")[0], f'fill="{_FAINT}"')
            continue
        middle, low, high = statistics.median(found), x + scale * min(found), x + scale * max(found)
        colour = _ACCENT if loader == OURS else _PEER
        yield f'<rect x="{x}" y="{y - 10}" width="{scale * middle:.1f}" height="12" fill="{colour}"/>'
        yield f'<path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="{_INK}"/>'
        yield _text(high + 4, y, _times(middle), weight)


def svg(results: Results, workers: int) -> str:
    tall = _ROW * max(len(by_loader.keys() - {LIMIT}) for by_loader in results.values()) + 36
    width, height = _COLUMNS * _PANEL + _MARGIN, math.ceil(len(results) / _COLUMNS) * tall + 42
    title = f"Batches per second as a multiple of torch's, with {workers} workers: median and range. Longer is faster."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
        f' font-family="Helvetica, Arial, sans-serif" font-size="11" fill="{_INK}" role="img">',
        f"<title>{title}</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',  # Dark ink must stay legible on a dark page.
        _text(_MARGIN, 22, title, f'font-size="13" fill="{_FAINT}"'),
    ]
    for place, (name, by_loader) in enumerate(results.items()):
        parts += _panel(name, by_loader, _MARGIN + place % _COLUMNS * _PANEL, 52 + place // _COLUMNS * tall)
    return "\n".join([*parts, "</svg>\n"])
