"""Small SVG plots for the report page, which must open with no script, network or plotting library."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from cpu_tbe.system.arrays import Array

_WIDTH, _HEIGHT = 480, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 24, 12, 46
_BAR_PITCH, _BAR_WIDTH, _CAPTION_WIDTH = 19, 270, 82


def _svg(label: str, height: int, marks: Sequence[str], width: int = _WIDTH) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">{"".join(marks)}</svg>'


def _text(x: float, y: float, text: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    return [step * number for number in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def extent(values: Array) -> tuple[float, float]:
    """The values' range, widened if they are all alike."""
    low, high = float(values.min()), float(values.max())
    return (low, high) if high > low else (low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2)


class Axes:
    def __init__(self, x: tuple[float, float], y: tuple[float, float], x_label: str, y_label: str) -> None:
        self._x, self._y, self._label = x, y, f"{y_label} by {x_label}"
        self._marks = [
            _text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, x_label),
            _text(-(_TOP + _HEIGHT - _BOTTOM) / 2, 12, y_label, extra=' transform="rotate(-90)"'),
        ]
        for tick in _ticks(*x):
            self.line([tick, tick], y, "grid")
            self._marks.append(_text(self._place(tick, 0)[0], _HEIGHT - _BOTTOM + 17, f"{tick:.6g}"))
        for tick in _ticks(*y):
            self.line(x, [tick, tick], "grid")
            self._marks.append(_text(_LEFT - 6, self._place(0, tick)[1] + 4, f"{tick:.6g}", "end"))

    def _place(self, x: float, y: float) -> tuple[float, float]:
        across, up = ((float(value) - low) / (high - low) for value, (low, high) in ((x, self._x), (y, self._y)))
        return _LEFT + across * (_WIDTH - _LEFT - _RIGHT), _HEIGHT - _BOTTOM - up * (_HEIGHT - _TOP - _BOTTOM)

    def _points(self, xs: Sequence[float] | Array, ys: Sequence[float] | Array) -> list[str]:
        return ["{:.1f},{:.1f}".format(*self._place(x, y)) for x, y in zip(xs, ys, strict=True)]

    def line(self, xs: Sequence[float] | Array, ys: Sequence[float] | Array, style: str) -> None:
        self._marks.append(f'<polyline class="{style}" points="{" ".join(self._points(xs, ys))}"/>')

    def dots(self, xs: Array, ys: Array) -> None:
        self._marks.append(f'<path class="dots" d="{"".join(f"M{point}h0" for point in self._points(xs, ys))}"/>')

    def steps(self, edges: Array, heights: Array) -> None:
        points = self._points(np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1))
        self._marks.append(f'<polygon class="model" points="{" ".join(points)}"/>')

    def svg(self) -> str:
        return _svg(self._label, _HEIGHT, self._marks)


def bars(label: str, rows: Sequence[tuple[str, float, float, str]], name_length: int = 18) -> str:
    """Each row is a name, the original's length (drawn behind), the model's, and a caption."""
    longest, left, marks = max(max(row[1:3]) for row in rows) or 1.0, 7 * name_length + 2, []
    for number, (name, behind, front, caption) in enumerate(rows):
        top, scale = number * _BAR_PITCH, _BAR_WIDTH / longest
        short = name if len(name) <= name_length else "\u2026" + name[1 - name_length :]
        marks.append(f"<g><title>{escape(name)}</title>{_text(left - 6, top + 13, short, 'end')}")
        for style, length in (("original", behind), ("model", front)):
            width = length * scale
            marks.append(f'<rect class="{style}" x="{left}" y="{top + 2}" width="{width:.1f}" height="14"/>')
        marks.append(_text(left + max(behind, front) * scale + 6, top + 13, caption, "start") + "</g>")
    return _svg(label, len(rows) * _BAR_PITCH + 2, marks, left + _BAR_WIDTH + _CAPTION_WIDTH)
