"""Every drawing of a report, as SVG that needs no stylesheet and so can stand as a file.

A new kind of chart is a dataclass in `findings`, and a function that is registered with `draw`.
"""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatch
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike, NDArray

from flower_secure.report.findings import Columns, Curves, Flow, Forest, show_intervals

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 3", "2 3")
_INK, _ACCENT, _GREY, _GRID = "#1d2733", "#0b6e75", "#7b8591", "#e6e9ed"
_ROW_HEIGHT, _LABEL_CHARACTERS, _LEGEND_CHARACTERS, _MOST_COLUMN_LABELS = 26, 48, 52, 12
# The pixels that a letter takes at most, on average, and those of a line of text.
_LETTER, _LINE = 7.4, 17
_NOT_IN_XML = re.compile("[\\x00-\\x1f\\ud800-\\udfff\\ufffe\\uffff]")
# An interval of a ratio that runs further is cut off, so that the others stay legible.
_WIDEST_RATIO = 1e3

Length = float | str
"""Pixels, or a percentage of the drawing's size."""


class Canvas:
    """An SVG element to add marks to. It escapes every text."""

    def __init__(self) -> None:
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")

    def add(self, tag: str, text: str = "", /, **attributes: Length) -> ElementTree.Element:
        """Add an element. An underscore in an attribute's name stands for a hyphen."""
        element = ElementTree.SubElement(self._root, tag, _spelled(attributes))
        element.text = text
        return element

    def text(self, x: float, y: float, text: str, anchor: str = "middle", **more: Length) -> None:
        self.add("text", text, x=x, y=y, text_anchor=anchor, **more)

    def line(self, x1: Length, y1: float, x2: Length, y2: float, ink: str, **more: Length) -> None:
        self.add("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=ink, **more)

    def guide(self, x1: float, y1: float, x2: float, y2: float) -> None:
        """Add the line on which there is no effect."""
        self.line(x1, y1, x2, y2, _GREY, stroke_dasharray="4 3")

    def as_chart(self, title: str, width: float, height: float) -> Markup:
        """Finish a drawing that scales as a whole."""
        self._root.attrib |= _spelled(
            {"font_family": "system-ui, Arial, sans-serif", "font_size": 13}
        )
        box = f"0 0 {width:g} {height:g}"
        return self._finish(
            viewBox=box, width=width, height=height, role="img", aria_label=title, fill=_INK
        )

    def as_cell(self) -> Markup:
        """Finish a drawing that fills a table's cell, and only repeats the figures beside it."""
        return self._finish(width="100%", height=16, overflow="visible", aria_hidden="true")

    def _finish(self, **attributes: Length) -> Markup:
        self._root.attrib |= _spelled(attributes)
        return Markup(_NOT_IN_XML.sub(" ", ElementTree.tostring(self._root, "unicode")))


@dataclass(frozen=True)
class Axis:
    """A map from the values `low` to `high` onto the pixels `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float, margin: float = 0) -> "Axis":
        """Span the finite values, and a share of that span more on each side."""
        finite = [value for value in values if value is not None and math.isfinite(value)] or [0]
        low, high = min(finite), max(finite)
        spare = margin * (high - low) if high > low else 1
        return cls(low - spare, high + spare, start, end)

    def at(self, value: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, percent: bool = False) -> list[tuple[float, str]]:
        """Place up to seven round values."""
        unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 6))
        step = next(k * unit for k in (1, 2, 5, 10) if (self.high - self.low) / (k * unit) <= 6.01)
        places = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        factor, sign = (100, "%") if percent else (1, "")
        return [(self.at(place * step), f"{factor * place * step:,.10g}{sign}") for place in places]

    def ratio_ticks(self) -> list[tuple[float, str]]:
        """Place round ratios on an axis of their logs."""
        low, high = math.exp(self.low), math.exp(self.high)
        if high / low < 5:
            ratios = [float(text) for _, text in Axis(low, high, 0, 1).ticks()]
        else:
            factors = (1, 2, 5) if high / low < 300 else (1,)
            ratios = [factor * 10.0**power for power in range(-3, 4) for factor in factors]
        return [(self.at(math.log(each)), f"{each:g}") for each in ratios if low <= each <= high]


@singledispatch
def draw(chart: object) -> Markup:
    """Return a chart's SVG."""
    raise TypeError(f"nothing draws a {type(chart).__name__}")


def svg_file(chart: object) -> bytes:
    """Return a chart as a file, on white paper whatever shows it."""
    start, _, rest = str(draw(chart)).partition(">")
    return f'{start}><rect width="100%" height="100%" fill="#fff" />{rest}\n'.encode()


@draw.register
def _forest(chart: Forest) -> Markup:
    figures = np.array([row[1:] for row in chart.rows], float).reshape(-1, 3)
    rings = np.array(chart.rings, float)
    if chart.is_ratio:
        figures, rings = _logs(figures), _logs(rings)
    labels = [textwrap.wrap(row[0], _LABEL_CHARACTERS, max_lines=2) for row in chart.rows]
    left = round(_LETTER * max((len(part) for parts in labels for part in parts), default=0)) + 20
    canvas, axis = Canvas(), Axis.over([0, *figures.flat, *rings], left, left + 380, margin=0.05)
    height = _ROW_HEIGHT + 8 * any(len(parts) > 1 for parts in labels)
    bottom, widest = height * (len(figures) + 0.4), 0
    for x, text in axis.ratio_ticks() if chart.is_ratio else axis.ticks():
        canvas.line(x, 0, x, bottom, _GRID)
        canvas.text(x, bottom + 16, text.replace("-", "−"))
    canvas.guide(axis.at(0), 0, axis.at(0), bottom)
    written = show_intervals([row[1:] for row in chart.rows], chart.is_ratio)
    for place, (estimate, low, high) in enumerate(figures):
        y = height * (place + 0.7)
        for at, part in enumerate(labels[place]):
            canvas.text(4, y + 11 + 14 * at - 7 * len(labels[place]), part, "start")
        if math.isfinite(low + high) and low < high:
            canvas.line(axis.at(low), y, axis.at(high), y, _ACCENT, stroke_width=2)
            text = "{} ({} to {})".format(*written[place]).replace("-", "−")
            canvas.text(axis.end + 16, y + 4, text, "start")
            widest = max(widest, len(text))
        for ring in filter(math.isfinite, rings[place : place + 1]):
            canvas.add("circle", cx=axis.at(ring), cy=y, r=5, fill="none", stroke=_COLOURS[1])
        if not math.isnan(estimate):
            canvas.add("rect", x=axis.at(estimate) - 4, y=y - 4, width=8, height=8, fill=_ACCENT)
    canvas.text(left + 190, bottom + 36, chart.axis + ", with its 95% interval" * bool(widest))
    return canvas.as_chart(chart.title, round(axis.end + 24 + _LETTER * widest), bottom + 42)


@draw.register
def _curves(chart: Curves) -> Markup:
    xs = [x for line in chart.lines for x in line.x]
    scaled = _logs if chart.is_ratio else np.asarray
    ys = [y for line in chart.lines for y in scaled([*line.y, *line.low, *line.high])]
    ys += [0] * chart.is_ratio
    if chart.diagonal:
        xs = ys = [0, *xs, *ys]
    counts = any(line.at_risk for line in chart.lines)
    across, up = (
        Axis.over(xs, 56, 580 if counts else 420),
        Axis.over(ys, 290, 10, 0 if chart.diagonal else 0.03),
    )

    def points(x: Sequence[float], y: Sequence[float]) -> list[tuple[float, float]]:
        pairs = np.array([x, scaled(y)], float).T
        pairs = pairs[np.isfinite(pairs).all(axis=1)]
        if chart.steps:
            pairs = np.c_[pairs[:, 0].repeat(2)[1:], pairs[:, 1].repeat(2)[:-1]]
        return [(across.at(x), up.at(y)) for x, y in pairs]

    canvas, bottom = _grid(chart, across, up), 336
    if counts:
        canvas.text(56, (bottom := bottom + 22) - 7, "Number at risk", "start", font_weight="bold")
    for number, line in enumerate(chart.lines):
        colour = _COLOURS[number % len(_COLOURS)]
        dashes = _DASHES[(number if chart.dashed else number // len(_COLOURS)) % len(_DASHES)]
        stroke: dict[str, Length] = {"stroke_width": 2, "stroke_dasharray": dashes}
        if len(line.low):
            band = points(line.x, line.low) + points(line.x, line.high)[::-1]
            canvas.add("polygon", points=_joined(band), fill=colour, opacity=0.15)
        path = points(line.x, line.y)
        canvas.add("polyline", points=_joined(path), fill="none", stroke=colour, **stroke)
        for x, y in path if chart.dots else ():
            canvas.add("circle", cx=x, cy=y, r=2.5, fill=colour)
        if line.label:
            canvas.line(56, bottom + 9, 78, bottom + 9, colour, **stroke)
        for part in textwrap.wrap(line.label, _LEGEND_CHARACTERS):
            canvas.text(84, bottom + 13, part, "start")
            bottom += _LINE
        for x, text in _spaced(line.at_risk, across):
            canvas.text(x, bottom + 13, text, fill=colour)
        bottom += (_LINE + 5) * bool(line.at_risk)
    return canvas.as_chart(chart.title, across.end + (40 if counts else 20), bottom + 4)


@draw.register
def _flow(chart: Flow) -> Markup:
    canvas = Canvas()

    def box(x: float, y: float, width: float, texts: Sequence[str], ink: str) -> float:
        """Draw a box, whose first text is its heading, and return its lower edge."""
        lines = [
            (part, at) for at, t in enumerate(texts) for part in textwrap.wrap(t, int(width / 8.2))
        ]
        height = _LINE * len(lines) + 14
        canvas.add("rect", x=x, y=y, width=width, height=height, rx=4, fill="none", stroke=ink)
        for place, (part, at) in enumerate(lines):
            weight = "normal" if at else "bold"
            canvas.text(x + 10, y + 20 + _LINE * place, part, "start", font_weight=weight)
        return y + height

    y = 1.0
    for place, (lines, left_out) in enumerate(chart.steps):
        if place:
            top, y = (
                y,
                (box(420, y + 4, 379, ["Left out", *left_out], _GREY) if left_out else y + 20),
            )
            y += 4
            canvas.line(24, top, 24, y, _INK)
            if left_out:
                canvas.line(24, (top + y) / 2, 420, (top + y) / 2, _GREY)
        y = box(1, y, 379, lines, _INK)
    top = y
    for lines, left_out in chart.ends:
        start = y + 14
        canvas.line(24, top, 24, top := start + 16, _INK)
        canvas.line(24, top, 50, top, _INK)
        y = box(50, start, 330, lines, _INK)
        if left_out:
            canvas.line(380, top, 420, top, _GREY)
            y = max(y, box(420, start, 379, ["Left out", *left_out], _GREY))
    return canvas.as_chart(chart.title, 800, y + 2)


@draw.register
def _columns(chart: Columns) -> Markup:
    canvas, count = Canvas(), len(chart.values)
    up, width = Axis.over([0, *chart.values], 134, 22), min(128, 940 / count)
    every = math.ceil(count / _MOST_COLUMN_LABELS)
    for place, (label, value) in enumerate(zip(chart.labels, chart.values, strict=True)):
        x, y = width * (place + 0.5), up.at(value)
        column = canvas.add(
            "rect", x=x - 0.44 * width, y=y, width=0.88 * width, height=up.at(0) - y, fill=_ACCENT
        )
        ElementTree.SubElement(column, "title").text = f"{chart.axis} {label}: {value:.3f}"
        if (count - 1 - place) % every == 0:  # So the last always has its figure.
            canvas.text(x, y - 6, f"{value:.2f}", font_weight="bold")
            canvas.text(x, 150, label)
    return canvas.as_chart(chart.title, 960, 156)


def whisker(
    value: float, low: float, high: float, scale: tuple[float, float], mark: float, is_ours: bool
) -> Markup:
    """Draw an estimate and its interval in a table's cell, against a line at `mark`."""
    canvas, axis, colour = Canvas(), Axis(*scale, 0, 100), _ACCENT if is_ours else _GREY
    at, start, end, guide = (f"{axis.at(each)}%" for each in (value, low, high, mark))
    canvas.line(guide, -10, guide, 26, _GREY, opacity=0.6)
    canvas.line(start, 8, end, 8, colour, stroke_width=2)
    canvas.add("circle", cx=at, cy=8, r=5, fill=colour)
    return canvas.as_cell()


def bar(value: float, most: float) -> Markup:
    """Draw a bar that `most` would stretch across a table's cell."""
    canvas, length = Canvas(), max(0.5, Axis(0, most or 1, 0, 100).at(value))
    canvas.add("rect", y=3, width=f"{length}%", height=10, rx=2, fill=_ACCENT)
    return canvas.as_cell()


def _grid(chart: Curves, across: Axis, up: Axis) -> Canvas:
    canvas = Canvas()
    for x, text in across.ticks(chart.percent):
        canvas.line(x, up.start, x, up.end, _GRID)
        canvas.text(x, up.start + 17, text)
    for y, text in up.ratio_ticks() if chart.is_ratio else up.ticks(chart.percent):
        canvas.line(across.start, y, across.end, y, _GRID)
        canvas.text(across.start - 6, y + 4, text, "end")
    if chart.is_ratio:
        canvas.guide(across.start, up.at(0), across.end, up.at(0))
    if chart.diagonal:
        canvas.guide(across.start, up.start, across.end, up.end)
    canvas.text((across.start + across.end) / 2, up.start + 38, chart.x_axis)
    canvas.text(-(up.start + up.end) / 2, 12, chart.y_axis, transform="rotate(-90)")
    return canvas


def _spaced(counts: Sequence[tuple[float, str]], axis: Axis) -> list[tuple[float, str]]:
    """Place each count under its own time or not at all, and first those at the axis's ticks."""
    ticks, placed = dict(axis.ticks()), list[tuple[float, str]]()
    inside = [(axis.at(x), text) for x, text in counts if axis.low <= x <= axis.high]
    for x, text in sorted(inside, key=lambda count: count[0] not in ticks):
        if all(abs(x - other) > _LETTER * len(text) + 26 for other, _ in placed):
            placed.append((x, text))
    return placed


def _logs(ratios: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(np.log(np.asarray(ratios, float).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)))


def _joined(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def _spelled(attributes: dict[str, Length]) -> dict[str, str]:
    return {
        name.replace("_", "-"): value if isinstance(value, str) else f"{value:g}"
        for name, value in attributes.items()
    }
