"""Survival without noise: totals first, then counts over time, then Cox's model."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.disclosure import is_small, require_patients, require_room_for_terms
from flower_secure.analyses.estimates import Estimate
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.survival.follow_up import Figures, FollowUp
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats
from flower_secure.models.newton import (
    CONVERGED,
    Derivatives,
    Found,
    MaximumLikelihood,
    require_independent,
)
from flower_secure.models.survival import (
    RiskSets,
    efron,
    excess_covariance,
    excess_events,
    from_the_end,
    log_rank_p,
)
from flower_secure.models.time_grid import Grid, merge_by_events
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.layout import MOST_PATIENTS
from flower_secure.sums.bounded.rows import Total
from flower_secure.tables.table import Table

MOST_BINS = 50
MOST_POOLED_TERMS = 100
"""Risk sets that span the sites take a sum of the terms' products for each bin."""
_LARGEST, _LARGEST_TOTAL = 1e6, 2.0**23
# Variances under this share of the usual are within the sums' rounding.
_ROUNDING = 1e-8
# Risk sets are rounded before they are divided, so they settle less finely than a summed score.
_RISK_SET_PRECISION = 1e-4
# The most that the mean risk may fall from one merged bin to the next, on the log scale.
_STEEPEST = 1.5


class ExactSurvival:
    """Each sum is asked for only if those before it show that enough patients are in it."""

    def __init__(self, follow_up: FollowUp, by_site: bool) -> None:
        self.follow_up, self.grid = follow_up, Grid(follow_up.horizon)
        groups, levels = len(follow_up.groups), len(follow_up.covariates.levels)
        self._counts = Query("counts", [0], self._count, 3 + 2 * (groups + levels))
        self._times = Query("times", [1], self._histogram, 2 * groups * len(self.grid))
        self.fit = ExactCox(follow_up, self.grid, by_site) if len(follow_up.design) else None
        self.queries = [self._counts, self._times]
        self.queries += [self.fit.moments, self.fit.points] if self.fit else []

    def coordinate(self) -> Coordination[Figures]:
        """Ask for the sums, and work out the figures."""
        groups, least = self.follow_up.groups, self.follow_up.min_cell
        (counts,) = yield [self._counts.ask()]
        (negative, incomplete, repeated), tallies = np.split(np.rint(counts.values), [3])
        if negative:
            shown = show_count(negative, least)
            raise AnalysisError(f"{shown} patients have {self.follow_up.negative_cause}")
        by_group, by_level = np.split(tallies.reshape(-1, 2), [len(groups)])
        self._require_enough(by_group)
        self._require_levels(by_level)
        times, *moments = yield [query.ask() for query in self.queries if 1 in query.steps]
        censored, events = np.rint(times.values).reshape(2, len(groups), -1)
        present = np.flatnonzero(by_group.sum(axis=1))
        table = events[present], from_the_end(events + censored)[present]
        terms = []
        if self.fit:
            terms = yield from self.fit.coordinate(events.sum(0), censored.sum(0), moments[0])
        return Figures(
            {groups[at]: self.grid.curve(events[at], censored[at], least) for at in present},
            log_rank_p(excess_events(*table), excess_covariance(*table)),
            terms,
            by_group.sum(),
            events.sum(),
            incomplete,
            negative,
            repeated,
        )

    def _histogram(self, table: Table) -> Total:
        (spells, _), groups = self.follow_up.read(table), len(self.follow_up.groups)
        rows = spells.events * groups + spells.groups
        places = rows * len(self.grid) + self.grid.bins(spells.times)
        return Total(np.bincount(places, minlength=2 * groups * len(self.grid)).astype(float))

    def _count(self, table: Table) -> Total:
        (spells, faults), groups = self.follow_up.read(table), len(self.follow_up.groups)
        tallies = [np.bincount(2 * spells.groups + spells.events, minlength=2 * groups)]
        for column, code in self.follow_up.covariates.levels:
            has_level = table.codes(column.name)[spells.rows] == code
            tallies.append(np.bincount(spells.events[has_level], minlength=2))
        faulty = [len(rows) for rows in (faults.negative, faults.incomplete, faults.repeated)]
        return Total(np.concatenate([faulty, *tallies], dtype=float))

    def _require_enough(self, by_group: Floats) -> None:
        follow_up, least = self.follow_up, self.follow_up.min_cell
        patients, events, terms = by_group.sum(), by_group[:, 1].sum(), len(follow_up.design)
        if patients < least:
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
        for group, size in zip(follow_up.groups, by_group.sum(axis=1), strict=True):
            if is_small(size, least):
                raise AnalysisError(
                    f"the group {group!r} has fewer than {least} patients, too few for a curve: "
                    "merge it with another, or leave it out with include"
                )
        require_room_for_terms(patients, terms)

    def _require_levels(self, by_level: Floats) -> None:
        least = self.follow_up.min_cell
        names = [f"{c.name}: {c.levels[code]}" for c, code in self.follow_up.covariates.levels]
        fix = "merge it with another level, or leave the covariate out"
        for name, (censored, events) in zip(names, by_level, strict=True):
            require_patients(censored + events, least, f"the level {name!r}", fix)
            if not events:
                raise AnalysisError(
                    f"the level {name!r} has no events, so it separates the outcome and no finite "
                    f"estimate exists: {fix}"
                )


