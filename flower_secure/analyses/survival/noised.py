"""Survival under DP: a histogram to place the bins, one for the curves, then `NoisedFit`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination, together
from flower_secure.analyses.noised_fit import NoisedFit, offered
from flower_secure.analyses.query import Parameter, Query
from flower_secure.analyses.regression.weighting import SHARE, Propensity, Weighting
from flower_secure.analyses.survival.follow_up import FAULTS, FollowUp, Spells
from flower_secure.analyses.survival.model import Figures, Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models.design import Floats, Indices, Sample
from flower_secure.models.families import Poisson
from flower_secure.models.piecewise import episodes
from flower_secure.models.survival import (
    Z_95,
    Curve,
    excess_covariance,
    excess_events,
    from_the_end,
    incidence,
    log_rank_p,
)
from flower_secure.models.time_grid import SHORTEST, tied
from flower_secure.sums.bounded.rows import Bins, Rows, symmetric_length
from flower_secure.tables.table import Table

BINS = 10
CELLS = 2 * BINS + 1
"""A group's cells: the events in each bin, then the patients censored at each edge.

Competing events, if the plan has any, follow in `BINS` more.
"""
CLEAR = 3.0
"""A count stands clear of the noise if it is so many deviations above 0."""
_RENOISINGS, _NUDGE = 400, 1e-3
_MOST_INTERVALS = 4
# An interval has its own baseline only if its events are so many times a count's noise.
_EVENTS_AN_INTERVAL = 15
_MOST_HAZARD = 10.0
_SPAN_SHARE, _TIMES_SHARE, _UNMODELLED_SHARE = 0.05, 0.22, 0.01
# The rough histogram's bins end at these times a power of ten. A count there is sure at this many
# deviations, which one empty bin in 30,000 reaches.
_ROUND, _SURE = (1, 1.5, 2, 3, 4, 5, 7), 4.0
# Bins are of equal length, unless one of them would then lose this share of the patients.
_CROWDED = 0.3
# Within a bin, the order of events and losses is unknown. That can shift the curve by about half
# the product of their shares of the patients, and the median by a part of the curve's fall.
_MOST_MIXED, _MOST_FALL = 0.05, 0.35
# A curve ends before a bin in which that product, of shares of those at risk, is larger than this.
_MOST_MIXED_AT_RISK = 0.2
_REMEDY = "give this analysis more of the budget, or run an exact study"


def rough_ends(horizon: float) -> Floats:
    """List round times, about half an octave apart, and the horizon."""
    ends = tied(np.outer(SHORTEST * 10.0 ** np.arange(21), _ROUND).ravel())
    return np.append(ends[ends < horizon], horizon)


def place_edges(ends: Floats, counts: Floats, deviation: float) -> Floats:
    """Choose the bins' edges from noised counts of those who leave by each of `ends`.

    The last is where the patients can no longer be told from the noise, or else the horizon.
    """
    is_sure = counts > max(_SURE * deviation, 0.5)
    sure, last = np.flatnonzero(is_sure), len(ends) - 1
    if sure.any():
        is_likely = counts[sure[-1] + 1 :] > max(2 * deviation, 0.5)
        last = sure[-1] + np.logical_and.accumulate(is_likely).sum()
    equal = tied(ends[last] * np.arange(BINS + 1) / BINS)
    # Most of the horizon's bin may be patients who are followed beyond it.
    leaving = np.where(counts > 2 * deviation, counts, 0)[: last + 1]
    patients, leaving[len(ends) - 1 :] = leaving.sum(), 0
    gone = np.append(0, ends[: last + 1]), np.append(0, leaving.cumsum())
    if not sure.any() or np.diff(np.interp(equal, *gone)).max() < _CROWDED * patients:
        return equal
    edges = np.union1d(gone[0], equal)
    while len(edges) > BINS + 1:
        # Join the two neighbours with the least patients, hazard of leaving and time.
        shares = np.interp(edges, *gone) / patients
        sizes = shares - np.log(1.05 - shares) / 4 + edges / edges[-1] / 4
        edges = np.delete(edges, 1 + np.argmin(sizes[2:] - sizes[:-2]))
    return edges


def with_edges_at(edges: Floats, chosen: Floats) -> Floats:
    """Put each chosen time that is before the last edge in place of the nearest inner one."""
    chosen = chosen[chosen < edges[-1]]
    inner = np.setdiff1d(edges[1:-1], chosen)
    for time in np.setdiff1d(chosen, edges):
        inner = np.delete(inner, np.abs(inner - time).argmin())
    return np.sort(np.concatenate([edges[[0, -1]], inner, chosen]))


def in_bins(spells: Spells, edges: Floats) -> tuple[Spells, Floats]:
    """End follow-up at the last edge, and give each patient's time in bins."""
    places = np.round(np.interp(spells.times, edges, np.arange(BINS + 1)), 9)
    is_within = spells.times <= edges[-1]
    ends = {"outcome": spells.outcome * is_within, "rivals": spells.rivals & is_within}
    return replace(spells, **ends), places


