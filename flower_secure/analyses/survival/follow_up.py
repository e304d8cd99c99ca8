"""From a site's rows to one spell of follow-up for each patient."""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from flower_secure.analyses.analysis import Role
from flower_secure.analyses.conditions import Condition, Event
from flower_secure.analyses.design import Design
from flower_secure.analyses.survival.options import SurvivalOptions
from flower_secure.errors import SettingError
from flower_secure.sums.bounded.rows import Floats, Indices
from flower_secure.tables.cells import name_key
from flower_secure.tables.schema import Column
from flower_secure.tables.table import Table

EVERYONE = "all"
_SECONDS_A_DAY = 86_400


@dataclass(frozen=True, eq=False, repr=False)
class Spells:
    """A site's patients who can be analysed, with follow-up ended at the horizon.

    Attributes
    ----------
    rows
        Each one's row in the table.
    groups, terms
        Each one's level of `by`, and covariates in their own units.
    negative, incomplete, repeated
        A row for each patient who has a negative duration, a missing value, or further rows.
    """

    rows: Indices
    times: Floats
    events: NDArray[np.bool_]
    groups: Indices
    terms: Floats
    negative: Indices
    incomplete: Indices
    repeated: Indices


class FollowUp:
    """The columns that an analysis reads, and how. A patient's spell rests on their rows alone."""

    def __init__(self, options: SurvivalOptions, use: Callable[[str, str, Role], Column]) -> None:
        self.horizon, self.min_cell = options.horizon, options.min_cell
        self.time = [use("time", name, options.time_role) for name in options.time_columns]
        if len(set(self.time)) < len(self.time):
            raise SettingError("time", self.time[0].name, "two different columns of dates")
        event = use("event", options.event, "any")
        if event in self.time:
            raise SettingError("event", event.name, "another column than the time")
        self.event = Event(event, options.positive, has_censoring=True)
        self.by = None if options.by is None else use("by", options.by, "category")
        covariates = [use("covariates", name, "any") for name in options.covariates]
        for key, column in [("by", self.by), *(("covariates", each) for each in covariates)]:
            if column is not None and column in (event, *self.time):
                raise SettingError(key, column.name, "another column than the time and the event")
        self.design = Design(covariates, options.reference, options.include)
        self.groups, self._group_of_code = [EVERYONE], np.zeros(1, np.intp)
        if self.by is not None:
            codes = _included(self.by, options)
            self.groups = [self.by.levels[code] for code in codes]
            # The last place is that of a missing value's code, -1.
            self._group_of_code = np.full(len(self.by.levels) + 1, -1)
            self._group_of_code[codes] = range(len(codes))
        self._spells: WeakKeyDictionary[Table, Spells] = WeakKeyDictionary()

    @property
    def has_dates(self) -> bool:
        """Whether durations are the days between two dates."""
        return len(self.time) == 2

    @property
    def negative_cause(self) -> str:
        """Say what a negative duration is here, and what to do about it."""
        first, last = self.time[0].name, self.time[-1].name
        cause = f"{last!r} is before {first!r}" if self.has_dates else f"{first!r} is below 0"
        return f"a negative duration ({cause}): correct those rows, or mark the value as missing"

    def durations(self, table: Table) -> Floats:
        """Give each row's duration, which no range clips."""
        if not self.has_dates:
            return table.numbers(self.time[0].name)
        start, end = (table.numbers(column.name) for column in self.time)
        # Equal durations must stay tied, whatever the time of day.
        return np.rint((end - start) * _SECONDS_A_DAY) / _SECONDS_A_DAY

    def spells(self, table: Table) -> Spells:
        """Take each patient's first row: the earliest by date, or else the first in the file."""
        if table not in self._spells:
            self._spells[table] = self._read(table)
        return self._spells[table]

    def _read(self, table: Table) -> Spells:
        durations, order = self.durations(table), np.arange(len(table))
        if self.has_dates:
            order = np.argsort(table.numbers(self.time[0].name), kind="stable")
        _, firsts, owners, sizes = np.unique(
            table.patients[order], return_index=True, return_inverse=True, return_counts=True
        )
        rows = order[firsts]
        is_negative = np.bincount(owners, durations[order] < 0, len(rows)) > 0
        times, events = durations[rows], self.event.of(table)[rows]
        codes = np.zeros(len(rows), int) if self.by is None else table.codes(self.by.name)[rows]
        groups, terms = self._group_of_code[codes], self.design.matrix(table)[rows]
        is_complete = np.isfinite(times + events) & (groups >= 0) & np.isfinite(terms).all(axis=1)
        kept = is_complete & ~is_negative
        return Spells(
            rows[kept],
            times[kept].clip(max=self.horizon),
            ((events == 1) & (times <= self.horizon))[kept],
            groups[kept],
            terms[kept],
            negative=rows[is_negative],
            incomplete=rows[~is_complete & ~is_negative],
            repeated=rows[sizes > 1],
        )


def _included(column: Column, options: SurvivalOptions) -> list[int]:
    """List the codes of the levels that the plan's `include` leaves."""
    allowed = np.ones(len(column.levels), bool)
    for name, rule in options.include.items():
        if name_key(name) == name_key(column.name):
            allowed &= Condition("include", column, rule).of_levels()
    if not allowed.any():
        raise SettingError("by", column.name, "a column of which include leaves some value")
    return [int(code) for code in np.flatnonzero(allowed)]
