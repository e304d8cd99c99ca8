"""Cox's model from exact sums: stratified by site, or on risk sets that span the sites."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.estimates import Estimate
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.survival.follow_up import FollowUp, Spells
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats
from flower_secure.models.newton import (
    CONVERGED,
    Derivatives,
    Found,
    MaximumLikelihood,
    require_independent,
    symmetric,
    upper,
)
from flower_secure.models.survival import RiskSets, add_by_bin, efron
from flower_secure.models.time_grid import bins_of, ordering_error
from flower_secure.sums.bounded.inquiry import Ask, Sum
from flower_secure.sums.bounded.rows import Total
from flower_secure.tables.table import Table

_FIRST_STEP = 3
_LARGEST_COEFFICIENT, _LARGEST_VALUE = 1e6, 1e18
# Information under this share of the usual is within the sums' rounding.
_ROUNDING = 1e-8
# A wide number has 17 decimals, and a risk set's total needs seven digits.
_LEAST_RISK = 1e-10
# In standard errors: the step that may be left where each costs up to two sums.
_POOLED_PRECISION = 1e-4
# The aim is 0.1. On twelve real tables in coarse bins, errors were up to three times the estimate.
_MOST_ERROR = 0.03
# Over a move this short, a risk set's total follows from its last total and mean.
_SHORT_MOVE = 0.1


def is_grid(starts: Floats, **_: Any) -> bool:
    """Tell whether bins start at 0, and in order."""
    return bool(starts[0] == 0 and (np.diff(starts) > 0).all())


class ExactCox:
    """Two sums give each term's mean and its mean distance from that. Newton's steps follow."""

    def __init__(self, follow_up: FollowUp, most_bins: int, by_site: bool) -> None:
        self.follow_up, self.by_site = follow_up, by_site
        self.size = size = len(follow_up.design)
        most_points, products = MaximumLikelihood.most_points, Derivatives.length(size)
        centre = {"means": Parameter(-_LARGEST_VALUE, _LARGEST_VALUE, (size,))}
        scale = centre | {"sizes": Parameter(1 / _LARGEST_VALUE, _LARGEST_VALUE, (size,))}
        grid = {
            "bins": Parameter(1, most_bins, is_whole=True),
            "starts": Parameter(0, follow_up.horizon, ("bins",)),
        }
        points = {
            "count": Parameter(1, most_points, is_whole=True),
            "points": Parameter(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT, ("count", size)),
        }
        point = {
            "hazards": Parameter(0, _LARGEST_VALUE, (2, "bins")),
            "point": Parameter(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT, (size,)),
        }
        steps = range(_FIRST_STEP, _FIRST_STEP + MaximumLikelihood.most_sums * (2 - by_site))
        self.sums = Query("sums", [1], self._sums, size, is_wide=True)
        self._sizes = Query("sizes", [2], self._spread, 2 * size, parameters=centre, is_wide=True)
        self._strata = Query(
            "points",
            steps,
            self._stratum,
            lambda count, **_: count * products,
            parameters=scale | points,
            is_wide=True,
        )
        self._risks = Query(
            "points",
            steps,
            self._risks_by_bin,
            lambda count, bins, **_: 2 * count * bins,
            parameters=scale | grid | points,
            is_wide=True,
            check=is_grid,
        )
        self._moments = Query(
            "moments",
            steps,
            self._moments_by_bin,
            lambda bins, **_: 2 * (size + 1) * bins + products - size - 1,
            parameters=scale | grid | point,
            is_wide=True,
            check=is_grid,
        )
        self.queries = [self.sums, self._sizes]
        self.queries += [self._strata] if by_site else [self._risks, self._moments]
        pooled = 2 * max(most_points, size + 1) * most_bins + products
        self.most_values = most_points * products if by_site else pooled

    def ask_sizes(self, sums: Sum, patients: float) -> Ask:
        """Follow the answer to `sums`."""
        return self._sizes.ask(means=_summed(sums) / patients)

    def coordinate(
        self, starts: Floats, histogram: Floats, is_tied: Floats, sums: Sum, spread: Sum
    ) -> Coordination[list[Estimate]]:
        """Fit, given the model's patients by event and bin, and which bins' events are tied."""
        design, patients, events = self.follow_up.design, histogram.sum(), histogram[1].sum()
        if not self.by_site and ordering_error(histogram[0], histogram[1], is_tied) > _MOST_ERROR:
            raise AnalysisError(
                "the times are too close together for risk sets that span the sites: measure them "
                'from the start of follow-up, or use strata = "site"'
            )
        means, (distances, of_events) = sums.values / patients, _summed(spread).reshape(2, -1)
        sizes = distances / patients
        require_independent(np.diag(sizes - 1e-12 * np.abs(means) - 1e-15), design.names)
        given, steps = {"means": means, "sizes": sizes}, count(_FIRST_STEP)
        pooled = PooledLikelihood(
            self._risks, self._moments, given, steps, starts, histogram, of_events / sizes
        )

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            found: Found
            if self.by_site:
                ask = self._strata.ask(next(steps), 0, count=len(points), points=points, **given)
                (total,) = yield [ask]
                parts = total.values.reshape(len(points), -1)
                found = [Derivatives.unpack(part, self.size) for part in parts]
            else:
                found = yield from pooled.evaluate(np.array(points))
            if not points[0].any() and found[0] is not None:
                rounding = _ROUNDING * events * np.eye(self.size)
                require_independent(found[0].information - rounding, design.names)
            return found

        precision = CONVERGED if self.by_site else _POOLED_PRECISION
        solver = MaximumLikelihood(design.names, events, precision=precision)
        try:
            solution = yield from solver.maximise(evaluate, np.zeros(self.size))
        except AnalysisError:
            if not pooled.has_overflowed:
                raise
            raise AnalysisError(
                "the covariates separate early events from late ones, or too nearly for risk sets "
                "that span the sites: correct extreme values, leave out the strongest covariate, "
                'or use strata = "site"'
            ) from None
        units = sizes * design.spreads
        errors = np.sqrt(np.diag(solution.covariance))
        return list(map(Estimate.wald, design.names, solution.coefficients / units, errors / units))

    def _sums(self, table: Table) -> Total:
        return wide_total(self.follow_up.read(table)[0].matrix.sum(axis=0))

    def _spread(self, table: Table, means: Floats) -> Total:
        spells, terms = self._terms(table, means, np.ones(1))
        return wide_total(np.append(np.abs(terms).sum(axis=0), terms[spells.events].sum(axis=0)))

    def _stratum(self, table: Table, count: int, points: Floats, **scale: Floats) -> Total:
        spells, terms = self._terms(table, **scale)
        return wide_total(
            *(efron(spells.times, spells.events, terms, terms @ point).pack() for point in points)
        )

    def _risks_by_bin(
        self, table: Table, bins: int, starts: Floats, count: int, points: Floats, **scale: Floats
    ) -> Total:
        spells, terms = self._terms(table, **scale)
        risks, places = np.exp(points @ terms.T), bins_of(starts, spells.times)
        return wide_total(*add_by_bin(risks, places, spells.events, bins).reshape(count, -1))

    def _moments_by_bin(
        self, table: Table, bins: int, starts: Floats, hazards: Floats, point: Floats, **scale: Any
    ) -> Total:
        spells, terms = self._terms(table, **scale)
        risks, places = np.exp(terms @ point), bins_of(starts, spells.times)
        by_bin = add_by_bin(np.vstack([risks, terms.T * risks]), places, spells.events, bins)
        expected = risks * hazards[spells.events.astype(np.intp), places]
        return wide_total(np.append(by_bin, upper((terms.T * expected) @ terms)))

    def _terms(self, table: Table, means: Floats, sizes: Floats) -> tuple[Spells, Floats]:
        spells, _ = self.follow_up.read(table)
        return spells, (spells.matrix - means) / sizes


class PooledLikelihood:
    """The partial likelihood of the pooled rows, in up to two sums a step.

    The first has each bin's total risk at each point, which gives the likelihoods and the baseline
    hazard. The second, at the best point, has each bin's risks times the terms, and the terms'
    products weighed by that hazard. So no sum has a matrix for each bin.
    """

    def __init__(
        self,
        risks: Query,
        moments: Query,
        scale: dict[str, Floats],
        steps: Iterator[int],
        starts: Floats,
        histogram: Floats,
        of_events: Floats,
    ) -> None:
        kept = np.union1d([0], np.flatnonzero(histogram[1]))
        histogram = np.add.reduceat(histogram, kept, axis=1)
        self._risks, self._moments, self._steps, self._of_events = risks, moments, steps, of_events
        self._given: dict[str, Any] = scale | {"bins": len(kept), "starts": starts[kept]}
        self._sets, self._bins, self.has_overflowed = RiskSets(histogram[1]), len(kept), False
        # The last point, with each risk set's total risk and mean terms there.
        self._point, self._totals = np.zeros(len(of_events)), self._sets.totals(histogram)
        self._means = np.zeros((len(of_events), len(self._totals)))

    def evaluate(self, points: Floats) -> Coordination[Found]:
        """Give the derivatives at the best of the points, and None for the others."""
        found: list[Derivatives | None] = [None] * len(points)
        given: dict[str, Any]
        if len(points) == 1 and np.abs(move := points[0] - self._point).max() < _SHORT_MOVE:
            totals = self._totals * np.exp(move @ self._means)[None]
        else:
            given = self._given | {"count": len(points), "points": points}
            (risks,) = yield [self._risks.ask(next(self._steps), **given)]
            totals = self._sets.totals(risks.values.reshape(len(points), 2, -1))
        likelihoods = np.array(list(map(self._likelihood, points, totals)))
        if likelihoods.max() == -np.inf:
            return found
        # Newton's own move comes first, and is preferred unless it is worse by more than rounding.
        best = int(np.argmax(likelihoods >= likelihoods.max() - 1e-7))
        point, size = points[best], points.shape[1]
        given = self._given | {"hazards": self._sets.hazards(totals[best]), "point": point}
        (moments,) = yield [self._moments.ask(next(self._steps), **given)]
        by_bin, products = np.split(moments.values, [2 * (size + 1) * self._bins])
        totals = self._sets.totals(by_bin.reshape(size + 1, 2, -1))
        if (likelihood := self._likelihood(point, totals[0])) > -np.inf:
            self._point, self._totals, self._means = point, totals[0], totals[1:] / totals[0]
            information = symmetric(products, size) - self._means @ self._means.T
            score = self._of_events - self._means.sum(axis=1)
            found[best] = Derivatives(likelihood, score, information)
        return found

    def _likelihood(self, point: Floats, totals: Floats) -> float:
        if not (totals > _LEAST_RISK).all():
            self.has_overflowed = True
            return -np.inf
        return float(self._of_events @ point - np.log(totals).sum())


def _summed(total: Sum) -> Floats:
    if np.isnan(total.values).any():
        raise AnalysisError("a covariate has a value that is too large to be summed: correct it")
    return total.values
