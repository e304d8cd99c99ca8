"""A regression in a study: its model and those beside it, and what they find, written up."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Analysis, Coordination, Size, together
from flower_secure.analyses.disclosure import COVARIANCE, CRUDE, ESTIMATES, SUBGROUPS, is_small
from flower_secure.analyses.estimates import Estimate, forecast_terms, show_p, show_terms
from flower_secure.analyses.query import Parameter
from flower_secure.analyses.regression import imputation, sites, weighting
from flower_secure.analyses.regression.exact import ExactMethod
from flower_secure.analyses.regression.imputation import Imputation
from flower_secure.analyses.regression.model import Fit, Model, RegressionOptions
from flower_secure.analyses.regression.noised import SITE_TERMS, NoisedMethod
from flower_secure.analyses.regression.small_cells import gives_cell, without_small_cells
from flower_secure.analyses.regression.weighting import Propensity, Weighting
from flower_secure.analyses.variants import crude_columns, show_subgroups
from flower_secure.errors import AnalysisError, SettingError
from flower_secure.models.design import Floats, Indices
from flower_secure.report.findings import Curves, Findings, Forest, Listing, show_count
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.tables.schema import Schema
from flower_secure.tables.table import Table

# Each crude estimate is a fit of its own.
_MOST_CRUDE, _LARGEST = 20, 1e60


class Regression(Analysis[RegressionOptions]):
    """Odds ratios, differences or rate ratios, each adjusted for the other covariates.

    The model, one for each column of `subgroups` and the crude ones all share their sums.
    """

    options_type = RegressionOptions
    releases = (
        "counts of patients, and totals of the covariates' products with each other and with the "
        "outcome, weighed by coefficients that the coordinator sends"
    )

    def __init__(self, options: RegressionOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        self.model = model = Model(options, self.use, self.is_exact)
        self._check()
        if model.family.is_ordered:
            self.printed.add(model.outcome)
        self._weighting, share, self.queries = None, 1.0, []
        if options.weights:
            keys = options, options.reference, self.use, self.is_exact, model.rows
            model.stage = self._weighting = Weighting(options.weights, *keys)
            share, self.queries = 1 - weighting.SHARE, [*self._weighting.queries]
            self.releases += f"; {weighting.RELEASES}"
        self._imputation = Imputation(model) if options.missing == "impute" else None
        if self._imputation:
            model.stage, self.queries = self._imputation, [*self._imputation.queries]
            self.releases += f"; {imputation.RELEASES}"
        first = next(iter(model.covariates.terms))
        has_effects = self._is_between_sites and not self._imputation and model.is_plain(first)
        has_effects &= len(model.covariates.terms[first].names) == 1
        self.releases += f"; {sites.RANDOM}" * (options.site_effects == "random")
        self.releases += f"; {sites.CLUSTERED}" * bool(options.cluster)
        self.releases += f"; {sites.HETEROGENEITY}" * has_effects
        self.releases += f"; {SITE_TERMS}" * bool(options.site_effects and not self.is_exact)
        refits = self._imputation.count - 1 if self._imputation else 0
        self._subgroups, self._crude = self._subgroup_models(), self._crude_models()
        self.releases += "; the same within each subgroup" * bool(self._subgroups)
        models = [model, *self._subgroups.values(), *self._crude.values()]
        self._methods = [
            ExactMethod(each, refits, has_effects and each is model)
            if self.is_exact
            else NoisedMethod(each, share / len(models))
            for each in models
        ]
        self.queries += [query for method in self._methods for query in method.queries]
        if self._weighting and self.is_exact:
            self._declare_sandwiches(self._weighting)
        self.bases = [model.basis(self._solvable())]
        self.bases += [m.basis(SUBGROUPS * m.has_only_categories) for m in self._subgroups.values()]
        if self._weighting:
            rows = self._weighting.model.rows
            self.bases = [replace(b, rows=partial(_both, b.rows, rows)) for b in self.bases]
        sizes, copies = [len(m.names) for m in models], max(q.copies for q in self.queries)
        cells = sum(each.cells for each in self._methods if isinstance(each, ExactMethod))
        values = max(int(np.square(sizes).sum()) * copies, cells)
        self.size = Size(values, len(models) * max(copies, 4), sum(sizes))
        if self._imputation:
            # A site holds all the imputations at once, and two working copies.
            terms = 3 * (refits + 1) * (sum(sizes) + 2)
            self.size = Size(max(self.size.values, self._imputation.values), self.size.asks, terms)

    def coordinate(self) -> Coordination[Findings]:
        """Fit the models."""
        propensity = (yield from self._weighting.coordinate()) if self._weighting else None
        fit, *others = yield from together(*(self._fit(m, propensity) for m in self._methods))
        assert isinstance(fit, Fit)
        model, family, disclosure = self.model, self.model.family, self.disclosure
        self._hide_cells(fit, others)
        coefficients, warnings = without_small_cells(model, fit), [*fit.warnings]
        if np.isnan(coefficients.values).any() and self.is_exact:
            warnings.append(f"Some estimates are withheld, since {self._too_few}.")
        data = {"family": self.options.family, **self._counts(fit)}
        data |= model.covariates.data(coefficients, disclosure)
        data |= {COVARIANCE: None} if COVARIANCE in disclosure.gives_way else {}
        estimates = coefficients.of(model.covariates.design.names).printed(disclosure)
        crude = self._crude_estimates(others[len(self._subgroups) :])
        if fit.has_small_cell and not family.is_ratio:
            # Even rounded, their distance from the adjusted ones gives it where effects are large.
            crude = []
        data |= {"crude": [each.as_data() for each in crude]} if crude else {}
        units, cohort = model.covariates.units("estimate"), self._cohort(fit)
        tests = [f"{name} {show_p(p)}" for name, p in data["joint_p"].items() if p is not None]
        note = f"{self._subject}, in {cohort}. {units}"
        note += f" Joint p-values: {', '.join(tests)}." * bool(tests)
        listing, forest = show_terms(
            estimates,
            family.measure,
            family.is_ratio,
            note=note,
            per=model.covariates.units_by_term(self.options.per),
            order=model.covariates.order,
            beside=self._beside(fit),
            crude=crude,
        )
        listings: list[Listing] = [listing]
        charts: list[Forest | Curves] = [forest]
        charts += model.covariates.curves(coefficients, disclosure, family.measure, family.is_ratio)
        if self._subgroups:
            data["subgroups"], listing, forest = self._subgroup_findings(others, warnings)
            listings, charts = [*listings, listing], [*charts, forest]
        if self._is_between_sites:
            data["sites"], between = sites.between_sites(model, fit, disclosure)
            listings = [*listings, *between]
        data |= {"imputed": fit.imputed} if fit.imputed else {}
        method = fit.method
        if propensity:
            data["weights"], method = propensity.data, f"{method} {propensity.method}"
            listings, charts = [*listings, *propensity.listings], [*charts, *propensity.charts]
        kind = "a random" if self.options.site_effects == "random" else "an"
        own = f", with {kind} intercept for each site," * bool(self.options.site_effects)
        missing = "outcome, exposure, spline or product" if self._imputation else "value"
        methods = (
            f"{self._subject} on {model.covariates}{own} used {cohort}. Rows with a missing "
            f"{missing} were left out. {method} Intervals are 95% Wald intervals, and p-values are "
            f"two-sided. {units}"
        )
        return Findings(data, listings, charts, methods, [self._left_out(fit)], warnings)

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Compare the intervals with those of the pooled rows."""
        return forecast_terms(exact.data["terms"], [each.data["terms"] for each in noised])

    def _check(self) -> None:
        options, family = self.options, self.model.family
        self.model.covariates.check(options.reference, options.per)
        if family.is_exact_only and not self.is_exact:
            raise SettingError("family", options.family, 'used with epsilon = "exact"')
        effects, is_imputed = options.site_effects, options.missing == "impute"
        keys = {"site-effects": effects, "cluster": options.cluster}
        for key, value in (keys | {"missing": is_imputed and options.missing}).items():
            if value and value is not True and not self.is_exact:
                raise SettingError(key, value, 'left out, unless epsilon = "exact"')
            if value and options.weights:
                raise SettingError(key, value, "left out with weights")
        if effects and family.further:
            raise SettingError("site-effects", effects, "false with this family")
        if options.cluster and options.robust is False:
            raise SettingError("robust", False, "left out with cluster")
        if is_imputed and options.subgroups:
            raise SettingError("missing", options.missing, "left out with subgroups")
        if options.imputations and not is_imputed:
            raise SettingError("imputations", options.imputations, 'used with missing = "impute"')

    @property
    def _is_between_sites(self) -> bool:
        return self.options.site_effects == "random" or bool(self.options.cluster)

    def _solvable(self) -> str:
        """Name the figures whose digits give each level's patients and events, if any do."""
        if self.model.is_solvable:
            return ESTIMATES
        return CRUDE * any(each.has_only_categories for each in self._crude.values())

    def _subgroup_models(self) -> dict[str, Model]:
        if (subgroups := self.options.subgroups) is None:
            return {}
        listed = subgroups.covariates(self.options.covariates, self.model.covariates, self.use)
        return {by: self.model.variant(by, covariates) for by, covariates in listed.items()}

    def _crude_models(self) -> dict[str, Model]:
        if not self.is_exact or self.model.stage:
            return {}
        names = crude_columns(self.model.covariates, _MOST_CRUDE)
        return {name: self.model.variant(f"crude {name}", [name]) for name in names}

    def _declare_sandwiches(self, weighting: Weighting) -> None:
        self._sandwiches = {}
        for method in self._methods:
            model, size = method.model, len(method.model.names)
            own = {
                "values": Parameter(-_LARGEST, _LARGEST, (size,)),
                "inverse": Parameter(-_LARGEST, _LARGEST, (size, size)),
            }
            self._sandwiches[model] = weighting.sandwich(
                model.name + "sandwich", method.last_step + 1, size, partial(_moves, model), own
            )
        self.queries = [*self.queries, *self._sandwiches.values()]

    def _fit(
        self, method: ExactMethod | NoisedMethod, propensity: Propensity | None
    ) -> Coordination[Fit]:
        if self._imputation and isinstance(method, ExactMethod):
            given = yield from self._imputation.coordinate()
            return self._imputation.pooled((yield from method.fit_each(given)), given[0])
        if propensity is None or self._weighting is None:
            return (yield from method.coordinate())
        fit, model = (yield from method.coordinate(**propensity.given)), method.model
        found = fit.coefficients
        if self.is_exact:
            # A site's scores are about its own matrix, in which indicators are standardised.
            back = np.linalg.inv(model.widened(model.design.to_own_units()))
            errors = np.sqrt(np.diag(found.covariance))
            covariance = yield from self._weighting.covariance(
                self._sandwiches[model],
                propensity,
                len(errors),
                values=back @ found.values,
                inverse=back @ fit.inverse / errors,
            )
            covariance *= np.outer(errors, errors)
            fit = replace(fit, method=fit.method.partition(" The errors")[0], warnings=[])
        else:
            covariance = found.covariance * self._weighting.widening(propensity, fit.noise_ratio)
        found = replace(found, covariance=covariance, freedom=None)
        return replace(fit, coefficients=found, likelihood=None)

    def _hide_cells(self, fit: Fit, others: Sequence[Fit | AnalysisError]) -> None:
        """Round a fit that could be solved for a small cell. Any other loses its covariance."""
        patients = min(fit.patients, fit.events or fit.patients)
        if fit.has_small_cell:
            self.disclosure.hide_cell(
                ESTIMATES if gives_cell(self.model, fit) else COVARIANCE, patients
            )
        for model, other in zip(self._subgroups.values(), others, strict=False):
            if isinstance(other, Fit) and gives_cell(model, other):
                self.disclosure.hide_cell(SUBGROUPS, patients)

    @property
    def _too_few(self) -> str:
        return f"fewer than {self.options.min_cell} patients of a level have or lack the event"

    def _crude_estimates(self, fits: Sequence[Fit | AnalysisError]) -> list[Estimate]:
        estimates = []
        for model, fit in zip(self._crude.values(), fits, strict=True):
            if isinstance(fit, Fit):
                found = without_small_cells(model, fit)
                estimates += found.of(model.covariates.design.names).printed(self.disclosure, CRUDE)
        return estimates

    def _beside(self, fit: Fit) -> dict[str, dict[str, str]]:
        """Give each level's patients and events, unless one of its column has few of either."""
        levels, least = self.model.covariates.levels, self.options.min_cell
        if self._imputation:
            # What they fall short of the whole by would be the count of missing values.
            return {}
        counts = [*zip(levels, fit.levels, strict=False)]
        hidden = {c for (c, _), row in counts if any(is_small(each, least) for each in row)}
        texts = {}
        for (column, code), row in counts:
            patients, events, _ = (f"{self.disclosure.count(each):,}" for each in row)
            shown = f"{'–' if column in hidden else events} / " * (fit.events is not None)
            texts[f"{column.name}: {column.levels[code]}"] = shown + patients
        return {"Patients" if fit.events is None else "Events / patients": texts} if texts else {}

    def _subgroup_findings(
        self, fits: Sequence[Fit | AnalysisError], warnings: list[str]
    ) -> tuple[dict[str, Any], Listing, Forest]:
        assert self.options.subgroups
        found = {
            by: (model.covariates, without_small_cells(model, fit)) if isinstance(fit, Fit) else fit
            for (by, model), fit in zip(self._subgroups.items(), fits, strict=False)
        }
        of, family = self.use("of", self.options.subgroups.of).name, self.model.family
        why = self._too_few if self.is_exact else "the noise swamps them"
        data, listing, forest, more = show_subgroups(
            of, found, self.disclosure, family.measure, family.is_ratio, why
        )
        warnings += more
        return data, listing, forest

    def _counts(self, fit: Fit) -> dict[str, Any]:
        least, is_coarse = self.options.min_cell, ESTIMATES in self.disclosure.gives_way

        def shown(count: float) -> int:
            return max(0, round(self.disclosure.count(count)))

        is_hidden = self.is_exact and is_small(fit.left_out, least)
        return {
            "n": shown(fit.rows),
            "patients": shown(fit.patients),
            "left_out": None if is_hidden else shown(fit.left_out_rows),
            "events": None if fit.events is None else shown(fit.events),
            "log_likelihood": None if is_coarse else fit.likelihood,
        }

    def _cohort(self, fit: Fit) -> str:
        if not self.is_exact:
            return f"{show_count(fit.patients, 0, fit.deviation * 2**0.5)} patients"
        rows, patients = map(self.disclosure.count, (fit.rows, fit.patients))
        return f"{rows:,} rows of " * bool(rows > patients) + f"{patients:,} patients"

    def _left_out(self, fit: Fit) -> tuple[str, str]:
        if not self.is_exact:
            unusable = "missing or impossible" if self.model.family.invalid else "missing"
            reason = f"Patients with a {unusable} value in every row"
            return reason, show_count(fit.left_out, 0, fit.deviation)
        shown = f"{self.disclosure.count(fit.left_out_rows):,}"
        if is_small(fit.left_out, self.options.min_cell):
            shown = f"those of {show_count(fit.left_out, self.options.min_cell)} patients"
        return "Rows with a missing value", shown

    @property
    def _subject(self) -> str:
        model = self.model
        exposure = f" per unit of {model.exposure.name}" if model.exposure else ""
        outcome = f"“{model.event}”" if model.event else model.outcome.name
        return f"A {model.family.title} regression of {outcome}{exposure}"


def _both(first: Any, second: Any, table: Table) -> Indices:
    return np.intersect1d(first(table), second(table))


def _moves(
    model: Model, table: Table, values: Floats, inverse: Floats, **given: Any
) -> tuple[Floats, Indices]:
    scores, cases = model.family.scores(model.sample(table, **given), values)
    return scores @ inverse, cases.rows
