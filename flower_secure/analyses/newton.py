"""Maximise a concave log-likelihood from exact sums of its value, score and information.

Sums are few, so until Newton's steps shrink fast, each sum tries several lengths of the step and
keeps the best. That tames the overshoot at a rare outcome, and the crawl past an outlier.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.newton_moves import MOST_OTHERS, other_moves
from flower_secure.analyses.terms import INTERCEPT
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.rows import (
    Floats,
    pack_symmetric,
    symmetric_length,
    unpack_symmetric,
)

MOST_POINTS = 1 + MOST_OTHERS
"""The most coefficient vectors that one sum is asked about."""
# As a root mean square change in the linear predictor.
_LONGEST_STEP = 4.0
CONVERGED = 1e-7
"""The step that may be left, in standard errors. After the last sum it may be 100 times that."""
# How many times a variance has grown: to stop early, and to explain a failure.
_SEPARATED, _NEARLY_SEPARATED = 1e10, 1e4
_COLLINEAR = 1e-11


@dataclass(frozen=True, eq=False)
class Derivatives:
    """The log-likelihood at one point. `extra` is whatever else was summed there."""

    likelihood: float
    score: Floats
    information: Floats
    extra: Floats = field(default_factory=lambda: np.zeros(0))

    @staticmethod
    def length(size: int) -> int:
        """Count the packed values for this many terms, without `extra`."""
        return 1 + size + symmetric_length(size)

    def pack(self) -> Floats:
        """Lay it out for a sum."""
        information = pack_symmetric(self.information)
        return np.concatenate([[self.likelihood], self.score, information, self.extra])

    @classmethod
    def unpack(cls, values: Floats, size: int) -> Self:
        """Read a sum of packed derivatives."""
        score, information, extra = np.split(values[1:], [size, cls.length(size) - 1])
        return cls(float(values[0]), score, unpack_symmetric(information), extra)


@dataclass(frozen=True, eq=False)
class Solution:
    """The maximum, the inverse of the information there, and the last sum."""

    coefficients: Floats
    covariance: Floats
    last: Derivatives


Evaluate = Callable[[int, Sequence[Floats]], Coordination[Sequence[Derivatives | None]]]
"""Asks, in one sum of this step, about each point. None stands for one that overflowed."""


def maximise(
    evaluate: Evaluate,
    steps: range,
    names: Sequence[str],
    start: Floats,
    weight: float,
    *,
    guess: Floats | None = None,
    usual: Floats | None = None,
    precision: float = CONVERGED,
) -> Coordination[Solution]:
    """Take at most one sum for each step, or raise AnalysisError.

    Parameters
    ----------
    start
        A point where no term has an effect.
    weight
        The information there of a term whose variance is 1, such as a Cox model's events.
    guess
        A rough solution, if an earlier sum gave one.
    usual
        The information at the start without outliers, if it is known. Steps are measured by it.
    precision
        In place of `CONVERGED`, for derivatives that are rounded more coarsely.
    """
    guesses = [] if guess is None else [start + t * (guess - start) for t in (1, 0.25, 0.5, 1.5)]
    points = [start, *guesses]
    found = yield from evaluate(steps[0], points)
    first = require_summed(found[0])
    usual = first.information if usual is None else usual
    require_independent(first.information, names, usual)
    point, here, reach, before = start, first, 1.0, np.inf
    earlier = None
    for step in [*steps[1:], None]:
        if (best := _best(found, here)) is None:
            reach /= 64
        else:
            earlier = (points[best] - point, here.information)
            point, here, reach = points[best], require_summed(found[best]), 1.0
        covariance = invert(here.information)
        move = covariance @ here.score
        left = max(float(move @ here.score), 0) ** 0.5
        _require_finite(covariance, usual, names, _SEPARATED)
        length = (max(float(move @ usual @ move), 0) / weight) ** 0.5
        # Under separation the gain vanishes too, but the steps stay long.
        if left < precision * (100 if step is None else 1) and length < 1e-4:
            return Solution(point + move, covariance, here)
        if step is None:
            break
        is_close = best == 0 and left < min(1, before / 10) < before < np.inf
        move *= reach / max(1, length / _LONGEST_STEP)
        others = [] if is_close else other_moves(move, here.information, usual, earlier)
        points = [point + each for each in (move, *others)]
        found, before = (yield from evaluate(step, points)), left
    _require_finite(covariance, usual, names, _NEARLY_SEPARATED)
    raise AnalysisError(
        "the fit did not converge: use fewer covariates, or correct or transform extreme values"
    )


def require_summed(found: Derivatives | None) -> Derivatives:
    """Raise AnalysisError for a sum that overflowed."""
    if found is None:
        raise AnalysisError("a value is too far outside its range to be summed: correct it")
    return found


def require_independent(
    information: Floats, names: Sequence[str], usual: Floats | None = None
) -> None:
    """Raise AnalysisError if a term is constant, or follows from the others."""
    sizes = np.diag(information)
    # What is constant within each site or stratum keeps only rounding of its usual information.
    varies = sizes > (0 if usual is None else 1e-20 * np.abs(np.diag(usual)))
    if varies.all():
        values, vectors = np.linalg.eigh(information / np.sqrt(np.outer(sizes, sizes)))
        if values[0] > _COLLINEAR:
            return
        involved = _involved(vectors[:, 0], names, 0.01)
    else:
        involved = [repr(names[int(np.argmin(varies))])]
    if len(involved) == 1:
        raise AnalysisError(
            f"{involved[0]} does not vary among the patients who are compared: leave it out"
        )
    raise AnalysisError(
        f"{', '.join(involved)} are collinear, so one follows from the others: leave one out"
    )


def invert(information: Floats) -> Floats:
    """Invert it, whatever the terms' scales. A direction with none gets a huge variance."""
    sizes = np.sqrt(np.maximum(np.diag(information), 1e-30))
    values, vectors = np.linalg.eigh(information / np.outer(sizes, sizes))
    axes = vectors / sizes[:, None]
    return np.asarray((axes / np.maximum(values, 1e-15)) @ axes.T)


def _best(found: Sequence[Derivatives | None], here: Derivatives) -> int | None:
    """Choose the first point that is as good as any but for rounding, or none if all are worse."""
    values = np.array([-np.inf if each is None else each.likelihood for each in found])
    good = values >= max(values.max(), here.likelihood) - 1e-7 - 1e-12 * abs(here.likelihood)
    return int(np.argmax(good)) if good.any() else None


def _require_finite(covariance: Floats, usual: Floats, names: Sequence[str], most: float) -> None:
    growths, directions = np.linalg.eig(covariance @ usual)
    if growths.real.max() > most:
        direction = directions[:, np.argmax(growths.real)].real * np.sqrt(np.abs(np.diag(usual)))
        raise AnalysisError(
            f"the outcome is separated by {', '.join(_involved(direction, names, 0.2))}: some "
            "values predict it perfectly, so no finite estimate exists. Merge levels, or leave "
            "the covariate out"
        )


def _involved(direction: Floats, names: Sequence[str], least: float) -> list[str]:
    sizes = np.abs(direction) * [name != INTERCEPT for name in names]
    pairs = zip(names, sizes, strict=True)
    return [repr(name) for name, size in pairs if size >= least * sizes.max() and size > 0]
