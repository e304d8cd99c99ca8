"""The exact solver: Newton's method on a concave log-likelihood, whose derivatives others sum.

From β it moves by I⁻¹U, where U is the score and I the information, and it goes back if the
likelihood falls. A subclass says only which points to try next, and when to stop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from flower_secure.errors import AnalysisError
from flower_secure.models.design import INTERCEPT, Floats

_LONGEST_STEP = 4.0
CONVERGED = 1e-7
"""The step that may be left, in standard errors. After the last sum it may be 100 times that."""
# How many times a variance has grown: to stop early, and to explain a failure.
_SEPARATED, _NEARLY_SEPARATED = 1e10, 1e4
_COLLINEAR = 1e-11
_LENGTHS, _STRETCHES = (1 / 8, 1 / 2, 2.0), (2.0, 4.0, 8.0)
_TO_GUESS = (1, 0.25, 0.5, 1.5)
# How far the information may be taken to fall in one move, as a logarithm.
_FALLS = (3.0, 7.0, 16.0)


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
        return (size + 1) * (size + 2) // 2

    def pack(self) -> Floats:
        """Lay it out for a sum."""
        return np.concatenate([[self.likelihood], self.score, upper(self.information), self.extra])

    @classmethod
    def unpack(cls, values: Floats, size: int) -> Self | None:
        """Read a sum of packed derivatives, unless it overflowed."""
        if np.isnan(values).any():
            return None
        score, information, extra = np.split(values[1:], [size, cls.length(size) - 1])
        return cls(float(values[0]), score, symmetric(information, size), extra)


Found = Sequence[Derivatives | None]
"""The derivatives at each of some points. None stands for a sum that overflowed."""
Evaluate = Callable[[Sequence[Floats]], Generator[Any, Any, Found]]
"""Takes one sum, about each of these points."""


@dataclass(frozen=True, eq=False)
class Iterate:
    """The best point so far, with its derivatives, the inverse information and Newton's move.

    Attributes
    ----------
    fraction
        The part of the move to try next. It is under 1 while longer ones have failed.
    earlier
        The move that led here, and the information before it.
    was_newtons
        Whether the first of the last sum's points was the best.
    """

    point: Floats
    found: Derivatives
    covariance: Floats
    move: Floats
    fraction: float
    earlier: tuple[Floats, Floats]
    was_newtons: bool

    @property
    def coefficients(self) -> Floats:
        """Where the move leads."""
        return self.point + self.move


class Newton(ABC):
    """One fit, in at most `most_sums` sums of at most `most_points` points each."""

    most_sums: int
    most_points = 1
    _retreat = 2

    def maximise(
        self, evaluate: Evaluate, start: Floats, guess: Floats | None = None
    ) -> Generator[Any, Any, Iterate]:
        """Find the maximum, or raise AnalysisError. `guess` is a rough one, if any is known."""
        guesses = [] if guess is None else [start + t * (guess - start) for t in _TO_GUESS]
        points, point, here = [start, *guesses][: self.most_points], start, None
        fraction = 1.0
        for count in range(1, self.most_sums + 1):
            found = self._objective(points, (yield from evaluate(points)))
            here = here or self._begin(require_summed(found[0]))
            if (best := self._best(found, here)) is None:
                fraction /= self._retreat
            else:
                earlier = points[best] - point, here.information
                point, here, fraction = points[best], require_summed(found[best]), 1.0
            covariance = invert(here.information)
            at = Iterate(
                point, here, covariance, covariance @ here.score, fraction, earlier, best == 0
            )
            if not (points := self._next(at, is_last=count == self.most_sums)):
                return at
        raise self._failure(at)

    def solve(self, derivatives: Callable[[Floats], Derivatives], start: Floats) -> Iterate | None:
        """Find the maximum for rows at hand, if there is one."""

        def evaluate(points: Sequence[Floats]) -> Generator[None, None, Found]:
            yield
            return [derivatives(point) for point in points]

        fitting = self.maximise(evaluate, start)
        try:
            while True:
                next(fitting)
        except StopIteration as done:
            solution: Iterate = done.value
            return solution
        except AnalysisError:
            return None

    @abstractmethod
    def _next(self, at: Iterate, is_last: bool) -> list[Floats]:
        """List the points to try, or none if it has converged."""

    def _objective(self, points: Sequence[Floats], found: Found) -> Found:
        return found

    def _begin(self, first: Derivatives) -> Derivatives:
        return first

    def _best(self, found: Found, here: Derivatives) -> int | None:
        """Choose the first point that is as good as any but for rounding, unless all are worse."""
        values = np.array([-np.inf if each is None else each.likelihood for each in found])
        good = values >= max(values.max(), here.likelihood) - 1e-7 - 1e-12 * abs(here.likelihood)
        return int(np.argmax(good)) if good.any() else None

    def _failure(self, at: Iterate) -> AnalysisError:
        return AnalysisError(
            f"the fit did not converge in {self.most_sums} steps: leave out any covariate that "
            "gives the outcome away"
        )


@dataclass(eq=False)
class MaximumLikelihood(Newton):
    """A fit for inference, which refuses collinear terms and a separated outcome.

    Sums are few, so until the steps shrink fast, each sum tries several moves. That tames the
    overshoot at a rare outcome, and the crawl past an outlier.

    Attributes
    ----------
    weight
        The information of a term whose variance is 1, such as a Cox model's events, at a start
        where no term has an effect.
    usual
        The information there without outliers, if it is known. Steps are measured by it.
    precision
        In place of `CONVERGED`, for derivatives that are rounded more coarsely.
    """

    names: Sequence[str]
    weight: float
    usual: Floats | None = None
    precision: float = CONVERGED

    most_sums, _retreat = 8, 64
    most_points = 1 + len(_LENGTHS) + len(_STRETCHES) + len(_FALLS)

    def _begin(self, first: Derivatives) -> Derivatives:
        self._usual = first.information if self.usual is None else self.usual
        self._left_before = np.inf
        require_independent(first.information, self.names, self._usual)
        return first

    def _next(self, at: Iterate, is_last: bool) -> list[Floats]:
        self._require_finite(at.covariance, _SEPARATED)
        # The move in standard errors, and as the root mean square change in the linear predictor.
        left = max(float(at.move @ at.found.score), 0) ** 0.5
        length = (max(float(at.move @ self._usual @ at.move), 0) / self.weight) ** 0.5
        # Under separation the gain vanishes too, but the steps stay long.
        if left < self.precision * (100 if is_last else 1) and length < 1e-4:
            return []
        before, self._left_before = self._left_before, left
        moves = [at.move * (at.fraction / max(1, length / _LONGEST_STEP))]
        if not (is_last or (at.was_newtons and left < min(1, before / 10) < before < np.inf)):
            moves += _other_moves(moves[0], at.found.information, self._usual, at.earlier)
        return [at.point + move for move in moves]

    def _failure(self, at: Iterate) -> AnalysisError:
        self._require_finite(at.covariance, _NEARLY_SEPARATED)
        return AnalysisError(
            "the fit did not converge: use fewer covariates, or correct or transform extreme values"
        )

    def _require_finite(self, covariance: Floats, most_growth: float) -> None:
        growths, directions = np.linalg.eig(covariance @ self._usual)
        if growths.real.max() > most_growth:
            sizes = np.sqrt(np.abs(np.diag(self._usual)))
            names = _involved(directions[:, np.argmax(growths.real)].real * sizes, self.names, 0.2)
            raise AnalysisError(
                f"the outcome is separated by {', '.join(names)}: some values predict it "
                "perfectly, so no finite estimate exists. Merge levels, or leave the covariate out"
            )


class Unhurried(MaximumLikelihood):
    """For a likelihood that is concave only near its maximum."""

    most_sums = 14


class LeastSquares(MaximumLikelihood):
    """For a parabola, one move is enough. A second sum has the residuals, and mends rounding."""

    most_sums, most_points = 2, 1

    def _best(self, found: Found, here: Derivatives) -> int:
        return 0

    def _next(self, at: Iterate, is_last: bool) -> list[Floats]:
        return [] if is_last else [at.coefficients]


@dataclass(eq=False)
class Ridge(Newton):
    """A fit for prediction: the log-likelihood less Σ penalty × β² / 2, with the intercept first.

    It stops once no coefficient moves by `tolerance`, and tries none beyond ± `largest`.
    """

    penalties: Floats
    tolerance: float
    most_sums: int = field(kw_only=True)
    largest: float = 200.0

    def _objective(self, points: Sequence[Floats], found: Found) -> Found:
        if (each := found[0]) is None:
            return found
        pull = self.penalties * points[0]
        information = each.information + np.diag(self.penalties)
        likelihood = each.likelihood - float(pull @ points[0]) / 2
        return [Derivatives(likelihood, each.score - pull, information)]

    def _next(self, at: Iterate, is_last: bool) -> list[Floats]:
        if (length := np.abs(at.move).max()) < self.tolerance:
            return []
        # A full step overshoots where the outcome is rare.
        longest = max(_LONGEST_STEP, np.abs(at.point[1:]).max())
        move = at.move * at.fraction * longest / max(length, longest)
        return [(at.point + move).clip(-self.largest, self.largest)]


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


def upper(matrices: Floats) -> Floats:
    """List the upper triangle of a symmetric matrix, or of each in a stack."""
    return matrices[..., *np.triu_indices(matrices.shape[-1])]


def symmetric(triangles: Floats, size: int) -> Floats:
    """Undo `upper`."""
    (rows, columns), matrices = np.triu_indices(size), np.empty((*triangles.shape[:-1], size, size))
    matrices[..., rows, columns] = matrices[..., columns, rows] = triangles
    return matrices


def _involved(direction: Floats, names: Sequence[str], least: float) -> list[str]:
    sizes = np.abs(direction) * [name != INTERCEPT for name in names]
    pairs = zip(names, sizes, strict=True)
    return [repr(name) for name, size in pairs if size >= least * sizes.max() and size > 0]


def _other_moves(
    move: Floats, information: Floats, usual: Floats, earlier: tuple[Floats, Floats]
) -> list[Floats]:
    """List moves to try beside Newton's, for where the log-likelihood is far from a parabola."""
    moves = [length * move for length in _LENGTHS]
    shares, axes, along = _compare(usual, information)
    # Where outliers give most of the information, Newton's move is too short to get past them.
    if (is_outlying := shares < 0.25).any():
        moves += [move + (t - 1) * axes @ (is_outlying * (along @ move)) for t in _STRETCHES]
    return moves + _extrapolated(move, information, *earlier)


