"""What ε does to Table 1, from trials beside the exact table."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Data = Mapping[str, Any]

_PHRASES = {
    "percent": "percentages within {} points",
    "mean": "means within {} SD",
    "median": "medians within {} SD",
    "smd": "standardised differences within {}",
}


class Compared(NamedTuple):
    """A figure of the exact table, and the noised one with its margin, or None if swamped."""

    name: str
    exact: float
    noised: float | None
    margin: float | None
    sd: float | None


def compare_figures(exact: Data, noised: Data) -> Iterator[Compared]:
    """Pair the figures of the groups that both tables have."""
    shared = [label for label in exact["groups"] if label in noised["groups"]]
    for one, other in [
        (exact, noised),
        *((exact["groups"][g], noised["groups"][g]) for g in shared),
    ]:
        for name, column in one["columns"].items():
            twin, levels = other["columns"][name], column.get("levels", {})
            pairs = [(column, twin), *((levels[each], twin["levels"][each]) for each in levels)]
            for true, given in pairs:
                for key in ("percent", "mean", "sd", "q1", "median", "q3", "smd"):
                    is_same = key != "smd" or exact["reference"] == noised["reference"]
                    if true.get(key) is not None and is_same:
                        margin = given.get(f"{key}_margin")
                        yield Compared(key, true[key], given.get(key), margin, true.get("sd"))


def forecast_lines(exact: Data, trials: Sequence[Data]) -> list[str]:
    """Say how large the errors are, how much is lost, and what helps."""
    figures = [figure for trial in trials for figure in compare_figures(exact, trial)]
    errors = defaultdict(list)
    for figure in figures:
        unit = figure.sd if figure.name in ("mean", "median") else 1
        if figure.noised is not None and unit:
            errors[figure.name].append(abs(figure.noised - figure.exact) / unit)
    sizes = [
        phrase.format(f"{np.quantile(errors[name], 0.95):.2g}")
        for name, phrase in _PHRASES.items()
        if errors[name]
    ]
    lines = [f"19 in 20 printed figures come this close: {', '.join(sizes)}."] if sizes else []
    lost = sum(figure.noised is None for figure in figures) / max(1, len(figures))
    if lost:
        verdict = " The table will say little." if lost > 0.5 else ""
        lines.append(f"The noise swamps {max(lost, 0.01):.0%} of the figures.{verdict}")
    if gone := [g for g in exact["groups"] if any(g not in trial["groups"] for trial in trials)]:
        lines.append(
            f"These groups may be left out, as too small for the noise: {', '.join(gone)}."
        )
    if (count := len(exact["columns"])) > 1:
        lines.append(
            f"Its {count} columns share the budget, so fewer columns get less noise: "
            "a quarter as many get about half."
        )
    return lines
