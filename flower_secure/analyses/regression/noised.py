"""A regression under DP: one sum of counts and means to start from, and then `NoisedFit`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.noised_fit import METHOD, NoisedFit, offered
from flower_secure.analyses.query import SITES, Parameter, Query
from flower_secure.analyses.regression.model import Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Design, Floats, Indicators, Sample
from flower_secure.models.noised import NoisedEstimate
from flower_secure.sums.bounded.inquiry import Sum
from flower_secure.sums.bounded.rows import Bins, Dense, Placed, Rows
from flower_secure.tables.table import Table

_COUNTS_SHARE, _MEANS_SHARE = 0.02, 0.01
_OTHER, _EVENT, _LEFT_OUT = range(3)
# How far the first sum follows an exposure's logarithm.
_LOG_RANGE = 12.0
_MOST_SITES = 100
SITE_TERMS = (
    "each site's own level of the outcome, with noise, since each site has a term of its own"
)
_REMEDY = "give this analysis more of the budget, use fewer terms, or run an exact study"


class NoisedMethod:
    """Values outside their ranges are used as they are, as in an exact study."""

    def __init__(self, model: Model, share: float = 1.0) -> None:
        self.model, self.family, first = model, model.family, model.first_step
        shares = {first: share * _COUNTS_SHARE}
        self._first = [Query(model.name + "counts", shares, self._counts, 3, 1, model.parameters)]
        if not self.family.is_binary:
            length = self.family.to_unit(np.zeros(0), 1).shape[1] + (model.exposure is not None)
            bound = (1 + (model.exposure is not None)) ** 0.5
            shares = {first: share * _MEANS_SHARE}
            self._first.append(
                Query(model.name + "means", shares, self._means, length, bound, model.parameters)
            )
        rest = share * (1 - _COUNTS_SHARE - _MEANS_SHARE * (len(self._first) - 1))
        size = len(model.names)
        further = {**model.parameters, "size": Parameter(size, size, is_whole=True)}
        check = None
        if model.options.site_effects:
            further[SITES] = Parameter(2, _MOST_SITES, is_whole=True)
            further["size"], check = Parameter(size, size + _MOST_SITES, is_whole=True), self._fits
        self._fit = NoisedFit(self.family, rest, self._cases, further, check, first + 1, model.name)
        self.queries = [*self._first, *self._fit.queries.values()]
        self.last_step = max(step for query in self.queries for step in query.steps)

    def coordinate(self, **given: Any) -> Coordination[Fit]:
        """Count, and fit unless the counts are lost in the noise."""
        counts, *means = yield [query.ask(**given) for query in self._first]
        others, events, _ = counts.values
        patients, design = others + events, self.model.covariates.design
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
        summary = means[0].values / patients if means else np.zeros(0)
        if self.model.options.site_effects:
            if counts.sites > _MOST_SITES:
                raise AnalysisError(f"under DP, site effects are for at most {_MOST_SITES} sites")
            given[SITES], design = counts.sites, Design([Indicators(counts.sites), *design.terms])
        start = np.pad(self.family.start(mean, summary), (0, len(design)))
        start[0] -= offset
        information = self.family.information(mean)
        estimate = yield from self._fit.coordinate(
            design, start, patients, information, information**0.5, **given
        )
        return self._conclude(estimate, counts)

    def _fits(self, size: int, sites: int, **_: Any) -> bool:
        return size == len(self.model.names) + sites - 1

    def _cases(self, table: Table, size: int, sites: Floats | None = None, **given: Any) -> Sample:
        """A site's indicator is an ordinary term. Its own intercept would couple its patients."""
        sample = self.model.sample(table, **given)
        if sites is None:
            return sample
        term = Indicators(len(sites))
        own = np.tile((sites[1:] - term.centres) / term.spreads, (len(sample), 1))
        return replace(sample, matrix=np.hstack([sample.matrix[:, :1], own, sample.matrix[:, 1:]]))

    def _patients(self, table: Table, given: dict[str, Any]) -> Sample:
        """Weigh the cases so that each patient counts once."""
        sample = self.model.sample(table, **given)
        return replace(sample, weights=np.ones(len(sample))).weighed_by_patient()

    def _counts(self, table: Table, **given: Any) -> Rows:
        sample = self._patients(table, given)
        is_left_out = table.is_first_row() & ~np.isin(table.patients, sample.patients)
        places, amounts = np.where(is_left_out, _LEFT_OUT, -1), np.ones(len(table))
        is_event = (sample.outcome > 0) & self.family.is_ratio
        places[sample.rows] = np.where(is_event, _EVENT, _OTHER)
        amounts[sample.rows] = sample.weights
        return Bins(places[:, None], amounts[:, None])

    def _means(self, table: Table, **given: Any) -> Rows:
        sample = self._patients(table, given)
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
        return mean, self._log_longest + (means[-1] - 1) * _LOG_RANGE / 2

    @property
    def _log_longest(self) -> float:
        return math.log(max(self.model.exposure.bounds[1], 1e-9)) if self.model.exposure else 0.0

    def _conclude(self, estimate: NoisedEstimate, counts: Sum) -> Fit:
        model, design = self.model, self.model.covariates.design
        if model.options.site_effects:
            estimate = estimate.in_units(
                np.delete(np.eye(len(estimate.errors)), range(1, counts.sites), 0)
            )
        estimate = estimate.in_units(model.widened(model.spread * model.design.to_own_units()))
        constant = model.centre * np.eye(len(model.names))[0]
        estimate = replace(estimate, coefficients=estimate.coefficients + constant)
        fit, warnings = offered(estimate, design, self.family, model.names[: -len(design)])
        if np.isnan(fit.values[-len(design) :]).all():
            raise AnalysisError(
                "the noise swamps the information on every term, as with few patients, collinear "
                f"covariates, separation or a schema whose centres are far off: {_REMEDY}"
            )
        fit = fit.of(design.names) if model.options.site_effects else fit
        others, events, left_out = counts.values
        return Fit(
            fit,
            f"It was fitted by Newton's method on sums with Gaussian noise. {METHOD}",
            others + events,
            others + events,
            left_out,
            left_out,
            events if self.family.is_binary or self.family.is_count else None,
            counts.deviation,
            warnings,
            noise_ratio=estimate.noise_ratio,
        )
