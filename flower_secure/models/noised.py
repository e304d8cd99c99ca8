"""The solver under DP: Newton's method on noised sums, with errors that include the noise.

Each step sums the score and the information, in coordinates that the steps before it whitened. A
case that would exceed a sum's bound is weighed down whatever its outcome, which costs precision
and, if the model is right, adds no bias. The first steps find the neighbourhood, and the last ones
are averaged.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from flower_secure.models.design import Floats, Marks, Sample
from flower_secure.models.families import MOST_DEVIATIONS, Clipped, Family

SCORE, INFORMATION, PRODUCTS, SCALE = "score", "information", "products", "scale"
_SHARES = (
    {SCORE: 0.02, INFORMATION: 0.04, SCALE: 0.01},
    {SCORE: 0.03, INFORMATION: 0.03, SCALE: 0.01},
    {SCORE: 0.06, INFORMATION: 0.04, SCALE: 0.01},
    {SCORE: 0.14, INFORMATION: 0.05},
    {SCORE: 0.18, INFORMATION: 0.05},
    {SCORE: 0.20, INFORMATION: 0.05, PRODUCTS: 0.07, SCALE: 0.01},
)
_AVERAGED_FROM = 3
LARGEST = 1e9
"""No figure of a `Point` is larger, and none of its three sizes is under the inverse."""
# Information that falls so many times over the last steps is vanishing, as under separation.
_VANISHING = 2.5
# A step this short, in the linear predictor, leaves an error of about its square.
_SHORT_STEP = 0.05


class Total(Protocol):
    """A sum, and the deviation of the noise in each of its values."""

    @property
    def values(self) -> Floats: ...
    @property
    def deviation(self) -> float: ...
    def matrix(self) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Point:
    """What a step asks about.

    Attributes
    ----------
    whitening
        The matrix that each case's terms are multiplied by, so that their information is even.
    information, scale
        A usual patient's information, and the residuals' scale.
    widening
        A factor on the bound of a patient's score.
    """

    coefficients: Floats
    whitening: Floats
    information: float
    scale: float
    widening: float = 1.0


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
    def is_swamped(self) -> Marks:
        """Mark the terms whose variance cannot be told, and which may have no interval."""
        return np.asarray(np.diag(self.weak_covariance) > 0.5 * np.diag(self.covariance))


class NoisedNewton:
    """A fit for this `share` of a budget. The first term is an intercept.

    `shares` has, for each step, the share of each of its sums.
    """

    def __init__(self, family: Family, share: float) -> None:
        self.family = family
        shares = [
            {p: s for p, s in parts.items() if p != SCALE or family.least_scale is not None}
            for parts in _SHARES
        ]
        whole = sum(sum(parts.values()) for parts in shares)
        self.shares = [{p: share * s / whole for p, s in parts.items()} for parts in shares]

    def maximise(
        self,
        ask: Callable[[int, Point], Generator[Any, Any, Mapping[str, Total]]],
        patients: float,
        start: Floats,
        information: float,
    ) -> Generator[Any, Any, NoisedEstimate]:
        """Fit, given rough figures from an earlier sum. `ask` takes a step's sums.

        `start` usually has an intercept alone, and `information` is a usual patient's there.
        """
        point = Point(start, np.eye(len(start)), _within(information), 1.0)
        for step in range(_AVERAGED_FROM):
            sums = yield from ask(step, point)
            multiplier = sums[SCORE].deviation / self.bounds(point)[SCORE]
            multiplier *= self.shares[step][SCORE] ** 0.5
            point = self._approach(point, sums, patients)
        point, steps = self._widened(point, multiplier, patients), []
        for step in range(_AVERAGED_FROM, len(self.shares)):
            steps.append((point.coefficients, (yield from ask(step, point))))
            average = _Average.of_agreeing(steps, point.whitening)
            point = self._moved(point, average)
        return average.estimate(patients, steps[0][1][INFORMATION])

    def bounds(self, point: Point) -> dict[str, float]:
        """Give the most that a patient adds to each sum. Whitened terms' squares average 1."""
        size = len(point.coefficients)
        residual = float(self.family.residual_bound(np.array(point.information), point.scale))
        score = point.widening * residual * size**0.5
        information = point.widening**2 * ((1.5 * size + 2) * point.information)
        return {SCORE: score, INFORMATION: information, PRODUCTS: score**2, SCALE: 2**0.5}

    def cases(self, sample: Sample, point: Point) -> tuple[Floats, Floats, Clipped]:
        """At a site: give each case's whitened terms, its weight in the sums, and its residual."""
        factors = np.column_stack([point.coefficients, point.whitening.T])
        products, bounds = row_products(sample.matrix, factors), self.bounds(point)
        clipped = self.family.clipped(sample, products[:, 0] + sample.offsets, point.scale)
        terms = products[:, 1:]
        squares = np.einsum("ij,ij->i", terms, terms)
        excess = np.maximum(
            np.sqrt(squares) * clipped.bound / bounds[SCORE],
            squares * clipped.most_information / bounds[INFORMATION],
        )
        return terms, sample.weights / np.maximum(excess, 1), clipped

    def scale_parts(self, sample: Sample, point: Point) -> Floats:
        """At a site: give each case's squared Pearson residual, as a share of the most that counts.

        Beside it is whether the residual was clipped.
        """
        *_, clipped = self.cases(sample, point)
        squares = np.minimum((clipped.pearson / MOST_DEVIATIONS) ** 2, 1)
        is_clipped = np.abs(clipped.residuals) >= clipped.bound
        return np.column_stack([squares, is_clipped]) * sample.weights[:, None]

    def _approach(self, point: Point, sums: Mapping[str, Total], patients: float) -> Point:
        """Take a Newton step, and whiten by the information that it found."""
        found = _Average([(point.coefficients, sums)], point.whitening, is_rough=True)
        scale = point.scale
        if self.family.least_scale is not None:
            squares = max(sums[SCALE].values[0], 0) + sums[SCALE].deviation / 2
            scale *= MOST_DEVIATIONS * min(squares / patients, 1) ** 0.5
            scale = max(scale, self.family.least_scale)
        whitening = (found.axes * np.sqrt(found.total / found.values)).T
        return replace(
            self._moved(point, found),
            whitening=whitening / max(1, np.abs(whitening).max() / LARGEST * 2),
            information=_within(found.total / patients),
            scale=_within(scale),
        )

    def _widened(self, point: Point, multiplier: float, patients: float) -> Point:
        """Where the noise is small beside sampling error, clip less, and so near the plain fit.

        `multiplier` is the noise, in bounds, of a sum with the whole budget.
        """
        sampling = point.scale * (patients * point.information) ** 0.5
        averaged = sum(parts[SCORE] for parts in self.shares[_AVERAGED_FROM:])
        # The products' noise grows with the square of the bound, and must stay small too.
        noise = max(multiplier**2 / averaged, 5 * multiplier / self.shares[-1][PRODUCTS] ** 0.5)
        spare = sampling / (noise**0.5 * self.bounds(point)[SCORE])
        if self.family.least_scale is None:
            return replace(point, widening=_within(max(1, spare / 2) ** 0.6))
        scale, widening = point.scale * max(1, 1.5 * spare) ** 0.5, max(1, spare / 2) ** 0.25
        return replace(point, scale=_within(scale), widening=_within(widening))

    def _moved(self, point: Point, found: "_Average") -> Point:
        move = found.target - point.coefficients
        move /= max(1, found.length(move) / self.family.longest_step)
        return replace(point, coefficients=(point.coefficients + move).clip(-LARGEST, LARGEST))


