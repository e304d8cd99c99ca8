"""Survival under DP: one histogram for the curves and the test, then `NoisedFit`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.estimates import SWAMPED, Estimate
from flower_secure.analyses.noised_fit import NoisedFit
from flower_secure.analyses.query import Parameter, Query
from flower_secure.analyses.survival.follow_up import Figures, FollowUp, Spells
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Indices, Sample
from flower_secure.models.piecewise import Hazards, episodes
from flower_secure.models.survival import (
    Z_95,
    Curve,
    excess_covariance,
    excess_events,
    from_the_end,
    log_rank_p,
)
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.rows import Bins, Rows
from flower_secure.tables.table import Table

BINS = 10
CELLS = 2 * BINS + 1
"""A group's cells: the events in each bin, then the patients censored at each edge."""
CLEAR = 3.0
"""A count stands clear of the noise if it is so many deviations above 0."""
_RENOISINGS = 400
_MOST_INTERVALS = 4
# An interval has its own baseline only if its events are so many times a count's noise.
_EVENTS_AN_INTERVAL = 15
_MOST_HAZARD = 10.0
_TIMES_SHARE, _REPEATED_SHARE = 0.25, 0.01
_INCOMPLETE, _NEGATIVE = -2, -1
# A false alarm would waste the budget: at this many deviations, 3 studies in a million have one.
_SURELY = 4.5
_REMEDY = "give this analysis more of the budget, or run an exact study"


def cells_of(spells: Spells, horizon: float) -> tuple[Indices, Floats]:
    """Give each patient's two cells, and amounts that add up to 1.

    A censored patient is divided between the edges of their bin, and so is at risk for the share
    of it that they were followed. Half would be wrong for whole months on the edges.
    """
    place = np.round(spells.times / horizon * BINS, 9)
    bins = (np.ceil(place).astype(np.intp) - 1).clip(0, BINS - 1)
    followed = np.where(spells.events, 0, place - bins)
    first = spells.groups * CELLS + bins + BINS * ~spells.events
    return np.column_stack([first, first + 1]), np.column_stack([1 - followed, followed])


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """Noised `CELLS` for each group. Negative counts are kept, since raising them would bias."""

    cells: Floats
    deviation: float
    horizon: float

    @property
    def edges(self) -> Floats:
        """The bins' edges, from 0."""
        return self.horizon * np.arange(BINS + 1) / BINS

    def pooled(self) -> "Histogram":
        """Make one group of all."""
        deviation = self.deviation * len(self.cells) ** 0.5
        return Histogram(self.cells.sum(axis=0, keepdims=True), deviation, self.horizon)

    def clear_bins(self, group: int) -> tuple[Floats, Floats]:
        """Give the events and the number at risk, in the bins before the noise swamps that."""
        events, at_risk = _life_table(self.cells[group])
        noise = self.deviation * np.sqrt(2 * np.arange(BINS, 0, -1))
        clear = np.logical_and.accumulate(at_risk > np.maximum(CLEAR * noise, 0.5))
        return events[clear], at_risk[clear]

    def curve(self, group: int) -> Curve:
        """Add the noise's variance, by the delta method, to Greenwood's."""
        cells, (events, at_risk) = self.cells[group], self.clear_bins(group)
        count, factors = len(events), 1 - events / at_risk
        survival = np.cumprod(factors)
        # How each time's survival changes with each bin's hazard, and that with each cell.
        others = np.cumprod(np.where(np.eye(count, dtype=bool), 1, factors), axis=1)
        by_hazard = np.triu(others).T
        in_events, in_risk = (each.T[:count] for each in _life_table(np.eye(CELLS)))
        by_cell = (in_events - (1 - factors)[:, None] * in_risk) / at_risk[:, None]
        hazards = (1 - factors).clip(0, 1)
        variance = by_hazard**2 @ (hazards * (1 - hazards) / at_risk)
        variance += self.deviation**2 * ((by_hazard @ by_cell) ** 2).sum(axis=1)
        half = Z_95 * np.sqrt(variance)
        survival, low, high = (_falling(survival + side * half) for side in (0, -1, 1))
        leaving = np.append(cells[:BINS] + cells[BINS:-1], cells[-1])
        # About half of those counted as censored at an inner edge left before it.
        staying = from_the_end(leaving) - np.pad(cells[BINS + 1 : -1], 1) / 2
        time = self.edges[: count + 1]
        return Curve(
            cells.sum(),
            cells[:BINS].sum(),
            time,
            survival,
            low,
            high,
            np.minimum.accumulate(staying.clip(0))[: count + 1],
            float(np.interp(-0.5, -survival, time)) if survival[-1] <= 0.5 else None,
        )

    def log_rank_p(self, groups: list[int]) -> float | None:
        """Add to the test's variance what further noise of the same size does to its statistic."""
        cells = self.cells[groups]
        # The seed is fixed so that a study that resumes gives the same result.
        noise = np.random.default_rng(0).normal(0, self.deviation, (_RENOISINGS, *cells.shape))
        renoised = excess_events(*_life_table(cells + noise))
        covariance = excess_covariance(*_life_table(cells)) + np.cov(renoised.T)
        return log_rank_p(excess_events(*_life_table(cells)), covariance)


