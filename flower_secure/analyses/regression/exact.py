"""The pooled rows' own fit: counts, a rough solution, and then Newton's method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination, together
from flower_secure.analyses.covariates import Coefficients
from flower_secure.analyses.cross_tables import CrossTables
from flower_secure.analyses.disclosure import is_small, require_patients, require_room_for_terms
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.regression.model import Fit, Model, Spread
from flower_secure.analyses.regression.sites import own_effect, require_sites
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Sample
from flower_secure.models.mixed import Stepwise, marginal_likelihood
from flower_secure.models.newton import (
    Derivatives,
    Found,
    Iterate,
    Newton,
    invert,
    require_summed,
    symmetric,
)
from flower_secure.sums.bounded.rows import Total, symmetric_length
from flower_secure.tables.table import Table

_TOTALS, _FEW_CLUSTERS = 8, 40
_LARGEST, _LARGEST_COEFFICIENT = 1e30, 1e4
# The rough sum follows a number to about so many times its usual size.
_SQUEEZE = 8.0
# In standard errors. The draws of an imputation move its fit far more.
_REFIT_PRECISION = 1e-3


@dataclass(frozen=True)
class _Counts:
    """The first sum. All count patients, but for `rows`, `left_out_rows` and `sites`.

    `events` and `others` have a row with and without the event. `levels` has the last three for
    each of the model's groups, and `cells` some of them for each cell of its cross-tables.
    """

    rows: int
    left_out_rows: int
    left_out: int
    impossible: int
    sites: int
    patients: int
    events: int
    others: int
    levels: Floats
    cells: Floats


class ExactMethod:
    """Each sum is asked for only if those before it show that enough patients are in it.

    Parameters
    ----------
    refits
        How many more fits may follow the first, each with other values of the model's `parameters`.
    has_effects
        Whether a last sum compares the sites' own estimates of the first term.
    """

    def __init__(self, model: Model, refits: int = 0, has_effects: bool = False) -> None:
        self.model, self._is_random = model, model.options.site_effects == "random"
        solver, first = Stepwise if self._is_random else model.family.solver, model.first_step
        self._may_cluster = self._is_random or bool(model.options.cluster)
        # With site effects each site has an intercept of its own, which it keeps.
        self._has_own_intercepts = model.options.site_effects is True
        self._fitted = slice(int(self._has_own_intercepts), None)
        self.names = model.names[self._fitted]
        spreads = ["(sites)", "(residuals)"][: self._is_random * (1 + model.family.has_dispersion)]
        self._unknowns = [*self.names, *spreads]
        size, terms, earlier = len(self._unknowns), len(model.design), model.parameters
        # In these the outcome has the intercept's place.
        scales = {**earlier, "scales": Parameter(1 / _LARGEST, _LARGEST, (terms,))}
        rough = Derivatives.length(terms) + model.family.summary(np.zeros(0)).shape[1]
        # A ratio's information weighs each cell by its own risk, which tells all of them apart.
        self._tables = CrossTables(
            model.covariates, model.has_only_categories and model.family.is_ratio
        )
        # Robust errors of categories alone also tell each cell's events.
        self._outcomes = 3 if model.has_only_categories and model.event else 1
        self.cells = self._outcomes * self._tables.length
        counts = _TOTALS + (3 + self._may_cluster) * len(model.groups) + self.cells
        query = partial(Query, is_wide=True)
        self._counts = Query(model.name + "counts", [first], self._count, counts, 1, earlier)
        self._sizes = query(model.name + "sizes", [first], self._log_sizes, 2 * terms, 1, earlier)
        self._rough = query(model.name + "rough", [first + 1], self._roughly, rough, 1, scales)
        self.last_step = first + 1 + solver.most_sums
        self._point = query(
            model.name + "point",
            range(first + 2, self.last_step + 1),
            self._derivatives,
            lambda robust, **_: Derivatives.length(size) + 1 + robust * symmetric_length(size),
            parameters={
                "robust": Parameter(0, 1, is_whole=True),
                "centres": Parameter(-_LARGEST, _LARGEST, (terms,)),
                **scales,
                **({"unit": Parameter(1 / _LARGEST, _LARGEST)} if self._is_random else {}),
                "coefficients": Parameter(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT, (size,)),
            },
            copies=solver.most_points,
        )
        self.queries = [self._counts, self._sizes, self._rough, self._point]
        self._again = self._effects = None
        if refits:
            steps = range(self.last_step + 1, self.last_step + 1 + Stepwise.most_sums)
            self._again = replace(
                self._point, name=f"{model.name}again", steps=steps, copies=refits
            )
        if has_effects:
            last = {"name": "effects", "steps": [self.last_step + 1], "length": 4, "copies": 1}
            self._effects = replace(self._point, rows=self._own_effect, **last)  # type: ignore[arg-type]
        self.queries += filter(None, (self._again, self._effects))

    def coordinate(self, **given: Any) -> Coordination[Fit]:
        """Count, and fit if the counts allow it. `given` has the model's `parameters`."""
        return (yield from self.fit_each([given]))[0]

    def fit_each(self, each_given: Sequence[Mapping[str, Any]]) -> Coordination[list[Fit]]:
        """Do so for the first, and then fit the others together, starting from its solution."""
        model, family, kept = self.model, self.model.family, self._fitted
        given, *others = each_given
        total, sizes = yield [self._counts.ask(**given), self._sizes.ask(**given)]
        ends = [_TOTALS, _TOTALS + 3 * len(model.groups), len(total.values) - self.cells]
        numbers, levels, sites, cells = np.split(np.rint(total.values), ends)
        tables = levels.reshape(-1, 3), cells.reshape(self._outcomes, -1)
        counts = _Counts(*numbers.astype(int).tolist(), *tables)  # type: ignore[call-arg]
        self._check(counts)
        is_robust = family.is_robust if model.options.robust is None else model.options.robust
        is_robust |= counts.rows > counts.patients or bool(model.options.cluster)
        require_sites(counts.sites, sites, self._is_random, is_robust and self._may_cluster)
        logs, nonzero = sizes.values.reshape(2, -1)
        scales = 2 ** np.rint(logs / nonzero.clip(1)).clip(-99, 99)
        (total,) = yield [self._rough.ask(scales=scales, **given)]
        rough = require_summed(Derivatives.unpack(total.values, len(model.design)))
        centres, scales, start, guess, usual = self._begin(rough, scales)
        # About the standard error of a site's own intercept.
        unit = float(counts.sites / usual[0, 0]) ** 0.5
        shared = {"robust": is_robust, "centres": centres, "scales": scales, "unit": unit}
        solve, names = partial(self._solve, self._point, 0, {**given, **shared}), self._unknowns
        if self._is_random:
            start = np.append(start if family.is_ratio else guess, np.arcsinh(max(1, 0.4 / unit)))
            solver = Stepwise(names, usual[0, 0])
            solution = yield from solve(solver, np.pad(start, (0, len(names) - len(start))))
        elif family.further:
            solution = yield from solve(family.solver(names, usual[0, 0]), start)
        else:
            own = family.solver(names, usual[0, 0], usual[kept, kept])
            solution = yield from solve(own, start[kept], guess[kept])
        solutions, start = [solution], solution.coefficients
        if self._again and others:
            again = partial(Stepwise, names, usual[0, 0], precision=_REFIT_PRECISION)
            refits = (
                self._solve(self._again, copy, {**each, **shared}, again(), start)
                for copy, each in enumerate(others)
            )
            for refit in (yield from together(*refits)):
                if isinstance(refit, AnalysisError):
                    raise refit
                solutions.append(refit)
        fits = [self._conclude(counts, at, centres, scales, is_robust, unit) for at in solutions]
        if self._effects:
            (total,) = yield [self._effects.ask(coefficients=start, **given, **shared)]
            fits[0] = replace(fits[0], effects=total.values)
        return fits

    def _solve(
        self, query: Query, first: int, given: Mapping[str, Any], solver: Newton, *starts: Floats
    ) -> Coordination[Iterate]:
        steps = count(min(query.steps))

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            step = next(steps)
            sums = yield [
                query.ask(step, copy, coefficients=point, **given)
                for copy, point in enumerate(points, first)
            ]
            return [Derivatives.unpack(each.values, len(self._unknowns)) for each in sums]

        return (yield from solver.maximise(evaluate, *starts))

    def _count(self, table: Table, **given: Any) -> Total:
        model, sample = self.model, self.model.sample(table, **given)
        left_out, everyone = np.delete(table.patients, sample.rows), np.ones(len(sample), bool)
        is_event = sample.outcome > 0
        others = ~is_event if model.event and not model.family.is_count else everyone
        outcomes = [everyone, is_event, others] if self._has_events else [everyone] * 3
        counts = [len(sample), len(left_out), len(np.unique(left_out))]
        counts += [model.count_impossible(table), model.options.compares_sites and len(sample) > 0]
        for group in [(), *model.groups]:
            marks = [table.codes(column.name)[sample.rows] == code for column, code in group]
            counts += [sample.count_patients(np.all([*marks, each], axis=0)) for each in outcomes]
        counts += [patients > 0 for patients in counts[_TOTALS::3]] * self._may_cluster
        cells = [self._tables.count(table, sample.rows[of]) for of in outcomes[: self._outcomes]]
        return Total(np.concatenate([counts, *cells], dtype=float))

    @property
    def _has_events(self) -> bool:
        return bool(self.model.event) or self.model.family.is_count

    def _log_sizes(self, table: Table, **given: Any) -> Total:
        """Sum what gives the outcome's and each term's usual size, whatever their outliers."""
        sample = self.model.sample(table, **given)
        values = np.abs(np.column_stack([sample.outcome, sample.matrix[:, 1:]]))
        logs = np.log2(values, where=values > 0, out=np.zeros_like(values))
        return wide_total(np.append(logs.sum(axis=0), np.count_nonzero(values, axis=0)))

    def _roughly(self, table: Table, scales: Floats, **given: Any) -> Total:
        """Sum the terms' products with the outcome, and with each other weighed by any exposure.

        Numbers are squeezed smoothly, so that an outlier does not spoil the first step. Clipping
        would do that too, but the difference from the next sum would be the outliers' own rows.
        """
        sample = self._standardised(table, np.zeros(len(scales)), scales, given)
        terms = sample.matrix.copy()
        terms[:, 1:] /= np.hypot(1, terms[:, 1:] / _SQUEEZE)
        products = (terms.T * np.exp(sample.offsets)) @ terms
        summary = self.model.family.summary(sample.outcome).sum(axis=0)
        return wide_total(Derivatives(0.0, sample.outcome @ terms, products, summary).pack())

    def _derivatives(
        self,
        table: Table,
        robust: int,
        centres: Floats,
        scales: Floats,
        coefficients: Floats,
        **given: Any,
    ) -> Total:
        sample = self._standardised(table, centres, scales, given)
        if self._is_random:
            how = given["unit"], bool(robust)
            found = marginal_likelihood(self.model.family, sample, coefficients, *how)
            return wide_total(found.pack())
        if self.model.options.cluster:
            sample = replace(sample, patients=np.zeros_like(sample.patients))
        found = self.model.family.likelihood(
            replace(sample, matrix=sample.matrix[:, self._fitted]),
            coefficients,
            has_own_intercept=self._has_own_intercepts,
            is_robust=bool(robust),
        )
        return wide_total(found.pack())

    def _own_effect(
        self,
        table: Table,
        centres: Floats,
        scales: Floats,
        coefficients: Floats,
        **given: Any,
    ) -> Total:
        model, sample = self.model, self._standardised(table, centres, scales, given)
        start = np.append([0] * self._has_own_intercepts, coefficients[: len(self.names)])
        is_robust = model.family.is_robust if model.options.robust is None else model.options.robust
        is_robust |= len(sample) > sample.count_patients()
        return wide_total(own_effect(model, sample, start, is_robust))

    def _standardised(
        self, table: Table, centres: Floats, scales: Floats, given: dict[str, Any]
    ) -> Sample:
        sample = self.model.sample(table, **given)
        sample = replace(sample, matrix=(sample.matrix - centres) / scales)
        sample.matrix[:, 0] = 1
        if self.model.family.is_ratio:
            return sample
        return replace(sample, outcome=(sample.outcome - centres[0]) / scales[0])

    def _count_terms(self, counts: _Counts) -> int:
        return len(self.model.names) - 1 + max(counts.sites * self._has_own_intercepts, 1)

    def _check(self, counts: _Counts) -> None:
        """Raise AnalysisError unless the model can be fitted, and rests on enough patients."""
        model = self.model
        least, outcome = model.options.min_cell, model.outcome.name
        if counts.impossible:
            exposure = f", or {model.exposure.name!r} is not above 0," if model.exposure else ""
            raise AnalysisError(
                f"{outcome!r} is {model.family.invalid}{exposure} in some rows: correct them, or "
                "leave them out with include"
            )
        if counts.patients < least:
            raise AnalysisError(
                f"fewer than {least} patients have all of the model's values: include more, or "
                "leave out a covariate that is often missing"
            )
        if self._has_events:
            event = str(model.event or f"{outcome} above 0")
            advice = "check the outcome's values"
            require_patients(counts.events, least, f"an event ({event})", advice)
        if model.event and not model.family.is_count:
            require_patients(
                counts.others, least, f"another outcome than {event}", "check positive"
            )
        for group, (patients, *_) in zip(model.groups, counts.levels, strict=True):
            what = " and ".join(f"the level {c.levels[at]!r} of {c.name!r}" for c, at in group)
            advice = "merge it with another, or leave it out with include"
            require_patients(patients, least, what, advice)
        require_room_for_terms(counts.patients, self._count_terms(counts))

    def _begin(self, rough: Derivatives, scales: Floats) -> tuple[Floats, ...]:
        """Return centres and scales, and by those the null fit, a step on, and its information."""
        family, exposure = self.model.family, rough.information[0, 0]
        means, level = rough.information[0] / exposure, rough.score[0] / exposure
        usual = rough.information - exposure * np.outer(means, means)
        score = rough.score - rough.score[0] * means
        # What does not vary keeps its scale, and is refused in the next sum.
        variances = np.append(rough.extra[0] / exposure - level**2, np.diag(usual)[1:] / exposure)
        spreads = np.sqrt(np.where(variances > 1e-14, variances, 1))
        centres = means / np.sqrt(np.maximum(1 - (means / _SQUEEZE) ** 2, 1e-6))
        centres[0], usual[0, 0], divisors = level, exposure, np.append(1, spreads[1:])
        if not family.is_ratio:
            level, score = 0.0, score / spreads[0]
        usual *= family.information(level) / np.outer(divisors, divisors)
        start = np.pad(family.start(level, rough.extra / exposure), (0, len(means) - 1))
        guess = start[0] * np.eye(len(means))[0] + invert(usual) @ (score / divisors)
        return centres * scales, spreads * scales, start, guess, usual

    def _conclude(
        self,
        counts: _Counts,
        at: Iterate,
        centres: Floats,
        scales: Floats,
        is_robust: bool,
        unit: float,
    ) -> Fit:
        model, family, kept = self.model, self.model.family, self._fitted
        freedom = counts.rows - self._count_terms(counts)
        dispersion, covariance = float(at.found.extra[0]) / freedom, at.covariance
        explained = at.coefficients @ at.found.information @ at.coefficients
        has_dispersion, size = family.has_dispersion and not self._is_random, len(self.names)
        if has_dispersion and dispersion * freedom <= 1e-20 * (explained + 1):
            raise AnalysisError(
                f"{model.outcome.name!r} is constant, or follows exactly from the covariates: "
                "choose another outcome, or leave out the covariate that gives it away"
            )
        method = "The errors are the model's own."
        student = freedom if has_dispersion and not is_robust else None
        if is_robust:
            products = symmetric(at.found.extra[1:], len(covariance))
            cluster, clusters = "patient", counts.patients
            if self._may_cluster:
                cluster, clusters = "site", counts.sites
            correction = clusters / (clusters - 1) * (counts.rows - 1) / freedom
            how = "the small-sample correction G/(G − 1) × (N − 1)/(N − K)"
            if self._may_cluster:
                student, how = clusters - 1, f"{how}, with Student's t on G − 1 degrees of freedom"
            elif counts.patients < _FEW_CLUSTERS:
                student = counts.patients - self._count_terms(counts)
                correction = (counts.patients / student) ** 2
                how = "the correction G²/(G − K)² and Student's t for few clusters"
            covariance = correction * covariance @ products @ covariance
            method = f"The errors are robust (sandwich) errors with each {cluster} as a cluster, "
            method += f"and {how}."
        elif has_dispersion:
            covariance = dispersion * covariance
        change, constant = np.diag(1 / scales), np.zeros(len(model.names))
        change[0] = np.append(1, -centres[1:] / scales[1:])
        likelihood, spread = at.found.likelihood, None
        if not family.is_ratio:
            change, constant[0] = scales[0] * change, centres[0]
        if self._is_random:
            scale = 1 if family.is_ratio else scales[0]
            angle, variance = abs(at.coefficients[size]), at.covariance[size, size]
            spread = Spread(angle, variance, counts.sites - 1, unit * scale)
            likelihood -= counts.rows * np.log(scale)
            method = f"Each site integrated its own intercept out by adaptive quadrature. {method}"
        elif not family.is_ratio:
            variance = -2 * likelihood * scales[0] ** 2 / counts.rows
            likelihood = -counts.rows * (np.log(2 * np.pi * variance) + 1) / 2
        change = model.widened(model.design.to_own_units() @ change)[kept, kept]
        change = np.pad(change, ((0, 0), (0, len(covariance) - size)))
        values = change @ at.coefficients + constant[kept]
        rarer, terms = min(counts.events, counts.others), len(model.covariates.design)
        cells = counts.cells.ravel() if is_robust else counts.cells[0]
        return Fit(
            Coefficients(self.names, values, change @ covariance @ change.T, student),
            "It was fitted by maximum likelihood from exact sums over the sites, which gives the "
            f"fit of the pooled rows. {method}",
            counts.rows,
            counts.patients,
            counts.left_out_rows,
            counts.left_out,
            counts.events if self._has_events else None,
            warnings=family.warnings(rarer, terms, 1.0 if is_robust else dispersion),
            likelihood=float(likelihood),
            levels=counts.levels,
            has_small_cell=any(is_small(size, model.options.min_cell) for size in cells),
            inverse=change @ at.covariance @ change.T / (1 if family.is_ratio else scales[0] ** 2),
            sites=counts.sites,
            spread=spread,
        )
