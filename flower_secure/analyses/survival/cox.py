"""Cox's model from exact sums: stratified by site, or on risk sets that span the sites."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.covariates import Coefficients
from flower_secure.analyses.cross_tables import CrossTables
from flower_secure.analyses.disclosure import is_small, require_patients, require_room_for_terms
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.regression.weighting import Propensity
from flower_secure.analyses.survival.follow_up import FollowUp
from flower_secure.analyses.survival.model import Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Contrasts, Floats, Indices, Product
from flower_secure.models.newton import (
    CONVERGED,
    Derivatives,
    Found,
    MaximumLikelihood,
    require_independent,
    require_summed,
    symmetric,
    upper,
)
from flower_secure.models.survival import (
    Baseline,
    Cases,
    RiskSets,
    from_the_end,
    kaplan_meier,
    score_p,
)
from flower_secure.models.time_grid import bins_of, ordering_error
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Total
from flower_secure.tables.table import Table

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


def require_enough(follow_up: FollowUp, censored: float, events: float) -> None:
    """Stop unless these patients, and their events, are enough for any figure."""
    least = follow_up.min_cell
    if censored + events < least:
        raise AnalysisError(
            f"fewer than {least} patients have all the values needed: include more, or leave "
            "out a column that is often missing"
        )
    if events < least:
        few = f"fewer than {least}" if events else "no"
        raise AnalysisError(
            f"there are {few} events ({follow_up.event}) up to the horizon: check positive, "
            "or choose a later horizon"
        )


@dataclass
class Grid:
    """The curves' time bins, known after two of their sums, and which are tied, after three."""

    starts: Floats = field(default_factory=lambda: np.zeros(1))
    is_tied: Floats = field(default_factory=lambda: np.zeros(1))


