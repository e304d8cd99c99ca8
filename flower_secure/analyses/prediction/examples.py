"""A site's rows as a model learns from them, and what the two ways of fitting have in common."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.analysis import HELD_OUT
from flower_secure.analyses.conditions import Condition
from flower_secure.analyses.prediction.features import Features
from flower_secure.analyses.query import require_ask
from flower_secure.sums.bounded.inquiry import Ask
from flower_secure.sums.bounded.rows import Bins, Floats, Indices
from flower_secure.tables.lots import draw_lots
from flower_secure.tables.table import Table

LARGEST_WEIGHT = 200.0
UNKNOWN = 2
"""The class of a patient with no outcome, after those without and with the event."""


class Examples:
    """The rows of a table. Each patient's rows that have an outcome weigh 1 together.

    Attributes
    ----------
    amounts
        As `weights`, but a patient with no outcome at all counts too, in the class `UNKNOWN`.
    """

    def __init__(self, table: Table, features: Features, outcome: Condition) -> None:
        # A twin, so that a cache that is keyed weakly by the table can let go of these rows.
        self.table, self.features = replace(table), features
        outcomes = outcome.of(table)
        is_known = ~np.isnan(outcomes)
        owners = np.unique(table.patients, return_inverse=True)[1]
        known, rows = np.bincount(owners, is_known)[owners], np.bincount(owners)[owners]
        self.labels: Floats = np.nan_to_num(outcomes)
        self.classes = np.where(is_known, self.labels, UNKNOWN).astype(np.intp)
        self.weights: Floats = is_known / np.maximum(known, 1)
        self.amounts: Floats = self.weights + (known == 0) / rows
        self._folded: tuple[Indices, Floats] | None = None

    @cached_property
    def matrix(self) -> Floats:
        """Each row's terms."""
        return self.features.encode(self.table)

    @cached_property
    def lots(self) -> Floats:
        """The lots by which the engine tells held-out patients from the others."""
        return draw_lots(self.table, HELD_OUT)

    def folded(self, homes: Indices) -> Floats:
        """Give the terms with each state counted as the one that `homes` names."""
        if np.array_equal(homes, np.arange(len(homes))):
            return self.matrix
        if self._folded is None or not np.array_equal(homes, self._folded[0]):
            self._folded = homes, self.features.encode(self.table, homes)
        return self._folded[1]

    def is_tested(self, held_out: float) -> NDArray[np.bool_]:
        """Mark the held-out rows, or all if nobody is held out."""
        return self.lots < (held_out or 1)

    def class_counts(self) -> Bins:
        """Count the patients in each class."""
        return Bins(self.classes[:, None], self.amounts[:, None])


@dataclass(frozen=True, eq=False)
class Fit:
    """A model as the coordinator has it after training.

    Attributes
    ----------
    counts, deviation
        The training patients in each class, and the noise in each count.
    moments
        The mean of a row's outer product with itself, from which the scores' spread follows.
    steps
        The sums that it took.
    held_counts
        The held-out patients in each class, if they were counted exactly.
    folded
        How many rare states were counted as their column's commonest.
    """

    weights: Floats
    counts: Floats
    deviation: float
    moments: Floats
    steps: int
    held_counts: Floats | None = None
    folded: int = 0


def split_parameters(ask: Ask, width: int) -> tuple[Floats, Floats]:
    """Return an ask's weights and what follows them, or refuse it."""
    weights = ask.parameters[:width]
    require_ask(len(weights) == width and bool((np.abs(weights) <= LARGEST_WEIGHT).all()))
    return weights, ask.parameters[width:]
