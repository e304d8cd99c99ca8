"""A regression under DP, by Newton's method on noised sums, with errors that include the noise.

Each step sums the score and the information, in coordinates that the steps before it whitened. A
case that would exceed a sum's bound is weighed down whatever its outcome, which costs precision
and adds no bias. The first steps find the neighbourhood, and the last ones are averaged.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flower_secure.analyses.base import Coordination
from flower_secure.analyses.noised_family import Cases, Family, Placed, by_patient
from flower_secure.analyses.study_analysis import require_ask
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.rows import Dense, Floats, Outer, Rows, symmetric_length
from flower_secure.tables.table import Table

SCORE, INFORMATION, PRODUCTS, SCALE = "score", "information", "products", "scale"
_SHARES = (
    {SCORE: 0.02, INFORMATION: 0.04, SCALE: 0.01},
    {SCORE: 0.03, INFORMATION: 0.03, SCALE: 0.01},
    {SCORE: 0.06, INFORMATION: 0.04, SCALE: 0.01},
    {SCORE: 0.14, INFORMATION: 0.05},
    {SCORE: 0.18, INFORMATION: 0.05},
    {SCORE: 0.20, INFORMATION: 0.05, PRODUCTS: 0.07, SCALE: 0.01},
)
STEPS, _AVERAGED_FROM = len(_SHARES), 3
MOST_DEVIATIONS = 3.0
"""A family with a scale clips its residuals at about so many deviations."""
_LARGEST = 1e9
# A direction is weak if its information is under so many times what noise alone could give it.
_WEAK = 2.0


@dataclass(frozen=True, eq=False)
class NoisedEstimate:
    """Coefficients of the standardised terms.

    Attributes
    ----------
    covariance
        From sampling, with each patient as one cluster, and from the noise.
    weak_covariance
        The part of it from directions whose information the noise swamps.
    has_settled
        Whether the last step was no longer than the noise explains.
    clipped
        The share of patients whose residual was clipped, in a family with a scale.
    """

    coefficients: Floats
    covariance: Floats
    weak_covariance: Floats
    has_settled: bool
    clipped: float

    def in_units(self, change: Floats) -> Self:
        """Give the estimate of `change @ coefficients`."""
        return replace(
            self,
            coefficients=change @ self.coefficients,
            covariance=change @ self.covariance @ change.T,
            weak_covariance=change @ self.weak_covariance @ change.T,
        )

    @property
    def is_swamped(self) -> np.typing.NDArray[np.bool_]:
        """Mark the terms whose variance cannot be told, and which may have no interval."""
        return np.asarray(np.diag(self.weak_covariance) > 0.5 * np.diag(self.covariance))


@dataclass(frozen=True, eq=False)
class _Point:
    """An ask's parameters. `information` is a usual patient's."""

    coefficients: Floats
    whitening: Floats
    information: float
    scale: float

    def pack(self) -> Floats:
        sizes = [self.information, self.scale]
        return np.concatenate([self.coefficients, self.whitening.ravel(), sizes])


class NoisedFit:
    """The `STEPS` sums of one fit of `size` terms, from `first_step` on, for `share` of a budget.

    An analysis hands it the asks that it `owns`.
    """

    def __init__(self, family: Family, size: int, first_step: int, share: float) -> None:
        self.family, self.size, self.first_step = family, size, first_step
        shares = [
            {p: s for p, s in parts.items() if p != SCALE or family.least_scale is not None}
            for parts in _SHARES
        ]
        whole = sum(sum(parts.values()) for parts in shares)
        self._shares = [{p: share * s / whole for p, s in parts.items()} for parts in shares]

    def owns(self, ask: Ask) -> bool:
        """Tell whether an ask is one of this fit's."""
        step = ask.step - self.first_step
        return 0 <= step < STEPS and ask.part in self._shares[step]

    def coordinate(
        self, patients: float, start: Floats, information: float, scale: float = 1.0
    ) -> Coordination[NoisedEstimate]:
        """Fit, given rough figures from an earlier sum.

        `start` usually has an intercept alone, and `information` is a usual patient's there.
        """
        point = _Point(start, np.eye(self.size), _within(information), _within(scale))
        for step in range(_AVERAGED_FROM):
            sums = yield from self._ask(step, point)
            point = self._approach(point, sums, patients)
        points, averaged = [], []
        for step in range(_AVERAGED_FROM, STEPS):
            points.append(point.coefficients)
            averaged.append((yield from self._ask(step, point)))
            values, vectors, _ = _floored([sums[INFORMATION] for sums in averaged])
            axes = point.whitening.T @ vectors
            weights, noise = _precisions([sums[SCORE] for sums in averaged])
            score = weights @ np.array([sums[SCORE].values for sums in averaged])
            target = weights @ np.array(points) + axes @ (vectors.T @ score / values)
            point = self._moved(point, target - point.coefficients, axes, values, patients)
        return self._conclude(point, target, points[-1], averaged, noise, patients)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        require_ask(self.owns(ask))
        score, information = self._bounds(self._read(ask))
        square = symmetric_length(self.size)
        length, bound = {
            SCORE: (self.size, score),
            INFORMATION: (square, information),
            PRODUCTS: (square, score**2),
            SCALE: (2, 2**0.5),
        }[ask.part]
        return Shape(length, bound, self._shares[ask.step - self.first_step][ask.part])

    def contribute(self, ask: Ask, table: Table, cases: Cases) -> Rows:
        """Give each row's part. The cases are those of this table."""
        point = self._read(ask)
        moments = cases.moments(cases.matrix @ point.coefficients, point.scale)
        if ask.part == SCALE and moments.pearson is not None:
            squares = np.minimum((moments.pearson / MOST_DEVIATIONS) ** 2, 1)
            is_clipped = np.abs(moments.residual) >= moments.reach
            parts = np.column_stack([squares, is_clipped]) * cases.portions[:, None]
            return Placed(Dense(parts), cases.rows, len(table))
        terms = cases.matrix @ point.whitening.T
        squares = np.einsum("ij,ij->i", terms, terms)
        score, information = self._bounds(point)
        excess = np.maximum(
            np.sqrt(squares) * moments.reach / score,
            squares * moments.most_information / information,
        )
        weights = cases.portions / np.maximum(excess, 1)
        if ask.part == INFORMATION:
            return Placed(Outer(terms, weights * moments.information), cases.rows, len(table))
        terms *= (weights * moments.residual)[:, None]
        scores, firsts = by_patient(terms, table.patients[cases.rows])
        rows = Dense(scores) if ask.part == SCORE else Outer(scores, np.ones(len(scores)))
        return Placed(rows, cases.rows[firsts], len(table))

    def _read(self, ask: Ask) -> _Point:
        given, size = ask.parameters, self.size
        require_ask(len(given) == size + size**2 + 2 and bool((np.abs(given) <= _LARGEST).all()))
        require_ask(bool((given[-2:] >= 1 / _LARGEST).all()))
        return _Point(given[:size], given[size:-2].reshape(size, size), *map(float, given[-2:]))

    def _bounds(self, point: _Point) -> tuple[float, float]:
        reach = self.family.usual_reach(point.information, point.scale)
        return reach * self.size**0.5, 2 * self.size * point.information

    def _ask(self, step: int, point: _Point) -> Coordination[dict[str, Sum]]:
        parts = self._shares[step]
        sums = yield [Ask(self.first_step + step, part, point.pack()) for part in parts]
        return dict(zip(parts, sums, strict=True))

    def _approach(self, point: _Point, sums: dict[str, Sum], patients: float) -> _Point:
        """Take a Newton step, and whiten by the information that it found."""
        values, vectors, _ = _floored([sums[INFORMATION]])
        axes = point.whitening.T @ vectors
        move = axes @ (vectors.T @ sums[SCORE].values / values)
        point = self._moved(point, move, axes, values, patients)
        total = _intercept_information(axes, values)
        whitening = (axes * np.sqrt(total / values)).T
        scale = point.scale
        if self.family.least_scale is not None:
            squares = max(sums[SCALE].values[0], 0) + sums[SCALE].deviation
            scale *= MOST_DEVIATIONS * min(squares / patients, 1) ** 0.5
            scale = max(scale, self.family.least_scale)
        return _Point(point.coefficients, whitening, _within(total / patients), _within(scale))

    def _moved(
        self, point: _Point, move: Floats, axes: Floats, values: Floats, patients: float
    ) -> _Point:
        along = np.linalg.solve(axes, move)
        length = np.sqrt(along**2 @ values / _intercept_information(axes, values))
        move = move / max(1, length / self.family.longest_step)
        return replace(point, coefficients=(point.coefficients + move).clip(-_LARGEST, _LARGEST))

    def _conclude(
        self,
        point: _Point,
        target: Floats,
        last: Floats,
        averaged: list[dict[str, Sum]],
        noise: float,
        patients: float,
    ) -> NoisedEstimate:
        values, vectors, floor = _floored([sums[INFORMATION] for sums in averaged])
        axes, final = point.whitening.T @ vectors, averaged[-1]
        sizes, directions = np.linalg.eigh(vectors.T @ final[PRODUCTS].matrix() @ vectors)
        middle = (directions * (sizes.clip(0) + noise**2)) @ directions.T
        inverse = axes / values
        weak = inverse * (values < _WEAK * floor)
        surprise = np.sum(final[SCORE].values ** 2) / final[SCORE].deviation ** 2
        has_settled = bool(surprise < 4 * self.size + 30)
        clipped = final[SCALE].values[1] / patients if SCALE in final else 0.0
        covariances = (each @ middle @ each.T for each in (inverse, weak))
        return NoisedEstimate(target, *covariances, has_settled, float(clipped))


def _precisions(sums: list[Sum]) -> tuple[Floats, float]:
    """Return the weights of the best average of sums, and its noise."""
    precisions = np.array([each.deviation for each in sums]) ** -2.0
    return precisions / precisions.sum(), float(precisions.sum() ** -0.5)


def _floored(sums: list[Sum]) -> tuple[Floats, Floats, float]:
    """Average matrices, and raise the eigenvalues to a floor: the most that noise alone gives."""
    weights, noise = _precisions(sums)
    values, vectors = np.linalg.eigh(np.tensordot(weights, [each.matrix() for each in sums], 1))
    floor = noise * (2 * len(values)) ** 0.5
    return np.maximum(values, floor), vectors, floor


def _intercept_information(axes: Floats, values: Floats) -> float:
    return float(np.linalg.inv(axes)[:, 0] ** 2 @ values)


def _within(size: float) -> float:
    return float(min(max(size, 1 / _LARGEST), _LARGEST))
