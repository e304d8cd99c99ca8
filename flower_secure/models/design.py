"""From a table's columns to the matrix and the sample of a model, by the public schema alone.

A row's values follow from that row and nothing else, so building the matrix spends no privacy.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.integer]
Marks = NDArray[np.bool_]

INTERCEPT = "(intercept)"
# Saved models depend on these figures, and on the order of the terms.
_MOST_SPREADS = 4
_KNOTS = (-2, -1, 0, 1, 2)
# Each bump's mean and variance, roughly, if the number is normal.
_BUMP_MEANS, _BUMP_VARIANCES = (0.07, 0.24, 0.37, 0.24, 0.07), (0.04, 0.1, 0.12, 0.1, 0.04)


class Column(Protocol):
    """What a schema says of a number or a category."""

    @property
    def name(self) -> str: ...
    @property
    def type(self) -> str: ...
    @property
    def bounds(self) -> tuple[float, float]: ...
    @property
    def centre(self) -> float | None: ...
    @property
    def spread(self) -> float | None: ...
    @property
    def missing_share(self) -> float | None: ...
    @property
    def levels(self) -> Sequence[str]: ...
    @property
    def shares(self) -> Sequence[float]: ...


class Table(Protocol):
    """Rows, in which a missing number is NaN and a missing category's code is -1."""

    def __len__(self) -> int: ...
    def numbers(self, name: str) -> Floats: ...
    def codes(self, name: str) -> Indices: ...


class Term(ABC):
    """One or more columns of a model's matrix, each of which is (value − centre) / spread.

    Attributes
    ----------
    variances
        Each column's mean square, if the schema is right.
    """

    names: Sequence[str]
    centres: Sequence[float] = (0.0,)
    spreads: Sequence[float] = (1.0,)
    variances: Sequence[float] = (1.0,)

    @abstractmethod
    def block(self, table: Table, dtype: DTypeLike) -> NDArray[Any]:
        """Give the term's columns, in `dtype` or in a finer type."""

    @property
    def mean_square(self) -> float:
        """What it adds to a row's squared length, if the schema is right."""
        return sum(self.variances)


class Intercept(Term):
    """A column of ones."""

    names = (INTERCEPT,)

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        return np.ones((len(table), 1))


class Number(Term):
    """A number as it is, or NaN where it is missing."""

    def __init__(self, column: Column, is_standardised: bool = True) -> None:
        centre, spread = number_scale(column) if is_standardised else (0.0, 1.0)
        self.column, self.names = column, [column.name]
        self.centres, self.spreads = [centre], [spread]
        self.variances = [1 - (column.missing_share or 0)]

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        return self._standardised(table.numbers(self.column.name))

    def _standardised(self, values: Floats) -> Floats:
        return (values[:, None] - self.centres[0]) / self.spreads[0]


class ClippedNumber(Number):
    """A number within its range and four spreads of its centre, which a missing one is set to.

    Under DP an outlier would otherwise use up its row's clipping norm.
    """

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        values = self._standardised(table.numbers(self.column.name).clip(*self.column.bounds))
        # Adding 0 turns -0 into 0, which is the same value with other bytes.
        return np.asarray(np.nan_to_num(values.clip(-_MOST_SPREADS, _MOST_SPREADS)) + 0.0)


class MissingFlag(Term):
    """Whether a number is missing."""

    def __init__(self, column: Column) -> None:
        share = column.missing_share or 0
        self.column, self.names = column, [f"{column.name}: (missing)"]
        self.centres, self.variances = [share], [share * (1 - share)]

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        return np.isnan(table.numbers(self.column.name))[:, None] - np.float64(self.centres[0])


class Bumps(Term):
    """A linear spline: max(0, 1 − |z − knot|) for a number z in spreads, or 0 if it is missing."""

    def __init__(self, column: Column) -> None:
        self.column, (centre, spread) = column, number_scale(column)
        self.names = [f"{column.name}: bump at {centre + knot * spread:g}" for knot in _KNOTS]
        self.centres, self.spreads = _BUMP_MEANS, [1.0] * len(_KNOTS)
        self.variances = [each * (1 - (column.missing_share or 0)) for each in _BUMP_VARIANCES]

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        bumps = np.maximum(0, 1 - np.abs(ClippedNumber(self.column).block(table, dtype) - _KNOTS))
        is_present = ~np.isnan(table.numbers(self.column.name))
        return np.asarray((bumps - self.centres) * is_present[:, None])


