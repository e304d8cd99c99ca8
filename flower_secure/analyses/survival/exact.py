"""Survival without noise: totals, counts over time, and what of them a reader may see."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.disclosure import is_small, require_patients, require_room_for_terms
from flower_secure.analyses.estimates import Estimate
from flower_secure.analyses.query import Parameter, Query, wide_total
from flower_secure.analyses.survival.cox import ExactCox, is_grid
from flower_secure.analyses.survival.follow_up import FAULTS, Figures, FollowUp, Spells
from flower_secure.errors import AnalysisError
from flower_secure.models import time_grid
from flower_secure.models.design import Contrasts, Floats, Marks
from flower_secure.models.survival import (
    Curve,
    excess_covariance,
    excess_events,
    from_the_end,
    kaplan_meier,
    log_rank_p,
    median_time,
)
from flower_secure.sums.bounded.rows import Total
from flower_secure.tables.table import Table

# Event times that are told apart, and the most of them times the groups or the terms.
_MOST_TIMES, _MOST_CELLS = 4000, 500_000
# A bin's events are tied if the variance of their times, relative to its start, is under this.
_TIED = 1e-15


class ExactSurvival:
    """Each sum is asked for only if those before it show that enough patients are in it."""

    def __init__(self, follow_up: FollowUp, by_site: bool) -> None:
        self.follow_up, self._coarse = follow_up, time_grid.coarse_starts(follow_up.horizon)
        groups, terms = len(follow_up.groups), len(follow_up.design)
        self._most_times = min(_MOST_TIMES, _MOST_CELLS // max(groups, terms))
        most = 2 * (self._most_times + time_grid.MOST_ROUND_TIMES) + 1

        def grid(most: int) -> dict[str, Parameter]:
            starts = Parameter(0, follow_up.horizon, ("bins",))
            return {"bins": Parameter(1, most, is_whole=True), "starts": starts}

        tallies = groups + 1 + len(follow_up.covariates.levels)
        self._counts = Query("counts", [0], self._count, FAULTS + 2 * tallies + len(self._coarse))
        self._fine = Query(
            "fine times",
            [1],
            lambda table, bins, starts: Total(_histogram(follow_up.everyone(table), starts)),
            lambda bins, starts: 2 * bins,
            parameters=grid(time_grid.MOST_FINE_BINS),
            check=is_grid,
        )
        self._times = Query(
            "times",
            [2],
            self._by_group,
            lambda bins, starts: 2 * (groups + 1) * bins,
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
        most_risk_sets = self._most_times + 2 * time_grid.MOST_ROUND_TIMES + 1
        self.fit = ExactCox(follow_up, most_risk_sets, by_site) if terms else None
        self.queries = [self._counts, self._fine, self._times, self._offsets]
        self.queries += self.fit.queries if self.fit else []
        sizes = [2 * time_grid.MOST_FINE_BINS, 2 * (groups + 2) * most]
        self.most_values = max(*sizes, self.fit.most_values if self.fit else 0)

    def coordinate(self) -> Coordination[Figures]:
        """Ask for the sums, and work out the figures."""
        follow_up, fit = self.follow_up, self.fit
        groups, least = follow_up.groups, follow_up.min_cell
        (counts,) = yield [self._counts.ask()]
        faults, tallies, coarse = np.split(np.rint(counts.values), [FAULTS, -len(self._coarse)])
        follow_up.require_no_faults(faults)
        by_group, (modelled,), by_level = np.split(
            tallies.reshape(-1, 2), [len(groups), len(groups) + 1]
        )
        self._require_enough(by_group, modelled)
        self._require_levels(by_level)

        fine = time_grid.fine_starts(self._coarse, coarse)
        asks = [self._fine.ask(bins=len(fine), starts=fine), *([fit.sums.ask()] if fit else [])]
        pooled, *sums = yield asks
        starts, shown = self._final_starts(fine, *np.rint(pooled.values).reshape(2, -1))
        asks = [each.ask(bins=len(starts), starts=starts) for each in (self._times, self._offsets)]
        asks += [fit.ask_sizes(sums[0], modelled.sum())] if fit else []
        times, offsets, *sizes = yield asks
        cells = np.rint(times.values).reshape(len(groups) + 1, 2, -1)
        means, squares = offsets.values.reshape(2, -1) / cells[:-1, 1].sum(axis=0).clip(1)
        event_times = time_grid.tied(starts + means * starts.clip(time_grid.SHORTEST))

        estimates: list[Estimate] = []
        warnings: list[str] = []
        if fit:
            is_tied = (squares - means**2 < _TIED) * 1.0
            estimates = yield from fit.coordinate(starts, cells[-1], is_tied, sums[0], sizes[0])
            estimates, warnings = self._without_few_events(estimates, by_level[:, 1])
        present = np.flatnonzero(by_group.sum(axis=1))
        tables = {
            groups[at]: LifeTable(starts, cells[at, 0], cells[at, 1], shown, least)
            for at in present
        }
        with_curves = [each.can_show for each in tables.values() if each.can_show.any()]
        common = shown[np.all(with_curves, axis=0)] if with_curves else shown[:0]
        compared_at = float(common.max(initial=0))
        # The test's statistic would give a hidden count of events away.
        tested = [at for at in present if not is_small(by_group[at, 1], least)]
        if few := [repr(groups[at]) for at in present if at not in tested]:
            warnings.append(
                f"The curves, medians and test leave out {', '.join(few)}: they would give away a "
                f"count of fewer than {least} events."
            )
        table = cells[tested, 1], from_the_end(cells[tested].sum(axis=1))
        return Figures(
            {group: each.curve(event_times, compared_at) for group, each in tables.items()},
            log_rank_p(excess_events(*table), excess_covariance(*table)),
            estimates,
            by_group.sum(),
            by_group[:, 1].sum(),
            faults[0],
            by_group.sum() - modelled.sum(),
            compared_at,
            follow_up.horizon,
            warnings=warnings,
        )

    def _final_starts(
        self, fine: Floats, censored: Floats, events: Floats
    ) -> tuple[Floats, Floats]:
        """Give the last histogram's starts, and the round times, each in a bin of its own."""
        span = fine[from_the_end(censored + events) >= self.follow_up.min_cell][-1]
        shown = time_grid.round_times(span, self.follow_up.horizon)
        starts = time_grid.event_starts(fine, censored, events, self._most_times)
        return np.unique(np.concatenate([starts, shown, np.nextafter(shown[:-1], np.inf)])), shown

    def _count(self, table: Table) -> Total:
        spells, (modelled, faults) = self.follow_up.everyone(table), self.follow_up.read(table)
        counts = [
            np.bincount(faults[faults >= 0], minlength=FAULTS),
            np.bincount(
                2 * spells.groups + spells.events, minlength=2 * len(self.follow_up.groups)
            ),
            np.bincount(modelled.events, minlength=2),
        ]
        for column, code in self.follow_up.covariates.levels:
            has_level = table.codes(column.name)[modelled.rows] == code
            counts.append(np.bincount(modelled.events[has_level], minlength=2))
        counts.append(_histogram(spells, self._coarse).reshape(2, -1).sum(axis=0))
        return Total(np.concatenate(counts, dtype=float))

    def _by_group(self, table: Table, bins: int, starts: Floats) -> Total:
        """The model's patients follow the groups."""
        groups = _histogram(self.follow_up.everyone(table), starts, len(self.follow_up.groups))
        return Total(np.append(groups, _histogram(self.follow_up.read(table)[0], starts)))

    def _offsets_in_bins(self, table: Table, bins: int, starts: Floats) -> Total:
        """Sum how far past its bin's start each event is, as a share of that, and the square."""
        spells = self.follow_up.everyone(table)
        times = spells.times[spells.events]
        places = time_grid.bins_of(starts, times)
        offsets = (times - starts[places]) / starts[places].clip(time_grid.SHORTEST)
        totals = [np.bincount(places, offsets**power, bins) for power in (1, 2)]
        return wide_total(np.concatenate(totals, dtype=float))

    def _without_few_events(
        self, estimates: list[Estimate], events: Floats
    ) -> tuple[list[Estimate], list[str]]:
        """A level's squared error is about one over its events plus one over its reference's."""
        design, least = self.follow_up.design, self.follow_up.min_cell
        levels = zip(self.follow_up.covariates.levels, events, strict=True)
        few = {(column.name, code) for (column, code), count in levels if is_small(count, least)}
        names = [
            name
            for term in design.terms
            if isinstance(term, Contrasts)
            for name, code in zip(
                term.names, [c for c in term.levels if c != term.reference], strict=True
            )
            if few & {(term.column.name, code), (term.column.name, term.reference)}
        ]
        warning = (
            f"The model allows for {', '.join(map(repr, names))}, but gives no hazard ratio: that "
            f"level or its reference has fewer than {least} events, which the interval would "
            "give away. Merge levels, or choose another reference."
        )
        shown = [Estimate.withheld(each.term) if each.term in names else each for each in estimates]
        return shown, [warning] * bool(names)

    def _require_enough(self, by_group: Floats, modelled: Floats) -> None:
        follow_up, least = self.follow_up, self.follow_up.min_cell
        if modelled.sum() < least:
            raise AnalysisError(
                f"fewer than {least} patients have all the values needed: include more, or leave "
                "out a column that is often missing"
            )
        if modelled[1] < least:
            few = f"fewer than {least}" if modelled[1] else "no"
            raise AnalysisError(
                f"there are {few} events ({follow_up.event}) up to the horizon: check positive, "
                "or choose a later horizon"
            )
        for group, size in zip(follow_up.groups, by_group.sum(axis=1), strict=True):
            if is_small(size, least):
                raise AnalysisError(
                    f"the group {group!r} has fewer than {least} patients, too few for a curve: "
                    "merge it with another, or leave it out with include"
                )
        require_room_for_terms(modelled.sum(), len(follow_up.design))

    def _require_levels(self, by_level: Floats) -> None:
        least = self.follow_up.min_cell
        names = [f"{c.name}: {c.levels[code]}" for c, code in self.follow_up.covariates.levels]
        fix = "merge it with another level, or leave the covariate out"
        for name, (censored, events) in zip(names, by_level, strict=True):
            require_patients(censored + events, least, f"the level {name!r}", fix)
            if not events:
                raise AnalysisError(
                    f"the level {name!r} has no events, so it separates the outcome and no finite "
                    f"estimate exists: {fix}"
                )