def cells_of(spells: Spells, place: Floats, width: int) -> tuple[Indices, Floats]:
    """Give each patient's two cells, and amounts that add up to 1.

    A censored patient is divided between the edges of their bin, and so is at risk for the share
    of it that they were followed. Half would be wrong for whole months on the edges.
    """
    bins = (np.ceil(place).astype(np.intp) - 1).clip(0, BINS - 1)
    followed = np.where(spells.events | spells.rivals, 0, place - bins)
    first = spells.groups * width + bins + np.where(spells.rivals, CELLS, BINS * ~spells.events)
    return np.column_stack([first, first + 1]), np.column_stack([1 - followed, followed])


@dataclass(frozen=True, eq=False, repr=False)
class Histogram:
    """Noised `CELLS` for each group. Negative counts are kept, since raising them would bias."""

    cells: Floats
    deviation: float
    edges: Floats

    @property
    def is_too_coarse(self) -> bool:
        """Tell whether, beyond the noise, some group has many events and many losses in one bin."""
        cells = self.cells[self.cells.sum(axis=1) > 0]
        events, lost = cells[:, :BINS] + _rivals(cells), _losses(cells)
        mixed = (events - CLEAR * self.deviation).clip(0) * (lost - CLEAR * self.deviation).clip(0)
        return bool((mixed > _MOST_MIXED * cells.sum(axis=1, keepdims=True) ** 2).any())

    def pooled(self) -> "Histogram":
        """Make one group of all."""
        deviation = self.deviation * len(self.cells) ** 0.5
        return Histogram(self.cells.sum(axis=0, keepdims=True), deviation, self.edges)

    def clear_bins(self, group: int) -> tuple[Floats, Floats]:
        """Give the events and the number at risk, in the bins before the noise swamps that."""
        events, at_risk = _life_table(self.cells[group])
        noise = self.deviation * np.sqrt(2 * np.arange(BINS, 0, -1))
        clear = np.logical_and.accumulate(at_risk > np.maximum(CLEAR * noise, 0.5))
        return events[clear], at_risk[clear]

    def curve(self, group: int) -> Curve:
        """Estimate one group's curve, as far as its bins are clear and fine enough."""
        cells, (events, at_risk) = self.cells[group], self.clear_bins(group)
        mixed = (cells[:BINS] + _rivals(cells)) * _losses(cells)
        is_fine = mixed[: len(events)] <= _MOST_MIXED_AT_RISK * at_risk**2
        count = 1 + int(np.logical_and.accumulate(is_fine[1:]).sum())
        if len(cells) > CELLS:
            survival, variance = (each[:count] for each in self._aalen_johansen(cells))
        else:
            survival, variance = self._kaplan_meier(events[:count], at_risk[:count])
        half = Z_95 * np.sqrt(variance)
        survival, low, high = (_falling(survival + side * half) for side in (0, -1, 1))
        leaving = cells[BINS:CELLS] + np.append(cells[:BINS] + _rivals(cells), 0)
        # About half of those counted as censored at an inner edge left before it.
        staying = from_the_end(leaving) - np.pad(cells[BINS + 1 : CELLS - 1], 1) / 2
        time = self.edges[: count + 1]
        median = float(np.interp(-0.5, -survival, time)) if survival[-1] <= 0.5 else None
        if median is not None and -np.diff(survival)[np.argmax(survival[1:] <= 0.5)] > _MOST_FALL:
            median = np.nan
        return Curve(
            cells.sum(),
            cells[:BINS].sum(),
            time,
            survival,
            low,
            high,
            np.minimum.accumulate(staying.clip(0))[: count + 1],
            median,
        )

    def log_rank_p(self, groups: list[int]) -> float | None:
        """Add to the test's variance what further noise of the same size does to its statistic."""
        cells = self.cells[groups]
        # The seed is fixed so that a study that resumes gives the same result.
        noise = np.random.default_rng(0).normal(0, self.deviation, (_RENOISINGS, *cells.shape))
        renoised = excess_events(*_life_table(cells + noise))
        covariance = excess_covariance(*_life_table(cells)) + np.cov(renoised.T)
        return log_rank_p(excess_events(*_life_table(cells)), covariance)

    def _kaplan_meier(self, events: Floats, at_risk: Floats) -> tuple[Floats, Floats]:
        """Add the noise's variance, by the delta method, to Greenwood's."""
        factors, count = 1 - events / at_risk, len(events)
        # How each time's survival changes with each bin's hazard, and that with each cell.
        others = np.cumprod(np.where(np.eye(count, dtype=bool), 1, factors), axis=1)
        by_hazard = np.triu(others).T
        in_events, in_risk = (each.T[:count] for each in _life_table(np.eye(CELLS)))
        by_cell = (in_events - (1 - factors)[:, None] * in_risk) / at_risk[:, None]
        hazards = (1 - factors).clip(0, 1)
        variance = by_hazard**2 @ (hazards * (1 - hazards) / at_risk)
        variance += self.deviation**2 * ((by_hazard @ by_cell) ** 2).sum(axis=1)
        return np.asarray(np.cumprod(factors)), variance

    def _aalen_johansen(self, cells: Floats) -> tuple[Floats, Floats]:
        """Give one less the incidence. A cell's variance is its count, and the noise's."""
        nudged = cells + _NUDGE * np.eye(len(cells) + 1, len(cells), -1)
        (events, at_risk), rivals = _life_table(nudged), _rivals(nudged)
        curves = incidence(events, rivals, at_risk + rivals / 2)
        slopes = (curves[1:] - curves[0]) / _NUDGE
        return 1 - curves[0], (cells.clip(0) + self.deviation**2) @ slopes**2


