"""Which statistics are asked for, and the sums that answer for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import SettingError
from flower_secure.setting_checks import require_count, require_delta, require_positive
from flower_secure.sums.messages import MAX_METRIC_LENGTH
from flower_secure.tables.schema import Column, Schema
from flower_secure.tables.table import Table

METRIC = "statistics"
MISSING = "(missing)"
EVERYONE = "all"

Sums = NDArray[np.float64]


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
    """

    columns: tuple[str, ...] = ()
    by: str | None = None
    bins: int = 5
    min_cell: int = 10
    epsilon: float | None = None
    delta: float = 1e-5

    def __post_init__(self) -> None:
        require_count("bins", self.bins)
        require_count("min-cell", self.min_cell)
        require_delta(self.delta)
        if self.epsilon is not None:
            require_positive("epsilon", self.epsilon)


class Tally:
    """The sums for a question: a row for each group, cut into a block for each column.

    The first block counts the label's classes, or everyone if there is no label. A column's block
    is its histogram, with the missing last. A number's also has the sum and the sum of squares of
    its values, scaled into [-1, 1] by its public range.
    """

    def __init__(self, question: Question, schema: Schema) -> None:
        self.question, self.schema = question, schema
        self._by = None if question.by is None else _feature(schema, "by", question.by)
        if self._by is not None and self._by.type != "category":
            raise SettingError("by", question.by, "a category column")
        named = [_feature(schema, "column", name) for name in question.columns]
        self.columns = [c for c in dict.fromkeys(named or schema.feature_columns) if c != self._by]
        self.groups = (EVERYONE,) if self._by is None else (*self._by.levels, MISSING)
        self.classes = schema.classes if schema.label else (EVERYONE,)
        self._widths = [len(self.classes), *map(self._width, self.columns)]
        if (size := len(self.groups) * sum(self._widths)) > MAX_METRIC_LENGTH:
            allowed = f"at most {MAX_METRIC_LENGTH}: ask for fewer columns, bins or groups"
            raise SettingError("the number of cells", size, allowed)

    @property
    def sensitivity(self) -> float:
        """The most that one patient moves the sums, in L2: one count a block, and two moments."""
        return math.sqrt(len(self._widths) + 2 * sum(c.type == "number" for c in self.columns))

    def cell_names(self, column: Column) -> list[str]:
        """Name the cells of a column's histogram."""
        if column.type == "category":
            return [*column.levels, MISSING]
        edges = np.linspace(*column.bounds, self.question.bins + 1)
        return [*(f"{low:g} to {high:g}" for low, high in pairwise(edges)), MISSING]

    def of_site(self, table: Table) -> Sums:
        """Return one site's sums, flat."""
        table = table.first_rows()
        groups = np.zeros(len(table), np.intp)
        if self._by is not None:
            groups += table.codes(self._by.name) % len(self.groups)

        def count(cells: NDArray[np.integer], width: int, weights: Sums | None = None) -> Sums:
            counts = np.bincount(groups * width + cells % width, weights, len(self.groups) * width)
            return counts.reshape(-1, width).astype(np.float64)

        blocks = [count(table.labels() if self.schema.label else groups, len(self.classes))]
        for column in self.columns:
            if column.type == "category":
                blocks.append(count(table.codes(column.name), self._width(column)))
                continue
            (low, high), bins = column.bounds, self.question.bins
            share = (table.numbers(column.name) - low) / (high - low)
            cells = np.nan_to_num(np.minimum(share * bins, bins - 1), nan=bins).astype(np.intp)
            scaled = np.nan_to_num(2 * share - 1)
            blocks += [count(cells, bins + 1), count(cells, 1, scaled), count(cells, 1, scaled**2)]
        return np.hstack(blocks).ravel()

    def blocks(self, sums: Sums) -> Iterator[tuple[str, list[Sums]]]:
        """Cut flat sums into each group's blocks."""
        for group, row in zip(self.groups, sums.reshape(len(self.groups), -1), strict=True):
            yield group, np.split(row, np.cumsum(self._widths)[:-1])

    def _width(self, column: Column) -> int:
        return len(column.levels) + 1 if column.type == "category" else self.question.bins + 3


def _feature(schema: Schema, setting: str, name: str) -> Column:
    if (column := schema.column(name)) not in schema.feature_columns:
        raise SettingError(setting, name, "a number or category, and no identifier or label")
    return column
