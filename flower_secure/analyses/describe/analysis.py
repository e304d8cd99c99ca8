"""The kind `describe`: its keys, its findings, and what ε does to them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from flower_secure.analyses.analysis import (
    MOST_GROUPS,
    Analysis,
    Coordination,
    Role,
    Size,
    StudyOptions,
)
from flower_secure.analyses.describe.methods import BINS, ExactMethod, NoisedMethod
from flower_secure.analyses.describe.table import QUARTILES, Cells, TableOne, list_table
from flower_secure.analyses.overlap import Basis
from flower_secure.errors import SettingError
from flower_secure.report.findings import Findings
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

MOST_MEANS, MOST_CELLS = 1000, 1 << 16
Data = Mapping[str, Any]
_PHRASES = {
    "percent": "percentages within {} points",
    "mean": "means within {} SD",
    "median": "medians within {} SD",
    "smd": "standardised differences within {}",
}


class DescribeOptions(StudyOptions):
    """docs/reference/describe.md explains each key."""

    columns: tuple[str, ...] = ()
    by: str | None = None
    reference: str | None = None
    rows: Literal["one", "first"] = "one"

    def roles(self) -> Mapping[str, Role]:
        roles: dict[str, Role] = dict.fromkeys(self.columns, "any")
        if self.by is not None:
            roles[self.by] = "category"
        return roles


class Describe(Analysis[DescribeOptions]):
    """Table 1. Each patient counts once, by the first of their included rows.

    With `bins`, which only `stats` sets, each number is also counted in so many parts of its range.
    """

    options_type = DescribeOptions
    releases = "for each group, counts of each column's values, and numbers' sums and histograms"

    def __init__(
        self, options: DescribeOptions, schema: Schema, protection: Protection, bins: int = 0
    ) -> None:
        super().__init__(options, schema, protection)
        by = None if options.by is None else self.use("by", options.by, "category")
        names = options.columns or [column.name for column in schema.feature_columns]
        columns = [c for c in dict.fromkeys(self.use("columns", name) for name in names) if c != by]
        if not columns:
            raise SettingError("columns", list(names), "one readable column or more, besides by")
        must_agree = options.rows == "one" and schema.patient_column is not None
        self.cells = cells = Cells(columns, by, bins, must_agree)
        means, remedy = len(cells.numbers) * len(cells.groups), "describe fewer columns or groups"
        require_within("groups", len(cells.groups) - 1, MOST_GROUPS, "merge the levels of by")
        require_within("counts", cells.length, MOST_CELLS, remedy)
        require_within("means", means, MOST_MEANS, remedy)
        # Each number is asked for its moments, and for a histogram around each quartile.
        self.size = Size(cells.length + means * len(QUARTILES) * BINS, 2 * len(cells.numbers) + 3)
        reference = 0
        if options.reference is not None:
            if by is None:
                raise SettingError("reference", options.reference, "left out, as there is no by")
            keys = [by.key(level) for level in by.levels]
            if by.key(options.reference) not in keys:
                allowed = f"a value of {by.name!r}: {', '.join(map(repr, by.levels))}"
                raise SettingError("reference", options.reference, allowed)
            reference = keys.index(by.key(options.reference))
        self._method = (
            ExactMethod(cells, reference, self.disclosure)
            if self.is_exact
            else NoisedMethod(cells, reference)
        )
        self.queries = self._method.queries
        self.bases = [Basis(Table.is_first_row, "", columns, by, can_coarsen=True)]

    def coordinate(self) -> Coordination[Findings]:
        table = yield from self._method.coordinate()
        columns, by = self.cells.columns, self.cells.by
        if self.cells.bins:
            return Findings(table.as_data(self.cells))
        if self.is_exact:
            table = replace(table, groups=table.groups if len(table.groups) > 1 else [])
        if self.is_exact and self.is_published:
            table.cut_digits(self.disclosure)
        listing = list_table(table, columns, by, self.options.min_cell if self.is_exact else None)
        data, methods = table.as_data(self.cells), self._methods(table)
        return Findings(data, [listing], methods=methods, warnings=table.warnings)

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        return forecast_lines(exact.data, [trial.data for trial in noised])

    def _methods(self, table: TableOne) -> str:
        sentences = [
            "Each patient was described once, by their first included row at their hospital."
            if self.schema.patient_column
            else "Each row was taken to be one patient.",
            "Categories are given as counts and percentages, and numbers as means with standard "
            "deviations and medians with interquartile ranges, of the values that were recorded.",
        ]
        if self.cells.by is not None and len(table.groups) > 1:
            sentences.append(
                f"Groups by {self.cells.by.name} were compared with the group "
                f"{table.groups[table.reference].label} by standardised differences, for "
                "categories as Yang and Dalton (2012) define them."
            )
        if self.is_exact:
            sentences.append(
                "Quartiles came from pooled histograms. "
                f"Counts under {self.options.min_cell} were suppressed, with enough others "
                "that they cannot be had by subtraction."
            )
        else:
            sentences.append(
                "Numbers were clipped beyond the last of their tails that showed through the "
                "noise, and quartiles came from pooled histograms. Each figure is given with a 95% "
                "margin for the privacy noise and the clipping, or was withheld."
            )
        return " ".join(sentences)


class Compared(NamedTuple):
    """A figure of the exact table, and the noised one with its margin, or None if swamped."""

    name: str
    column: str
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
                        yield Compared(key, name, true[key], given.get(key), margin, true.get("sd"))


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
