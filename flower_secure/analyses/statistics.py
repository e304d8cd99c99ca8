"""Counts, means, variances, histograms and incidence, in one sum."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.base import Analysis
from flower_secure.analyses.figures import Figure, moments, shown_cells
from flower_secure.analyses.query import require_ask
from flower_secure.errors import SettingError
from flower_secure.setting_checks import (
    require_count,
    require_delta,
    require_positive,
    require_within,
)
from flower_secure.sums.bounded.inquiry import Ask, Protection, Shape
from flower_secure.sums.bounded.rows import Bins, Floats, Rows
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

STATISTICS = "statistics"
MISSING = "(missing)"
EVERYONE = "all"
MOST_CELLS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Question:
    """The statistics of some columns, over patients: each one's first row counts.

    Parameters
    ----------
    columns
        By default, all that a model would see. The label's incidence is always included.
    by
        A category column whose values are the groups.
    bins
        Equal parts of each number's public range.
    min_cell
        No figure is shown that rests on fewer patients.
    epsilon, delta
        If `epsilon` is given, each site adds Gaussian noise for it, per patient.
    exact
        Asks for figures without noise. A question needs either this or `epsilon`.
    """

    columns: tuple[str, ...] = ()
    by: str | None = None
    bins: int = 5
    min_cell: int = 10
    epsilon: float | None = None
    delta: float = 1e-5
    exact: bool = False

    def __post_init__(self) -> None:
        require_count("bins", self.bins)
        require_count("min-cell", self.min_cell)
        require_delta(self.delta)
        if self.epsilon is not None:
            require_positive("epsilon", self.epsilon)


class Statistics(Analysis[Question, list[Figure]]):
    """One sum, with a row for each group, cut into a block for each column.

    The first block counts the label's classes, or everyone if there is no label. A column's block
    is its histogram, with the missing last. A number's also has the sum and the sum of squares of
    its values, scaled into [-1, 1] by its public range.
    """

    options_type = Question

    def __init__(self, question: Question, schema: Schema, protection: Protection) -> None:
        super().__init__(question, schema, protection)
        self._by = None if question.by is None else _feature(schema, "by", question.by)
        if self._by is not None and self._by.type != "category":
            raise SettingError("by", question.by, "a category column")
        named = [_feature(schema, "column", name) for name in question.columns]
        self.columns = [c for c in dict.fromkeys(named or schema.feature_columns) if c != self._by]
        self.groups = (EVERYONE,) if self._by is None else (*self._by.levels, MISSING)
        self.classes = schema.classes if schema.label else (EVERYONE,)
        self._widths = [len(self.classes), *map(self._width, self.columns)]
        cells = len(self.groups) * sum(self._widths)
        require_within("cells", cells, MOST_CELLS, "ask for fewer columns, bins or groups")

    def coordinate(self) -> Coordination[list[Figure]]:
        """List each group's patients, incidence, means, variances and histograms."""
        (total,) = yield [Ask()]
        rows = zip(self.groups, total.values.reshape(len(self.groups), -1), strict=True)
        return [figure for group, row in rows for figure in self._figures(group, row)]

    def shape(self, ask: Ask) -> Shape:
        """A patient adds one count to each block, and two moments to a number's."""
        require_ask((ask.step, ask.part, len(ask.parameters)) == (0, "", 0))
        bound = math.sqrt(len(self._widths) + 2 * sum(c.type == "number" for c in self.columns))
        return Shape(len(self.groups) * sum(self._widths), bound)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Count each patient's first row."""
        start = np.zeros(len(table), np.intp)
        if self._by is not None:
            start += table.codes(self._by.name) % len(self.groups) * sum(self._widths)
        ones = np.ones(len(table))
        parts = [(start + table.labels() if self.schema.label else start, ones)]
        for column, offset in zip(self.columns, np.cumsum(self._widths), strict=False):
            block = start + offset
            if column.type == "category":
                parts.append((block + table.codes(column.name) % self._width(column), ones))
                continue
            (low, high), bins = column.bounds, self.options.bins
            share = (table.numbers(column.name) - low) / (high - low)
            cells = np.nan_to_num(np.minimum(share * bins, bins - 1), nan=bins).astype(np.intp)
            scaled = np.nan_to_num(2 * share - 1)
            parts += [(block + cells, ones), (block + bins + 1, scaled)]
            parts.append((block + bins + 2, scaled**2))
        places, amounts = (np.stack(each, axis=1) for each in zip(*parts, strict=True))
        return Bins(places, amounts * table.is_first_row()[:, None])

    def _figures(self, group: str, row: Floats) -> Iterator[Figure]:
        least, label = self.options.min_cell, self.schema.label
        classes, *blocks = np.split(row, np.cumsum(self._widths)[:-1])
        patients = classes.sum()
        yield Figure(group, "", "patients", round(patients) if patients >= least else None)
        if label:
            rates = zip(self.classes, classes, shown_cells(classes, least), strict=True)
            for name, count, shown in list(rates)[len(classes) == 2 :]:
                rate = count / max(patients, count) if shown else None
                yield Figure(group, label, f"incidence of {name}", rate)
        for column, block in zip(self.columns, blocks, strict=True):
            names = self._cell_names(column)
            counts = block[: len(names)]
            if column.type == "number":
                for moment in moments(column, counts[:-1].sum(), block[-2:], least):
                    yield Figure(group, column.name, *moment)
            for name, count, shown in zip(names, counts, shown_cells(counts, least), strict=True):
                yield Figure(group, column.name, f"count: {name}", round(count) if shown else None)

    def _cell_names(self, column: Column) -> list[str]:
        """Name the cells of a column's histogram."""
        if column.type == "category":
            return [*column.levels, MISSING]
        edges = np.linspace(*column.bounds, self.options.bins + 1)
        return [*(f"{low:g} to {high:g}" for low, high in pairwise(edges)), MISSING]

    def _width(self, column: Column) -> int:
        return len(column.levels) + 1 if column.type == "category" else self.options.bins + 3


def _feature(schema: Schema, setting: str, name: str) -> Column:
    if (column := schema.column(name)) not in schema.feature_columns:
        raise SettingError(setting, name, "a number or category, and no identifier or label")
    return column
