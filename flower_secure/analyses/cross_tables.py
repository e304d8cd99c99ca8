"""The cross-tables of a model's categories, whose cells an exact fit's digits can give away."""

import math
from itertools import combinations

import numpy as np

from flower_secure.analyses.covariates import Covariates
from flower_secure.models.design import Floats, Indices
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

# The table of all categories together grows far faster than a fit's figures do.
_MOST_CELLS = 1024


class CrossTables:
    """A table for each pair of categories or of their products, as the covariance has an entry.

    With `is_whole` there is one table of them all instead, if it is not too large.
    """

    def __init__(self, covariates: Covariates, is_whole: bool = False) -> None:
        self._codes: dict[Column, list[int]] = {}
        for column, code in covariates.levels:
            self._codes.setdefault(column, []).append(code)
        factors: list[tuple[Column, ...]] = [(column,) for column in self._codes]
        factors += dict.fromkeys((a[0], b[0]) for a, b in covariates.cells)
        tables = [tuple(c for c in self._codes if c in a + b) for a, b in combinations(factors, 2)]
        if tables and is_whole and self._size(tuple(self._codes)) <= _MOST_CELLS:
            tables = [tuple(self._codes)]
        self._tables = [*dict.fromkeys(tables)]
        self.length = sum(map(self._size, self._tables))

    def count(self, table: Table, rows: Indices) -> Floats:
        """Count the patients of these rows in each cell. A row with a gap is in none."""
        counts, places = [np.zeros(0)], {}
        for column, codes in self._codes.items():
            lookup = np.full(len(column.levels) + 1, np.nan)
            lookup[codes] = range(len(codes))
            places[column] = lookup[table.codes(column.name)[rows]]
        patients, owners = np.unique(table.patients[rows], return_inverse=True)
        for columns in self._tables:
            cells, size = np.zeros(len(rows)), self._size(columns)
            for column in columns:
                cells = cells * len(self._codes[column]) + places[column]
            found = (owners * size + cells)[~np.isnan(cells)].astype(np.int64)
            found = found if len(patients) == len(rows) else np.unique(found)
            counts.append(np.bincount(found % size, minlength=size).astype(float))
        return np.concatenate(counts)

    def _size(self, columns: tuple[Column, ...]) -> int:
        return math.prod(len(self._codes[column]) for column in columns)