def _life_table(cells: Floats) -> tuple[Floats, Floats]:
    """One with a competing event is at risk for half of their last bin."""
    events, rivals = cells[..., :BINS], _rivals(cells)
    return events, from_the_end(events + rivals + cells[..., BINS + 1 : CELLS]) - rivals / 2


def _rivals(cells: Floats) -> Floats:
    return cells[..., CELLS:] if cells.shape[-1] > CELLS else np.zeros_like(cells[..., :BINS])


def _losses(cells: Floats) -> Floats:
    """Add up those censored at either edge of each bin, but for the last edge."""
    losses = cells[..., BINS : CELLS - 1].copy()
    losses[..., :-1] += cells[..., BINS + 1 : CELLS - 1]
    return losses


def _falling(values: Floats) -> Floats:
    """Make a curve start at 1, stay above 0 and never rise, with no bias up or down."""
    from_above, from_below = np.minimum.accumulate(values), np.maximum.accumulate(values[::-1])
    return np.append(1, ((from_above + from_below[::-1]) / 2).clip(0, 1))


def _are_edges(edges: Floats) -> bool:
    return bool(edges[0] == 0 and (np.diff(edges) >= 1e-12).all())


class NoisedSurvival:
    """Covariates outside their ranges are used as they are, as in an exact study."""

    def __init__(self, follow_up: FollowUp, models: Sequence[Model]) -> None:
        self.follow_up, self._models, self._ends = follow_up, models, rough_ends(follow_up.horizon)
        self._weighting = models[0].weighting if models else None
        self._width, whole = (
            CELLS + BINS * bool(follow_up.competing),
            1 - SHARE * bool(self._weighting),
        )
        rest = 1 - _SPAN_SHARE - _UNMODELLED_SHARE * bool(models)
        share = _TIMES_SHARE if models else rest
        self._first = [Query("span", {0: whole * _SPAN_SHARE}, self._rough, len(self._ends))]
        if models:
            shares = {0: whole * _UNMODELLED_SHARE}
            self._first.append(Query("unmodelled", shares, self._unmodelled, 1))
        edges = {"edges": Parameter(0, follow_up.horizon, (BINS + 1,))}
        length, shares = len(follow_up.groups) * self._width + FAULTS, {1: whole * share}
        products = sum(2 * symmetric_length(len(model.design) + 1) for model in models)
        self.most_values = max(length + len(self._ends), products)
        self._times = Query("times", shares, self._cells, length, 1, edges, check=_are_edges)
        self._fits = [PiecewiseFit(m, whole * (rest - share) / len(models)) for m in models]
        self.queries = [*self._first, self._times]
        self.queries += [query for each in self._fits for query in each.fit.queries.values()]

    def coordinate(self) -> Coordination[Figures]:
        """Ask for the sums, and work out the figures."""
        courses: list[Coordination[Any]] = [self._curves()]
        courses += [self._weighting.coordinate()] if self._weighting else []
        found: Any = yield from together(*courses, vital=2)
        (figures, histogram), propensity = found[0], found[1] if self._weighting else None
        is_clear = figures.unmodelled > CLEAR * figures.unmodelled_deviation
        kept = max(1 - is_clear * figures.unmodelled / figures.patients, 0.01)
        sizes = kept * figures.patients, kept * figures.events
        fits = yield from together(
            *(f.coordinate(histogram, *sizes, propensity) for f in self._fits)
        )
        whole: Figures = replace(figures, fits=fits, propensity=propensity)
        return whole

    def _curves(self) -> Coordination[tuple[Figures, Histogram]]:
        rough, *lacking = yield [query.ask() for query in self._first]
        edges = with_edges_at(
            place_edges(self._ends, rough.values, rough.deviation), self.follow_up.at
        )
        (times,) = yield [self._times.ask(edges=edges)]
        groups, deviation = self.follow_up.groups, times.deviation
        self.follow_up.require_no_faults(faults := times.values[-FAULTS:], deviation)
        cells = times.values[:-FAULTS].reshape(len(groups), -1)
        histogram = Histogram(cells, deviation, edges)
        clear = [at for at in range(len(groups)) if len(histogram.clear_bins(at)[0])]
        patients, events = cells.sum(), cells[:, :BINS].sum()
        if not clear or not len(histogram.pooled().clear_bins(0)[0]):
            raise AnalysisError(f"the noise swamps the number of patients at risk: {_REMEDY}")
        if events < max(2 * deviation * (BINS * len(groups)) ** 0.5, 0.5):
            raise AnalysisError(
                f"there are no events ({self.follow_up.event}) up to the horizon, or too few to "
                f"tell from the noise: check positive, {_REMEDY}"
            )
        if histogram.is_too_coarse:
            raise AnalysisError(
                f"too many events and losses fall in one of the {BINS} time bins for a curve "
                f"without bias: choose an earlier horizon, {_REMEDY}"
            )
        warnings = []
        if lost := [repr(group) for at, group in enumerate(groups) if at not in clear]:
            warnings.append(
                f"The curves and the test leave out {', '.join(lost)}: there are no patients, or "
                "too few to tell from the noise."
            )
        curves = {groups[at]: histogram.curve(at) for at in clear}
        figures = Figures(
            curves,
            histogram.log_rank_p(clear) if len(clear) > 1 else None,
            patients,
            events,
            faults[0],
            min(curve.time[-1] for curve in curves.values()),
            edges[-1],
            warnings,
            lacking[0].values[0] if lacking else 0.0,
            deviation,
            lacking[0].deviation if lacking else 0.0,
        )
        return figures, histogram

    def _rough(self, table: Table) -> Rows:
        spells, places = self.follow_up.read(table)[0], np.full((len(table), 1), -1)
        places[spells.rows, 0] = np.searchsorted(self._ends, spells.times)
        return Bins(places)

    def _unmodelled(self, table: Table) -> Rows:
        places = np.full((len(table), 1), -1)
        places[self.follow_up.read(table)[0].rows] = 0
        places[self._models[0].rows(table)] = -1
        return Bins(places)

    def _cells(self, table: Table, edges: Floats) -> Rows:
        """A patient with a fault adds only to its count, which follows the groups' cells."""
        spells, faults = self.follow_up.read(table)
        places, amounts = np.full((len(table), 2), -1), np.ones((len(table), 2))
        places[:, 0] = np.where(faults < 0, -1, len(self.follow_up.groups) * self._width + faults)
        places[spells.rows], amounts[spells.rows] = cells_of(*in_bins(spells, edges), self._width)
        return Bins(places, amounts)