def _histogram(spells: Spells, starts: Floats, groups: int = 1) -> Floats:
    """Count the patients by group, event and bin. With one group, all are in it."""
    rows = 2 * (spells.groups % groups) + spells.events
    places = rows * len(starts) + time_grid.bins_of(starts, spells.times)
    return np.bincount(places, minlength=2 * groups * len(starts)).astype(float)


@dataclass(frozen=True, eq=False, repr=False)
class LifeTable:
    """One group's counts by bin, and the round `times` at which its curve might be shown.

    A reader gets the events between two times from the curve's fall, and then those censored from
    the numbers at risk. So neither count may be from 1 to `least` − 1.
    """

    starts: Floats
    censored: Floats
    events: Floats
    times: Floats
    least: int

    @cached_property
    def can_show(self) -> Marks:
        """Mark the times with enough at risk, and no few events before or after, nor survivors."""
        so_far, at_risk = self.events.cumsum()[self._bins], self._at_risk[self._bins]
        counts = so_far, self.events.sum() - so_far, at_risk - self.events[self._bins]
        has_few = [self._any_small(*each) for each in np.transpose(counts)]
        return np.asarray((at_risk >= self.least) & ~np.array(has_few))

    def curve(self, event_times: Floats, compared_at: float) -> Curve:
        """Estimate on all the bins, and show what may be, with the time `compared_at` among it."""
        so_far, kept, before = self.events.cumsum(), [], 0.0
        fixed = so_far[time_grid.bins_of(self.starts, np.array(compared_at))] * bool(compared_at)
        for at in self._bins[self.can_show].tolist():
            if not self._any_small(so_far[at] - before, abs(so_far[at] - fixed)):
                kept.append(at)
                before = so_far[at]
        survival, low, high = kaplan_meier(self.events, self._at_risk)
        has_few = self._any_small(so_far[-1])
        middle, low, high = (np.append(1, each[kept]) for each in (survival, low, high))
        return Curve(
            self._at_risk[0],
            np.nan if has_few or self._any_small(self.censored.sum()) else so_far[-1],
            np.append(0, self.starts[kept]),
            middle,
            low,
            high,
            np.array([self._at_risk[0], *self._numbers_at_risk(kept)]),
            np.nan if has_few else median_time(event_times, survival),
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
    def _at_risk(self) -> Floats:
        return from_the_end(self.events + self.censored)

    @cached_property
    def _bins(self) -> np.typing.NDArray[np.integer]:
        return time_grid.bins_of(self.starts, self.times)

    def _any_small(self, *counts: float) -> bool:
        return any(is_small(count, self.least) for count in counts)
