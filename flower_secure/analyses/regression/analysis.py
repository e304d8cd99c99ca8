"""A regression in a study: it chooses the method, and writes up what that finds."""

from collections.abc import Sequence

from flower_secure.analyses.analysis import Analysis, Coordination, Size
from flower_secure.analyses.estimates import forecast_terms, show_terms
from flower_secure.analyses.regression.exact import ExactMethod
from flower_secure.analyses.regression.model import Fit, Model, RegressionOptions
from flower_secure.analyses.regression.noised import NoisedMethod
from flower_secure.errors import SettingError
from flower_secure.report.findings import Findings
from flower_secure.sums.bounded.inquiry import Protection
from flower_secure.tables.schema import Schema


class Regression(Analysis[RegressionOptions]):
    """Odds ratios, differences or rate ratios, each adjusted for the other covariates."""

    options_type = RegressionOptions
    releases = (
        "counts of patients, and totals of the covariates' products with each other and with the "
        "outcome, weighed by coefficients that the coordinator sends"
    )

    def __init__(self, options: RegressionOptions, schema: Schema, protection: Protection) -> None:
        super().__init__(options, schema, protection)
        if options.site_effects and not self.is_exact:
            raise SettingError("site-effects", True, 'false, unless epsilon = "exact"')
        self.model = Model(options, self.use, self.is_exact)
        self._method = (
            ExactMethod(self.model, self.disclosure) if self.is_exact else NoisedMethod(self.model)
        )
        self.queries, self.bases = self._method.queries, [self.model.basis()]
        terms = len(self.model.design)
        self.size = Size(terms**2 * max(query.copies for query in self.queries), terms=terms)

    def coordinate(self) -> Coordination[Findings]:
        """Fit the model."""
        fit = yield from self._method.coordinate()
        family = self.model.family
        note = f"{self._subject}, in {fit.cohort}. {self.model.covariates.units('estimate')}"
        listing, forest = show_terms(fit.estimates, family.measure, family.is_ratio, note=note)
        data = {
            "family": self.options.family,
            **fit.counts,
            "reference": self.model.covariates.references,
            "terms": [term.as_data() for term in fit.estimates],
        }
        return Findings(data, [listing], [forest], self._methods(fit), fit.excluded, fit.warnings)

    def forecast(self, exact: Findings, noised: Sequence[Findings]) -> list[str]:
        """Compare the intervals with those of the pooled rows."""
        return forecast_terms(exact.data["terms"], [each.data["terms"] for each in noised])

    @property
    def _subject(self) -> str:
        model = self.model
        exposure = f" per unit of {model.exposure.name}" if model.exposure else ""
        outcome = f"“{model.event}”" if model.event else model.outcome.name
        return f"A {model.family.title} regression of {outcome}{exposure}"

    def _methods(self, fit: Fit) -> str:
        covariates = self.model.covariates
        sites = ", with an intercept for each site," if self.options.site_effects else ""
        return (
            f"{self._subject} on {covariates}{sites} used {fit.cohort}. Rows with a missing value "
            f"were left out. {fit.method} Intervals are 95% Wald intervals, and p-values are "
            f"two-sided. {covariates.units('estimate')}"
        )
