"""Where a chart's marks lie, for the templates to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_secure.analyses.findings import Curves, Forest

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("", "7 3", "2 3")
_ROW_HEIGHT, _LONGEST_LABEL = 26, 38
# An interval of a ratio that runs further is cut off, so that the others stay legible.
_WIDEST_RATIO = 1e3


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Place up to seven round values."""
        unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 6))
        step = next(k * unit for k in (1, 2, 5, 10) if (self.high - self.low) / (k * unit) <= 6.01)
        places = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.at(place * step), f"{place * step:,.10g}") for place in places]


def forest(chart: Forest) -> dict[str, Any]:
    """Lay out a forest plot. An estimate that has no interval is drawn alone."""
    figures = np.array([row[1:] for row in chart.rows], float).reshape(-1, 3)
    if chart.is_ratio:
        figures = np.log(figures.clip(1 / _WIDEST_RATIO, _WIDEST_RATIO))
    axis = _axis([0, *figures.ravel()], 270, 700, margin=0.05)
    rows = [
        {
            "label": label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…",
            "y": _ROW_HEIGHT * (number + 0.7),
            "at": axis.at(estimate),
            "span": (axis.at(low), axis.at(high)) if math.isfinite(low + high) else None,
        }
        for number, ((label, *_), (estimate, low, high)) in enumerate(
            zip(chart.rows, figures, strict=True)
        )
    ]
    ticks = _ratio_ticks(axis) if chart.is_ratio else axis.ticks()
    bottom = _ROW_HEIGHT * (len(rows) + 0.4)
    return {"axis": axis, "rows": rows, "ticks": ticks, "bottom": bottom, "null": axis.at(0)}


def curves(chart: Curves) -> dict[str, Any]:
    """Lay out lines and their bands."""
    xs = [x for line in chart.lines for x in line.x]
    ys = [y for line in chart.lines for y in (*line.y, *line.low, *line.high)]
    if chart.diagonal:
        xs = ys = [0, *xs, *ys]
    across, up = _axis(xs, 56, 440), _axis(ys, 290, 10, margin=0 if chart.diagonal else 0.03)

    def points(x: Sequence[float], y: Sequence[float]) -> list[str]:
        pairs = np.array([x, y], float).T
        pairs = pairs[np.isfinite(pairs).all(axis=1)]
        if chart.steps:
            pairs = np.c_[pairs[:, 0].repeat(2)[1:], pairs[:, 1].repeat(2)[:-1]]
        return [f"{across.at(x)},{up.at(y)}" for x, y in pairs]

    lines = [
        {
            "label": line.label,
            "colour": _COLOURS[number % len(_COLOURS)],
            "dashes": _DASHES[number // len(_COLOURS) % len(_DASHES)],
            "path": points(line.x, line.y),
            "band": points(line.x, line.low) + points(line.x, line.high)[::-1]
            if len(line.low)
            else [],
        }
        for number, line in enumerate(chart.lines)
    ]
    return {"across": across, "up": up, "lines": lines}


def _axis(values: Sequence[float], start: float, end: float, margin: float = 0) -> Axis:
    finite = [value for value in values if value is not None and math.isfinite(value)] or [0]
    low, high = min(finite), max(finite)
    room = margin * (high - low) if high > low else 1
    return Axis(low - room, high + room, start, end)


def _ratio_ticks(axis: Axis) -> list[tuple[float, str]]:
    low, high = math.exp(axis.low), math.exp(axis.high)
    if high / low < 5:
        even = Axis(low, high, 0, 1).ticks()
        ratios = [float(text) for _, text in even]
    else:
        factors = (1, 2, 5) if high / low < 300 else (1,)
        ratios = [factor * 10.0**power for power in range(-3, 4) for factor in factors]
    return [(axis.at(math.log(ratio)), f"{ratio:g}") for ratio in ratios if low <= ratio <= high]
