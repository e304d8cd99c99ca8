"""Survival without noise: totals, counts over time, and what of them a reader may see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from flower_secure.analyses.analysis import Coordination, together
from flower_secure.analyses.disclosure import is_small
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.survival.cox import ExactCox, Grid, is_grid, require_enough
from flower_secure.analyses.survival.follow_up import FAULTS, FollowUp
from flower_secure.analyses.survival.model import Figures, Fit, Model
from flower_secure.errors import AnalysisError
from flower_secure.models import time_grid
from flower_secure.models.design import Floats, Marks
from flower_secure.models.survival import (
    Curve,
    aalen_johansen,
    excess_covariance,
    excess_events,
    from_the_end,
    kaplan_meier,
    log_rank_p,
    median_time,
    restricted_mean,
)
from flower_secure.sums.bounded.rows import Total
from flower_secure.tables.table import Table

# Event times that are told apart, and the most of them times the groups or the terms.
_MOST_TIMES, _MOST_CELLS = 4000, 500_000
# A bin's events are tied if the variance of their times, relative to its start, is under this.
_TIED = 1e-15


class ExactSurvival:
    """Each sum is asked for only if those before it show that enough patients are in it."""

    def __init__(self, follow_up: FollowUp, models: Sequence[Model]) -> None:
        self.follow_up, self._coarse = follow_up, time_grid.coarse_starts(follow_up.horizon)
        groups, strata = len(follow_up.groups), follow_up.strata_count
        terms = max((len(model.design) for model in models), default=0)
        # Censored, ended in the event, and ended in a competing one.
        self._kinds = kinds = 2 + bool(follow_up.competing)
        width = max(groups, terms, strata * max(terms, 10))
        self._most_times = min(_MOST_TIMES, _MOST_CELLS // width)
        shown = time_grid.MOST_ROUND_TIMES + len(follow_up.at)
        most = 2 * (self._most_times + shown) + 1

        def grid(most: int) -> dict[str, Parameter]:
            starts = Parameter(0, follow_up.horizon, ("bins",))
            return {"bins": Parameter(1, most, is_whole=True), "starts": starts}

        length = FAULTS + 2 * (groups + 1) + len(self._coarse)
        self._counts = Query("counts", [0], self._count, length)
        self._fine = Query(
            "fine times",
            [1],
            lambda table, bins, starts: Total(self._leaving(table, starts)),
            lambda bins, starts: kinds * bins,
            parameters=grid(time_grid.MOST_FINE_BINS),
            check=is_grid,
        )
        self._times = Query(
            "times",
            [2],
            self._by_group,
            lambda bins, starts: kinds * groups * bins,
            parameters=grid(most),
            check=is_grid,
        )
        self._offsets = Query(
            "offsets",
            [2],
            self._offsets_in_bins,
            lambda bins, starts: 2 * bins,
            parameters=grid(most),
            is_wide=True,
            check=is_grid,
        )
        self._fits = [ExactCox(model, most, self._most_times + 2 * shown + 1) for model in models]
        self.queries = [self._counts, self._fine, self._times, self._offsets]
        self.queries += [query for fit in self._fits for query in fit.queries]
        sizes = [kinds * time_grid.MOST_FINE_BINS, (kinds * groups + 4) * most]
        self.most_values = max(*sizes, sum(fit.most_values for fit in self._fits))

    def coordinate(self) -> Coordination[Figures]:
        """Ask for the sums, and work out the figures."""
        grid = Grid()
        if not self._fits:
            return (yield from self._curves(grid))[0]
        courses: list[Coordination[Any]] = [self._curves(grid), self._models(grid)]
        found: Any = yield from together(*courses, vital=2)
        (figures, tallies), (propensity, (fit, *others)) = found
        unmodelled = figures.patients - fit.tallies[0].sum()
        fits = [self._without_close_counts(fit, tallies), *others]
        whole: Figures = replace(figures, fits=fits, propensity=propensity, unmodelled=unmodelled)
        return whole

    def _models(self, grid: Grid) -> Coordination[Any]:
        weighting = self._fits[0].model.weighting
        propensity = (yield from weighting.coordinate()) if weighting else None
        fits = yield from together(*(fit.coordinate(grid, propensity) for fit in self._fits))
        return propensity, fits

    def _without_close_counts(self, fit: Fit, curves: Floats) -> Fit:
        """Drop the model's counts if they give a small one, alone or taken from the curves'."""
        by, levels = self.follow_up.by, self._fits[0].model.covariates.levels
        shared = fit.tallies[[0, *(at for at, (c, _) in enumerate(levels, 1) if c == by)]]
        counts = np.concatenate([curves, shared, curves[: len(shared)] - shared]).ravel()
        is_close = any(is_small(count, self.follow_up.min_cell) for count in counts)
        return replace(fit, tallies=fit.tallies[:0]) if is_close else fit

    def _curves(self, grid: Grid) -> Coordination[tuple[Figures, Floats]]:
        """Also give the patients without and with the event, in all and then in each group."""
        follow_up, groups, least = self.follow_up, self.follow_up.groups, self.follow_up.min_cell
        (counts,) = yield [self._counts.ask()]
        faults, tallies, coarse = np.split(np.rint(counts.values), [FAULTS, -len(self._coarse)])
        follow_up.require_no_faults(faults)
        tallies = tallies.reshape(-1, 2)
        self._require_enough(tallies)

        fine = time_grid.fine_starts(self._coarse, coarse)
        (pooled,) = yield [self._fine.ask(bins=len(fine), starts=fine)]
        censored, *causes = np.rint(pooled.values).reshape(self._kinds, -1)
        starts, shown = self._final_starts(fine, censored, ended := np.sum(causes, axis=0))
        grid.starts = starts
        asks = [each.ask(bins=len(starts), starts=starts) for each in (self._times, self._offsets)]
        times, offsets = yield asks
        cells = np.rint(times.values).reshape(len(groups), self._kinds, -1)
        events, leaving = cells[:, 1], cells.sum(axis=1)
        means, squares = offsets.values.reshape(2, -1) / events.sum(axis=0).clip(1)
        event_times = time_grid.tied(starts + means * starts.clip(time_grid.SHORTEST))
        grid.is_tied = (squares - means**2 < _TIED) * 1.0

        by_group, warnings = tallies[1:], []
        present = np.flatnonzero(by_group.sum(axis=1)).tolist()
        tables = [
            LifeTable(starts, leaving[at] - events[at], events[at], shown, least, *cells[at, 2:])
            for at in present
        ]
        with_curves = [each.can_show for each in tables if each.can_show.any()]
        common = shown[np.all(with_curves, axis=0)] if with_curves else shown[:0]
        compared_at, curves = float(common.max(initial=0)), {}
        for at, table in zip(present, tables, strict=True):
            curve = table.curve(event_times, compared_at, follow_up.at.tolist())
            is_hidden = any(is_small(count, least) for count in by_group[at])
            curves[groups[at]] = replace(
                curve, patients=by_group[at].sum(), events=np.nan if is_hidden else by_group[at, 1]
            )
        # The test's statistic would give a hidden count of events away.
        tested = [at for at in present if not is_small(by_group[at, 1], least)]
        if few := [repr(groups[at]) for at in present if at not in tested]:
            warnings.append(
                f"The curves, medians and test leave out {', '.join(few)}: they would give away a "
                f"count of fewer than {least} events."
            )
        life = events[tested], from_the_end(leaving[tested])
        # Kaplan-Meier's method in reverse: censoring is the event.
        followed = median_time(fine, kaplan_meier(censored, from_the_end(censored + ended))[0])
        is_known = censored.sum() >= least and not follow_up.entry
        figures = Figures(
            curves,
            log_rank_p(excess_events(*life), excess_covariance(*life)),
            tallies[0].sum(),
            tallies[0, 1],
            faults[0],
            compared_at,
            follow_up.horizon,
            warnings,
            followed=followed if followed and is_known else np.nan,
        )
        return figures, tallies

    def _final_starts(
        self, fine: Floats, censored: Floats, events: Floats
    ) -> tuple[Floats, Floats]:
        """Give the last histogram's starts, and the times to show, each in a bin of its own."""
        span = fine[from_the_end(censored + events) >= self.follow_up.min_cell][-1]
        shown = np.union1d(time_grid.round_times(span, self.follow_up.horizon), self.follow_up.at)
        starts = time_grid.event_starts(fine, censored, events, self._most_times)
        return np.unique(np.concatenate([starts, shown, np.nextafter(shown[:-1], np.inf)])), shown

    def _count(self, table: Table) -> Total:
        spells, faults = self.follow_up.read(table)
        counts: list[Any] = [
            np.bincount(faults[faults >= 0], minlength=FAULTS),
            spells.tally(spells.groups >= 0),
            *(spells.tally(spells.groups == at) for at in range(len(self.follow_up.groups))),
            self._leaving(table, self._coarse).reshape(self._kinds, -1).sum(axis=0),
        ]
        return Total(np.concatenate(counts, dtype=float))

    def _leaving(self, table: Table, starts: Floats) -> Floats:
        """Count the spells by how they end, and in which bin."""
        spells, bins = self.follow_up.read(table)[0], len(starts)
        places = (spells.events + 2 * spells.rivals) * bins + time_grid.bins_of(
            starts, spells.times
        )
        return np.bincount(places, minlength=self._kinds * bins).astype(float)

    def _by_group(self, table: Table, bins: int, starts: Floats) -> Total:
        """Count by group too, and take those who enter late from the censored."""
        spells, places = self.follow_up.read(table)[0].binned(starts)
        places = places + bins * (self._kinds * spells.groups + spells.events + 2 * spells.rivals)
        length = self._kinds * len(self.follow_up.groups) * bins
        return Total(np.bincount(places, spells.weights, length).astype(float))

    def _offsets_in_bins(self, table: Table, bins: int, starts: Floats) -> Total:
        """Sum how far past its bin's start each event is, as a share of that, and the square."""
        spells = self.follow_up.read(table)[0]
        times = spells.times[spells.events]
        places = time_grid.bins_of(starts, times)
        offsets = (times - starts[places]) / starts[places].clip(time_grid.SHORTEST)
        totals = [np.bincount(places, offsets**power, bins) for power in (1, 2)]
        return wide_total(np.concatenate(totals, dtype=float))

    def _require_enough(self, tallies: Floats) -> None:
        least = self.follow_up.min_cell
        require_enough(self.follow_up, *tallies[0])
        for group, size in zip(self.follow_up.groups, tallies[1:].sum(axis=1), strict=True):
            if is_small(size, least):
                raise AnalysisError(
                    f"the group {group!r} has fewer than {least} patients, too few for a curve: "
                    "merge it with another, or leave it out with include"
                )


