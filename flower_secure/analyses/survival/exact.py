"""Survival without noise: totals first, then counts over time, then Cox's model."""

import numpy as np

from flower_secure.analyses.analysis import Coordination
from flower_secure.analyses.query import require_ask
from flower_secure.analyses.survival.exact_fit import LAST_STEP, MOMENTS, ExactFit
from flower_secure.analyses.survival.follow_up import FollowUp
from flower_secure.analyses.survival.grid import Grid
from flower_secure.analyses.survival.life_table import (
    excess_covariance,
    excess_events,
    from_the_end,
    log_rank_p,
)
from flower_secure.analyses.survival.outcome import Outcome
from flower_secure.errors import AnalysisError
from flower_secure.report.findings import show_count
from flower_secure.sums.bounded.inquiry import Ask, Shape
from flower_secure.sums.bounded.rows import Floats, Rows, Total
from flower_secure.tables.table import Table

COUNTS, TIMES = "counts", "times"
_PATIENTS_A_TERM = 3


class ExactSurvival:
    """Each sum is asked for only if those before it show that enough patients are in it."""

    def __init__(self, follow_up: FollowUp, by_site: bool) -> None:
        self.follow_up, self.grid = follow_up, Grid(follow_up.horizon)
        self.fit = ExactFit(follow_up, self.grid, by_site) if follow_up.design.terms else None
        self.most_steps = LAST_STEP + 1 if self.fit else 2

    def coordinate(self) -> Coordination[Outcome]:
        """Ask for the sums, and work out the figures."""
        groups, least = self.follow_up.groups, self.follow_up.min_cell
        (counts,) = yield [Ask(0, COUNTS)]
        (negative, incomplete, repeated), tallies = np.split(np.rint(counts.values), [3])
        if negative:
            count = show_count(negative, least)
            raise AnalysisError(f"{count} patients have {self.follow_up.negative_cause}")
        by_group, by_level = np.split(tallies.reshape(-1, 2), [len(groups)])
        self._require_enough(by_group)
        self._require_levels(by_level)
        times, *moments = yield [Ask(1, TIMES), *[Ask(1, MOMENTS)] * bool(self.fit)]
        censored, events = np.rint(times.values).reshape(2, len(groups), -1)
        present = np.flatnonzero(by_group.sum(axis=1))
        table = events[present], from_the_end(events + censored)[present]
        terms = []
        if self.fit:
            terms = yield from self.fit.coordinate(events.sum(0), censored.sum(0), moments[0])
        return Outcome(
            {groups[at]: self.grid.curve(events[at], censored[at], least) for at in present},
            log_rank_p(excess_events(*table), excess_covariance(*table)),
            terms,
            by_group.sum(),
            events.sum(),
            incomplete,
            negative,
            repeated,
        )

    def shape(self, ask: Ask) -> Shape:
        """Describe an ask's sum, or refuse it."""
        if self.fit and ask.part not in (COUNTS, TIMES):
            return self.fit.shape(ask)
        require_ask((ask.step, ask.part) in ((0, COUNTS), (1, TIMES)) and not len(ask.parameters))
        groups, levels = len(self.follow_up.groups), len(self.follow_up.design.levels)
        length = 3 + 2 * (groups + levels) if ask.part == COUNTS else 2 * groups * len(self.grid)
        return Shape(length, 1.0, 0.01)

    def contribute(self, ask: Ask, table: Table) -> Rows:
        """Give the site's total."""
        spells, groups = self.follow_up.spells(table), len(self.follow_up.groups)
        if self.fit and ask.part not in (COUNTS, TIMES):
            return self.fit.contribute(ask, spells)
        if ask.part == TIMES:
            rows = spells.events * groups + spells.groups
            places = rows * len(self.grid) + self.grid.bins(spells.times)
            return Total(np.bincount(places, minlength=2 * groups * len(self.grid)).astype(float))
        tallies = [np.bincount(2 * spells.groups + spells.events, minlength=2 * groups)]
        for column, code in self.follow_up.design.levels:
            has_level = table.codes(column.name)[spells.rows] == code
            tallies.append(np.bincount(spells.events[has_level], minlength=2))
        faults = [len(rows) for rows in (spells.negative, spells.incomplete, spells.repeated)]
        return Total(np.concatenate([faults, *tallies], dtype=float))

    def _require_enough(self, by_group: Floats) -> None:
        follow_up, least = self.follow_up, self.follow_up.min_cell
        patients, events, terms = by_group.sum(), by_group[:, 1].sum(), len(follow_up.design.terms)
        if patients < least:
            raise AnalysisError(
                f"fewer than {least} patients have all the values needed: include more, or leave "
                "out a column that is often missing"
            )
        if events < least:
            few = f"fewer than {least}" if events else "no"
            raise AnalysisError(
                f"there are {few} events ({follow_up.event}) up to the horizon: check positive, "
                "or choose a later horizon"
            )
        for group, count in zip(follow_up.groups, by_group.sum(axis=1), strict=True):
            if 0 < count < least:
                raise AnalysisError(
                    f"the group {group!r} has fewer than {least} patients, too few for a curve: "
                    "merge it with another, or leave it out with include"
                )
        if patients < _PATIENTS_A_TERM * terms:
            raise AnalysisError(
                f"{terms} terms need at least {_PATIENTS_A_TERM * terms} patients: use fewer "
                "covariates"
            )

    def _require_levels(self, by_level: Floats) -> None:
        least = self.follow_up.min_cell
        names = [f"{c.name}: {c.levels[code]}" for c, code in self.follow_up.design.levels]
        fix = "merge it with another level, or leave the covariate out"
        for name, (censored, events) in zip(names, by_level, strict=True):
            if not censored + events:
                raise AnalysisError(f"the level {name!r} is empty: {fix}")
            if censored + events < least:
                raise AnalysisError(f"the level {name!r} has fewer than {least} patients: {fix}")
            if not events:
                raise AnalysisError(
                    f"the level {name!r} has no events, so it separates the outcome and no finite "
                    f"estimate exists: {fix}"
                )