class ExactCox:
    """Cox's model: stratified by site, or on risk sets that span the sites.

    One sum standardises the terms, and Newton's steps follow.
    """

    def __init__(self, follow_up: FollowUp, grid: Grid, by_site: bool) -> None:
        self.follow_up, self.grid, self.by_site = follow_up, grid, by_site
        self.size = size = len(follow_up.design)
        self.moments = Query("moments", [1], self._moments, 3 * size, is_wide=True)
        counts = Parameter(0, MOST_PATIENTS, (2, 0 if by_site else len(grid)), is_whole=True)
        self.points = Query(
            "points",
            range(2, 2 + MaximumLikelihood.most_sums),
            self._totals,
            self._length,
            parameters={
                "count": Parameter(1, MaximumLikelihood.most_points, is_whole=True),
                "means": Parameter(-_LARGEST, _LARGEST, (size,)),
                "deviations": Parameter(1 / _LARGEST, _LARGEST, (size,)),
                "histogram": counts,
                "points": Parameter(-_LARGEST, _LARGEST, ("count", size)),
            },
            is_wide=True,
            check=None if by_site else self._is_possible,
        )

    def coordinate(
        self, events: Floats, censored: Floats, moments: Sum
    ) -> Coordination[list[Estimate]]:
        """Fit, given the fine histogram of all patients and the sum of `moments`."""
        design, patients, ended = self.follow_up.design, (events + censored).sum(), events.sum()
        if np.isnan(moments.values).any():
            raise AnalysisError("a covariate is too far outside its range to be summed: correct it")
        sums, squares, of_events = moments.values.reshape(3, -1)
        means, squares = sums / patients, squares / patients
        variances = squares - means**2
        require_independent(np.diag(variances - _ROUNDING * (squares + 1e-4)), design.names)
        deviations = np.sqrt(variances)
        of_events = (of_events - ended * means) / deviations
        histogram = np.zeros((2, 0)) if self.by_site else np.array([events, censored])
        given = {"means": means, "deviations": deviations, "histogram": histogram}
        sets, steps = self._risk_sets(histogram), count(2)

        def read(total: Floats, point: Floats) -> Derivatives | None:
            if sets is None or np.isnan(total).any():
                return Derivatives.unpack(total, self.size)
            return sets.derivatives(total, of_events, point)

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            step = next(steps)
            (total,) = yield [self.points.ask(step, 0, count=len(points), points=points, **given)]
            found = list(map(read, total.values.reshape(len(points), -1), points))
            if step == 2 and found[0] is not None:
                rounding = _ROUNDING * ended * np.eye(self.size)
                require_independent(found[0].information - rounding, design.names)
            return found

        precision = CONVERGED if sets is None else _RISK_SET_PRECISION
        solver = MaximumLikelihood(design.names, ended, precision=precision)
        solution = yield from solver.maximise(evaluate, np.zeros(self.size))
        if np.abs(np.diff(solution.found.extra)).max(initial=0) > _STEEPEST:
            raise AnalysisError(
                "the covariates nearly separate early events from late ones, which merged time "
                'bins cannot follow: leave out the strongest, or use strata = "site"'
            )
        units = deviations * design.spreads
        errors = np.sqrt(np.diag(solution.covariance))
        return list(map(Estimate.wald, design.names, solution.coefficients / units, errors / units))

    def _moments(self, table: Table) -> Total:
        spells, _ = self.follow_up.read(table)
        parts = spells.matrix, spells.matrix**2, spells.matrix[spells.events]
        return wide_total(np.ravel([part.sum(axis=0) for part in parts]), largest=_LARGEST_TOTAL)

    def _totals(
        self,
        table: Table,
        count: int,
        means: Floats,
        deviations: Floats,
        histogram: Floats,
        points: Floats,
    ) -> Total:
        spells, _ = self.follow_up.read(table)
        terms = (spells.matrix - means) / deviations
        if (sets := self._risk_sets(histogram)) is None:
            totals = [efron(spells.times, spells.events, terms, terms @ p).pack() for p in points]
        else:
            totals = list(sets.totals(self.grid.bins(spells.times), spells.events, terms, points))
        # It leaves room for a mean risk of some thousands.
        return wide_total(*totals, largest=_LARGEST_TOTAL * max(1.0, histogram.sum() / 1000))

    def _length(self, count: int, histogram: Floats, **_: Floats) -> int:
        sets = self._risk_sets(histogram)
        return count * Derivatives.length(self.size) * (1 if sets is None else len(sets.events))

    def _is_possible(self, histogram: Floats, **_: Floats) -> bool:
        least = self.follow_up.min_cell
        return bool(histogram[0].sum() >= least and histogram.sum() <= MOST_PATIENTS)

    def _risk_sets(self, histogram: Floats) -> RiskSets | None:
        if self.by_site:
            return None
        events, censored = histogram
        least = max(self.follow_up.min_cell, events.sum() / MOST_BINS)
        return RiskSets(events, censored, merge_by_events(events, least))
