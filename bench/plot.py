"""Draws results as SVG: latency against time, and speed beside a peer."""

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


def _frame(width: int, height: int, title: str) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" style="font: 12px sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_LEFT, 20, title),
    ]


def speed_chart(title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    """A bar for each ratio of a row, and a line at 1. Every row has the same series, at most two."""
    width, labels, bar, top = 720, 130, 11, _HEADER + 20
    pitch = 2 * bar + 8
    height = top + len(rows) * pitch + 10
    scale = (width - labels - 50) / max(1, *(ratio for row in rows.values() for ratio in row.values()))
    parts = _frame(width, height, title)
    for number, (series, colour) in enumerate(zip(next(iter(rows.values())), _COLOURS)):
        parts.append(_text(labels + 110 * number, top - 10, series, colour=colour))
    parts.append(f'<path d="M{labels + scale:.1f} {top - 4}V{height - 10}" stroke="#222" stroke-dasharray="3"/>')
    for place, (name, row) in enumerate(rows.items()):
        parts.append(_text(labels - 8, top + place * pitch + bar + 4, name, "end"))
        for number, (ratio, colour) in enumerate(zip(row.values(), _COLOURS)):
            y = top + place * pitch + number * bar
            parts.append(f'<rect x="{labels}" y="{y}" width="{ratio * scale:.1f}" height="{bar - 1}" fill="{colour}"/>')
            parts.append(_text(labels + max(ratio, 1) * scale + 5, y + bar - 2, f"{ratio:.2f}", colour=colour))
    return "\n".join([*parts, "</svg>\n"])


def latency_plot(panels: Mapping[str, Sequence[Series]]) -> str:
    """Every panel has the same series, at most two."""
    width, height = _COLUMNS * _WIDTH, _HEADER + -(-len(panels) // _COLUMNS) * _HEIGHT
    parts = _frame(width, height, "Median milliseconds a run, against seconds since the start of session creation")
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
