"""Each row's part in a sum, in several forms, and the sum with every patient clipped.

No form is ever expanded into a matrix of patients by the sum's length.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.integer]

# Leaves room for the rounding of norms and sums in float64.
_MARGIN = 1 - 2.0**-30


class Rows(ABC):
    """One part for each row of a site's table, in the table's order."""

    @abstractmethod
    def fits(self, rows: int, length: int) -> bool:
        """Tell whether there is a part of this length for each of this many rows."""

    @abstractmethod
    def take(self, rows: Indices) -> Self:
        """Keep some rows."""

    @abstractmethod
    def total(self, length: int) -> Floats:
        """Add the parts as they are."""

    @abstractmethod
    def clipped_total(self, length: int, owners: Indices, bound: float) -> Floats:
        """Add the parts, each patient's scaled into the bound. One that is not finite adds nothing.

        `owners` numbers each row's patient from 0, with no gaps.
        """


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Rows):
    """A matrix with a row of values for each row."""

    values: Floats

    def fits(self, rows: int, length: int) -> bool:
        return self.values.shape == (rows, length)

    def take(self, rows: Indices) -> Self:
        return type(self)(self.values[rows])

    def total(self, length: int) -> Floats:
        return np.asarray(self.values.sum(axis=0, dtype=np.float64))

    def clipped_total(self, length: int, owners: Indices, bound: float) -> Floats:
        parts = np.asarray(self.values, np.float64)
        if (patients := _count(owners)) < len(owners):
            parts, rows = np.zeros((patients, length)), parts
            np.add.at(parts, owners, rows)
        factors = _factors(np.sqrt(np.einsum("ij,ij->i", parts, parts)), bound)
        # A factor of zero would not do, since zero times infinity is NaN.
        return factors @ parts if factors.all() else factors[factors > 0] @ parts[factors > 0]


@dataclass(frozen=True, eq=False, repr=False)
class Bins(Rows):
    """For each row, the places that it adds to, and what it adds there: by default 1.

    A place that the sum does not have, such as -1, gets nothing.
    """

    places: Indices
    amounts: Floats | float = 1.0

    def fits(self, rows: int, length: int) -> bool:
        return self.places.ndim == 2 and len(self.places) == rows

    def take(self, rows: Indices) -> Self:
        return type(self)(self.places[rows], self._spread()[rows])

    def total(self, length: int) -> Floats:
        inside = (self.places >= 0) & (self.places < length)
        return _add_up(self.places[inside], self._spread()[inside], length)

    def clipped_total(self, length: int, owners: Indices, bound: float) -> Floats:
        inside = (self.places >= 0) & (self.places < length)
        # What a patient adds twice to one place is longer than its two parts suggest.
        cells, which = np.unique(
            (owners[:, None] * length + self.places)[inside], return_inverse=True
        )
        amounts = _add_up(which, self._spread()[inside], len(cells))
        patients, places = np.divmod(cells, length)
        factors = _factors(np.sqrt(_add_up(patients, amounts**2, _count(owners))), bound)[patients]
        return _add_up(places, np.where(factors > 0, amounts * factors, 0), length)

    def _spread(self) -> Floats:
        return np.broadcast_to(np.asarray(self.amounts, np.float64), self.places.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Outer(Rows):
    """For each row, its weight times its vector's outer product with itself.

    The sum holds the upper triangle, laid out so that its L2 norm is the matrix's Frobenius norm.
    """

    vectors: Floats
    weights: Floats

    def fits(self, rows: int, length: int) -> bool:
        shaped = self.vectors.ndim == 2 and self.weights.shape == (rows,) == self.vectors.shape[:1]
        return shaped and symmetric_length(self.vectors.shape[1]) == length

    def take(self, rows: Indices) -> Self:
        return type(self)(self.vectors[rows], self.weights[rows])

    def total(self, length: int) -> Floats:
        vectors = np.asarray(self.vectors, np.float64)
        return pack_symmetric((vectors.T * self.weights) @ vectors)

    def clipped_total(self, length: int, owners: Indices, bound: float) -> Floats:
        """A patient's norm is taken as the sum of their rows' norms, which is never less."""
        vectors = np.asarray(self.vectors, np.float64)
        squares = np.einsum("ij,ij->i", vectors, vectors)
        sizes = self.weights * squares
        factors = _factors(_add_up(owners, np.abs(sizes), _count(owners)), bound)[owners]
        # Squares that small have lost digits, and a huge weight would make up for them.
        kept = np.flatnonzero((factors > 0) & (squares > 1e-290))
        directions = vectors[kept] / np.sqrt(squares[kept, None])
        return Outer(directions, (sizes * factors)[kept]).total(length)


@dataclass(frozen=True, eq=False, repr=False)
class Total(Rows):
    """A site's own total, in which rows may depend on each other. It is for exact sums only."""

    values: Floats

    def fits(self, rows: int, length: int) -> bool:
        return self.values.shape == (length,)

    def take(self, rows: Indices) -> Self:
        raise TypeError("a site's total cannot be divided among its patients")

    def total(self, length: int) -> Floats:
        return self.values

    def clipped_total(self, length: int, owners: Indices, bound: float) -> Floats:
        raise TypeError("a site's total cannot be clipped for each patient")


@dataclass(frozen=True, eq=False, repr=False)
class Placed(Rows):
    """Parts that each belong to one of a table's `size` rows, which may have none or several."""

    parts: Rows
    rows: Indices
    size: int

    def fits(self, rows: int, length: int) -> bool:
        return rows == self.size and self.parts.fits(len(self.rows), length)

    def take(self, rows: Indices) -> Self:
        places = np.full(self.size, -1)
        places[rows] = np.arange(len(rows))
        kept = np.flatnonzero(places[self.rows] >= 0)
        return type(self)(self.parts.take(kept), places[self.rows[kept]], len(rows))

    def total(self, length: int) -> Floats:
        return self.parts.total(length)

    def clipped_total(self, length: int, owners: Indices, bound: float) -> Floats:
        own = owners[self.rows]
        without_gaps = np.cumsum(np.bincount(own) > 0)[own] - 1
        return self.parts.clipped_total(length, without_gaps, bound)


def symmetric_length(size: int) -> int:
    """Return the length of a sum of outer products of vectors of this size."""
    return size * (size + 1) // 2


def unpack_symmetric(values: Floats) -> Floats:
    """Return the matrix that a sum of `Outer` rows stands for."""
    size = math.isqrt(2 * len(values))
    rows, columns = np.triu_indices(size)
    matrix = np.empty((size, size))
    matrix[rows, columns] = matrix[columns, rows] = values / np.where(rows == columns, 1, 2**0.5)
    return matrix


def pack_symmetric(matrix: Floats) -> Floats:
    """Lay a symmetric matrix out as a sum of `Outer` rows is."""
    rows, columns = np.triu_indices(len(matrix))
    return np.asarray(matrix[rows, columns] * np.where(rows == columns, 1, 2**0.5))


def _factors(norms: Floats, bound: float) -> Floats:
    return np.where(np.isfinite(norms), bound * _MARGIN / np.maximum(norms, bound * _MARGIN), 0)


def _add_up(places: Indices, amounts: Floats, length: int) -> Floats:
    return np.bincount(places, amounts, length).astype(np.float64, copy=False)


def _count(owners: Indices) -> int:
    return int(owners.max(initial=-1)) + 1
