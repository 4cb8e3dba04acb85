"""Draws latency against time as SVG, in one small panel a model."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

_COLUMNS = 3
_WIDTH, _HEIGHT = 300, 190  # Of a panel, with its margins.
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 16, 26, 30
_HEADER = 30
_BINS = 120
_COLOURS = ("#c2410c", "#1d4ed8")


@dataclass
class Series:
    name: str
    seconds: Sequence[float]
    milliseconds: Sequence[float]


def _medians(series: Series, end_s: float) -> list[tuple[float, float]]:
    bins = defaultdict(list)
    for point in zip(series.seconds, series.milliseconds, strict=True):
        bins[int(_BINS * point[0] / end_s)].append(point)
    return [(points[0][0], statistics.median(ms for _, ms in points)) for points in bins.values()]


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def _panel(title: str, all_series: Sequence[Series]) -> list[str]:
    end_s = max(series.seconds[-1] for series in all_series)
    lines = [_medians(series, end_s) for series in all_series]
    top_ms = 1.15 * max(ms for line in lines for _, ms in line)

    def x(seconds: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * seconds / end_s

    def y(milliseconds: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * milliseconds / top_ms

    parts = [_text(_LEFT, _TOP - 8, title)]
    for share in (0, 0.5, 1):
        parts += [
            f'<path d="M{x(0)} {y(share * top_ms):.1f}H{x(end_s)}" stroke="#ddd"/>',
            _text(_LEFT - 5, y(share * top_ms) + 4, f"{share * top_ms:.2f}", "end"),
            _text(x(share * end_s), y(0) + 15, f"{share * end_s:.1f}", "middle"),
        ]
    for line, colour in zip(lines, _COLOURS):
        points = " ".join(f"{x(seconds):.1f},{y(ms):.1f}" for seconds, ms in line)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<circle cx="{x(line[0][0]):.1f}" cy="{y(line[0][1]):.1f}" r="3" fill="{colour}"/>')
    return parts


def latency_plot(panels: Mapping[str, Sequence[Series]]) -> str:
    """Every panel has the same series, at most two."""
    width, height = _COLUMNS * _WIDTH, _HEADER + -(-len(panels) // _COLUMNS) * _HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" style="font: 12px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_LEFT, 20, "Median milliseconds a run, against seconds since the start of session creation"),
    ]
    for number, (series, colour) in enumerate(zip(next(iter(panels.values())), _COLOURS)):
        parts.append(_text(width - 140 + 60 * number, 20, series.name, colour=colour))
    for number, (title, all_series) in enumerate(panels.items()):
        row, column = divmod(number, _COLUMNS)
        parts += [
            f'<g transform="translate({column * _WIDTH} {_HEADER + row * _HEIGHT})">',
            *_panel(title, all_series),
            "</g>",
        ]
    return "\n".join([*parts, "</svg>\n"])