@dataclass(frozen=True, eq=False, repr=False)
class LifeTable:
    """One group's counts by bin, and the round `times` at which its curve might be shown.

    A reader gets the events between two times from the curve's fall, and then those censored from
    the numbers at risk. So neither count may be from 1 to `least` − 1. The censored include
    `rivals`, who had a competing event.
    """

    starts: Floats
    censored: Floats
    events: Floats
    times: Floats
    least: int
    rivals: Floats | None = None

    @cached_property
    def can_show(self) -> Marks:
        """Mark the times with enough at risk, and no few events before or after, nor survivors."""
        so_far, at_risk = self.events.cumsum()[self._bins], self._at_risk[self._bins]
        counts = so_far, self.events.sum() - so_far, at_risk - self.events[self._bins]
        has_few = [self._any_small(*each) for each in np.transpose(counts)]
        return np.asarray((at_risk >= self.least) & ~np.array(has_few) & self._is_sound[self._bins])

    def curve(self, event_times: Floats, compared_at: float, chosen: Sequence[float] = ()) -> Curve:
        """Estimate on all the bins, and show what may be: first `chosen`, then `compared_at`."""
        so_far, possible = self.events.cumsum(), self.times[self.can_show].tolist()
        kept: list[int] = []
        first = [time for time in (*chosen, compared_at) if time in possible]
        for at in time_grid.bins_of(self.starts, np.array([*first, *possible])).tolist():
            if at not in kept and not self._any_small(*np.abs(so_far[kept] - so_far[at])):
                kept = sorted([*kept, at])
        if self.rivals is None:
            bands = kaplan_meier(self.events, self._at_risk)
        else:
            bands = aalen_johansen(self.events, self.rivals, self._at_risk)
        has_few = self._any_small(so_far[-1])
        is_lost = has_few or not self._is_sound[self._at_risk >= self.least].all()
        median, low, high = (np.nan if is_lost else median_time(event_times, b) for b in bands)
        has_mean = compared_at in possible and self.rivals is None
        mean = restricted_mean(event_times, self.events, self._at_risk, compared_at)
        at_start = np.nan if self._any_small(self._at_risk[0]) else self._at_risk[0]
        shares = [np.append(1, each[kept]) for each in bands]
        return Curve(
            self._at_risk[0],
            np.nan if has_few or self._any_small(self.censored.sum()) else so_far[-1],
            np.append(0, self.starts[kept]),
            shares[0],
            shares[1],
            shares[2],
            np.array([at_start, *self._numbers_at_risk(kept)]),
            median,
            (low, high),
            mean if has_mean else (np.nan, np.nan),
        )

    def _numbers_at_risk(self, kept: list[int]) -> list[float]:
        """Give NaN where few were censored since the last number, or are later."""
        numbers, last, previous, ended_at_last = [], 0, -1, 0.0
        for at in kept:
            lost, later = self.censored[last:at].sum(), self.censored[at:].sum()
            # Where the total of events is hidden, nothing tells how many are censored later.
            counts = [lost, later * (not self._any_small(self.censored.sum()))]
            if not lost:
                # The curve then tells apart the events at either time from those between.
                counts += [ended_at_last, self.events[previous + 1 : at].sum(), self.events[at]]
            is_hidden, previous = self._any_small(*counts), at
            numbers.append(np.nan if is_hidden else self._at_risk[at])
            if not is_hidden:
                last, ended_at_last = at, self.events[at]
        return numbers

    @cached_property
    def _is_sound(self) -> Marks:
        """Mark the bins before any event among few. With late entry, that may be an early one."""
        return np.logical_and.accumulate((self.events == 0) | (self._at_risk >= self.least))

    @cached_property
    def _at_risk(self) -> Floats:
        return from_the_end(self.events + self.censored)

    @cached_property
    def _bins(self) -> np.typing.NDArray[np.integer]:
        return time_grid.bins_of(self.starts, self.times)

    def _any_small(self, *counts: float) -> bool:
        return any(is_small(count, self.least) for count in counts)
