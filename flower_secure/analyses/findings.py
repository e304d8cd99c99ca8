"""What a study's analysis found, as data for results.json and as parts of the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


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

    Ratios are given as ratios, and drawn on a log scale around 1.
    """

    title: str
    axis: str
    rows: Sequence[tuple[str, float, float, float]]
    is_ratio: bool


@dataclass(frozen=True)
class Line:
    """One curve, with its band if it has one."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


@dataclass(frozen=True)
class Curves:
    """Lines on one pair of axes. `steps` holds each value until the next x."""

    title: str
    x_axis: str
    y_axis: str
    lines: Sequence[Line]
    steps: bool = False
    diagonal: bool = False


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
