"""The terms of a risk model. A row's terms follow from that row and the public schema alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flower_secure.analyses.design import FEWER_TERMS, number_scale
from flower_secure.models.design import INTERCEPT
from flower_secure.setting_checks import require_within
from flower_secure.sums.bounded.rows import Floats, Indices
from flower_secure.tables import limits
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

# Its sums are narrower than a regression's, and so have room for more.
MOST_TERMS = 1000
# Saved models depend on these figures, and on the order of the terms.
_MOST_SPREADS = 4
_KNOTS = (-2, -1, 0, 1, 2)
# Each bump's mean and variance, roughly, if the number is normal.
_BUMP_MEANS, _BUMP_VARIANCES = (0.07, 0.24, 0.37, 0.24, 0.07), (0.04, 0.1, 0.12, 0.1, 0.04)


@dataclass(frozen=True)
class _Term:
    name: str
    group: int
    variance: float
    centre: float = 0.0
    spread: float = 1.0
    is_bump: bool = False


class Features:
    """An intercept, then centred terms for each column, in which a missing value is 0.

    Attributes
    ----------
    groups
        Terms of one group share a prior: a column's own terms, and apart from them its bumps.
    variances
        What each term adds to a row's squared length, if the schema is right.
    states
        For each column, its places among all states. A state is a level, or for a number that it
        is present. A column's last state is that it is missing.
    """

    def __init__(self, columns: Sequence[Column], curves: bool) -> None:
        self.columns, self.curves = list(columns), curves
        self.terms = [_Term(INTERCEPT, 0, 1.0)]
        self.states: list[range] = []
        for place, column in enumerate(self.columns):
            self.terms += self._terms_of(column, 2 * place + 1)
            start = self.states[-1].stop if self.states else 0
            self.states.append(range(start, start + max(len(column.levels), 1) + 1))
        self.width, self.state_count = len(self.terms), self.states[-1].stop
        require_within("terms", self.width, MOST_TERMS, FEWER_TERMS)
        self.groups = np.array([term.group for term in self.terms])
        self.variances = np.array([term.variance for term in self.terms])
        self.is_bump = np.array([term.is_bump for term in self.terms])

    def states_of(self, table: Table) -> Indices:
        """Give each row's state in each column."""
        pairs = zip(self.columns, self.states, strict=True)
        return np.column_stack([own.start + _state(table, column) for column, own in pairs])

    def encode(self, table: Table, homes: Indices | None = None) -> Floats:
        """Give each row's terms. With `homes`, each state counts as the one that is named there."""
        limits.check(table.path, len(table) * self.width, limits.FEATURE_VALUES, "encoded values")
        matrix, start = np.ones((len(table), self.width)), 1
        for column, own in zip(self.columns, self.states, strict=True):
            state = _state(table, column)
            if homes is not None:
                state = homes[own.start + state] - own.start
            if column.type == "number":
                block = self._number(table, column, state == 0)
            else:
                levels = np.eye(len(column.levels)) - _shares(column)
                block = np.vstack([levels, np.zeros(len(levels))])[state]
            matrix[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return matrix

    def _number(
        self, table: Table, column: Column, is_present: np.typing.NDArray[np.bool_]
    ) -> Floats:
        centre, spread = number_scale(column)
        spreads = (table.numbers(column.name).clip(*column.bounds) - centre) / spread
        spreads = np.nan_to_num(spreads.clip(-_MOST_SPREADS, _MOST_SPREADS)) * is_present
        parts = [spreads]
        if column.missing_share is not None:
            parts.append(~is_present - np.float64(column.missing_share))
        if self.curves:
            for knot, mean in zip(_KNOTS, _BUMP_MEANS, strict=True):
                parts.append((np.maximum(0, 1 - np.abs(spreads - knot)) - mean) * is_present)
        return np.column_stack(parts)

    def _terms_of(self, column: Column, group: int) -> list[_Term]:
        if column.type == "category":
            pairs = zip(column.levels, _shares(column).tolist(), strict=True)
            return [_Term(f"{column.name}: {at}", group, s * (1 - s), s) for at, s in pairs]
        absent, (centre, spread) = column.missing_share or 0, number_scale(column)
        terms = [_Term(column.name, group, 1 - absent, centre, spread)]
        if column.missing_share is not None:
            terms.append(_Term(f"{column.name}: (missing)", group, absent * (1 - absent), absent))
        if self.curves:
            for knot, mean, variance in zip(_KNOTS, _BUMP_MEANS, _BUMP_VARIANCES, strict=True):
                name = f"{column.name}: bump at {centre + knot * spread:g}"
                terms.append(_Term(name, group + 1, variance * (1 - absent), mean, is_bump=True))
        return terms


def _state(table: Table, column: Column) -> Indices:
    if column.type == "number":
        return np.isnan(table.numbers(column.name)).astype(np.int32)
    codes = table.codes(column.name)
    return np.where(codes < 0, len(column.levels), codes)


def _shares(column: Column) -> Floats:
    return np.array(column.shares or [1 / len(column.levels)] * len(column.levels))