def _life_table(cells: Floats) -> tuple[Floats, Floats]:
    events = cells[..., :BINS]
    return events, from_the_end(events + cells[..., BINS + 1 :])


def _falling(values: Floats) -> Floats:
    """Make a curve start at 1, stay above 0 and never rise, with no bias up or down."""
    from_above, from_below = np.minimum.accumulate(values), np.maximum.accumulate(values[::-1])
    return np.append(1, ((from_above + from_below[::-1]) / 2).clip(0, 1))


class NoisedSurvival:
    """Covariates outside their ranges are not clipped, which would bias, but weighed down."""

    def __init__(self, follow_up: FollowUp, has_ids: bool) -> None:
        self.follow_up, self._terms = follow_up, follow_up.design.names
        rest = 1 - _REPEATED_SHARE * has_ids
        share = _TIMES_SHARE if self._terms else rest
        self._length = len(follow_up.groups) * CELLS + 2
        self._first = [Query("times", {0: share}, self._cells, self._length)]
        self._first += [Query("repeated", {0: _REPEATED_SHARE}, self._repeated, 1)] * has_ids
        terms = len(self._terms)
        parameters = {
            "hazards": Parameter(0, _MOST_HAZARD, (BINS,)),
            "intervals": Parameter(1, _MOST_INTERVALS, is_whole=True),
            "cuts": Parameter(0, BINS, ("intervals",)),
            "size": Parameter(terms + 1, terms + _MOST_INTERVALS, is_whole=True),
        }
        self._fit = NoisedFit(Hazards(), rest - share, self._episodes, parameters, self._fits)
        self.queries = [*self._first, *(self._fit.queries.values() if terms else ())]

    def coordinate(self) -> Coordination[Figures]:
        """Ask for the sums, and work out the figures."""
        times, *repeats = yield [query.ask() for query in self._first]
        groups, deviation = self.follow_up.groups, times.deviation
        if (negative := times.values[_NEGATIVE]) > max(_SURELY * deviation, 0.5):
            count = show_count(negative, 0, deviation)
            raise AnalysisError(f"{count} patients have {self.follow_up.negative_cause}")
        cells = times.values[:_INCOMPLETE].reshape(len(groups), CELLS)
        histogram = Histogram(cells, deviation, self.follow_up.horizon)
        clear = [at for at in range(len(groups)) if len(histogram.clear_bins(at)[0])]
        patients, events = cells.sum(), cells[:, :BINS].sum()
        if not clear or not len(histogram.pooled().clear_bins(0)[0]):
            raise AnalysisError(f"the noise swamps the number of patients at risk: {_REMEDY}")
        if events < max(2 * deviation * (BINS * len(groups)) ** 0.5, 0.5):
            raise AnalysisError(
                f"there are no events ({self.follow_up.event}) up to the horizon, or too few to "
                f"tell from the noise: check positive, {_REMEDY}"
            )
        warnings = []
        terms: list[Estimate] = []
        if lost := [repr(group) for at, group in enumerate(groups) if at not in clear]:
            warnings.append(
                f"The curves and the test leave out {', '.join(lost)}: there are no patients, or "
                "too few to tell from the noise."
            )
        if self._terms:
            terms, warning = yield from self._hazard_ratios(histogram, patients, events)
            warnings += warning
        return Figures(
            {groups[at]: histogram.curve(at) for at in clear},
            histogram.log_rank_p(clear) if len(clear) > 1 else None,
            terms,
            patients,
            events,
            times.values[_INCOMPLETE],
            negative,
            next((r.values[0] for r in repeats if r.values[0] > 3 * r.deviation), 0.0),
            deviation,
            warnings,
        )

    def _cells(self, table: Table) -> Rows:
        spells, faults = self.follow_up.read(table)
        places, amounts = np.full((len(table), 2), -1), np.ones((len(table), 2))
        places[spells.rows], amounts[spells.rows] = cells_of(spells, self.follow_up.horizon)
        places[faults.incomplete, 0] = self._length + _INCOMPLETE
        places[faults.negative, 0] = self._length + _NEGATIVE
        return Bins(places, amounts)

    def _repeated(self, table: Table) -> Rows:
        places = np.full((len(table), 1), -1)
        places[self.follow_up.read(table)[1].repeated] = 0
        return Bins(places)

    def _fits(self, cuts: Floats, size: int, **_: Any) -> bool:
        return size == len(cuts) + len(self._terms) and bool((np.diff(cuts) >= 0).all())

    def _episodes(self, table: Table, hazards: Floats, cuts: Floats, **_: int) -> Sample:
        spells, _faults = self.follow_up.read(table)
        places = np.round(spells.times / self.follow_up.horizon * BINS, 9)
        return episodes(spells, places, hazards, cuts)

    def _hazard_ratios(
        self, histogram: Histogram, patients: float, events: float
    ) -> Coordination[tuple[list[Estimate], list[str]]]:
        """The curves are paid for, so a fit that fails costs only its own figures."""
        pooled = histogram.pooled()
        ended, at_risk = pooled.clear_bins(0)
        ended = ended.clip(pooled.deviation / 2, 0.99 * at_risk)
        count = ended.sum() / (_EVENTS_AN_INTERVAL * histogram.deviation)
        shares = np.linspace(0, 1, 1 + int(np.clip(count, 1, _MOST_INTERVALS)))[1:]
        so_far = np.append(0, ended.cumsum())
        cuts = np.interp(shares * so_far[-1], so_far, np.arange(len(so_far)))
        hazards = np.pad(-np.log1p(-ended / at_risk), (0, BINS - len(ended)))
        start = np.zeros(len(cuts) + len(self._terms))
        information = min(events / patients, 1 - np.exp(-1))
        estimate = yield from self._fit.coordinate(
            patients, start, information, hazards=hazards, intervals=len(cuts), cuts=cuts
        )
        slopes = np.eye(len(start))[len(cuts) :] / self.follow_up.design.spreads[:, None]
        estimate = estimate.in_units(slopes)
        if not estimate.has_settled:
            return list(map(Estimate.withheld, self._terms)), [
                "There are no hazard ratios: the fit did not converge, as with too few patients "
                "for this ε, separation, or a schema whose centres and spreads are far off."
            ]
        errors = np.sqrt(np.diag(estimate.covariance))
        figures = zip(self._terms, estimate.coefficients, errors, estimate.is_swamped, strict=True)
        terms = [
            Estimate.withheld(n) if lost else Estimate.wald(n, v, se) for n, v, se, lost in figures
        ]
        names = ", ".join(repr(term.term) for term in terms if term.is_withheld)
        return terms, [f"There is no hazard ratio for {names}: {SWAMPED}"] * bool(names)
