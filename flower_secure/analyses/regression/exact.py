"""The pooled rows' own fit: counts, a rough solution, and then Newton's method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.disclosure import (
    Disclosure,
    is_small,
    require_patients,
    require_room_for_terms,
)
from flower_secure.analyses.estimates import Estimate
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Sample
from flower_secure.models.families import log_likelihood
from flower_secure.models.newton import (
    Derivatives,
    Found,
    Iterate,
    invert,
    require_summed,
    symmetric,
)
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.rows import Total, symmetric_length
from flower_secure.tables.table import Table

_TOTALS, _FEW_CLUSTERS = 8, 40
_LARGEST, _LARGEST_COEFFICIENT = 1e30, 1e4
# The rough sum follows a number to about so many times its usual size.
_SQUEEZE = 8.0


@dataclass(frozen=True)
class _Counts:
    """The first sum. All count patients, but for `rows`, `left_out_rows` and `sites`.

    `events` and `others` have a row with and without the event. `levels` follows the covariates'.
    """

    rows: int
    patients: int
    left_out_rows: int
    left_out: int
    impossible: int
    events: int
    others: int
    sites: int
    levels: Sequence[int]


class ExactMethod:
    """Each sum is asked for only if those before it show that enough patients are in it."""

    def __init__(self, model: Model, disclosure: Disclosure) -> None:
        self.disclosure = disclosure
        self.model, solver = model, model.family.solver
        # With site effects each site has an intercept of its own, which it keeps.
        self._fitted = slice(int(model.options.site_effects), None)
        self.names = model.design.names[self._fitted]
        size, terms = len(self.names), len(model.design)
        self._counts = Query("counts", [0], self._count, _TOTALS + len(model.covariates.levels))
        self._sizes = Query("sizes", [0], self._log_sizes, 2 * terms, is_wide=True)
        # Here the outcome has the intercept's place.
        scales = {"scales": Parameter(1 / _LARGEST, _LARGEST, (terms,))}
        length = Derivatives.length(terms) + 1
        self._rough = Query("rough", [1], self._roughly, length, parameters=scales, is_wide=True)
        self._point = Query(
            "point",
            range(2, 2 + solver.most_sums),
            self._derivatives,
            lambda robust, **_: Derivatives.length(size) + 1 + robust * symmetric_length(size),
            parameters={
                "robust": Parameter(0, 1, is_whole=True),
                "centres": Parameter(-_LARGEST, _LARGEST, (terms,)),
                **scales,
                "coefficients": Parameter(-_LARGEST_COEFFICIENT, _LARGEST_COEFFICIENT, (size,)),
            },
            is_wide=True,
            copies=solver.most_points,
        )
        self.queries = [self._counts, self._sizes, self._rough, self._point]

    def coordinate(self) -> Coordination[Fit]:
        """Count, and fit if the counts allow it."""
        total, sizes = yield [self._counts.ask(), self._sizes.ask()]
        numbers = np.rint(total.values).astype(int).tolist()
        counts = _Counts(*numbers[:_TOTALS], levels=numbers[_TOTALS:])  # type: ignore[misc]
        self._check(counts)
        is_robust = self.model.options.robust
        is_robust = self.model.family.is_count if is_robust is None else is_robust
        is_robust |= counts.rows > counts.patients
        logs, nonzero = sizes.values.reshape(2, -1)
        scales = 2 ** np.rint(logs / nonzero.clip(1)).clip(-99, 99)
        (total,) = yield [self._rough.ask(scales=scales)]
        rough = require_summed(Derivatives.unpack(total.values, len(self.model.design)))
        centres, scales, start, guess, usual = self._begin(rough, scales)
        steps, kept = count(2), self._fitted

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            step = next(steps)
            sums = yield [
                self._point.ask(
                    step, copy, coefficients=point, robust=is_robust, centres=centres, scales=scales
                )
                for copy, point in enumerate(points)
            ]
            return [Derivatives.unpack(each.values, len(self.names)) for each in sums]

        solver = self.model.family.solver(self.names, usual[0, 0], usual[kept, kept])
        solution = yield from solver.maximise(evaluate, start[kept], guess[kept])
        return self._conclude(counts, solution, centres, scales, is_robust)

    def _count(self, table: Table) -> Total:
        model, sample = self.model, self.model.sample(table)
        left_out = np.delete(table.patients, sample.rows)
        outcomes = [0, 0]
        if model.event or model.family.is_ratio:
            is_event = sample.outcome > 0
            others = ~is_event if model.event else np.ones_like(is_event)
            outcomes = [sample.count_patients(marked) for marked in (is_event, others)]
        counts = [len(sample), sample.count_patients(), len(left_out), len(np.unique(left_out))]
        counts += [model.count_impossible(table), *outcomes]
        counts.append(model.options.site_effects and len(sample) > 0)
        for column, level in model.covariates.levels:
            counts.append(sample.count_patients(table.codes(column.name)[sample.rows] == level))
        return Total(np.array(counts, float))

    def _log_sizes(self, table: Table) -> Total:
        """Sum what gives the outcome's and each term's usual size, whatever their outliers."""
        sample = self.model.sample(table)
        values = np.abs(np.column_stack([sample.outcome, sample.matrix[:, 1:]]))
        logs = np.log2(values, where=values > 0, out=np.zeros_like(values))
        return wide_total(np.append(logs.sum(axis=0), np.count_nonzero(values, axis=0)))

    def _roughly(self, table: Table, scales: Floats) -> Total:
        """Sum the terms' products with the outcome, and with each other weighed by any exposure.

        Numbers are squeezed smoothly, so that an outlier does not spoil the first step. Clipping
        would do that too, but the difference from the next sum would be the outliers' own rows.
        """
        sample = self._standardised(table, np.zeros(len(scales)), scales)
        terms = sample.matrix.copy()
        terms[:, 1:] /= np.hypot(1, terms[:, 1:] / _SQUEEZE)
        products, squares = (terms.T * np.exp(sample.offsets)) @ terms, sample.outcome**2
        return wide_total(
            Derivatives(0.0, sample.outcome @ terms, products, squares.sum(keepdims=True)).pack()
        )

    def _derivatives(
        self, table: Table, robust: int, centres: Floats, scales: Floats, coefficients: Floats
    ) -> Total:
        sample = self._standardised(table, centres, scales)
        found = log_likelihood(
            self.model.family,
            replace(sample, matrix=sample.matrix[:, self._fitted]),
            coefficients,
            has_own_intercept=self.model.options.site_effects,
            is_robust=bool(robust),
        )
        return wide_total(found.pack())

    def _standardised(self, table: Table, centres: Floats, scales: Floats) -> Sample:
        sample = self.model.sample(table)
        sample = replace(sample, matrix=(sample.matrix - centres) / scales)
        sample.matrix[:, 0] = 1
        if self.model.family.is_ratio:
            return sample
        return replace(sample, outcome=(sample.outcome - centres[0]) / scales[0])

    def _count_terms(self, counts: _Counts) -> int:
        return len(self.model.covariates.design) + max(counts.sites, 1)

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
        if model.event or model.family.is_ratio:
            event = str(model.event or f"{outcome} above 0")
            advice = "check the outcome's values"
            require_patients(counts.events, least, f"an event ({event})", advice)
        if model.event and not model.family.is_count:
            require_patients(
                counts.others, least, f"another outcome than {event}", "check positive"
            )
        for (column, level), patients in zip(model.covariates.levels, counts.levels, strict=True):
            what = f"the level {column.levels[level]!r} of {column.name!r}"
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
        start = family.link(level) * np.eye(len(means))[0]
        guess = start + invert(usual) @ (score / divisors)
        return centres * scales, spreads * scales, start, guess, usual

    def _conclude(
        self, counts: _Counts, at: Iterate, centres: Floats, scales: Floats, is_robust: bool
    ) -> Fit:
        model, family, kept = self.model, self.model.family, self._fitted
        freedom = counts.rows - self._count_terms(counts)
        dispersion, covariance = float(at.found.extra[0]) / freedom, at.covariance
        explained = at.coefficients @ at.found.information @ at.coefficients
        if family.has_dispersion and dispersion * freedom <= 1e-20 * (explained + 1):
            raise AnalysisError(
                f"{model.outcome.name!r} is constant, or follows exactly from the covariates: "
                "choose another outcome, or leave out the covariate that gives it away"
            )
        method = "The errors are the model's own."
        student = freedom if family.has_dispersion and not is_robust else None
        if is_robust:
            products = symmetric(at.found.extra[1:], len(self.names))
            correction = counts.patients / (counts.patients - 1) * (counts.rows - 1) / freedom
            how = "the small-sample correction G/(G − 1) × (N − 1)/(N − K)"
            if counts.patients < _FEW_CLUSTERS:
                student = counts.patients - self._count_terms(counts)
                correction = (counts.patients / student) ** 2
                how = "the correction G²/(G − K)² and Student's t for few clusters"
            covariance = correction * covariance @ products @ covariance
            method = "The errors are robust (sandwich) errors with each patient as a cluster, "
            method += f"and {how}."
        elif family.has_dispersion:
            covariance = dispersion * covariance
        change, constant = np.diag(1 / scales), np.zeros(len(scales))
        change[0] = np.append(1, -centres[1:] / scales[1:])
        if not family.is_ratio:
            change, constant[0] = scales[0] * change, centres[0]
        change = (model.design.to_own_units() @ change)[kept, kept]
        values = change @ at.coefficients + constant[kept]
        errors = np.sqrt(np.diag(change @ covariance @ change.T))
        rows, patients = map(self.disclosure.count, (counts.rows, counts.patients))
        cohort, least = f"{patients:,} patients", model.options.min_cell
        if rows > patients:
            cohort = f"{rows:,} rows of {cohort}"
        left_out: int | None = self.disclosure.count(counts.left_out_rows)
        shown = f"{left_out:,}"
        if is_small(counts.left_out, least):
            left_out, shown = None, f"those of {show_count(counts.left_out, least)} patients"
        rarer, terms = min(counts.events, counts.others), len(model.covariates.design)
        warnings = family.warnings(rarer, terms, 1.0 if is_robust else dispersion)
        return Fit(
            self.disclosure.estimates(
                [Estimate.wald(*t, student) for t in zip(self.names, values, errors, strict=True)]
            ),
            {"n": rows, "patients": patients, "left_out": left_out},
            cohort,
            "It was fitted by maximum likelihood from exact sums over the sites, which gives the "
            f"fit of the pooled rows. {method}",
            [("Rows with a missing value", shown)],
            warnings,
        )