class ExactCox:
    """Three sums give the levels' counts, the terms' means, and their spread and the times.

    Newton's steps follow. A last sum has the errors of a weighted fit, or else the test of
    proportional hazards of the plan's own model.
    """

    def __init__(self, model: Model, most_bins: int, most_sets: int) -> None:
        self.model, self.by_site = model, model.follow_up.options.strata == "site"
        self._strata = strata = model.follow_up.strata_count
        size = len(model.design)
        most_points, products = MaximumLikelihood.most_points, Derivatives.length(size)
        covariates, first = model.covariates, model.first_step
        self._groups = [(), *((level,) for level in covariates.levels), *covariates.cells]
        # Only the plan's own model prints its covariance.
        self._tables = None if model.main else CrossTables(covariates)
        counts = 2 * len(self._groups) + (self._tables.length if self._tables else 0)

        def query(
            name: str, steps: range, rows: Callable[..., Total], length: Any, **own: Parameter
        ) -> Query:
            steps = range(first + steps.start, first + steps.stop)
            is_wide = name != "levels" and (name != "risk sets" or bool(model.weighting))
            keys = {**model.parameters, **own}, (0.0, 1.0), is_wide
            check = is_grid if "starts" in own else None
            return Query(model.name + name, steps, rows, length, 1, *keys, check=check)

        def bins(most: int) -> dict[str, Parameter]:
            starts = Parameter(0, model.follow_up.horizon, ("bins",))
            return {"bins": Parameter(1, most, is_whole=True), "starts": starts}

        means = Parameter(-_LARGEST_VALUE, _LARGEST_VALUE, (size,))
        scale = {"means": means, "sizes": Parameter(1 / _LARGEST_VALUE, _LARGEST_VALUE, (size,))}
        grid = scale | bins(most_sets)
        points = {
            "count": Parameter(1, most_points, is_whole=True),
            "points": Parameter(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT, ("count", size)),
        }
        point = {"point": Parameter(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT, (size,))}
        hazards = Parameter(0, _LARGEST_VALUE, (2, strata, "bins"))
        steps = range(3, 3 + MaximumLikelihood.most_sums * (2 - self.by_site))
        self._levels = query("levels", range(1), self._tally, counts)
        self._sums = query("sums", range(1, 2), self._add_terms, size + 1)
        self._sizes = query("sizes", range(2, 3), self._spread, 2 * size, means=means)
        self._sets = query(
            "risk sets",
            range(2, 3),
            self._histogram,
            lambda bins, **_: 2 * (1 + bool(model.weighting)) * strata * bins,
            **bins(most_bins),
        )
        if self.by_site:
            length = lambda count, **_: count * products  # noqa: E731
            self._steps = [query("points", steps, self._stratum, length, **scale, **points)]
        else:
            self._steps = [
                query(
                    "points",
                    steps,
                    self._risks,
                    lambda count, bins, **_: 2 * count * strata * bins,
                    **grid,
                    **points,
                ),
                query(
                    "moments",
                    steps,
                    self._moments,
                    lambda bins, **_: 2 * (size + 1) * strata * bins + products - size - 1,
                    **grid,
                    hazards=hazards,
                    **point,
                ),
            ]
        self.queries = [self._levels, self._sums, self._sizes, self._sets, *self._steps]
        last = range(steps.stop, steps.stop + 1)
        if model.weighting:
            own = grid | point | {"inverse": replace(means, shape=(size, size))}
            if not self.by_site:
                histories = replace(means, shape=(size, 3, strata, "bins"))
                own |= {"hazards": hazards, "histories": histories}
            name, step = model.name + "sandwich", first + last.start
            sandwich = model.weighting.sandwich(name, step, size, self._moves, own)
            self.queries.append(replace(sandwich, check=is_grid))
        elif model.main is None:
            own = grid | point | {"clock": Parameter(0, 1, ("bins",))}
            if not self.by_site:
                own["hazards"] = replace(hazards, shape=(2, *hazards.shape))
            self.queries.append(query("trend", last, self._trend, 2 * products, **own))
        pooled = 2 * max(most_points, size + 1) * strata * most_sets + products
        self.most_values = max(most_points * products, 4 * most_bins) if self.by_site else pooled
        self.most_values = max(self.most_values, counts)

    def coordinate(self, grid: Grid, propensity: Propensity | None) -> Coordination[Fit]:
        """Fit, in the same sums as the curves or after them."""
        model, design = self.model, self.model.design
        given: dict[str, Any] = {**propensity.given} if propensity else {}
        (counts,) = yield [self._levels.ask(**given)]
        levels, crossed = np.split(np.rint(counts.values), [2 * len(self._groups)])
        tallies = levels.reshape(-1, 2)
        self._require_levels(tallies)
        (sums,) = yield [self._sums.ask(**given)]
        cases, means = sums.values[0], _summed(sums)[1:] / sums.values[0]
        spread, by_cell = yield [
            self._sizes.ask(means=means, **given),
            self._sets.ask(bins=len(grid.starts), starts=grid.starts, **given),
        ]
        # The counts, and last their weights, by event, stratum and bin.
        cells = _summed(by_cell).reshape(-1, 2, self._strata, len(grid.starts))
        cells = cells if propensity else np.rint(cells)
        censored, events = cells[0]
        if not self.by_site and ordering_error(censored, events, grid.is_tied) > _MOST_ERROR:
            raise AnalysisError(
                "the times are too close together for risk sets that span the sites: measure them "
                'from the start of follow-up, or use strata = "site"'
            )
        distances, of_events = _summed(spread).reshape(2, -1)
        sizes, weight = distances / cases, cells[-1, 1].sum()
        require_independent(np.diag(sizes - 1e-12 * np.abs(means) - 1e-15), design.names)
        kept = np.union1d([0], np.flatnonzero(events.sum(axis=0) > 0.5))
        cells, steps = np.add.reduceat(cells, kept, axis=-1), count(model.first_step + 3)
        given |= {"means": means, "sizes": sizes, "bins": len(kept), "starts": grid.starts[kept]}
        pooled = PooledLikelihood(self._steps, given, steps, cells, of_events / sizes)

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            found: Found
            if self.by_site:
                ask = self._steps[0].ask(next(steps), 0, count=len(points), points=points, **given)
                (total,) = yield [ask]
                parts = total.values.reshape(len(points), -1)
                found = [Derivatives.unpack(part, len(design)) for part in parts]
            else:
                found = yield from pooled.evaluate(np.array(points))
            if not points[0].any() and found[0] is not None:
                rounding = _ROUNDING * weight * np.eye(len(design))
                require_independent(found[0].information - rounding, design.names)
            return found

        precision = CONVERGED if self.by_site else _POOLED_PRECISION
        solver = MaximumLikelihood(design.names, weight, precision=precision)
        try:
            solution = yield from solver.maximise(evaluate, np.zeros(len(design)))
        except AnalysisError:
            if not pooled.has_overflowed:
                raise
            raise AnalysisError(
                "the covariates separate early events from late ones, or too nearly for risk sets "
                "that span the sites: correct extreme values, leave out the strongest covariate, "
                'or use strata = "site"'
            ) from None
        given["point"] = solution.point if self.by_site else pooled.point
        covariance, trends = solution.covariance, {}
        if propensity:
            covariance = yield from self._robust(covariance, propensity, pooled.baseline, given)
        elif model.main is None:
            trends = yield from self._test(covariance, cells[0], pooled.baseline, given)
        change = design.to_own_units() / sizes
        is_hidden = np.isin(design.names, hidden := self._with_few_events(tallies[:, 1]))
        values = np.where(is_hidden, np.nan, change @ solution.coefficients)
        warning = (
            f"The model allows for {', '.join(map(repr, hidden))}, but gives no hazard ratio: that "
            f"level or its reference has fewer than {model.follow_up.min_cell} events, which the "
            "interval would give away. Merge levels, or choose another reference."
        )
        return Fit(
            Coefficients(design.names, values, change @ covariance @ change.T),
            [warning] * bool(hidden),
            tallies[: 1 + len(model.covariates.levels)],
            None if hidden or propensity else solution.found.likelihood,
            {} if hidden else trends,
            any(is_small(size, model.follow_up.min_cell) for size in crossed),
        )

    def _robust(
        self, inverse: Floats, propensity: Propensity, baseline: Baseline, given: dict[str, Any]
    ) -> Coordination[Floats]:
        assert self.model.weighting
        errors = np.sqrt(np.diag(inverse))
        own = {key: value for key, value in given.items() if key not in propensity.given}
        own |= {"hazards": baseline.hazards(), "histories": baseline.histories()}
        covariance = yield from self.model.weighting.covariance(
            self.queries[-1], propensity, len(errors), inverse=inverse / errors, **own
        )
        return np.asarray(covariance * np.outer(errors, errors))

    def _test(
        self, inverse: Floats, counts: Floats, baseline: Baseline, given: dict[str, Any]
    ) -> Coordination[dict[str, float | None]]:
        """Test each term's product with a clock, one less Kaplan-Meier's curve, by its score."""
        censored, events = counts.sum(axis=1)
        clock = 1 - np.append(1, kaplan_meier(events, from_the_end(censored + events))[0][:-1])
        clocks = [np.tile(clock**power, self._strata) for power in (1, 2)]
        hazards = [baseline.hazards(each) for each in clocks]
        (total,) = yield [self.queries[-1].ask(clock=clock, hazards=hazards, **given)]
        parts = total.values.reshape(2, -1)
        if not self.by_site:
            parts = parts - [baseline.part(each) for each in clocks]
        once, twice = (require_summed(Derivatives.unpack(part, len(inverse))) for part in parts)
        variance = twice.information - once.information @ inverse @ once.information
        design, terms = self.model.design, self.model.covariates.terms
        places = {"": [*range(len(design))]} | {n: design.places(t) for n, t in terms.items()}
        return {n: score_p(once.score[at], variance[np.ix_(at, at)]) for n, at in places.items()}

    def _require_levels(self, tallies: Floats) -> None:
        follow_up, fix = (
            self.model.follow_up,
            "merge it with another level, or leave the covariate out",
        )
        require_enough(follow_up, *tallies[0])
        require_room_for_terms(tallies[0].sum(), len(self.model.design))
        for group, (censored, events) in zip(self._groups[1:], tallies[1:], strict=True):
            name = " × ".join(f"{column.name}: {column.levels[code]}" for column, code in group)
            require_patients(censored + events, follow_up.min_cell, f"the level {name!r}", fix)
            if not events:
                raise AnalysisError(
                    f"the level {name!r} has no events, so it separates the outcome and no finite "
                    f"estimate exists: {fix}"
                )

    def _with_few_events(self, events: Floats) -> list[str]:
        """Name the terms to withhold.

        A level's squared error is about one over its events plus one over its reference's.
        """
        design, least = self.model.design, self.model.follow_up.min_cell
        pairs = zip(self._groups, events, strict=True)
        few = {level for group, count in pairs if is_small(count, least) for level in group}
        names = {
            name
            for term in design.terms
            if isinstance(term, Contrasts)
            for name, code in zip(
                term.names, [c for c in term.levels if c != term.reference], strict=True
            )
            if few & {(term.column, code), (term.column, term.reference)}
        }
        for term in design.terms:
            if isinstance(term, Product) and names & {*term.first.names, *term.second.names}:
                names |= {*term.names, *term.first.names, *term.second.names}
        return [name for name in design.names if name in names]

    def _tally(self, table: Table, **given: Any) -> Total:
        spells, tallies = self.model.spells(table, **given), []
        for group in self._groups:
            has = [table.codes(column.name)[spells.rows] == code for column, code in group]
            tallies += spells.tally(np.all([np.ones(len(spells), bool), *has], axis=0))
        crossed = self._tables.count(table, spells.rows) if self._tables else np.zeros(0)
        return Total(np.concatenate([tallies, crossed], dtype=float))

    def _add_terms(self, table: Table, **given: Any) -> Total:
        matrix = self.model.spells(table, **given).matrix
        return wide_total(np.append(len(matrix), matrix.sum(axis=0)))

    def _spread(self, table: Table, means: Floats, **given: Any) -> Total:
        spells = self.model.spells(table, **given)
        terms, ended = spells.matrix - means, spells.weights * spells.events
        return wide_total(np.append(np.abs(terms).sum(axis=0), ended @ terms))

    def _histogram(self, table: Table, **given: Any) -> Total:
        cases, _ = self._cases(table, given | {"means": 0, "sizes": 1})
        values = [np.sign(cases.weights), cases.weights][: 1 + bool(self.model.weighting)]
        return wide_total(cases.add_up(np.array(values)).ravel())

    def _stratum(self, table: Table, points: Floats, **given: Any) -> Total:
        cases, _ = self._cases(table, given | {"starts": self._own_starts(table, given)})
        found = map(cases.baseline, points)
        return wide_total(*(cases.part(at, own.hazards()) - own.part() for at, own in found))

    def _risks(self, table: Table, points: Floats, **given: Any) -> Total:
        cases, _ = self._cases(table, given)
        totals = cases.add_up(cases.weights * np.exp(points @ cases.terms.T))
        return wide_total(*totals.reshape(len(points), -1))

    def _moments(self, table: Table, hazards: Floats, point: Floats, **given: Any) -> Total:
        cases, _ = self._cases(table, given)
        linear = cases.terms @ point
        products = upper(cases.products(linear, hazards.reshape(2, -1)))
        return wide_total(np.append(cases.moments(linear), products))

    def _trend(self, table: Table, point: Floats, clock: Floats, **given: Any) -> Total:
        if not self.by_site:
            cases, clock = self._cases(table, given)[0], np.tile(clock, self._strata)
            pairs = zip(given["hazards"].reshape(2, 2, -1), (clock, clock**2), strict=True)
            return wide_total(*(cases.part(cases.terms @ point, *pair) for pair in pairs))
        starts = self._own_starts(table, given)
        cases, _ = self._cases(table, given | {"starts": starts})
        (linear, own), clock = cases.baseline(point), clock[bins_of(given["starts"], starts)]
        return wide_total(
            *(cases.part(linear, own.hazards(c), c) - own.part(c) for c in (clock, clock**2))
        )

    def _moves(
        self, table: Table, point: Floats, inverse: Floats, **given: Any
    ) -> tuple[Floats, Indices]:
        if self.by_site:
            cases, rows = self._cases(table, given | {"starts": self._own_starts(table, given)})
            linear, own = cases.baseline(point)
            hazards, histories = own.hazards(), own.histories()
        else:
            cases, rows = self._cases(table, given)
            linear, hazards = cases.terms @ point, given["hazards"].reshape(2, -1)
            histories = given["histories"].reshape(len(point), 3, -1)
        return cases.residuals(linear, hazards, histories) @ inverse, rows

    def _own_starts(self, table: Table, given: Mapping[str, Any]) -> Floats:
        spells = self.model.spells(table, **given)
        return np.union1d(np.zeros(1), spells.times[spells.events])

    def _cases(self, table: Table, given: Mapping[str, Any]) -> tuple[Cases, Indices]:
        spells, bins = self.model.spells(table, **given).binned(starts := given["starts"])
        terms, events = (spells.matrix - given["means"]) / given["sizes"], spells.events * 1
        cells, count = spells.strata * len(starts) + bins, self._strata * len(starts)
        return Cases(terms, spells.weights, events, cells, count), spells.rows


