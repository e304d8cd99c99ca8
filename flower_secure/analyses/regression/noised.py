"""A regression under DP: one sum of counts and means to start from, and then `NoisedFit`."""

import math
from dataclasses import replace

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.noised_fit import METHOD, NoisedFit, offered
from flower_secure.analyses.query import Parameter, Query
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Sample
from flower_secure.models.noised import NoisedEstimate
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Bins, Dense, Placed, Rows
from flower_secure.tables.table import Table

_COUNTS_SHARE, _MEANS_SHARE = 0.02, 0.01
_OTHER, _EVENT, _LEFT_OUT = range(3)
# How far the first sum follows an exposure's logarithm.
_LOG_RANGE = 12.0
_REMEDY = "give this analysis more of the budget, use fewer terms, or run an exact study"


class NoisedMethod:
    """Values outside their ranges are used as they are, as in an exact study."""

    def __init__(self, model: Model) -> None:
        self.model, self.family, size = model, model.family, len(model.design)
        self._first = [Query("counts", {0: _COUNTS_SHARE}, self._counts, 3)]
        if not self.family.is_binary:
            length = 1 + (model.exposure is not None)
            self._first.append(Query("means", {0: _MEANS_SHARE}, self._means, length, length**0.5))
        rest = 1 - _COUNTS_SHARE - _MEANS_SHARE * (len(self._first) - 1)
        sizes = {"size": Parameter(size, size, is_whole=True)}
        self._fit = NoisedFit(self.family, rest, lambda table, **_: model.sample(table), sizes)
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
        information = self.family.information(mean)
        estimate = yield from self._fit.coordinate(
            self.model.design, start, patients, information, information**0.5
        )
        return self._conclude(estimate, counts)

    def _sample(self, table: Table) -> Sample:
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
        estimate = estimate.in_units(self.model.spread * self.model.design.to_own_units())
        constant = self.model.centre * np.eye(len(self.model.design))[0]
        estimate = replace(estimate, coefficients=estimate.coefficients + constant)
        terms, warnings = offered(estimate, self.model.design, self.family)
        if all(term.is_withheld for term in terms[1:]):
            raise AnalysisError(
                "the noise swamps the information on every term, as with few patients, collinear "
                f"covariates, separation or a schema whose centres are far off: {_REMEDY}"
            )
        patients, left_out = counts.values[:_LEFT_OUT].sum(), counts.values[_LEFT_OUT]
        numbers: dict[str, int | None] = dict.fromkeys(("n", "patients"), round(patients))
        unusable = "missing or impossible" if self.family.invalid else "missing"
        return Fit(
            terms,
            numbers | {"left_out": max(0, round(left_out))},
            f"{show_count(patients, 0, counts.deviation * 2**0.5)} patients",
            f"It was fitted by Newton's method on sums with Gaussian noise. {METHOD}",
            [
                (
                    f"Patients with a {unusable} value in every row",
                    show_count(left_out, 0, counts.deviation),
                )
            ],
            warnings,
        )