class Indicators(Term):
    """An indicator for each of some equally large groups but the first, which no column tells."""

    def __init__(self, groups: int) -> None:
        self.names = [f"(group {number})" for number in range(1, groups)]
        self.centres = [1 / groups] * (groups - 1)
        self.spreads = [(groups - 1) ** 0.5 / groups] * (groups - 1)

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        raise TypeError("a table does not have the groups")


class Contrasts(Term):
    """An indicator for each of some `levels` of a category but its `reference`, or NaN if missing.

    Levels are given by their codes.
    """

    def __init__(self, column: Column, levels: Sequence[int], reference: int) -> None:
        self.column, self.levels, self.reference = column, levels, reference
        self._codes = [code for code in levels if code != reference]
        self.names = [f"{column.name}: {column.levels[code]}" for code in self._codes]
        # A share is a round figure, and may be 0.
        self.centres = _shares(column)[self._codes].clip(0.025, 0.975).tolist()
        self.spreads = [(share * (1 - share)) ** 0.5 for share in self.centres]
        self.variances = [1.0] * len(self._codes)

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        codes = table.codes(self.column.name)[:, None]
        indicators = np.where(codes < 0, np.nan, codes == self._codes)
        return np.asarray((indicators - self.centres) / self.spreads)


class Spline(Term):
    """A natural cubic spline: cubic between its knots, and straight beyond the outer ones.

    Each coefficient is the curve's height at a knot, over that at the first.
    """

    def __init__(self, column: Column, knots: Sequence[float]) -> None:
        from scipy.interpolate import CubicSpline  # It is slow to load.

        self.column, self.knots = column, np.array(knots, float)
        self._cubic = CubicSpline(self.knots, np.eye(len(knots))[:, 1:], bc_type="natural")
        self.names = [f"{column.name}: at {knot:g}" for knot in knots[1:]]
        self.centres = [1 / len(knots)] * len(self.names)
        self.spreads, self.variances = (
            [len(knots) ** -0.5] * len(self.names),
            [1.0] * len(self.names),
        )

    def basis(self, values: Floats) -> Floats:
        """Give the columns before they are standardised."""
        within = values.clip(self.knots[0], self.knots[-1])
        return np.asarray(self._cubic(within) + self._cubic(within, 1) * (values - within)[:, None])

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        return (self.basis(table.numbers(self.column.name)) - self.centres) / self.spreads


class Product(Term):
    """Each column of one term times each of another. Both terms must be in the design too."""

    def __init__(self, first: Term, second: Term) -> None:
        self.first, self.second = first, second
        self.names = [f"{a} × {b}" for a in first.names for b in second.names]
        # It multiplies the standardised columns, which keeps it apart from both of them.
        self.centres = (-np.outer(first.centres, second.centres)).ravel().tolist()
        self.spreads = np.outer(first.spreads, second.spreads).ravel().tolist()
        self.variances = [1.0] * len(self.names)

    def block(self, table: Table, dtype: DTypeLike) -> Floats:
        first, second = self.first.block(table, dtype), self.second.block(table, dtype)
        return np.asarray(first[:, :, None] * second[:, None]).reshape(len(table), len(self.names))


class OneHot(Term):
    """An indicator for every level of a category, less its share, or 0 where it is missing."""

    def __init__(self, column: Column) -> None:
        self.column, self.names = column, [f"{column.name}: {level}" for level in column.levels]
        self.centres, self.spreads = _shares(column).tolist(), [1.0] * len(self.names)
        self.variances = [share * (1 - share) for share in self.centres]

    def block(self, table: Table, dtype: DTypeLike) -> NDArray[Any]:
        codes = table.codes(self.column.name)
        present, block = np.flatnonzero(codes >= 0), np.zeros((len(codes), len(self.names)), dtype)
        block[present] = 0 - np.array(self.centres)
        block[present, codes[present]] += 1
        return block

    @property
    def mean_square(self) -> float:
        """1 − Σ share², which saved models go by where rounded shares do not add up to 1."""
        return max(1 - float(np.square(self.centres).sum()), 0)


