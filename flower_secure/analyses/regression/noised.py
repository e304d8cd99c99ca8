"""A regression under DP: one sum of counts and means to start from, and then `NoisedFit`."""

import math
from functools import partial

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.noised_family import Cases, Moments, Placed
from flower_secure.analyses.noised_fit import STEPS, NoisedEstimate, NoisedFit
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.regression.model import Fit, Model, Sample
from flower_secure.analyses.terms import SWAMPED, WEIGHED_DOWN, Term
from flower_secure.errors import AnalysisError
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.inquiry import Ask, Shape, Sum
from flower_secure.sums.bounded.rows import Bins, Dense, Floats, Rows
from flower_secure.tables.table import Table

_COUNTS, _MEANS = "counts", "means"
_COUNTS_SHARE, _MEANS_SHARE = 0.02, 0.01
_OTHER, _EVENT, _LEFT_OUT = range(3)
# How far the first sum follows a linear outcome, in spreads, and an exposure's logarithm.
_SPREADS, _LOG_RANGE = 4.0, 12.0
_MANY_CLIPPED, _EXTREME = 0.005, math.log(20)
_REMEDY = "give this analysis more of the budget, use fewer terms, or run an exact study"


class NoisedMethod:
    """Values outside their ranges are not clipped, which would bias the fit, but weighed down."""

    most_steps = 1 + STEPS

    def __init__(self, model: Model) -> None:
        self.model, self._kind = model, model.options.family
        self._first = {_COUNTS: Shape(3, 1.0, _COUNTS_SHARE)}
        if self._kind != "logistic":
            length = 1 + (model.exposure is not None)
            self._first[_MEANS] = Shape(length, length**0.5, _MEANS_SHARE)
        rest = 1 - sum(shape.share for shape in self._first.values())
        self._fit = NoisedFit(model.family, len(model.names), 1, rest)

    def coordinate(self) -> Coordination[Fit]:
        """Count, and fit unless the counts are lost in the noise."""
        counts, *means = yield [Ask(0, part) for part in self._first]
        others, events, _ = counts.values
        patients = others + events
        if patients < 5 * counts.deviation:
            raise AnalysisError(f"the noise swamps the number of complete patients: {_REMEDY}")
        rarer = {"logistic": min(events, others), "poisson": events, "linear": np.inf}[self._kind]
        if rarer < max(2 * counts.deviation, 0.5):
            which = "events" if rarer == events else "patients without the event"
            raise AnalysisError(
                f"there are no {which}, or too few to tell from the noise: check the outcome's "
                f"values, {_REMEDY}"
            )
        mean, offset = self._level(means[0], patients) if means else (events / patients, 0.0)
        intercept, information = self.model.family.at_mean(mean)
        start = (intercept - offset) * np.eye(len(self.model.names))[0]
        estimate = yield from self._fit.coordinate(patients, start, information)
        return self._conclude(estimate, counts)

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        if ask.step > 0:
            return self._fit.shape(ask)
        require_ask(ask.step == 0 and ask.part in self._first and not len(ask.parameters))
        return self._first[ask.part]

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Each patient counts once, however many rows they have."""
        sample = self.model.sample(table)
        portions = 1 / np.bincount(sample.owners)[sample.owners]
        if ask.step > 0:
            moments = partial(self._moments, sample)
            return self._fit.contribute(
                ask, table, Cases(sample.matrix, sample.rows, portions, moments)
            )
        if ask.part == _MEANS:
            return Placed(Dense(self._means(sample) * portions[:, None]), sample.rows, len(table))
        is_left_out = table.is_first_row() & ~np.isin(table.patients, sample.patients)
        places, amounts = np.where(is_left_out, _LEFT_OUT, -1), np.ones(len(table))
        is_event = (sample.outcome > 0) & (self._kind != "linear")
        places[sample.rows], amounts[sample.rows] = np.where(is_event, _EVENT, _OTHER), portions
        return Bins(places[:, None], amounts[:, None])

    def _moments(self, sample: Sample, predicted: Floats, scale: float) -> Moments:
        return self.model.family.moments(sample.outcome, predicted + sample.offsets, scale)

    def _means(self, sample: Sample) -> Floats:
        """Counts and exposures go by their logarithms, so that a wide range costs little."""
        if self._kind == "linear":
            return (sample.outcome / _SPREADS).clip(-1, 1)[:, None]
        parts = [np.log1p(sample.outcome) / self._log_highest_count]
        if self.model.exposure:
            parts.append(1 + 2 * (sample.offsets - self._log_longest) / _LOG_RANGE)
        return np.column_stack(parts).clip(-1, 1)

    def _level(self, total: Sum, patients: float) -> tuple[float, float]:
        """Return the outcome's rough mean, and the logarithm of the usual exposure."""
        means = (total.values / patients).clip(-1, 1)
        if self._kind == "linear":
            return _SPREADS * means[0], 0.0
        mean = math.expm1(max(means[0], total.deviation / patients) * self._log_highest_count)
        if not self.model.exposure:
            return mean, 0.0
        return mean, self._log_longest + (means[1] - 1) * _LOG_RANGE / 2

    @property
    def _log_highest_count(self) -> float:
        return math.log1p(max(self.model.highest, 1))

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
        figures = zip(self.model.names, values, errors, estimate.is_swamped, strict=True)
        terms = [Term.withheld(n) if lost else Term.wald(n, v, se) for n, v, se, lost in figures]
        warnings = []
        if lost := [repr(term.term) for term in terms[1:] if term.is_withheld]:
            warnings.append(f"There is no estimate for {', '.join(lost)}: {SWAMPED}")
        is_level = np.array([False, *(c.type == "category" for c in self.model.design.sources)])
        is_extreme = is_level & ~estimate.is_swamped & (np.abs(values) > _EXTREME)
        if self.model.family.is_ratio and is_extreme.any():
            warnings.append(
                f"The ratio for {self.model.names[is_extreme.argmax()]!r} is so far from 1 that "
                "the noise could hide separation. The true one may lie beyond its interval."
            )
        if estimate.clipped > _MANY_CLIPPED:
            warnings.append(
                "Many outcomes lie far from the model and were capped, so the estimates describe "
                "the usual patient, and may differ from those of the pooled rows."
            )
        patients, left_out = counts.values[:_LEFT_OUT].sum(), counts.values[_LEFT_OUT]
        numbers: dict[str, int | None] = dict.fromkeys(("n", "patients"), round(patients))
        capped = "" if self._kind == "logistic" else " Residuals were capped."
        unusable = "missing or impossible" if self._kind == "poisson" else "missing"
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
