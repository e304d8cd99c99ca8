"""The pooled rows' own fit: counts, a rough solution, and then Newton's method."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.newton import (
    MOST_POINTS,
    Derivatives,
    Solution,
    invert,
    maximise,
    require_independent,
    require_summed,
)
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.regression.census import Census
from flower_secure.analyses.regression.exact_sums import derivatives, rough_sums, unsqueeze
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.analyses.terms import Term
from flower_secure.analyses.wide_total import all_or_none, is_spoilt, wide_shape
from flower_secure.errors import AnalysisError
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.rows import Floats, Rows, Total, symmetric_length, unpack_symmetric
from flower_secure.tables.table import Table

_COUNTS, _ROUGH, _NEWTON = 0, 1, 2
_PLAIN, _ROBUST = "point", "robust point"
_LARGEST = 1e12
_FEW_EVENTS_A_TERM, _FEW_CLUSTERS, _OVERDISPERSED = 10, 40, 1.5


class ExactMethod:
    """A Newton ask's parameters are the terms' centres, and then the coefficients."""

    def __init__(self, model: Model) -> None:
        self.model, self.is_linear = model, model.options.family == "linear"
        self.most_steps = _NEWTON + (2 if self.is_linear else 8)
        # With site effects each site has an intercept of its own, which it keeps.
        self._fitted = slice(int(model.options.site_effects), None)
        self.names = model.names[self._fitted]
        self._parts = {f"{k} {n}": k for k in (_PLAIN, _ROBUST) for n in range(MOST_POINTS)}

    def coordinate(self) -> Coordination[Fit]:
        """Count, and fit if the counts allow it."""
        (counts,) = yield [Ask(_COUNTS)]
        census = Census.read(counts.values)
        census.check(self.model)
        is_robust = self.model.options.robust or census.rows > census.patients
        (total,) = yield [Ask(_ROUGH)]
        rough = require_summed(_read(total, len(self.model.names)))
        centres, start, guess, usual, weight = self._begin(rough)
        evaluate = partial(self._evaluate, centres, _ROBUST if is_robust else _PLAIN)
        if self.is_linear:
            # The second sum has the residuals, and mends the first one's rounding.
            for step in range(_NEWTON, self.most_steps):
                here = require_summed((yield from evaluate(step, [start]))[0])
                require_independent(here.information, self.names, usual)
                start = start + invert(here.information) @ here.score
            solution = Solution(start, invert(here.information), here)
        else:
            steps = range(_NEWTON, self.most_steps)
            solution = yield from maximise(
                evaluate, steps, self.names, start, weight, guess=guess, usual=usual
            )
        return self._conclude(census, solution, centres, is_robust)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        if ask.step in (_COUNTS, _ROUGH):
            require_ask(ask.part == "" and not len(ask.parameters))
            if ask.step == _COUNTS:
                return Shape(Census.length(self.model), 1.0)
            return wide_shape(Derivatives.length(len(self.model.names)))
        size = len(self.names)
        require_ask(_NEWTON <= ask.step < self.most_steps and ask.part in self._parts)
        require_ask(len(ask.parameters) == len(self.model.design.terms) + size)
        require_ask(bool((np.abs(ask.parameters) <= _LARGEST).all()))
        products = symmetric_length(size) * (self._parts[ask.part] == _ROBUST)
        return wide_shape(Derivatives.length(size) + 1 + products)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give the site's own total."""
        if ask.step == _COUNTS:
            return Total(Census.take(self.model, table))
        sample = self.model.sample(table)
        if ask.step == _ROUGH:
            return Total(all_or_none(rough_sums(self.model, sample).pack()))
        centres, coefficients = np.split(ask.parameters, [len(self.model.design.terms)])
        is_robust = self._parts[ask.part] == _ROBUST
        found = derivatives(self.model, sample, centres, coefficients, is_robust)
        return Total(all_or_none(found.pack()))

    def _begin(self, rough: Derivatives) -> tuple[Floats, Floats, Floats, Floats, float]:
        """Return the centres, the fit with no effects, a step from there, and its information."""
        exposure, outcome = rough.information[0, 0], rough.score[0]
        intercept, information = self.model.family.at_mean(outcome / exposure)
        means = rough.information[0] / exposure
        usual = rough.information - exposure * np.outer(means, means)
        usual[0, 0] = exposure
        usual *= information
        start = intercept * np.eye(len(means))[0]
        guess = start + invert(usual) @ (rough.score - outcome * means)
        kept = self._fitted
        centres = unsqueeze(self.model, means[1:])
        return centres, start[kept], guess[kept], usual[kept, kept], usual[0, 0]

    def _evaluate(
        self, centres: Floats, kind: str, step: int, points: Sequence[Floats]
    ) -> Coordination[Sequence[Derivatives | None]]:
        given = [np.concatenate([centres, point]).clip(-_LARGEST, _LARGEST) for point in points]
        sums = yield [Ask(step, f"{kind} {number}", each) for number, each in enumerate(given)]
        return [_read(total, len(self.names)) for total in sums]

    def _conclude(
        self, census: Census, solution: Solution, centres: Floats, is_robust: bool
    ) -> Fit:
        model, kept = self.model, self._fitted
        freedom = census.rows - census.count_terms(model)
        dispersion, covariance = solution.last.extra[0] / freedom, solution.covariance
        explained = solution.coefficients @ solution.last.information @ solution.coefficients
        if self.is_linear and dispersion * freedom <= 1e-20 * (explained + 1):
            raise AnalysisError(
                f"{model.outcome.name!r} is constant, or follows exactly from the covariates: "
                "choose another outcome, or leave out the covariate that gives it away"
            )
        method = "The errors are the model's own."
        if is_robust:
            correction = census.patients / (census.patients - 1) * (census.rows - 1) / freedom
            products = unpack_symmetric(solution.last.extra[1:])
            covariance = correction * covariance @ products @ covariance
            method = (
                "The errors are robust (sandwich) errors with each patient as a cluster, and the "
                "small-sample correction G/(G − 1) × (N − 1)/(N − K)."
            )
        elif self.is_linear:
            covariance = dispersion * covariance
        change, constant = model.units(centres)
        change = change[kept, kept]
        estimates = change @ solution.coefficients + constant[kept]
        errors = np.sqrt(np.diag(change @ covariance @ change.T))
        student = freedom if self.is_linear and not is_robust else None
        terms = [Term.wald(*t, student) for t in zip(self.names, estimates, errors, strict=True)]
        left_out, shown = census.show_left_out(model.options.min_cell)
        cohort = f"{census.patients:,} patients"
        if census.rows > census.patients:
            cohort = f"{census.rows:,} rows of {cohort}"
        return Fit(
            terms,
            {"n": census.rows, "patients": census.patients, "left_out": left_out},
            cohort,
            "It was fitted by maximum likelihood from exact sums over the sites, which gives the "
            f"fit of the pooled rows. {method}",
            [("Rows with a missing value", shown)],
            self._warnings(census, 1.0 if is_robust else dispersion, is_robust),
        )

    def _warnings(self, census: Census, dispersion: float, is_robust: bool) -> list[str]:
        family, warnings = self.model.options.family, []
        rarer = min(census.events, census.others)
        if family == "logistic" and rarer < _FEW_EVENTS_A_TERM * len(self.model.design.terms):
            warnings.append(
                f"The rarer outcome has fewer than {_FEW_EVENTS_A_TERM} patients for each term, so "
                "the odds ratios may be too far from 1."
            )
        if family == "poisson" and dispersion > _OVERDISPERSED:
            warnings.append(
                f"The counts vary {dispersion:.1f} times as much as Poisson counts do, so the "
                "intervals are too narrow: set robust = true."
            )
        if is_robust and census.patients < _FEW_CLUSTERS:
            warnings.append(
                f"With under {_FEW_CLUSTERS} patients, robust intervals are too narrow."
            )
        return warnings


def _read(total: Sum, size: int) -> Derivatives | None:
    return None if is_spoilt(total.values) else Derivatives.unpack(total.values, size)