@dataclass(frozen=True, eq=False)
class Design:
    """A model's terms, in order. `names`, `centres` and the like have an entry for each column."""

    terms: Sequence[Term]

    @classmethod
    def for_prediction(cls, columns: Sequence[Column], curves: bool = False) -> Self:
        """Give every row finite values: those of a trained model, which has no intercept here."""
        terms: list[Term] = []
        for column in columns:
            if column.type == "category":
                terms.append(OneHot(column))
                continue
            terms.append(ClippedNumber(column))
            terms += [MissingFlag(column)] * (column.missing_share is not None)
            terms += [Bumps(column)] * curves
        return cls(terms)

    def with_intercept(self) -> Self:
        """Put an intercept first."""
        return type(self)([Intercept(), *self.terms])

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def names(self) -> list[str]:
        """As in "age" or "arm: B". They are users' texts: escape them wherever they are shown."""
        return [name for term in self.terms for name in term.names]

    @cached_property
    def sources(self) -> list[Term]:
        """The term that each column belongs to."""
        return [term for term in self.terms for _ in term.names]

    @cached_property
    def centres(self) -> Floats:
        return np.array([each for term in self.terms for each in term.centres])

    @cached_property
    def spreads(self) -> Floats:
        return np.array([each for term in self.terms for each in term.spreads])

    @cached_property
    def variances(self) -> Floats:
        return np.array([each for term in self.terms for each in term.variances])

    def places(self, term: Term) -> list[int]:
        """List a term's columns."""
        return [place for place, source in enumerate(self.sources) if source is term]

    def to_own_units(self) -> Floats:
        """Give the matrix that turns coefficients of the columns into those of the plain values."""
        change = np.diag(1 / self.spreads)
        if isinstance(self.terms[0], Intercept):
            change[0] -= self.centres / self.spreads
        for term in self.terms:
            if isinstance(term, Product):
                pairs = product(self.places(term.first), self.places(term.second))
                for place, pair in zip(self.places(term), pairs, strict=True):
                    change[pair, place] = -self.centres[[*pair[::-1]]] / self.spreads[place]
        return change

    def scale_for(self, length: float) -> float:
        """Give the factor that makes a usual row this long."""
        return float(length / max(sum(term.mean_square for term in self.terms), 1) ** 0.5)

    def matrix(
        self, table: Table, dtype: DTypeLike = np.float64, scale: float = 1.0
    ) -> NDArray[Any]:
        """Give each row's standardised values, times `scale`."""
        matrix, start = np.empty((len(table), len(self)), dtype), 0
        for term in self.terms:
            block = term.block(table, dtype).astype(dtype, copy=False)
            np.multiply(block, scale, out=matrix[:, start : (start := start + len(term.names))])
        return matrix


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """The cases that a model is fitted to. Each field, a subclass's too, has an entry for each.

    Attributes
    ----------
    offsets
        What the linear predictor has beside the terms, such as the logarithm of an exposure.
    rows
        Each case's place in its table, whose rows may each give no case, one or several.
    """

    matrix: Floats
    outcome: Floats
    offsets: Floats
    weights: Floats
    patients: Indices
    rows: Indices

    @classmethod
    def of(
        cls,
        matrix: Floats,
        outcome: Floats,
        patients: Indices,
        offsets: Floats | float = 0.0,
        weights: Floats | float = 1.0,
        **further: NDArray[Any],
    ) -> Self:
        """Make a case of each row."""
        zeros, rows = np.zeros(len(matrix)), np.arange(len(matrix))
        return cls(matrix, outcome, zeros + offsets, zeros + weights, patients, rows, **further)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, kept: Indices | Marks) -> Self:
        """Keep some cases."""
        return replace(self, **{f.name: getattr(self, f.name)[kept] for f in fields(self)})

    @cached_property
    def owners(self) -> Indices:
        """Each case's patient, numbered from 0."""
        return np.unique(self.patients, return_inverse=True)[1]

    def count_patients(self, marked: Marks | slice = slice(None)) -> int:
        """Count those who have a marked case."""
        return int(np.count_nonzero(np.bincount(self.owners[marked])))

    def weighed_by_patient(self) -> Self:
        """Divide each weight by its patient's number of cases, so that a patient counts once."""
        return replace(self, weights=self.weights / np.bincount(self.owners)[self.owners])

    def add_by_patient(self, parts: Floats) -> tuple[Floats, Indices]:
        """Add up the cases' parts for each of the `owners`. Return those, and a row of each's."""
        if self.count_patients() == len(self):
            order = np.argsort(self.owners)
            return parts[order], self.rows[order]
        totals = np.column_stack([np.bincount(self.owners, column) for column in parts.T])
        return totals.astype(float, copy=False), self.rows[
            np.unique(self.owners, return_index=True)[1]
        ]


def number_scale(column: Column) -> tuple[float, float]:
    """Return a number's public centre and spread."""
    low, high = column.bounds
    centre = (low + high) / 2 if column.centre is None else column.centre
    return centre, column.spread or (high - low) / 4


def _shares(column: Column) -> Floats:
    return np.array(column.shares or [1 / len(column.levels)] * len(column.levels))
