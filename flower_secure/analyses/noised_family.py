"""What a model tells `NoisedFit` about itself and about a site's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from flower_secure.sums.bounded.rows import Floats, Indices, Rows


class Family(Protocol):
    """What the coordinator knows of a model.

    Attributes
    ----------
    longest_step
        The most that one step may change the linear predictor, as a root mean square.
    least_scale
        The least that the residuals' scale may be. With None the model has no scale to learn.
    """

    @property
    def longest_step(self) -> float: ...

    @property
    def least_scale(self) -> float | None: ...

    def usual_reach(self, information: float, scale: float) -> float:
        """Give the `reach` of a usual patient, who has this much information."""


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """Each case's residual and information, at given coefficients.

    A case's weight follows from `reach` and `most_information`. Neither may depend on its outcome,
    or the estimates are biased. Privacy does not rest on them: the engine clips every patient.

    Attributes
    ----------
    residual, reach
        Observed less expected, with a mean of 0 if the model is right, and its largest size.
    information, most_information
        How fast the residual falls as the linear predictor rises, and the most that this can be.
    pearson
        For a family with a scale, the unclipped residual over its deviation at that scale.
    """

    residual: Floats
    reach: Floats | float
    information: Floats
    most_information: Floats | float
    pearson: Floats | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Cases:
    """The rows of a model. A row of the table may give none, one or several.

    Attributes
    ----------
    matrix
        Each case's terms, standardised by public figures. The first is the intercept's 1.
    rows
        Each case's row in the table.
    portions
        Each case's weight: one over its patient's number of rows.
    moments
        Is given each case's linear predictor, and the residuals' scale.
    """

    matrix: Floats
    rows: Indices
    portions: Floats
    moments: Callable[[Floats, float], Moments]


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


def by_patient(parts: Floats, patients: Indices) -> tuple[Floats, Indices]:
    """Add up each patient's parts. Return the totals, and each patient's first part's place."""
    _, firsts, owners = np.unique(patients, return_index=True, return_inverse=True)
    if len(firsts) == len(patients):
        return parts, np.arange(len(patients))
    return np.column_stack([np.bincount(owners, column) for column in parts.T]), firsts