class PooledLikelihood:
    """The partial likelihood of the pooled rows, in up to two sums a step.

    The first has each cell's total risk at each point, which gives the likelihoods and the baseline
    hazard. The second, at the best point, has each cell's risks times the terms, and the terms'
    products weighed by that hazard. So no sum has a matrix for each cell.

    Attributes
    ----------
    point, baseline
        The last point with derivatives, and the risk sets there.
    """

    def __init__(
        self,
        queries: Sequence[Query],
        given: dict[str, Any],
        steps: Iterator[int],
        cells: Floats,
        of_events: Floats,
    ) -> None:
        self._queries, self._given, self._steps, self._of_events = queries, given, steps, of_events
        self._sets, self._cells = RiskSets(cells[0, 1], cells[-1, 1]), cells[0, 0].size
        totals, self.has_overflowed = self._sets.totals(cells[-1].reshape(2, -1)), False
        self.point = np.zeros(len(of_events))
        self.baseline = Baseline(self._sets, totals, np.zeros((len(of_events), len(totals))))

    def evaluate(self, points: Floats) -> Coordination[Found]:
        """Give the derivatives at the best of the points, and None for the others."""
        found: list[Derivatives | None] = [None] * len(points)
        risks, moments = self._queries
        given: dict[str, Any]
        if len(points) == 1 and np.abs(move := points[0] - self.point).max() < _SHORT_MOVE:
            totals = self.baseline.totals * np.exp(move @ self.baseline.means)[None]
        else:
            given = self._given | {"count": len(points), "points": points}
            (total,) = yield [risks.ask(next(self._steps), **given)]
            totals = self._sets.totals(total.values.reshape(len(points), 2, -1))
        likelihoods = np.array(list(map(self._likelihood, points, totals)))
        if likelihoods.max() == -np.inf:
            return found
        # Newton's own move comes first, and is preferred unless it is worse by more than rounding.
        best = int(np.argmax(likelihoods >= likelihoods.max() - 1e-7))
        point, size = points[best], points.shape[1]
        hazards = replace(self.baseline, totals=totals[best]).hazards()
        given = self._given | {"hazards": hazards, "point": point}
        (total,) = yield [moments.ask(next(self._steps), **given)]
        by_cell, products = np.split(total.values, [2 * (size + 1) * self._cells])
        by_cell = by_cell.reshape(size + 1, 2, -1)
        if self._likelihood(point, self._sets.totals(by_cell[0])) > -np.inf:
            self.point, self.baseline = point, Baseline.of(self._sets, by_cell)
            ended = float(self._of_events @ point), self._of_events, symmetric(products, size)
            found[best] = Derivatives.unpack(
                Derivatives(*ended).pack() - self.baseline.part(), size
            )
        return found

    def _likelihood(self, point: Floats, totals: Floats) -> float:
        if not (totals > _LEAST_RISK).all():
            self.has_overflowed = True
            return -np.inf
        return float(self._of_events @ point - self._sets.weights @ np.log(totals))


def _summed(total: Sum) -> Floats:
    if np.isnan(total.values).any():
        raise AnalysisError("a covariate has a value that is too large to be summed: correct it")
    return total.values
