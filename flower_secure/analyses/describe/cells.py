"""The table's groups and columns, and the cell in which each patient is counted."""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.statistics import MISSING
from flower_secure.sums.bounded.rows import Floats
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table


class Cells:
    """A block of counts for each column, with a row for each value and a column for each group.

    The last row counts the missing, and a number has only one other. The last group is of those
    whose `by` is missing.
    """

    def __init__(self, columns: Sequence[Column], by: Column | None) -> None:
        self.columns, self.by = columns, by
        self.numbers = [column for column in columns if column.type == "number"]
        self.groups = ("",) if by is None else (*by.levels, MISSING)
        self.heights = [2 if c.type == "number" else len(c.levels) + 1 for c in columns]
        self.length = len(self.groups) * sum(self.heights)
        self._known: WeakKeyDictionary[Table, NDArray[np.intp]] = WeakKeyDictionary()

    def group_of(self, table: Table) -> NDArray[np.intp]:
        """Give the group of each patient's first row, and -1 for their other rows."""
        if table not in self._known:
            codes = 0 if self.by is None else table.codes(self.by.name) % len(self.groups)
            self._known[table] = np.where(table.is_first_row(), codes, -1).astype(np.intp)
        return self._known[table]

    def places(self, table: Table) -> Iterator[NDArray[np.intp]]:
        """Give, column by column, each row's place among all the counts, or -1."""
        groups, start = self.group_of(table), 0
        for column, height in zip(self.columns, self.heights, strict=True):
            if column.type == "number":
                values = np.isnan(table.numbers(column.name)).astype(np.intp)
            else:
                values = table.codes(column.name).astype(np.intp) % height
            yield np.where(groups < 0, -1, (start + values) * len(self.groups) + groups)
            start += height

    def blocks(self, counts: Floats) -> list[Floats]:
        """Cut the counts into their blocks."""
        return np.split(counts.reshape(-1, len(self.groups)), np.cumsum(self.heights)[:-1])
