"""Cox's model from exact sums: stratified by site, or on risk sets that span the sites."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.newton import (
    CONVERGED,
    MOST_POINTS,
    Derivatives,
    maximise,
    require_independent,
)
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.survival.cox import RiskSets, efron
from flower_secure.analyses.survival.follow_up import FollowUp, Spells
from flower_secure.analyses.survival.grid import Grid
from flower_secure.analyses.terms import Term
from flower_secure.analyses.wide_total import all_or_none, is_spoilt, wide_shape
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.layout import MOST_PATIENTS
from flower_secure.sums.bounded.rows import Floats, Rows, Total

MOMENTS, POINTS = "moments", "points"
_FIRST_STEP, LAST_STEP = 2, 9
_LARGEST, _LARGEST_TOTAL = 1e6, 2.0**23
# Variances under this share of the usual are within the sums' rounding.
_ROUNDING = 1e-8
# Risk sets are rounded before they are divided, so they settle less finely than a summed score.
_RISK_SET_PRECISION = 1e-4
# The most that the mean risk may fall from one merged bin to the next, on the log scale.
_STEEPEST = 1.5


@dataclass(frozen=True, eq=False)
class _Asked:
    """An ask's parameters. `histogram` has the events and the censored, if sites are pooled."""

    means: Floats
    deviations: Floats
    histogram: Floats
    points: Floats

    def pack(self) -> Floats:
        parts = self.means, self.deviations, self.histogram, self.points
        return np.concatenate([part.ravel() for part in parts])

    @property
    def largest(self) -> float:
        """The most that a site may add. It leaves room for a mean risk of some thousands."""
        return _LARGEST_TOTAL * max(1.0, float(self.histogram.sum()) / 1000)


class ExactFit:
    """One sum to standardise the terms, then Newton's steps."""

    def __init__(self, follow_up: FollowUp, grid: Grid, by_site: bool) -> None:
        self.design, self.least = follow_up.design, follow_up.min_cell
        self.grid, self.by_site, self.size = grid, by_site, len(follow_up.design.terms)

    def coordinate(
        self, events: Floats, censored: Floats, moments: Sum
    ) -> Coordination[list[Term]]:
        """Fit, given the fine histogram of all patients and the sum of `MOMENTS`."""
        names, patients, ended = self.design.terms, (events + censored).sum(), events.sum()
        if is_spoilt(moments.values):
            raise AnalysisError("a covariate is too far outside its range to be summed: correct it")
        sums, squares, of_events = moments.values.reshape(3, -1)
        means, squares = sums / patients, squares / patients
        variances = squares - means**2
        require_independent(np.diag(variances - _ROUNDING * (squares + 1e-4)), names)
        deviations = np.sqrt(variances)
        of_events = (of_events - ended * means) / deviations
        histogram = np.zeros((2, 0)) if self.by_site else np.array([events, censored])
        sets = None if self.by_site else RiskSets(events, censored, self.least)

        def read(total: Floats, point: Floats) -> Derivatives:
            if sets is None:
                return Derivatives.unpack(total, self.size)
            return sets.derivatives(total, of_events, point)

        def evaluate(
            step: int, points: Sequence[Floats]
        ) -> Coordination[Sequence[Derivatives | None]]:
            asked = _Asked(means, deviations, histogram, np.clip(points, -_LARGEST, _LARGEST))
            (total,) = yield [Ask(step, POINTS, asked.pack())]
            pairs = zip(total.values.reshape(len(points), -1), points, strict=True)
            found = [None if is_spoilt(each) else read(each, point) for each, point in pairs]
            if step == _FIRST_STEP and found[0] is not None:
                rounding = _ROUNDING * ended * np.eye(self.size)
                require_independent(found[0].information - rounding, names)
            return found

        steps, start = range(_FIRST_STEP, LAST_STEP + 1), np.zeros(self.size)
        precision = CONVERGED if sets is None else _RISK_SET_PRECISION
        solution = yield from maximise(evaluate, steps, names, start, ended, precision=precision)
        if np.abs(np.diff(solution.last.extra)).max(initial=0) > _STEEPEST:
            raise AnalysisError(
                "the covariates nearly separate early events from late ones, which merged time "
                'bins cannot follow: leave out the strongest, or use strata = "site"'
            )
        units = deviations * self.design.spreads
        errors = np.sqrt(np.diag(solution.covariance))
        figures = zip(names, solution.coefficients / units, errors / units, strict=True)
        return [Term.wald(*each) for each in figures]

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        if ask.part == MOMENTS:
            require_ask(ask.step == _FIRST_STEP - 1 and not len(ask.parameters))
            return wide_shape(3 * self.size)
        require_ask(ask.part == POINTS and _FIRST_STEP <= ask.step <= LAST_STEP)
        asked, sets = self._read(ask)
        length = Derivatives.length(self.size) if sets is None else sets.length(self.size)
        return wide_shape(len(asked.points) * length)

    def contribute(self, ask: Ask, spells: Spells) -> Rows:
        """Give the site's total."""
        terms = (spells.terms - self.design.centres) / self.design.spreads
        if ask.part == MOMENTS:
            parts = terms, terms**2, terms[spells.events]
            return Total(
                all_or_none(np.ravel([part.sum(axis=0) for part in parts]), _LARGEST_TOTAL)
            )
        asked, sets = self._read(ask)
        terms, points = (terms - asked.means) / asked.deviations, asked.points
        if sets is None:
            totals = [
                efron(spells.times, spells.events, terms, terms @ each).pack() for each in points
            ]
        else:
            totals = list(sets.totals(self.grid.bins(spells.times), spells.events, terms, points))
        return Total(np.concatenate([all_or_none(total, asked.largest) for total in totals]))

    def _read(self, ask: Ask) -> tuple[_Asked, RiskSets | None]:
        size, cells = self.size, 0 if self.by_site else 2 * len(self.grid)
        means, deviations, counts, points = np.split(ask.parameters, np.cumsum([size, size, cells]))
        require_ask(len(points) in range(size, size * MOST_POINTS + 1, size))
        require_ask(bool((np.abs([*means, *deviations, *points]) <= _LARGEST).all()))
        require_ask(bool((deviations >= 1 / _LARGEST).all()))
        asked = _Asked(means, deviations, counts.reshape(2, cells // 2), points.reshape(-1, size))
        if self.by_site:
            return asked, None
        require_ask(bool(((counts >= 0) & (counts % 1 == 0)).all()))
        events, censored = asked.histogram
        require_ask(events.sum() >= self.least and counts.sum() <= MOST_PATIENTS)
        return asked, RiskSets(events, censored, self.least)
