"""From the noised sums of a few Newton steps to one estimate, and to its covariance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Floats

SCORE, INFORMATION, PRODUCTS, SCALE = "score", "information", "products", "scale"
# Information that falls so many times over the last steps is vanishing, as under separation.
_VANISHING = 2.5
# A step this short, in the linear predictor, leaves an error of about its square.
_SHORT_STEP = 0.05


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
        Whether the last step was short, or no longer than chance explains, and the information
        was not vanishing.
    clipped
        The least share of patients whose residual was clipped, in a family with a scale.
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


Step = tuple[Floats, Mapping[str, Sum]]
"""The coefficients that a step asked about, and its sums by part."""


class Average:
    """Newton's target from steps with one whitening, each weighed by its precision.

    With `is_rough`, the information's sizes are drawn together by the part of their spread that
    noise explains, so that a whitening made from them does not follow the noise.

    Attributes
    ----------
    axes, values
        The information's directions, as coefficients, and its size along each. No size is under
        `floor`, about the most that noise alone gives.
    total
        The information of the intercept.
    """

    def __init__(self, steps: Sequence[Step], whitening: Floats, is_rough: bool = False) -> None:
        self.steps = steps
        weights, noise = _precisions([sums[INFORMATION] for _, sums in steps])
        matrix = np.tensordot(weights, [sums[INFORMATION].matrix() for _, sums in steps], 1)
        values, self._vectors = np.linalg.eigh(matrix)
        self.floor = noise * max(2 * len(values), 9) ** 0.5
        self._is_weak = values < max(2.5 * noise, self.floor / 2)
        if is_rough:
            chance = noise**2 * (len(values) + 1) / 2
            values = values - (values - values.mean()) * chance / max(values.var(), chance)
            self.floor /= 2
        self.values, self.axes = np.maximum(values, self.floor), whitening.T @ self._vectors
        self._along = np.linalg.inv(self.axes)
        self.total = float(self._along[:, 0] ** 2 @ self.values)
        self._scores = [sums[SCORE] for _, sums in steps]
        weights, self._noise = _precisions(self._scores)
        moves = np.array([score.values for score in self._scores]) @ self._vectors / self.values
        self._targets = np.array([point for point, _ in steps]) + moves @ self.axes.T
        self.target: Floats = weights @ self._targets

    @classmethod
    def of_agreeing(cls, steps: Sequence[Step], whitening: Floats) -> Self:
        """Leave out the first steps if their targets differ by more than noise."""
        average = cls(steps, whitening)
        gaps = (average._targets - average.target) @ average._along.T * average.values
        surprise = np.sum(gaps.T**2 / [score.deviation**2 for score in average._scores])
        freedom = gaps.size - len(average.target)
        if freedom and surprise > freedom + 4 * (2 * freedom) ** 0.5:
            return cls.of_agreeing(steps[1:], whitening)
        return average

    def length(self, move: Floats) -> float:
        """Measure a move by the root mean square change in the linear predictor."""
        return float(np.sqrt((self._along @ move) ** 2 @ self.values / self.total))

    def estimate(self, patients: float, first: Sum) -> NoisedEstimate:
        """Give the sandwich, with the noise of the averaged score in its middle.

        `first` is the earliest information that was summed with this whitening.
        """
        point, sums = self.steps[-1]
        products = self._vectors.T @ sums[PRODUCTS].matrix() @ self._vectors
        sizes, directions = np.linalg.eigh(products)
        middle = (directions * (sizes.clip(0) + self._noise**2)) @ directions.T
        # Near the floor, noise may have made up much of the information, so less is trusted.
        inverse = self.axes / (self.values - self.floor**2 / (2 * self.values))
        last = sums[INFORMATION]
        before, now = (np.diag(self._vectors.T @ s.matrix() @ self._vectors) for s in (first, last))
        has_fallen = before - now > 3.5 * np.hypot(first.deviation, last.deviation)
        is_vanishing = (has_fallen & (before > _VANISHING * now)).any()
        weak = inverse * self._is_weak
        score = self._along @ (self.target - point) * self.values
        is_chance = score @ np.linalg.solve(middle, score) < 2 * len(score) + 20
        is_short = self.length(self.target - point) < _SHORT_STEP
        has_settled = bool((is_chance or is_short) and not is_vanishing)
        clipped = sums[SCALE].values[1] - 2 * sums[SCALE].deviation if SCALE in sums else 0
        covariance, weak_covariance = (each @ middle @ each.T for each in (inverse, weak))
        share = float(max(clipped, 0) / patients)
        return NoisedEstimate(self.target, covariance, weak_covariance, has_settled, share)


def _precisions(sums: Sequence[Sum]) -> tuple[Floats, float]:
    """Return the weights of the best average of sums, and its noise."""
    precisions = np.array([each.deviation for each in sums]) ** -2.0
    return precisions / precisions.sum(), float(precisions.sum() ** -0.5)
