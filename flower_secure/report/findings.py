"""What a report shows, as data: tables, charts and findings, and figures as people read them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

INTERVAL = ("95% interval from", "to")
"""The headers of an interval's ends, which the page joins to the estimate before them."""
_TIMES = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3))
_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1))


@dataclass(frozen=True)
class Listing:
    """A table of texts for the report, saved as ANALYSIS.`name`.csv, or as ANALYSIS.csv."""

    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class Forest:
    """Estimates with their intervals: a label, the estimate, the low end and the high end.

    Ratios are given as ratios, and drawn on a log scale around 1. `rings` has a second value for
    each row, to compare with.
    """

    title: str
    axis: str
    rows: Sequence[tuple[str, float, float, float]]
    is_ratio: bool
    rings: Sequence[float] = ()


@dataclass(frozen=True)
class Line:
    """One curve, with its band if it has one.

    `at_risk` has values of x, each with a count as it may be printed, to stand under the axis.
    """

    label: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    at_risk: Sequence[tuple[float, str]] = ()


@dataclass(frozen=True)
class Curves:
    """Lines on one pair of axes.

    `steps` holds each value until the next x, `percent` labels shares so, and `dots` marks each
    point. `dashed` gives each line a pattern of its own, for lines that lie on one another.
    Ratios are drawn on a log scale.
    """

    title: str
    x_axis: str
    y_axis: str
    lines: Sequence[Line]
    steps: bool = False
    diagonal: bool = False
    percent: bool = False
    dots: bool = False
    dashed: bool = False
    is_ratio: bool = False


@dataclass(frozen=True)
class Columns:
    """Values of 0 or more, side by side. `axis` says what the labels count."""

    title: str
    axis: str
    labels: Sequence[str]
    values: Sequence[float]


@dataclass(frozen=True)
class Flow:
    """Boxes of patients: `steps` that follow one another, and then `ends` that part from the last.

    Each has its own lines, and those that say who was left out on the way to it.
    """

    title: str
    steps: Sequence[tuple[Sequence[str], Sequence[str]]]
    ends: Sequence[tuple[Sequence[str], Sequence[str]]]


@dataclass(frozen=True)
class Findings:
    """One analysis's result. Every text may hold a user's names, so escape it where it is shown.

    Attributes
    ----------
    data
        Its entry in results.json: only what JSON holds, and no NaN.
    methods
        Sentences that a paper's methods section can use.
    excluded
        Why rows were left out of this analysis, and how many, as they may be printed.
    warnings
        What a reader must know, one sentence each.
    files
        Further files, by the ending that follows the analysis's name, such as ".safetensors".
    error
        Why there is no result, in one line.
    """

    data: Mapping[str, Any] = field(default_factory=dict)
    listings: Sequence[Listing] = ()
    charts: Sequence[Forest | Curves] = ()
    methods: str = ""
    excluded: Sequence[tuple[str, str]] = ()
    warnings: Sequence[str] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    error: str | None = None


def show_count(count: float, least: int, deviation: float = 0.0) -> str:
    """Write a count of patients: not a small one, and a noised one as the estimate that it is."""
    if deviation:
        return f"about {max(0, round(count)):,} (± {2 * deviation:,.0f})"
    return f"fewer than {least}" if 0 < round(count) < least else f"{round(count):,}"


def show_intervals(figures: Sequence[Sequence[float]], is_ratio: bool) -> list[list[str]]:
    """Write estimates and their ends, all with the decimals that the narrowest interval needs."""
    width = min((high - low for _, low, high in figures if 0 < high - low < math.inf), default=1)
    needed = math.ceil(math.log10((2 if is_ratio else 20) / width))
    digits = min(max(2, needed), 4) if is_ratio else min(max(0, needed), 8)

    def write(value: float) -> str:
        is_extreme = abs(value) >= 1e9 or (is_ratio and not 10**-digits <= value < 1e4)
        return f"{value:.2g}" if is_extreme else f"{value:z.{digits}f}"

    return [[write(value) for value in row] for row in figures]


def duration(seconds: float) -> str:
    """Write a time in the largest unit that it fills."""
    return _in_units(seconds, _TIMES)


def size(count: float) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    return _in_units(count, _SIZES)


def _in_units(amount: float, units: Sequence[tuple[str, float]]) -> str:
    name, unit = next((pair for pair in units if amount >= pair[1]), units[-1])
    number = amount / unit
    return f"{number:,.0f} {name}" if number >= 10 else f"{number:.1f} {name}"