class PiecewiseFit:
    """One model's hazard ratios, for `share` of the analysis's budget."""

    def __init__(self, model: Model, share: float) -> None:
        self.model, terms = model, len(model.design)
        parameters = {
            **model.parameters,
            "hazards": Parameter(0, _MOST_HAZARD, (BINS,)),
            "intervals": Parameter(1, _MOST_INTERVALS, is_whole=True),
            "cuts": Parameter(0, BINS, ("intervals",)),
            "size": Parameter(terms + 1, terms + _MOST_INTERVALS, is_whole=True),
            "edges": Parameter(0, model.follow_up.horizon, (BINS + 1,)),
        }
        keys = parameters, self._fits, max(2, model.first_step), model.name
        self.fit = NoisedFit(Poisson(), share, self._episodes, *keys)

    def _fits(self, cuts: Floats, size: int, edges: Floats, **_: Any) -> bool:
        is_ordered = _are_edges(edges) and bool((np.diff(cuts) >= 0).all())
        return size == len(cuts) + len(self.model.design) and is_ordered

    def _episodes(
        self, table: Table, hazards: Floats, cuts: Floats, edges: Floats, **given: Any
    ) -> Sample:
        return episodes(*in_bins(self.model.spells(table, **given), edges), hazards, cuts)

    def coordinate(
        self, histogram: Histogram, patients: float, events: float, propensity: Propensity | None
    ) -> Coordination[Fit]:
        """The curves are paid for, so a fit that fails costs only its own figures."""
        design = self.model.design
        pooled = histogram.pooled()
        ended, at_risk = pooled.clear_bins(0)
        ended = ended.clip(pooled.deviation / 2, 0.99 * at_risk)
        count = ended.sum() / (_EVENTS_AN_INTERVAL * histogram.deviation)
        shares = np.linspace(0, 1, 1 + int(np.clip(count, 1, _MOST_INTERVALS)))[1:]
        so_far = np.append(0, ended.cumsum())
        cuts = np.interp(shares * so_far[-1], so_far, np.arange(len(so_far)))
        hazards = np.pad(-np.log1p(-ended / at_risk), (0, BINS - len(ended)))
        start = np.zeros(len(cuts) + len(design))
        information = events / patients
        estimate = yield from self.fit.coordinate(
            design,
            start,
            patients,
            information,
            information**0.5,
            hazards=hazards,
            intervals=len(cuts),
            cuts=cuts,
            edges=histogram.edges,
            **(propensity.given if propensity else {}),
        )
        slopes = design.to_own_units() @ np.eye(len(start))[len(cuts) :]
        found, warnings = offered(estimate.in_units(slopes), design, Poisson())
        widening = Weighting.widening(propensity, estimate.noise_ratio) if propensity else 1
        return Fit(replace(found, covariance=widening * found.covariance), warnings)