def _extrapolated(move: Floats, information: Floats, last: Floats, before: Floats) -> list[Floats]:
    """Solve for a zero score, if the information goes on changing exponentially as it just did."""
    ratios, axes, along = _compare(before, information)
    changes, lasts, moves = np.log(np.maximum(ratios, 1e-12)), along @ last, along @ move
    changed = (np.abs(changes) > 0.1) & (lasts != 0)
    falls = np.where(changed, changes * moves / np.where(changed, lasts, 1), 0)
    changed = np.abs(falls) > 1e-6
    if not changed.any():
        return []
    needed = -np.log(np.maximum(1 - falls, 1e-12))
    tried = dict.fromkeys(min(most, needed.max()) for most in _FALLS)
    factors = [np.minimum(needed, most) / np.where(changed, falls, 1) for most in tried]
    return [axes @ (np.where(changed, each, 1) * moves) for each in factors]


def _compare(other: Floats, information: Floats) -> tuple[Floats, Floats, Floats]:
    """Give `other` over `information` along their common axes, the axes, and their inverse."""
    sizes = np.sqrt(np.maximum(np.diag(information), 1e-30))
    values, vectors = np.linalg.eigh(information / np.outer(sizes, sizes))
    roots = np.sqrt(np.maximum(values, 1e-15))
    whitening = vectors / roots / sizes[:, None]
    ratios, turn = np.linalg.eigh(whitening.T @ other @ whitening)
    return ratios, whitening @ turn, turn.T @ (vectors * roots * sizes[:, None]).T