Step = tuple[Floats, Mapping[str, Total]]
"""The coefficients that a step asked about, and its sums by part."""


class _Average:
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

    def estimate(self, patients: float, first: Total) -> NoisedEstimate:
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


def _precisions(sums: Sequence[Total]) -> tuple[Floats, float]:
    """Return the weights of the best average of sums, and its noise."""
    precisions = np.array([each.deviation for each in sums]) ** -2.0
    return precisions / precisions.sum(), float(precisions.sum() ** -0.5)


def _within(size: float) -> float:
    return float(min(max(size, 1 / LARGEST), LARGEST))


def row_products(rows: Floats, parameters: Floats) -> Floats:
    """Return `rows @ parameters`, with each row's result depending on that row alone, to the bit.

    BLAS adds in an order that follows a row's place and the number of rows. Parameters that cancel
    can magnify that rounding to a row's whole part, so that one patient's absence moves others'.
    Here both factors are cut to about seven digits, so that every partial sum is exact.
    """
    bits = (np.finfo(np.float64).nmant + 1 - len(parameters).bit_length()) // 2
    return np.asarray(_shortened(rows, bits, axis=1) @ _shortened(parameters, bits, axis=0))


def _shortened(values: Floats, bits: int, axis: int) -> Floats:
    largest = np.abs(values).max(axis, keepdims=True)
    # The floor keeps a product of two units from underflowing.
    units = np.ldexp(1.0, np.maximum(np.frexp(largest)[1] - bits, -500))
    return np.asarray(np.rint(values / units) * units)
