"""A regression under DP: one sum of counts and means to start from, and then `NoisedFit`."""

import math

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.estimates import SWAMPED, WEIGHED_DOWN, Estimate
from flower_secure.analyses.noised_fit import NoisedFit
from flower_secure.analyses.query import Parameter, Query
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Contrasts, Sample
from flower_secure.models.noised import NoisedEstimate
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Bins, Dense, Placed, Rows
from flower_secure.tables.table import Table

_COUNTS_SHARE, _MEANS_SHARE = 0.02, 0.01
_OTHER, _EVENT, _LEFT_OUT = range(3)
# How far the first sum follows an exposure's logarithm.
_LOG_RANGE = 12.0
_MANY_CLIPPED, _EXTREME = 0.005, math.log(20)
_REMEDY = "give this analysis more of the budget, use fewer terms, or run an exact study"


class NoisedMethod:
    """Values outside their ranges are not clipped, which would bias the fit, but weighed down."""

    def __init__(self, model: Model) -> None:
        self.model, self.family, size = model, model.family, len(model.design)
        self._first = [Query("counts", {0: _COUNTS_SHARE}, self._counts, 3)]
        if not self.family.is_binary:
            length = 1 + (model.exposure is not None)
            self._first.append(Query("means", {0: _MEANS_SHARE}, self._means, length, length**0.5))
        rest = 1 - _COUNTS_SHARE - _MEANS_SHARE * (len(self._first) - 1)
        sizes = {"size": Parameter(size, size, is_whole=True)}
        self._fit = NoisedFit(self.family, rest, self._sample, sizes)
        self.queries = [*self._first, *self._fit.queries.values()]

    def coordinate(self) -> Coordination[Fit]:
        """Count, and fit unless the counts are lost in the noise."""
        counts, *means = yield [query.ask() for query in self._first]
        others, events, _ = counts.values
        patients = others + events
        if patients < 5 * counts.deviation:
            raise AnalysisError(f"the noise swamps the number of complete patients: {_REMEDY}")
        rarer = min(events, others) if self.family.is_binary else events
        if self.family.is_ratio and rarer < max(2 * counts.deviation, 0.5):
            which = "events" if rarer == events else "patients without the event"
            raise AnalysisError(
                f"there are no {which}, or too few to tell from the noise: check the outcome's "
                f"values, {_REMEDY}"
            )
        mean, offset = self._level(means[0], patients) if means else (events / patients, 0.0)
        start = (self.family.link(mean) - offset) * np.eye(len(self.model.design))[0]
        estimate = yield from self._fit.coordinate(patients, start, self.family.information(mean))
        return self._conclude(estimate, counts)

    def _sample(self, table: Table, **_: int) -> Sample:
        return self.model.sample(table).weighed_by_patient()

    def _counts(self, table: Table) -> Rows:
        sample = self._sample(table)
        is_left_out = table.is_first_row() & ~np.isin(table.patients, sample.patients)
        places, amounts = np.where(is_left_out, _LEFT_OUT, -1), np.ones(len(table))
        is_event = (sample.outcome > 0) & self.family.is_ratio
        places[sample.rows] = np.where(is_event, _EVENT, _OTHER)
        amounts[sample.rows] = sample.weights
        return Bins(places[:, None], amounts[:, None])

    def _means(self, table: Table) -> Rows:
        sample = self._sample(table)
        parts = [self.family.to_unit(sample.outcome, self.model.highest)]
        if self.model.exposure:
            parts.append(1 + 2 * (sample.offsets - self._log_longest) / _LOG_RANGE)
        means = np.column_stack(parts).clip(-1, 1) * sample.weights[:, None]
        return Placed(Dense(means), sample.rows, len(table))

    def _level(self, total: Sum, patients: float) -> tuple[float, float]:
        """Return the outcome's rough mean, and the logarithm of the usual exposure."""
        means = (total.values / patients).clip(-1, 1)
        mean = self.family.from_unit(means[0], total.deviation / patients, self.model.highest)
        if not self.model.exposure:
            return mean, 0.0
        return mean, self._log_longest + (means[1] - 1) * _LOG_RANGE / 2

    @property
    def _log_longest(self) -> float:
        return math.log(max(self.model.exposure.bounds[1], 1e-9)) if self.model.exposure else 0.0

    def _conclude(self, estimate: NoisedEstimate, counts: Sum) -> Fit:
        change, constant = self.model.units()
        estimate = estimate.in_units(change)
        if estimate.is_swamped[1:].all():
            raise AnalysisError(
                "the noise swamps the information on every term, as with few patients, collinear "
                f"covariates or separation: {_REMEDY}"
            )
        if not estimate.has_settled:
            raise AnalysisError(
                "the fit did not converge, as with too few patients for this ε, separation, or a "
                "schema whose centres and spreads are far off: use fewer covariates, or correct it"
            )
        values, errors = estimate.coefficients + constant, np.sqrt(np.diag(estimate.covariance))
        figures = zip(self.model.design.names, values, errors, estimate.is_swamped, strict=True)
        terms = [
            Estimate.withheld(n) if lost else Estimate.wald(n, v, se) for n, v, se, lost in figures
        ]
        warnings = []
        if lost := [repr(term.term) for term in terms[1:] if term.is_withheld]:
            warnings.append(f"There is no estimate for {', '.join(lost)}: {SWAMPED}")
        is_level = np.array([isinstance(term, Contrasts) for term in self.model.design.sources])
        is_extreme = is_level & ~estimate.is_swamped & (np.abs(values) > _EXTREME)
        if self.model.family.is_ratio and is_extreme.any():
            warnings.append(
                f"The ratio for {self.model.design.names[is_extreme.argmax()]!r} is so far from "
                "1 that the noise could hide separation. The true one may lie beyond its interval."
            )
        if estimate.clipped > _MANY_CLIPPED:
            warnings.append(
                "Many outcomes lie far from the model and were capped, so the estimates describe "
                "the usual patient, and may differ from those of the pooled rows."
            )
        patients, left_out = counts.values[:_LEFT_OUT].sum(), counts.values[_LEFT_OUT]
        numbers: dict[str, int | None] = dict.fromkeys(("n", "patients"), round(patients))
        capped = "" if self.family.is_binary else " Residuals were capped."
        unusable = "missing or impossible" if self.family.invalid else "missing"
        return Fit(
            terms,
            numbers | {"left_out": max(0, round(left_out))},
            f"{show_count(patients, 0, counts.deviation * 2**0.5)} patients",
            "It was fitted by Newton's method on sums with Gaussian noise. Each patient counted "
            f"once. {WEIGHED_DOWN}"
            f"{capped} The errors are robust (sandwich) errors with each patient as a cluster, "
            "and include the noise.",
            [
                (
                    f"Patients with a {unusable} value in every row",
                    show_count(left_out, 0, counts.deviation),
                )
            ],
            warnings,
        )
