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
from flower_secure.models.design import Floats, Number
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

_LARGEST, _FEW_CLUSTERS, _TOTALS = 1e12, 40, 8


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
        self._rough = Query("rough", [1], self._roughly, Derivatives.length(terms), is_wide=True)
        self._point = Query(
            "point",
            range(2, 2 + solver.most_sums),
            self._derivatives,
            lambda robust, **_: Derivatives.length(size) + 1 + robust * symmetric_length(size),
            parameters={
                "robust": Parameter(0, 1, is_whole=True),
                "centres": Parameter(-_LARGEST, _LARGEST, (terms - 1,)),
                "coefficients": Parameter(-_LARGEST, _LARGEST, (size,)),
            },
            is_wide=True,
            copies=solver.most_points,
        )
        self.queries = [self._counts, self._rough, self._point]

    def coordinate(self) -> Coordination[Fit]:
        """Count, and fit if the counts allow it."""
        (total,) = yield [self._counts.ask()]
        numbers = np.rint(total.values).astype(int).tolist()
        counts = _Counts(*numbers[:_TOTALS], levels=numbers[_TOTALS:])  # type: ignore[misc]
        self._check(counts)
        is_robust = self.model.options.robust or counts.rows > counts.patients
        (total,) = yield [self._rough.ask()]
        rough = require_summed(Derivatives.unpack(total.values, len(self.model.design)))
        centres, start, guess, usual = self._begin(rough)
        steps, kept = count(2), self._fitted

        def evaluate(points: Sequence[Floats]) -> Coordination[Found]:
            step = next(steps)
            sums = yield [
                self._point.ask(step, copy, coefficients=point, robust=is_robust, centres=centres)
                for copy, point in enumerate(points)
            ]
            return [Derivatives.unpack(each.values, len(self.names)) for each in sums]

        solver = self.model.family.solver(self.names, usual[0, 0], usual[kept, kept])
        solution = yield from solver.maximise(evaluate, start[kept], guess[kept])
        return self._conclude(counts, solution, centres, is_robust)

    def _count(self, table: Table) -> Total:
        model, sample = self.model, self.model.sample(table)
        left_out = np.delete(table.patients, sample.rows)
        outcomes = [0, 0]
        if model.event or model.family.is_ratio:
            is_event = sample.outcome * model.spread + model.centre > 0
            others = ~is_event if model.event else np.ones_like(is_event)
            outcomes = [sample.count_patients(marked) for marked in (is_event, others)]
        counts = [len(sample), sample.count_patients(), len(left_out), len(np.unique(left_out))]
        counts += [model.count_impossible(table), *outcomes]
        counts.append(model.options.site_effects and len(sample) > 0)
        for column, level in model.covariates.levels:
            counts.append(sample.count_patients(table.codes(column.name)[sample.rows] == level))
        return Total(np.array(counts, float))

    def _roughly(self, table: Table) -> Total:
        """Sum the terms' products with the outcome, and with each other weighed by any exposure.

        Numbers are squeezed smoothly, so that an outlier does not spoil the first step. Clipping
        would do that too, but the difference from the next sum would be the outliers' own rows.
        """
        sample = self.model.sample(table)
        terms = sample.matrix / np.hypot(1, sample.matrix / self._widths)
        products = (terms.T * np.exp(sample.offsets)) @ terms
        return wide_total(Derivatives(0.0, sample.outcome @ terms, products).pack())

    def _derivatives(
        self, table: Table, robust: int, centres: Floats, coefficients: Floats
    ) -> Total:
        sample = self.model.sample(table)
        found = log_likelihood(
            self.model.family,
            replace(sample, matrix=(sample.matrix - np.append(0, centres))[:, self._fitted]),
            coefficients,
            has_own_intercept=self.model.options.site_effects,
            is_robust=bool(robust),
        )
        return wide_total(found.pack())

    @property
    def _widths(self) -> Floats:
        design = self.model.design
        ranges = [
            np.ptp(t.column.bounds) if isinstance(t, Number) else np.inf for t in design.sources
        ]
        return np.asarray(ranges / design.spreads)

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

    def _begin(self, rough: Derivatives) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the centres, the fit with no effects, a step from there, and its information."""
        family, exposure, outcome = self.model.family, rough.information[0, 0], rough.score[0]
        means = rough.information[0] / exposure
        usual = rough.information - exposure * np.outer(means, means)
        usual[0, 0] = exposure
        usual *= family.information(outcome / exposure)
        start = family.link(outcome / exposure) * np.eye(len(means))[0]
        guess = start + invert(usual) @ (rough.score - outcome * means)
        unsqueezed = means / np.sqrt(np.maximum(1 - (means / self._widths) ** 2, 1e-6))
        return unsqueezed[1:], start, guess, usual

    def _conclude(self, counts: _Counts, at: Iterate, centres: Floats, is_robust: bool) -> Fit:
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
        if is_robust:
            correction = counts.patients / (counts.patients - 1) * (counts.rows - 1) / freedom
            products = symmetric(at.found.extra[1:], len(self.names))
            covariance = correction * covariance @ products @ covariance
            method = (
                "The errors are robust (sandwich) errors with each patient as a cluster, and the "
                "small-sample correction G/(G − 1) × (N − 1)/(N − K)."
            )
        elif family.has_dispersion:
            covariance = dispersion * covariance
        change, constant = model.units(centres)
        change = change[kept, kept]
        values = change @ at.coefficients + constant[kept]
        errors = np.sqrt(np.diag(change @ covariance @ change.T))
        student = freedom if family.has_dispersion and not is_robust else None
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
        if is_robust and counts.patients < _FEW_CLUSTERS:
            warnings.append(
                f"With under {_FEW_CLUSTERS} patients, robust intervals are too narrow."
            )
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
