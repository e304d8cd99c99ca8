"""A regression under DP, by Newton's method on noised sums, with errors that include the noise.

Each step sums the score and the information, in coordinates that the steps before it whitened. A
case that would exceed a sum's bound is weighed down whatever its outcome, which costs precision
and adds no bias. The first steps find the neighbourhood, and the last ones are averaged.
"""

from dataclasses import dataclass, replace

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.noised_estimate import (
    INFORMATION,
    PRODUCTS,
    SCALE,
    SCORE,
    Average,
    NoisedEstimate,
)
from flower_secure.analyses.noised_family import Cases, Family, Placed, by_patient
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.row_products import row_products
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.rows import Dense, Floats, Outer, Rows, symmetric_length
from flower_secure.tables.table import Table

__all__ = ["MOST_DEVIATIONS", "STEPS", "NoisedEstimate", "NoisedFit"]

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


@dataclass(frozen=True, eq=False)
class _Point:
    """An ask's parameters. `information` is a usual patient's, and `room` widens the bounds."""

    coefficients: Floats
    whitening: Floats
    information: float
    scale: float
    room: float = 1.0

    def pack(self) -> Floats:
        sizes = [self.information, self.scale, self.room]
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
            multiplier = sums[SCORE].deviation / self._bounds(point)[0]
            multiplier *= self._shares[step][SCORE] ** 0.5
            point = self._approach(point, sums, patients)
        point, steps = self._widened(point, multiplier, patients), []
        for step in range(_AVERAGED_FROM, STEPS):
            steps.append((point.coefficients, (yield from self._ask(step, point))))
            average = Average.of_agreeing(steps, point.whitening)
            point = self._moved(point, average)
        return average.estimate(patients, steps[0][1][INFORMATION])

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
        products = row_products(
            cases.matrix, np.column_stack([point.coefficients, point.whitening.T])
        )
        moments, terms = cases.moments(products[:, 0], point.scale), products[:, 1:]
        if ask.part == SCALE and moments.pearson is not None:
            squares = np.minimum((moments.pearson / MOST_DEVIATIONS) ** 2, 1)
            is_clipped = np.abs(moments.residual) >= moments.reach
            parts = np.column_stack([squares, is_clipped]) * cases.portions[:, None]
            return Placed(Dense(parts), cases.rows, len(table))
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
        require_ask(len(given) == size + size**2 + 3 and bool((np.abs(given) <= _LARGEST).all()))
        require_ask(bool((given[-3:] >= 1 / _LARGEST).all()))
        return _Point(given[:size], given[size:-3].reshape(size, size), *map(float, given[-3:]))

    def _bounds(self, point: _Point) -> tuple[float, float]:
        reach = self.family.usual_reach(point.information, point.scale)
        information = (1.5 * self.size + 2) * point.information
        return point.room * reach * self.size**0.5, point.room**2 * information

    def _ask(self, step: int, point: _Point) -> Coordination[dict[str, Sum]]:
        parts = self._shares[step]
        sums = yield [Ask(self.first_step + step, part, point.pack()) for part in parts]
        return dict(zip(parts, sums, strict=True))

    def _approach(self, point: _Point, sums: dict[str, Sum], patients: float) -> _Point:
        """Take a Newton step, and whiten by the information that it found."""
        found = Average([(point.coefficients, sums)], point.whitening, is_rough=True)
        scale = point.scale
        if self.family.least_scale is not None:
            squares = max(sums[SCALE].values[0], 0) + sums[SCALE].deviation / 2
            scale *= MOST_DEVIATIONS * min(squares / patients, 1) ** 0.5
            scale = max(scale, self.family.least_scale)
        whitening = (found.axes * np.sqrt(found.total / found.values)).T
        return replace(
            self._moved(point, found),
            whitening=whitening / max(1, np.abs(whitening).max() / _LARGEST * 2),
            information=_within(found.total / patients),
            scale=_within(scale),
        )

    def _widened(self, point: _Point, multiplier: float, patients: float) -> _Point:
        """Where the noise is small beside sampling error, clip less, and so near the plain fit.

        `multiplier` is the noise, in bounds, of a sum with the whole budget.
        """
        sampling = point.scale * (patients * point.information) ** 0.5
        averaged = sum(parts[SCORE] for parts in self._shares[_AVERAGED_FROM:])
        # The products' noise grows with the square of the bound, and must stay small too.
        noise = max(multiplier**2 / averaged, 5 * multiplier / self._shares[-1][PRODUCTS] ** 0.5)
        spare = sampling / (noise**0.5 * self._bounds(point)[0])
        if self.family.least_scale is None:
            return replace(point, room=_within(max(1, spare / 2) ** 0.6))
        scale, room = point.scale * max(1, 1.5 * spare) ** 0.5, max(1, spare / 2) ** 0.25
        return replace(point, scale=_within(scale), room=_within(room))

    def _moved(self, point: _Point, found: Average) -> _Point:
        move = found.target - point.coefficients
        move /= max(1, found.length(move) / self.family.longest_step)
        return replace(point, coefficients=(point.coefficients + move).clip(-_LARGEST, _LARGEST))


def _within(size: float) -> float:
    return float(min(max(size, 1 / _LARGEST), _LARGEST))
